//! Finds the pods whose GPUs no node could ever supply, and says what to change.

use std::collections::HashMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Node;

use super::inventory::Inventory;
use super::pods::{self, Counts};
use super::scheduling::NodeConstraints;
use crate::api::names;
use crate::device::Resource;

/// Keeps its answers, since each takes a look at every node and a backlog's pods are mostly alike.
pub struct NoSuchGpuCheck<'a> {
    inventory: &'a Inventory,
    all_nodes: &'a [Arc<Node>],
    /// By scheduling constraints and request.
    answers: HashMap<(String, Counts), Option<String>>,
}

impl<'a> NoSuchGpuCheck<'a> {
    pub fn new(inventory: &'a Inventory, all_nodes: &'a [Arc<Node>]) -> Self {
        Self {
            inventory,
            all_nodes,
            answers: HashMap::new(),
        }
    }

    /// Absent if some node could serve such a pod.
    pub fn advice(&mut self, constraints: &NodeConstraints, asked: &Counts) -> Option<String> {
        self.answers
            .entry((constraints.key(), asked.clone()))
            .or_insert_with(|| why_never(constraints, asked, self.inventory, self.all_nodes))
            .clone()
    }
}

/// What to change, if no node that the pod may use could ever supply its GPUs.
fn why_never(
    constraints: &NodeConstraints,
    asked: &Counts,
    inventory: &Inventory,
    all_nodes: &[Arc<Node>],
) -> Option<String> {
    let advertises = |node: &Arc<Node>| {
        let counts = pods::node_gpu_capacity(node);
        asked
            .iter()
            .all(|(resource, count)| counts.get(resource).is_some_and(|has| has >= count))
            && constraints.may_run_later(node)
    };
    let usable = inventory.usable_by(constraints);
    if usable.can_hold(asked) || all_nodes.iter().any(advertises) {
        return None;
    }
    let profiles: Vec<_> = usable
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
