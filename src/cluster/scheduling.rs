//! Whether a pod's selectors, node affinity, tolerations and volumes let it onto a node.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    Node, NodeSelectorRequirement, NodeSelectorTerm, Pod, PodSpec, Taint, Toleration,
};
use kube::ResourceExt;

use crate::api::kueue::ResourceFlavorSpec;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeConstraints {
    pub node_selector: BTreeMap<String, String>,
    /// Absent without a required node affinity. An empty list matches no node.
    required_terms: Option<Vec<NodeSelectorTerm>>,
    tolerations: Vec<Toleration>,
    /// The node affinity of each bound volume that has one.
    pub volume_terms: Vec<Vec<NodeSelectorTerm>>,
}

impl From<&PodSpec> for NodeConstraints {
    fn from(spec: &PodSpec) -> Self {
        Self {
            node_selector: spec.node_selector.clone().unwrap_or_default(),
            required_terms: required_terms(spec),
            tolerations: spec.tolerations.clone().unwrap_or_default(),
            volume_terms: Vec::new(),
        }
    }
}

fn required_terms(spec: &PodSpec) -> Option<Vec<NodeSelectorTerm>> {
    let affinity = spec.affinity.as_ref()?.node_affinity.as_ref()?;
    let required = &affinity.required_during_scheduling_ignored_during_execution;
    Some(required.as_ref()?.node_selector_terms.clone())
}

impl NodeConstraints {
    pub fn of(pod: &Pod) -> Self {
        pod.spec.as_ref().map(Self::from).unwrap_or_default()
    }

    /// As they will be once Kueue has admitted the pod. Absent if its own selector rules the flavor out.
    pub fn with_flavor(mut self, flavor: &ResourceFlavorSpec) -> Option<Self> {
        for (key, value) in &flavor.node_labels {
            let own = self.node_selector.insert(key.clone(), value.clone());
            if own.is_some_and(|own| own != *value) {
                return None;
            }
        }
        self.tolerations.extend_from_slice(&flavor.tolerations);
        Some(self)
    }

    pub fn may_run_now(&self, node: &Node) -> bool {
        // A cordon shows in the spec a moment before its taint does.
        let is_cordoned = node.spec.as_ref().and_then(|spec| spec.unschedulable) == Some(true);
        let cordon = is_cordoned.then(|| Taint {
            key: "node.kubernetes.io/unschedulable".into(),
            effect: "NoSchedule".into(),
            ..Taint::default()
        });
        let mut taints = taints(node).chain(&cordon);
        self.selects(node) && taints.all(|taint| self.tolerates(taint))
    }

    /// As [`Self::may_run_now`], once the node is ready, uncordoned and under no pressure.
    pub fn may_run_later(&self, node: &Node) -> bool {
        let passes = |taint: &Taint| taint.key.starts_with("node.kubernetes.io/");
        self.selects(node) && taints(node).all(|taint| passes(taint) || self.tolerates(taint))
    }

    /// Equal for equal constraints, whose own types cannot be hashed.
    pub fn key(&self) -> String {
        let Self {
            node_selector,
            required_terms,
            tolerations,
            volume_terms,
        } = self;
        serde_json::json!([node_selector, required_terms, tolerations, volume_terms]).to_string()
    }

    /// Of its required node affinity, in all terms.
    pub fn rules(&self) -> impl Iterator<Item = &NodeSelectorRequirement> {
        let terms = self.required_terms.iter().flatten();
        terms.flat_map(|term| term.match_expressions.iter().flatten())
    }

    /// For a rule that was added to every term.
    pub fn remove_rule(&mut self, rule: &NodeSelectorRequirement) {
        let mut is_any_left = false;
        for term in self.required_terms.iter_mut().flatten() {
            let rules = term.match_expressions.get_or_insert_default();
            rules.retain(|other| other != rule);
            is_any_left |= !rules.is_empty() || term.match_fields.is_some();
        }
        if !is_any_left {
            self.required_terms = None;
        }
    }

    /// Names and labels a node so that the pod selects it.
    pub fn satisfy(&self, node: &mut Node) {
        if let Some(term) = self.required_terms.iter().flatten().next() {
            for rule in term.match_expressions.iter().flatten() {
                if let Some(value) = satisfying_value(rule) {
                    node.labels_mut().insert(rule.key.clone(), value);
                }
            }
            if let Some(name) = term
                .match_fields
                .iter()
                .flatten()
                .find_map(satisfying_value)
            {
                node.metadata.name = Some(name);
            }
        }
        node.labels_mut().extend(self.node_selector.clone());
    }

    fn selects(&self, node: &Node) -> bool {
        let has_label = |(key, value)| node.labels().get::<String>(key) == Some(value);
        let mut affinities = self.required_terms.iter().chain(&self.volume_terms);
        affinities.all(|terms| terms.iter().any(|term| matches(term, node)))
            && self.node_selector.iter().all(has_label)
    }

    fn tolerates(&self, taint: &Taint) -> bool {
        taint.effect == "PreferNoSchedule"
            || self
                .tolerations
                .iter()
                .any(|toleration| covers(toleration, taint))
    }
}

fn taints(node: &Node) -> impl Iterator<Item = &Taint> {
    node.spec
        .iter()
        .flat_map(|spec| spec.taints.iter().flatten())
}

fn covers(toleration: &Toleration, taint: &Taint) -> bool {
    fn text(field: &Option<String>) -> &str {
        field.as_deref().unwrap_or_default()
    }
    let key = text(&toleration.key);
    let effect = text(&toleration.effect);
    let (of_taint, own) = (text(&taint.value), text(&toleration.value));
    // Kubernetes takes no sign of plus and no leading zero.
    let number = |text: &str| text.parse::<i64>().ok().filter(|n| n.to_string() == text);
    let numbers = || number(of_taint).zip(number(own));
    let matches_value = match text(&toleration.operator) {
        "Exists" => true,
        "Lt" => numbers().is_some_and(|(of_taint, own)| of_taint < own),
        "Gt" => numbers().is_some_and(|(of_taint, own)| of_taint > own),
        _ => of_taint == own,
    };
    (key.is_empty() || key == taint.key)
        && (effect.is_empty() || effect == taint.effect)
        && matches_value
}

/// Absent if the rule holds with no value, or with none of those tried.
fn satisfying_value(rule: &NodeSelectorRequirement) -> Option<String> {
    if holds(rule, None) {
        return None;
    }
    let mut values = Vec::new();
    if let Some(first) = rule.values.iter().flatten().next() {
        values.push(first.clone());
        if let Ok(bound) = first.parse::<i64>() {
            values.push(bound.saturating_add(1).to_string());
            values.push(bound.saturating_sub(1).to_string());
        }
    }
    values.push(String::new());
    values.into_iter().find(|value| holds(rule, Some(value)))
}

fn matches(term: &NodeSelectorTerm, node: &Node) -> bool {
    let on_labels = term.match_expressions.as_deref().unwrap_or_default();
    let on_name = term.match_fields.as_deref().unwrap_or_default();
    // An empty term matches no node.
    !(on_labels.is_empty() && on_name.is_empty())
        && on_labels.iter().all(|rule| labels_satisfy(node, rule))
        && on_name
            .iter()
            .all(|rule| holds(rule, node.metadata.name.as_ref()))
}

pub fn labels_satisfy(node: &Node, rule: &NodeSelectorRequirement) -> bool {
    holds(rule, node.labels().get(&rule.key))
}

fn holds(rule: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let values = rule.values.as_deref().unwrap_or_default();
    let number = |text: Option<&String>| text.and_then(|text| text.parse::<i64>().ok());
    let numbers = number(value).zip(number(values.first()));
    match rule.operator.as_str() {
        "In" => value.is_some_and(|value| values.contains(value)),
        "NotIn" => value.is_none_or(|value| !values.contains(value)),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers.is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers.is_some_and(|(value, bound)| value < bound),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn verdicts(mut pod: Value, node_spec: Value) -> (bool, bool) {
        pod["containers"] = json!([]);
        let constraints = NodeConstraints::from(&serde_json::from_value(pod).unwrap());
        let node = json!({"metadata": {"name": "a", "labels": {"zone": "x", "cards": "8"}}, "spec": node_spec});
        let node = serde_json::from_value(node).unwrap();
        (
            constraints.may_run_now(&node),
            constraints.may_run_later(&node),
        )
    }

    #[test]
    fn lt_and_gt_compare_the_taints_number_with_the_tolerations() {
        for (value, operator, expected) in [
            ("1000", "Gt", true),
            ("950", "Gt", false),
            ("950", "Lt", false),
            ("-1", "Lt", true),
            ("01", "Lt", false),
            ("high", "Lt", false),
        ] {
            let taint = serde_json::from_value(json!({"key": "sla", "value": value})).unwrap();
            let toleration = json!({"key": "sla", "operator": operator, "value": "950"});
            let toleration = serde_json::from_value(toleration).unwrap();
            assert_eq!(covers(&toleration, &taint), expected, "{value} {operator}");
        }
    }

    #[test]
    fn terms_are_alternatives_and_rules_all_hold() {
        let rule =
            |key, operator, value| json!({"key": key, "operator": operator, "values": [value]});
        for (terms, expected) in [
            (
                json!([{"matchExpressions": [rule("zone", "In", "x"), rule("cards", "Gt", "4")]}]),
                true,
            ),
            (
                json!([{"matchExpressions": [rule("zone", "In", "x"), rule("cards", "Lt", "4")]}]),
                false,
            ),
            (
                json!([{"matchExpressions": [rule("zone", "NotIn", "x")]}, {"matchFields": [rule("metadata.name", "In", "a")]}]),
                true,
            ),
            (
                json!([{"matchExpressions": [rule("rack", "NotIn", "r")]}]),
                true,
            ),
            (json!([{}]), false),
        ] {
            let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
            assert_eq!(
                verdicts(json!({"affinity": affinity}), json!({})).0,
                expected,
                "{terms}"
            );
        }
        assert!(!verdicts(json!({"nodeSelector": {"zone": "y"}}), json!({})).0);
    }

    #[test]
    fn taints_need_tolerations_and_a_cordon_passes() {
        let tainted = json!({"taints": [{"key": "team", "value": "a", "effect": "NoSchedule"}]});
        assert_eq!(verdicts(json!({}), tainted.clone()), (false, false));
        assert_eq!(
            verdicts(
                json!({"tolerations": [{"key": "team", "value": "b"}]}),
                tainted.clone()
            ),
            (false, false)
        );
        assert_eq!(
            verdicts(
                json!({"tolerations": [{"key": "team", "value": "a"}]}),
                tainted.clone()
            ),
            (true, true)
        );
        assert_eq!(
            verdicts(json!({"tolerations": [{"operator": "Exists"}]}), tainted),
            (true, true)
        );
        assert_eq!(
            verdicts(json!({}), json!({"unschedulable": true})),
            (false, true)
        );
    }
}
