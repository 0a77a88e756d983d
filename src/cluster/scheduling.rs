//! Whether a pod's selectors, node affinity and tolerations let it onto a node.

use k8s_openapi::api::core::v1::{
    Node, NodeSelectorRequirement, NodeSelectorTerm, PodSpec, Taint, Toleration,
};
use kube::ResourceExt;

pub fn may_run_now(spec: &PodSpec, node: &Node) -> bool {
    // A cordon shows in the spec a moment before its taint does.
    let cordoned = node.spec.as_ref().and_then(|spec| spec.unschedulable) == Some(true);
    let cordon = cordoned.then(|| Taint {
        key: "node.kubernetes.io/unschedulable".into(),
        effect: "NoSchedule".into(),
        ..Taint::default()
    });
    selects(spec, node)
        && taints(node)
            .chain(&cordon)
            .all(|taint| tolerates(spec, taint))
}

/// As [`may_run_now`], once the node is ready, uncordoned and under no pressure.
pub fn may_run_later(spec: &PodSpec, node: &Node) -> bool {
    let passes = |taint: &Taint| taint.key.starts_with("node.kubernetes.io/");
    selects(spec, node) && taints(node).all(|taint| passes(taint) || tolerates(spec, taint))
}

/// Equal for pods that may use the same nodes for the same reasons.
pub fn constraints(spec: &PodSpec) -> String {
    // Maps with text for keys always serialise.
    serde_json::to_string(&(&spec.node_selector, required_terms(spec), &spec.tolerations))
        .unwrap_or_default()
}

fn taints(node: &Node) -> impl Iterator<Item = &Taint> {
    node.spec
        .iter()
        .flat_map(|spec| spec.taints.iter().flatten())
}

fn tolerates(spec: &PodSpec, taint: &Taint) -> bool {
    fn text(field: &Option<String>) -> &str {
        field.as_deref().unwrap_or_default()
    }
    let covers = |toleration: &Toleration| {
        let (key, effect) = (text(&toleration.key), text(&toleration.effect));
        (key.is_empty() || key == taint.key)
            && (effect.is_empty() || effect == taint.effect)
            && (text(&toleration.operator) == "Exists"
                || text(&toleration.value) == text(&taint.value))
    };
    taint.effect == "PreferNoSchedule" || spec.tolerations.iter().flatten().any(covers)
}

fn required_terms(spec: &PodSpec) -> Option<&[NodeSelectorTerm]> {
    let required = &spec
        .affinity
        .as_ref()?
        .node_affinity
        .as_ref()?
        .required_during_scheduling_ignored_during_execution;
    Some(&required.as_ref()?.node_selector_terms)
}

/// Absent if it selects on a node's name too.
pub fn labels_selected_on(spec: &PodSpec) -> Option<std::collections::BTreeSet<String>> {
    let terms = required_terms(spec).unwrap_or_default();
    let rules = terms
        .iter()
        .flat_map(|term| term.match_expressions.iter().flatten());
    let keys = spec
        .node_selector
        .iter()
        .flatten()
        .map(|(key, _)| key)
        .chain(rules.map(|rule| &rule.key));
    terms
        .iter()
        .all(|term| term.match_fields.iter().flatten().next().is_none())
        .then(|| keys.cloned().collect())
}

/// Names and labels a node so that the pod selects it.
pub fn satisfy(spec: &PodSpec, node: &mut Node) {
    let term = required_terms(spec)
        .and_then(<[_]>::first)
        .cloned()
        .unwrap_or_default();
    let fitting = |rule: &NodeSelectorRequirement| {
        let first = rule.values.iter().flatten().next();
        let number = first.and_then(|text| text.parse::<i64>().ok());
        let beside = number
            .into_iter()
            .flat_map(|number| [number.saturating_add(1), number.saturating_sub(1)])
            .map(|number| number.to_string());
        let mut values = first
            .cloned()
            .into_iter()
            .chain(beside)
            .chain([String::new()]);
        values.find(|value| !holds(rule, None) && holds(rule, Some(value)))
    };
    node.labels_mut().extend(
        term.match_expressions
            .iter()
            .flatten()
            .filter_map(|rule| Some((rule.key.clone(), fitting(rule)?))),
    );
    node.labels_mut()
        .extend(spec.node_selector.clone().unwrap_or_default());
    node.metadata.name = term
        .match_fields
        .iter()
        .flatten()
        .find_map(fitting)
        .or(node.metadata.name.take());
}

fn selects(spec: &PodSpec, node: &Node) -> bool {
    spec.node_selector
        .iter()
        .flatten()
        .all(|(key, value)| node.labels().get(key) == Some(value))
        && required_terms(spec).is_none_or(|terms| terms.iter().any(|term| matches(term, node)))
}

fn matches(term: &NodeSelectorTerm, node: &Node) -> bool {
    let labels = term
        .match_expressions
        .iter()
        .flatten()
        .map(|rule| holds(rule, node.labels().get(&rule.key)));
    let fields = term
        .match_fields
        .iter()
        .flatten()
        .map(|rule| holds(rule, node.metadata.name.as_ref()));
    // An empty term matches no node.
    labels.chain(fields).reduce(|a, b| a && b).unwrap_or(false)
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
        let spec = serde_json::from_value(pod).unwrap();
        let node = json!({"metadata": {"name": "a", "labels": {"zone": "x", "cards": "8"}}, "spec": node_spec});
        let node = serde_json::from_value(node).unwrap();
        (may_run_now(&spec, &node), may_run_later(&spec, &node))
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
