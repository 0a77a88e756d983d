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
        .slices()
        .iter()
        .filter_map(|slice| slice.resource.profile().map(String::from))
        .collect();
    let cards = asked
        .get(&Resource::Card)
        .map_or(0, |count| *count as usize);
    let most = most_cards(constraints, all_nodes).max(usable.most_cards());
    let remedy = if most > 0 && cards > most {
        format!(
            "A pod's GPUs are all on one node, and the largest has {most}: ask for at most that many, or split the work over several pods"
        )
    } else if cards > 1 && most > 0 {
        format!(
            "That name means a card with MIG off: turn MIG off on {cards} cards of one node, and keep it off with the node label {}={cards}",
            names::WHOLE_CARDS_LABEL
        )
    } else if asked.contains_key(&Resource::Card) {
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

/// The most whole cards that one node advertises, also where migfit has no agent.
fn most_cards(constraints: &NodeConstraints, all_nodes: &[Arc<Node>]) -> usize {
    let usable = all_nodes
        .iter()
        .filter(|node| constraints.may_run_later(node));
    let counts = usable.filter_map(|node| pods::node_gpu_capacity(node).remove(&Resource::Card));
    counts.max().unwrap_or(0) as usize
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::assumed;
    use crate::device::catalog;

    #[test]
    fn mig_is_blamed_only_where_a_node_has_enough_cards() {
        let advice = |count, mig_enabled| {
            let model = catalog::model("a100-80gb").unwrap();
            let (node, gpu_node) = assumed::node("a", &model, 2, mig_enabled);
            let inventory = Inventory::new(&[(node.into(), gpu_node.into())]);
            let constraints = NodeConstraints::of(&Default::default());
            why_never(
                &constraints,
                &[(Resource::Card, count)].into(),
                &inventory,
                &[],
            )
        };
        for mig_enabled in [true, false] {
            let too_many = advice(3, mig_enabled).unwrap();
            assert!(
                too_many.contains("the largest has 2") && !too_many.contains("MIG"),
                "{too_many}"
            );
        }
        assert!(advice(2, true).unwrap().contains("migfit.io/whole-cards=2"));
        assert_eq!(advice(2, false), None);
    }
}
