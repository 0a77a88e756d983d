//! Events for decisions, layouts and holders, so that `kubectl describe` tells what happened.

use std::collections::HashMap;

use kube::runtime::reflector::ObjectRef;
use kube::{Resource, ResourceExt};

use super::node_events::{self, CardStates};
use super::pod_events;
use crate::api::gpu_node::{GpuNode, GpuNodeStatus};
use crate::api::{admitted, names};
use crate::cluster::pod_summary::PodSummary;
use crate::controller::events::{Event, is_recent, node_and_gpu_node, with_owner};
use crate::controller::reconcile::{ReconcileContext, Reconciler};

#[derive(Default)]
pub struct EventPublisher {
    /// By node, as of the last pass.
    cards: HashMap<String, CardStates>,
}

impl Reconciler for EventPublisher {
    const NAME: &str = "announcer";

    async fn pass(&mut self, context: &ReconcileContext) -> Vec<anyhow::Error> {
        let caches = &context.caches;
        for object in caches.unreadable.all() {
            let message = format!("migfit skips it, since it cannot read it: {}", object.cause);
            let event = Event::warning("Unreadable", message);
            context.events.try_publish([object.object_ref()], &event);
        }
        let is_announced = |pod: &PodSummary| is_recent(pod) && has_decision(pod);
        for pod in caches.pods.state_filter(is_announced) {
            if caches.has_opted_in(&pod.namespace().unwrap_or_default()) {
                publish_decision(context, &pod);
            }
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
            publish_holders(context, &gpu_node, status);
            self.cards.insert(gpu_node.name_any(), now);
        }
        Vec::new()
    }
}

fn has_decision(pod: &PodSummary) -> bool {
    pod.annotations().contains_key(names::DECISION)
}

fn publish_decision(context: &ReconcileContext, pod: &PodSummary) {
    let Some(decision) = admitted::decision(pod) else {
        return;
    };
    let record = admitted::records(pod);
    let mut subjects = with_owner(pod);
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
    context.events.try_publish(subjects, &event);
    for event in pod_events::advice(&record) {
        context.events.try_publish(with_owner(pod), &event);
    }
}

fn publish_holders(context: &ReconcileContext, gpu_node: &GpuNode, status: &GpuNodeStatus) {
    let ReconcileContext { caches, events, .. } = context;
    for (device, holder) in status.holders() {
        let pod = caches.pod(&holder.namespace, &holder.pod, &holder.pod_uid);
        let Some(pod) = pod.filter(|_| caches.has_opted_in(&holder.namespace)) else {
            continue;
        };
        if let Some(admitted) = admitted::records(&*pod).get(&holder.container)
            && let Some(event) = pod_events::device_full(admitted, holder)
        {
            events.try_publish(with_owner(&*pod), &event);
        }
        if is_recent(&*pod)
            && let Some(event) = node_events::holding(&device, holder)
        {
            events.try_publish(node_and_gpu_node(gpu_node), &event);
        }
    }
}
