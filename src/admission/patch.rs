//! Applies a decision to a pod's own JSON, so that fields unknown to migfit stay as they came.

use serde_json::{Map, Value, json};

use super::affinity::Affinity;
use super::annotations::OUTPUTS;
use super::changes::ContainerDecision;
use super::decide::Decision;
use super::jax_cache;
use crate::api::admitted::AdmissionRecords;
use crate::api::names::{self, Mode};
use crate::device::Resource;

pub fn apply(pod: &mut Value, decision: &Decision) {
    // A copy of a pod carries its original's results.
    if let Some(annotations) = pod
        .pointer_mut("/metadata/annotations")
        .and_then(Value::as_object_mut)
    {
        let rewritten = |key: &str| {
            !decision.containers.is_empty() && [names::DECISION, names::ADMITTED].contains(&key)
        };
        annotations.retain(|key, _| rewritten(key) || !OUTPUTS.contains(&key.as_str()));
    }
    if let Some(spec) = pod.get_mut("spec").filter(|spec| spec.is_object()) {
        let gate = json!({"name": names::REQUEUE_GATE});
        let new = decision.is_gated.then(|| gate.clone());
        replace_item(spec, "schedulingGates", |other| *other == gate, new);
    }
    if decision.containers.is_empty() {
        return;
    }
    let record: AdmissionRecords = decision
        .containers
        .iter()
        .map(|c| (c.name.clone(), c.admitted.clone()))
        .collect();
    let annotations = at(pod, &["metadata", "annotations"]);
    *at(annotations, &[names::DECISION]) = decision.sentence().into();
    *at(annotations, &[names::ADMITTED]) = json!(record).to_string().into();

    for list in ["/spec/initContainers", "/spec/containers"] {
        for container in pod
            .pointer_mut(list)
            .and_then(Value::as_array_mut)
            .into_iter()
            .flatten()
        {
            if let Some(decided) = decision
                .containers
                .iter()
                .find(|decided| container["name"] == decided.name)
            {
                change_container(container, decided, decision.mode);
            }
        }
    }
    if decision.mode == Mode::Enforce {
        let mut caches = decision
            .containers
            .iter()
            .filter_map(|decided| decided.cache.as_ref());
        let volume = caches.find(|cache| cache.mount.name == jax_cache::VOLUME).map(
            |cache| json!({"name": jax_cache::VOLUME, "persistentVolumeClaim": {"claimName": cache.claim}}),
        );
        replace_item(
            at(pod, &["spec"]),
            "volumes",
            |volume| volume["name"] == jax_cache::VOLUME,
            volume,
        );
    }
    let Affinity { earlier, rule, .. } = &decision.affinity;
    if earlier != rule {
        if let Some(earlier) = earlier {
            stop_requiring(pod, &json!(earlier));
        }
        if let Some(rule) = rule {
            require(pod, json!(rule));
        }
    }
}

/// The value at a path, with objects made along the way.
fn at<'a>(value: &'a mut Value, path: &[&str]) -> &'a mut Value {
    path.iter().fold(value, |value, key| {
        if !value.is_object() {
            *value = Map::new().into();
        }
        &mut value[*key]
    })
}

/// Changes the array at a path, which is made if it is missing.
fn edit_array(value: &mut Value, path: &[&str], edit: impl FnOnce(&mut Vec<Value>)) {
    let place = at(value, path);
    let mut items = if let Value::Array(items) = place.take() {
        items
    } else {
        Vec::new()
    };
    edit(&mut items);
    *place = items.into();
}

/// Puts `new` in the place of the item that is migfit's, or at the end.
fn replace_item(
    object: &mut Value,
    key: &str,
    is_ours: impl Fn(&Value) -> bool,
    new: Option<Value>,
) {
    let place = object
        .get(key)
        .and_then(Value::as_array)
        .and_then(|items| items.iter().position(is_ours));
    match (place, new) {
        (Some(index), Some(new)) => object[key][index] = new,
        (Some(index), None) => edit_array(object, &[key], |items| _ = items.remove(index)),
        (None, Some(new)) => edit_array(object, &[key], |items| items.push(new)),
        (None, None) => {}
    }
}

fn change_container(container: &mut Value, decided: &ContainerDecision, mode: Mode) {
    for resource in &decided.zeroed {
        set_count(container, resource, "0");
    }
    // Outside enforce mode this only gives back a request that was dropped.
    change_request(container, decided.given.as_ref());
    if mode == Mode::Enforce {
        let mount = decided.cache.as_ref().map(|cache| json!(cache.mount));
        replace_item(
            container,
            "volumeMounts",
            |mount| mount["mountPath"] == jax_cache::FOLDER,
            mount,
        );
    }
    if !(decided.set.is_empty() && decided.unset.is_empty()) {
        edit_array(container, &["env"], |env| {
            env.retain(|variable| !decided.unset.iter().any(|name| variable["name"] == *name));
            for (name, value) in &decided.set {
                set_variable(env, name, value);
            }
        });
    }
    if decided.needs_termination_message {
        // The end of a failed container's log is the only sign that its device was too small, or was not used.
        *at(container, &["terminationMessagePolicy"]) = "FallbackToLogsOnError".into();
    }
}

fn set_count(container: &mut Value, resource: &Resource, count: &str) {
    for list in ["limits", "requests"] {
        *at(container, &["resources", list, &resource.to_string()]) = count.into();
    }
}

/// Only a request for exactly one device is ever renamed, dropped or given back.
fn change_request(container: &mut Value, given: Option<&Resource>) {
    let Ok(typed) = serde_json::from_value(container.clone()) else {
        return;
    };
    let asked: Vec<_> = crate::cluster::pods::container_gpus(&typed)
        .into_iter()
        .collect();
    if asked.is_empty()
        && let Some(given) = given
    {
        set_count(container, given, "1");
    }
    let [(asked, 1)] = &asked[..] else { return };
    for list in ["/resources/limits", "/resources/requests"]
        .into_iter()
        .filter(|_| Some(asked) != given)
    {
        if let Some(list) = container.pointer_mut(list).and_then(Value::as_object_mut)
            && let Some(count) = list.shift_remove(&asked.to_string())
        {
            list.extend(given.map(|given| (given.to_string(), count)));
        }
    }
}

/// In the place of its first definition, since later variables can refer to it.
fn set_variable(env: &mut Vec<Value>, name: &str, value: &str) {
    let mut seen = false;
    env.retain(|variable| variable["name"] != name || !std::mem::replace(&mut seen, true));
    match env
        .iter_mut()
        .find(|variable| variable["name"] == name)
        .and_then(Value::as_object_mut)
    {
        Some(variable) => {
            variable.shift_remove("valueFrom");
            if variable
                .get("value")
                .and_then(Value::as_str)
                .unwrap_or_default()
                != value
            {
                variable.insert("value".into(), value.into());
            }
        }
        None => env.push(json!({"name": name, "value": value})),
    }
}

const REQUIRED_TERMS: [&str; 5] = [
    "spec",
    "affinity",
    "nodeAffinity",
    "requiredDuringSchedulingIgnoredDuringExecution",
    "nodeSelectorTerms",
];

fn stop_requiring(pod: &mut Value, rule: &Value) {
    let mut is_any_left = false;
    edit_array(pod, &REQUIRED_TERMS, |terms| {
        for term in terms {
            is_any_left |= !term["matchFields"].is_null();
            edit_array(term, &["matchExpressions"], |rules| {
                rules.retain(|other| other != rule);
                is_any_left |= !rules.is_empty();
            });
        }
    });
    // An empty term would match no node.
    if !is_any_left && let Some(affinity) = at(pod, &REQUIRED_TERMS[..3]).as_object_mut() {
        affinity.shift_remove(REQUIRED_TERMS[3]);
    }
}

/// Terms are alternatives, so the rule joins each of them.
fn require(pod: &mut Value, rule: Value) {
    edit_array(pod, &REQUIRED_TERMS, |terms| {
        if terms.is_empty() {
            terms.push(json!({}));
        }
        for term in terms {
            edit_array(term, &["matchExpressions"], |rules| {
                if !rules.contains(&rule) {
                    rules.push(rule.clone());
                }
            });
        }
    });
}
