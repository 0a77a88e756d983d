//! The rule in a pod's node affinity that keeps it off nodes whose cards are too small.

use k8s_openapi::api::core::v1::NodeSelectorRequirement;
use serde_json::json;

use crate::api::admitted::AdmissionRecords;
use crate::api::names;
use crate::cluster::inventory::UsableNodes;
use crate::cluster::scheduling::{NodeConstraints, labels_satisfy};

#[derive(Debug, Default)]
pub struct Affinity {
    /// What an earlier admission added to this pod or its original.
    pub earlier: Option<NodeSelectorRequirement>,
    pub rule: Option<NodeSelectorRequirement>,
    /// The two let the pod onto different nodes.
    pub is_changed: bool,
}

/// Takes an earlier admission's rule out of the constraints, since another load may call for another.
pub fn take_earlier(
    constraints: &mut NodeConstraints,
    earlier: &AdmissionRecords,
) -> Option<NodeSelectorRequirement> {
    let recorded = earlier
        .values()
        .find_map(|record| record.affinity.as_ref())?;
    let rule = constraints
        .rules()
        .find(|rule| hash(rule) == *recorded)?
        .clone();
    constraints.remove_rule(&rule);
    Some(rule)
}

impl Affinity {
    pub(super) fn new(
        earlier: Option<NodeSelectorRequirement>,
        rule: Option<NodeSelectorRequirement>,
        nodes: &UsableNodes,
    ) -> Self {
        let allows =
            |rule: &Option<_>, node| rule.as_ref().is_none_or(|rule| labels_satisfy(node, rule));
        let is_changed = earlier != rule
            && nodes
                .nodes()
                .any(|node| allows(&earlier, node) != allows(&rule, node));
        Self {
            earlier,
            rule,
            is_changed,
        }
    }

    /// Absent where the pod's author wrote the same rule, which must never be taken out.
    pub(super) fn to_record(&self, own: &NodeConstraints) -> Option<String> {
        let rule = self.rule.as_ref()?;
        own.rules().all(|other| other != rule).then(|| hash(rule))
    }
}

/// A rule can name thousands of nodes.
fn hash(rule: &NodeSelectorRequirement) -> String {
    names::short_hash(&json!(rule).to_string())
}
