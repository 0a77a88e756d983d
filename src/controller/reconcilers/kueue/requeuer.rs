//! Deactivates a Workload whose pods need more than it paid for. Kueue then stops its Job and frees the quota, and the
//! pricer reactivates it at the higher price.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use kube::api::{Patch, PatchParams};
use kube::runtime::reflector::ObjectRef;
use kube::{Client, ResourceExt};
use serde_json::json;

use super::overrun::{Overrun, Step, step};
use crate::api::names::{PRICING, REQUEUE_GATE};
use crate::cluster::is_gone_or_changed;
use crate::cluster::kueue::WorkloadSummary;
use crate::cluster::pod_summary::PodSummary;
use crate::cluster::readable::api_of;
use crate::cluster::turns::at_most_in_turns;
use crate::controller::events::{Event, with_owner};
use crate::controller::reconcile::{ReconcileContext, Reconciler};
use crate::controller::webhook::check::webhook_answers;

/// Of the Workloads that one pass writes to.
const MOST_OF_A_NAMESPACE: usize = 20;

/// After an outage, a replica can lead before the API server reaches its webhook.
const WEBHOOK_START: SignedDuration = SignedDuration::from_secs(30);

pub struct Requeuer {
    started: Timestamp,
}

impl Default for Requeuer {
    fn default() -> Self {
        let started = Timestamp::now();
        Self { started }
    }
}

impl Reconciler for Requeuer {
    const NAME: &str = "requeuer";
    const MIN_PAUSE: Duration = Duration::from_millis(250);

    async fn pass(&mut self, context: &ReconcileContext) -> Vec<anyhow::Error> {
        let caches = &context.caches;
        let Some(kueue) = caches.kueue() else {
            return Vec::new();
        };
        let mut pods_of = HashMap::<ObjectRef<WorkloadSummary>, Vec<_>>::new();
        let is_admitted =
            |pod: &PodSummary| pod.pod_set.is_some() && pod.metadata.deletion_timestamp.is_none();
        for pod in caches.pods.state_filter(is_admitted) {
            if let (Some(name), Some(namespace)) = (&pod.pod_set, &pod.metadata.namespace) {
                let workload = ObjectRef::new(&name.workload).within(namespace);
                pods_of.entry(workload).or_default().push(pod);
            }
        }
        let prices = &caches.inventory().prices;
        let mut due = Vec::new();
        for (name, pods) in pods_of {
            let cached = kueue.workloads.get(&name);
            match (
                step(
                    cached.as_deref(),
                    &pods,
                    prices,
                    self.started,
                    Timestamp::now(),
                ),
                cached,
            ) {
                (Step::Nothing, _) => {}
                (Step::Wait(overrun), Some(workload)) => {
                    let event = delay_event(&overrun);
                    context.events.try_publish(with_owner(&*workload), &event);
                }
                _ => due.push((name, pods)),
            }
        }
        let mut errors = Vec::new();
        for (name, pods) in at_most_in_turns(MOST_OF_A_NAMESPACE, due, |it| it.0.namespace.clone())
        {
            errors.extend(act(context, &name, &pods, self.started).await.err());
        }
        errors
    }
}

/// On the Workload as the API server has it, since the webhook gated its pods by that.
async fn act(
    context: &ReconcileContext,
    name: &ObjectRef<WorkloadSummary>,
    pods: &[Arc<PodSummary>],
    leading_since: Timestamp,
) -> Result<()> {
    let caches = &context.caches;
    let namespace = name.namespace.as_deref().unwrap_or_default();
    // The next pod would miss the webhook too, and its Job would then pay in full.
    let now = Timestamp::now();
    if now.duration_since(leading_since) < WEBHOOK_START
        && !webhook_answers(&caches.client, namespace).await?
    {
        return Ok(());
    }
    let workload = caches.read_workload(namespace, &name.name).await?;
    let summary = workload.as_ref().map(WorkloadSummary::from);
    let prices = &caches.inventory().prices;
    let next = step(summary.as_ref(), pods, prices, leading_since, now);
    match (next, workload.zip(summary)) {
        (Step::Ungate, _) => {
            for pod in pods.iter().filter(|pod| pod.is_gated) {
                ungate(&caches.client, pod).await?;
            }
        }
        (Step::Requeue(overrun, record), Some((workload, summary))) => {
            let mut annotations = workload.annotations().clone();
            annotations.insert(PRICING.into(), json!(record).to_string());
            let operations = vec![
                json!({"op": "add", "path": "/metadata/annotations", "value": annotations}),
                json!({"op": "add", "path": "/spec/active", "value": false}),
            ];
            if super::patch(&caches.client, &summary, operations).await? {
                let message = format!("{}, so it goes back to its queue.", says(&overrun));
                tracing::info!(
                    namespace,
                    workload = name.name,
                    cause = message,
                    "requeuing"
                );
                let event = Event::normal("Requeuing", message);
                context.events.publish(with_owner(&summary), &event).await;
            }
        }
        _ => {}
    }
    Ok(())
}

fn says(Overrun { pod, cost, paid }: &Overrun) -> String {
    format!("The pod {pod} needs {cost}, and its Workload was admitted for {paid} a pod")
}

fn delay_event(overrun: &Overrun) -> Event {
    let message = format!(
        "{}. It goes back to its queue once the pods that have run long have ended.",
        says(overrun)
    );
    Event::normal("RequeueDelayed", message)
}

async fn ungate(client: &Client, pod: &PodSummary) -> Result<()> {
    let gate = json!({"name": REQUEUE_GATE, "$patch": "delete"});
    let patch = json!({"metadata": {"uid": pod.uid()}, "spec": {"schedulingGates": [gate]}});
    let api = api_of::<PodSummary>(client, pod);
    let name = pod.name_any();
    match (api.patch(&name, &PatchParams::default(), &Patch::Strategic(patch))).await {
        Err(error) if !is_gone_or_changed(&error) => {
            Err(error).with_context(|| format!("cannot take the gate off the pod {name}"))
        }
        _ => Ok(()),
    }
}
