//! Finds out whether the API server reaches the webhook, since it admits pods unchanged if not.
//!
//! The check is a dry run of a GpuWorkload, which needs no right to create pods.

use anyhow::{Context, Result};
use kube::api::PostParams;
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use crate::api::gpu_workload::GpuWorkload;
use crate::api::names;

/// The chart's webhook configuration matches on this.
const NAME_PREFIX: &str = "migfit-webhook-check-";

pub async fn webhook_answers(client: &Client, namespace: &str) -> Result<bool> {
    let mut workload = GpuWorkload::new("", Default::default());
    workload.metadata.name = None;
    workload.metadata.generate_name = Some(NAME_PREFIX.into());
    let dry_run = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    let answered = Api::namespaced(client.clone(), namespace)
        .create(&dry_run, &workload)
        .await
        .with_context(|| format!("cannot check the webhook in {namespace}"))?;
    Ok(answered.annotations().contains_key(names::DECISION))
}

/// Absent unless the object is such a check.
pub(super) fn answer(object: &Value) -> Option<json_patch::Patch> {
    if object["kind"] != "GpuWorkload" {
        return None;
    }
    let annotations = json!({names::DECISION: "The webhook answers."});
    let add = json!([{"op": "add", "path": "/metadata/annotations", "value": annotations}]);
    serde_json::from_value(add).ok()
}
