//! Events for decisions, layouts and holders, so that `kubectl describe` tells what happened.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use kube::runtime::reflector::ObjectRef;
use kube::{Resource, ResourceExt};

use super::node_events::{self, CardStates};
use super::pod_events;
use crate::api::admitted;
use crate::api::gpu_node::{GpuNode, GpuNodeStatus};
use crate::cluster::pod_summary::PodSummary;
use crate::controller::events::{Event, node_and_gpu_node, pod_and_owner};
use crate::controller::reconcile::{ReconcileContext, Reconciler};

/// A new leader does not publish again for older pods, whose Events may have expired.
const RECENT: SignedDuration = SignedDuration::from_mins(10);

#[derive(Default)]
pub struct EventPublisher {
    /// By node, as of the last pass.
    cards: HashMap<String, CardStates>,
}

impl Reconciler for EventPublisher {
    const NAME: &str = "announcer";

    async fn pass(&mut self, context: &ReconcileContext) -> Vec<anyhow::Error> {
        // A full queue takes long, and meanwhile a list of the pods would keep each replaced version
        // alive.
        let pods = &context.caches.pods;
        let recent = pods.state_filter(is_recent).into_iter();
        let names: Vec<_> = recent.map(|pod| ObjectRef::from_obj(&*pod)).collect();
        for pod in names.iter().filter_map(|name| pods.get(name)) {
            publish_decision(context, &pod).await;
        }
        let mut last_pass = std::mem::take(&mut self.cards);
        for gpu_node in context.caches.gpu_nodes.state() {
            let Some(status) = &gpu_node.status else {
                continue;
            };
            let before = last_pass.remove(&gpu_node.name_any()).unwrap_or_default();
            let now = CardStates::of(status);
            let version = gpu_node.resource_version().unwrap_or_default();
            let changes = now
                .events_since(&before)
                .into_iter()
                .map(|event| event.with_key(&version));
            for event in changes.chain(node_events::problems(status)) {
                context
                    .events
                    .publish(node_and_gpu_node(&gpu_node), &event)
                    .await;
            }
            publish_holders(context, &gpu_node, status).await;
            self.cards.insert(gpu_node.name_any(), now);
        }
        Vec::new()
    }
}

fn is_recent(pod: &PodSummary) -> bool {
    pod.creation_timestamp()
        .is_some_and(|created| Timestamp::now().duration_since(created.0) < RECENT)
}

async fn publish_decision(context: &ReconcileContext, pod: &PodSummary) {
    let Some(decision) = admitted::decision(pod) else {
        return;
    };
    let record = admitted::records(pod);
    let mut subjects = pod_and_owner(pod);
    let event = if record.values().all(|admitted| admitted.replaced.is_empty()) {
        Event::normal("Sized", decision)
    } else {
        let namespace = pod.namespace().unwrap_or_default();
        for admitted in record.values() {
            let name = ObjectRef::new(&admitted.workload).within(&namespace);
            if let Some(workload) = context.caches.workloads.get(&name) {
                subjects.push(workload.object_ref(&()));
            }
        }
        Event::warning("VariablesReplaced", decision)
    };
    context.events.publish(subjects, &event).await;
    for event in pod_events::advice(&record) {
        context.events.publish(pod_and_owner(pod), &event).await;
    }
}

async fn publish_holders(context: &ReconcileContext, gpu_node: &GpuNode, status: &GpuNodeStatus) {
    let ReconcileContext { caches, events, .. } = context;
    for (device, holder) in status.holders() {
        let Some(pod) = caches.pod(&holder.namespace, &holder.pod, &holder.pod_uid) else {
            continue;
        };
        if let Some(admitted) = admitted::records(&*pod).get(&holder.container)
            && let Some(event) = pod_events::device_full(admitted, holder)
        {
            events.publish(pod_and_owner(&pod), &event).await;
        }
        if is_recent(&pod)
            && let Some(event) = node_events::holding(&device, holder)
        {
            events.publish(node_and_gpu_node(gpu_node), &event).await;
        }
    }
}
