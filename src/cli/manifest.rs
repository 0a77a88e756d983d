//! Reads manifests, and finds the pod in each kind of workload.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use crate::cluster::owner::{COMPLETION_INDEX, Owner, REPLACING_KINDS};
use crate::text::{decode_unicode, one_line};

/// API group, kind, and where the pod's template lies.
const KINDS: [(&str, &str, &str); 9] = [
    ("", "Pod", ""),
    ("batch", "Job", "/spec/template"),
    ("batch", "CronJob", "/spec/jobTemplate/spec/template"),
    ("apps", "Deployment", "/spec/template"),
    ("apps", "StatefulSet", "/spec/template"),
    ("apps", "DaemonSet", "/spec/template"),
    ("apps", "ReplicaSet", "/spec/template"),
    ("", "ReplicationController", "/spec/template"),
    ("", "PodTemplate", "/template"),
];

pub fn kinds() -> String {
    let [others @ .., last] = KINDS.map(|(_, kind, _)| kind);
    format!("{} or {last}", others.join(", "))
}

pub fn read(path: &Path) -> Result<Vec<Value>> {
    parse(&super::read_input(path)?)
}

fn parse(bytes: &[u8]) -> Result<Vec<Value>> {
    let text = decode_unicode(bytes)?;
    // As kubectl does, since several JSON objects in a row are no YAML.
    let as_json: Result<Vec<Value>, _> = serde_json::Deserializer::from_str(&text)
        .into_iter()
        .collect();
    let documents = as_json.or_else(|_| parse_yaml(&text))?;
    let mut objects = Vec::new();
    for document in documents {
        flatten(document, &mut objects)?;
    }
    Ok(objects)
}

fn parse_yaml(text: &str) -> Result<Vec<Value>> {
    // The limits grow with the file, so they stop only aliases that multiply it, and deep nesting.
    let usual = serde_saphyr::Budget::default();
    let budget = serde_saphyr::budget! {
        max_documents: usize::MAX,
        max_events: usual.max_events + 2 * text.len(),
        max_nodes: usual.max_nodes + text.len(),
        max_total_scalar_bytes: usual.max_total_scalar_bytes + text.len(),
        max_anchors: text.len(),
        max_aliases: usual.max_aliases + text.len(),
        max_merge_keys: usual.max_merge_keys + text.len(),
        enforce_alias_anchor_ratio: false,
    };
    // `defaultMode: 0644` is octal to Kubernetes. A snippet of the file could show a secret.
    let options =
        serde_saphyr::options! { budget: budget, legacy_octal_numbers: true, with_snippet: false };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        if is_over_a_limit(&error) {
            anyhow!("it is nested too deeply, or its aliases make it too large: {error}")
        } else {
            anyhow!("it is neither YAML nor JSON: {error}")
        }
    })
}

fn is_over_a_limit(error: &serde_saphyr::Error) -> bool {
    use serde_saphyr::Error;
    match error {
        Error::AliasError { error, .. } => is_over_a_limit(error),
        Error::Budget { .. } | Error::AliasReplayLimitExceeded { .. } => true,
        _ => false,
    }
}

fn flatten(mut document: Value, objects: &mut Vec<Value>) -> Result<()> {
    match document["kind"].as_str() {
        None if document.is_null() => {}
        None => bail!(
            "object {} has no kind, so it is no Kubernetes object",
            objects.len() + 1
        ),
        Some(kind) if kind.ends_with("List") && document["items"].is_array() => {
            for item in document["items"]
                .as_array_mut()
                .map(std::mem::take)
                .unwrap_or_default()
            {
                flatten(item, objects)?;
            }
        }
        Some(_) => objects.push(document),
    }
    Ok(())
}

pub fn title(object: &Value) -> String {
    let metadata = &object["metadata"];
    let name = metadata["name"]
        .as_str()
        .or(metadata["generateName"].as_str())
        .unwrap_or("(no name)");
    let namespace = metadata["namespace"]
        .as_str()
        .map(|namespace| format!("{namespace}/"))
        .unwrap_or_default();
    one_line(
        &format!(
            "{} {namespace}{name}",
            object["kind"].as_str().unwrap_or_default()
        ),
        200,
    )
}

/// A pod as an object's controller would make it.
pub struct WorkloadPod {
    pub pod: Value,
    pub namespace: Option<String>,
    job: Option<Job>,
    is_replicated: bool,
    is_replaced: bool,
    pointer: &'static str,
    is_indexed: bool,
}

/// Without the pod, whose errors could quote a secret.
fn job_settings(object: &Value, spec: &Value) -> Result<Job> {
    let mut job = json!({"metadata": {"labels": object["metadata"]["labels"]}, "spec": spec});
    json_patch::merge(&mut job, &json!({"spec": {"template": null}}));
    serde_path_to_error::deserialize(job).map_err(|error| anyhow!("{error}"))
}

impl WorkloadPod {
    pub fn of(object: &Value) -> Result<Option<Self>> {
        let group = object["apiVersion"]
            .as_str()
            .map(|version| version.split_once('/').map_or("", |(group, _)| group));
        let is_it = |(known, kind, _): &&(&str, &str, &str)| {
            object["kind"] == *kind && group.is_none_or(|group| group == *known)
        };
        let Some((known_group, _, pointer)) = KINDS.iter().find(is_it) else {
            return Ok(None);
        };
        let has_containers = |pod: &&Value| pod["spec"]["containers"].get(0).is_some();
        let pod = object.pointer(pointer).filter(has_containers);
        let mut pod = pod
            .with_context(|| {
                format!(
                    "it has no {}",
                    format!("{pointer}/spec/containers")[1..].replace('/', ".")
                )
            })?
            .clone();

        let job = pointer
            .strip_suffix("/template")
            .filter(|_| *known_group == "batch")
            .and_then(|spec| object.pointer(spec));
        let is_indexed = job.is_some_and(|job| job["completionMode"] == "Indexed");
        if is_indexed {
            json_patch::merge(
                &mut pod,
                &json!({"metadata": {"annotations": {COMPLETION_INDEX: "0"}}}),
            );
        }
        Ok(Some(Self {
            pod,
            namespace: object["metadata"]["namespace"].as_str().map(String::from),
            job: job.map(|spec| job_settings(object, spec)).transpose()?,
            is_replicated: ["Deployment", "ReplicaSet"]
                .iter()
                .any(|kind| object["kind"] == *kind),
            is_replaced: REPLACING_KINDS.iter().any(|kind| object["kind"] == *kind),
            pointer,
            is_indexed,
        }))
    }

    pub fn owner(&self, pod: &Pod) -> Owner {
        let owner = Owner::of(pod, self.job.as_ref(), jiff::Timestamp::now());
        Owner {
            will_retry: owner.will_retry || self.is_replicated,
            will_replace: owner.will_replace || self.is_replicated || self.is_replaced,
            ..owner
        }
    }

    pub fn write_back(&self, mut pod: Value, object: &mut Value) {
        if self.is_indexed {
            json_patch::merge(
                &mut pod,
                &json!({"metadata": {"annotations": {COMPLETION_INDEX: null}}}),
            );
        }
        if let Some(place) = object.pointer_mut(self.pointer) {
            *place = pod;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_may_hold_any_number_of_documents_and_values() {
        let document = format!("---\nkind: Job\nargs: [{}]\n", "a,".repeat(130));
        assert_eq!(parse(document.repeat(2000).as_bytes()).unwrap().len(), 2000);
    }

    #[test]
    fn aliases_that_multiply_are_refused_as_that() {
        let mut text = "kind: Job\na0: &a0 [x]\n".to_owned();
        for level in 1..12 {
            let aliases = format!("*a{},", level - 1).repeat(9);
            text += &format!("a{level}: &a{level} [{aliases}]\n");
        }
        let error = parse(text.as_bytes()).unwrap_err().to_string();
        assert!(error.contains("its aliases make it too large"), "{error}");
    }
}
