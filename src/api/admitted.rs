//! The webhook's record on a pod: what each GPU container asked for, and what was changed.
//!
//! The agent files runs by it, and the webhook uses it to size a copy of the pod like the original.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::names::{self, Resource};

/// By container name.
pub type Record = BTreeMap<String, Admitted>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Admitted {
    /// The GpuWorkload's name.
    pub workload: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<Rewrite>,
    /// Variables that the pod did not have, with the values given to them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub added: BTreeMap<String, String>,
    /// Variables of the pod's own that were changed or dropped. Their values could be secret.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub replaced: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rewrite {
    pub from: Resource,
    pub to: Resource,
}

/// A pod's owner can edit the annotation, so what is unusable in it is left out.
pub fn record(pod: &Pod) -> Record {
    let text = pod.annotations().get(names::ADMITTED);
    let mut record: Record = text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    record.retain(|_, admitted| names::is_object_name(&admitted.workload));
    record
}

/// The decision, cut to a length that is safe to copy into other objects.
pub fn decision(pod: &Pod) -> Option<String> {
    pod.annotations().get(names::DECISION).map(|text| super::one_line(text, 600))
}
