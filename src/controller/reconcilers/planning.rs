//! Turns waiting pods into GpuNode.spec.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::agent_watchdog;
use super::layouts::{Memory, changed_layouts};
use crate::api::gpu_node::GpuNode;
use crate::api::names;
use crate::cluster::offers::Offers;
use crate::cluster::{pods, scheduling};
use crate::controller::caches::Caches;
use crate::controller::events::{Events, News, pod_and_owner};
use crate::controller::metrics::Metrics;
use crate::controller::{Reconciler, first_error};
use crate::device::Resource;

pub struct Planner<'a> {
    events: &'a Events,
    metrics: &'a Metrics,
    memory: Memory,
}

impl<'a> Planner<'a> {
    pub fn new(events: &'a Events, metrics: &'a Metrics) -> Self {
        Self {
            events,
            metrics,
            memory: Memory::default(),
        }
    }
}

impl Reconciler for Planner<'_> {
    const NAME: &'static str = "planner";

    async fn pass(&mut self, caches: &Caches) -> Result<()> {
        let (nodes, pods) = (caches.gpu_nodes_with_nodes(), caches.pods.state());
        let with_agent = agent_watchdog::nodes_with_agent(&pods, &caches.own_namespace);
        let live: Vec<_> = nodes
            .iter()
            .filter(|(node, _)| with_agent.contains(&node.name_any()))
            .cloned()
            .collect();
        let api = Api::<GpuNode>::all(caches.client.clone());
        let mut results = Vec::new();
        for (gpu_node, cards) in changed_layouts(&live, &pods, &mut self.memory, Instant::now()) {
            // A plan made from an older version could undo a newer one. The newer version's arrival wakes the planner.
            let patch = json!({"metadata": {"resourceVersion": gpu_node.resource_version()}, "spec": {"cards": cards}});
            results.push(
                match api
                    .patch(
                        &gpu_node.name_any(),
                        &PatchParams::default(),
                        &Patch::Merge(patch),
                    )
                    .await
                {
                    Err(kube::Error::Api(status)) if status.is_conflict() => Ok(()),
                    Err(error) => Err(error).context("cannot write a layout"),
                    Ok(_) => {
                        self.metrics.layout_changes.inc();
                        Ok(())
                    }
                },
            );
        }
        let all_nodes = caches.nodes.state();
        // A pod that only waits for a whole card, in a namespace that has not opted in, is not migfit's business.
        let concerns_us =
            |pod: &Pod| caches.is_managed(pod) || !pods::demand(pod).profiles.is_empty();
        // The answer takes a look at every node, and a backlog's pods are mostly alike.
        let mut answers = HashMap::new();
        for pod in pods
            .iter()
            .filter(|pod| pods::is_waiting(pod) && concerns_us(pod))
        {
            let question = (
                pod.spec.as_ref().map(scheduling::constraints),
                pods::pod_gpus(pod),
            );
            if let Some(advice) = answers
                .entry(question)
                .or_insert_with(|| why_never(pod, &nodes, &all_nodes))
            {
                self.events
                    .tell(
                        pod_and_owner(pod),
                        &News::warning("NoSuchGpu", advice.clone()),
                    )
                    .await;
            }
        }
        first_error(results)
    }
}

/// What to change, if no node that the pod may use could ever supply its GPUs.
pub fn why_never(
    pod: &Pod,
    gpu_nodes: &[(Arc<Node>, Arc<GpuNode>)],
    all_nodes: &[Arc<Node>],
) -> Option<String> {
    let (spec, asked) = (pod.spec.as_ref()?, pods::pod_gpus(pod));
    let advertises = |node: &Arc<Node>| {
        let counts = pods::node_gpu_capacity(node);
        asked
            .iter()
            .all(|(resource, count)| counts.get(resource) >= Some(count))
            && scheduling::may_run_later(spec, node)
    };
    let offers = Offers::eventually(gpu_nodes, spec);
    if offers.can_hold(&asked) || all_nodes.iter().any(advertises) {
        return None;
    }
    let profiles: Vec<_> = offers
        .slices()
        .into_iter()
        .map(|slice| slice.profile)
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
