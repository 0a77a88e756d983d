//! Turns waiting pods into GpuNode.spec.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::anyhow;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::agent_watchdog;
use super::layouts::{Memory, changed_layouts};
use crate::api::gpu_node::GpuNode;
use crate::api::names;
use crate::cluster::inventory::Inventory;
use crate::cluster::pods::{self, Counts};
use crate::cluster::scheduling::NodeConstraints;
use crate::controller::events::{Event, pod_and_owner};
use crate::controller::reconcile::{ReconcileContext, Reconciler};
use crate::device::Resource;

#[derive(Default)]
pub struct Planner {
    memory: Memory,
}

impl Reconciler for Planner {
    const NAME: &str = "planner";

    async fn pass(&mut self, context: &ReconcileContext) -> Vec<anyhow::Error> {
        let caches = &context.caches;
        let nodes = caches.gpu_nodes_with_nodes();
        let pods = caches.pods.state();
        let with_agent = agent_watchdog::nodes_with_agent(&pods, &caches.own_namespace);
        let live: Vec<_> = nodes
            .iter()
            .filter(|(node, _)| with_agent.contains(&node.name_any()))
            .cloned()
            .collect();
        let api = Api::<GpuNode>::all(caches.client.clone());
        let mut errors = Vec::new();
        for (gpu_node, cards) in changed_layouts(&live, &pods, &mut self.memory, Instant::now()) {
            // A plan made from an older version could undo a newer one. The newer version's arrival wakes the planner.
            let patch = json!({"metadata": {"resourceVersion": gpu_node.resource_version()}, "spec": {"cards": cards}});
            let name = gpu_node.name_any();
            match api
                .patch(&name, &PatchParams::default(), &Patch::Merge(patch))
                .await
            {
                Ok(_) => {
                    context.metrics.layout_changes.inc();
                }
                Err(kube::Error::Api(status)) if status.is_conflict() => {}
                Err(error) => {
                    errors.push(anyhow!(error).context(format!("cannot write a layout for {name}")))
                }
            }
        }
        let all_nodes = caches.nodes.state();
        // The answer takes a look at every node, and a backlog's pods are mostly alike.
        let mut answers = HashMap::new();
        for pod in &pods {
            let Some(constraints) = &pod.constraints else {
                continue;
            };
            let asked = &pod.requests.gpus;
            // A pod that only waits for a whole card, in a namespace that has not opted in, is not migfit's business.
            if !caches.is_managed(pod) && pods::profiles(asked).is_empty() {
                continue;
            }
            let answer = answers
                .entry((constraints.key(), asked))
                .or_insert_with(|| why_never(constraints, asked, &nodes, &all_nodes));
            if let Some(advice) = answer {
                let event = Event::warning("NoSuchGpu", advice.clone());
                context.events.try_publish(pod_and_owner(pod), &event);
            }
        }
        errors
    }
}

/// What to change, if no node that the pod may use could ever supply its GPUs.
pub fn why_never(
    constraints: &NodeConstraints,
    asked: &Counts,
    gpu_nodes: &[(Arc<Node>, Arc<GpuNode>)],
    all_nodes: &[Arc<Node>],
) -> Option<String> {
    let advertises = |node: &Arc<Node>| {
        let counts = pods::node_gpu_capacity(node);
        asked
            .iter()
            .all(|(resource, count)| counts.get(resource) >= Some(count))
            && constraints.may_run_later(node)
    };
    let inventory = Inventory::new(gpu_nodes);
    let offers = inventory.usable_by(constraints);
    if offers.can_hold(asked) || all_nodes.iter().any(advertises) {
        return None;
    }
    let profiles: Vec<_> = offers
        .candidates()
        .profiles()
        .iter()
        .map(|profile| profile.name.clone())
        .collect();
    let remedy = if asked.contains_key(&Resource::Card) {
        format!(
            "That name means a card with MIG off: turn MIG off on a card, or see {} and `migfit explain` for why the pod got no slice",
            names::DECISION
        )
    } else if profiles.is_empty() {
        format!(
            "Label a node whose cards are in MIG mode with {}, or widen the pod's selectors and tolerations",
            names::MIG_LABEL
        )
    } else {
        format!(
            "Ask for {} and let migfit choose, or for fewer slices, or for one of {}",
            Resource::Card,
            profiles.join(", ")
        )
    };
    let asked: Vec<_> = asked
        .iter()
        .map(|(resource, count)| format!("{count} x {resource}"))
        .collect();
    Some(format!(
        "No node that this pod may use can supply {}. {remedy}.",
        asked.join(" and ")
    ))
}
