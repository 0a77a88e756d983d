//! Turns waiting pods into GpuNode.spec, and preempts for them.

#[cfg(test)]
mod bench;
mod layouts;
mod preemption_rules;
mod preemptor;
#[cfg(test)]
mod tests;

use std::time::Instant;

use anyhow::{Context, Result};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use self::layouts::{SpecUpdate, plan_writes};
use self::preemptor::{Preemptor, nominate};
use super::agent_watchdog;
use crate::api::gpu_node::GpuNode;
use crate::cluster::inventory::Inventory;
use crate::cluster::no_such_gpu::NoSuchGpuCheck;
use crate::cluster::pods;
use crate::controller::events::{Event, with_owner};
use crate::controller::reconcile::{ReconcileContext, Reconciler};
use crate::planner::Planner;

pub struct LayoutReconciler {
    planner: Planner,
    preemptor: Preemptor,
    /// The planner's times count from here.
    started: Instant,
}

impl Default for LayoutReconciler {
    fn default() -> Self {
        Self {
            planner: Planner::default(),
            preemptor: Preemptor::default(),
            started: Instant::now(),
        }
    }
}

impl Reconciler for LayoutReconciler {
    const NAME: &str = "planner";

    async fn pass(&mut self, context: &ReconcileContext) -> Vec<anyhow::Error> {
        let caches = &context.caches;
        let mut nodes = caches.gpu_nodes_with_nodes();
        let mut pods = caches.pods.state();
        let inventory = caches.inventory();
        pods.iter_mut()
            .for_each(|pod| inventory.volumes.constrain(pod));
        let with_agent = agent_watchdog::nodes_with_agent(&pods, &caches.own_namespace);
        nodes.retain(|(node, _)| with_agent.contains(&node.name_any()));
        let budgets = caches.preemption.then(|| caches.disruption_budgets.state());
        let now = self.started.elapsed();
        // This can take seconds, and blocks only this reconciler's own thread.
        let writes = plan_writes(&nodes, &pods, budgets.as_deref(), &mut self.planner, now);
        let mut errors = Vec::new();
        for nomination in &writes.nominations {
            errors.extend(nominate(&caches.client, nomination).await.err());
        }
        for change in &writes.layouts {
            errors.extend(write(context, change).await.err());
        }
        errors.extend(self.preemptor.evict_due(context, &writes.preemptions).await);
        warn_of_no_such_gpu(context);
        errors
    }
}

async fn write(context: &ReconcileContext, change: &SpecUpdate) -> Result<()> {
    let name = change.gpu_node.name_any();
    // A plan made from an older version could undo a newer one. The newer version's arrival wakes
    // the planner.
    let patch = Patch::Merge(json!({
        "metadata": {"resourceVersion": change.gpu_node.resource_version()},
        "spec": {"cards": change.cards},
    }));
    let api = Api::<GpuNode>::all(context.caches.client.clone());
    match api.patch(&name, &PatchParams::default(), &patch).await {
        Ok(_) => {
            change.log();
            context.metrics.layout_changes.inc();
            Ok(())
        }
        Err(kube::Error::Api(status)) if status.is_conflict() => Ok(()),
        Err(error) => Err(error).with_context(|| format!("cannot write a layout for {name}")),
    }
}

fn warn_of_no_such_gpu(context: &ReconcileContext) {
    let caches = &context.caches;
    let inventory = Inventory::new(&caches.gpu_nodes_with_nodes());
    let all_nodes = caches.nodes.state();
    let mut check = NoSuchGpuCheck::new(&inventory, &all_nodes);
    for pod in caches.pods.state() {
        let Some(constraints) = &pod.constraints else {
            continue;
        };
        let asked = &pod.requests.gpus;
        // A pod that only waits for a whole card, in a namespace that has not opted in, is not migfit's business.
        if !caches.is_managed(&pod) && pods::profiles(asked).is_empty() {
            continue;
        }
        if let Some(advice) = check.advice(constraints, asked) {
            let event = Event::warning("NoSuchGpu", advice);
            context.events.try_publish(with_owner(&*pod), &event);
        }
    }
}
