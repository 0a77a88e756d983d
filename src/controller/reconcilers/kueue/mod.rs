//! Keeps the prices of Kueue's Workloads current, and requeues those whose pods need more.

mod overrun;
mod pricer;
mod requeuer;

use anyhow::{Context, Result};
use kube::api::{Patch, PatchParams};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

pub use self::pricer::Pricer;
pub use self::requeuer::Requeuer;
use crate::cluster::is_gone_or_changed;
use crate::cluster::kueue::WorkloadSummary;
use crate::cluster::readable::api_of;

/// Applies a JSON patch to the version that was read. Returns false if that is no longer the latest.
async fn patch(
    client: &Client,
    read: &WorkloadSummary,
    mut operations: Vec<Value>,
) -> Result<bool> {
    let version = read.resource_version();
    operations.push(json!({"op": "add", "path": "/metadata/resourceVersion", "value": version}));
    let patch = Patch::<()>::Json(serde_json::from_value(operations.into())?);
    let api = api_of::<WorkloadSummary>(client, read);
    let name = read.name_any();
    match api.patch(&name, &PatchParams::default(), &patch).await {
        Ok(_) => Ok(true),
        Err(error) if is_gone_or_changed(&error) => Ok(false),
        Err(error) => Err(error).with_context(|| {
            let namespace = read.namespace().unwrap_or_default();
            format!("cannot change the Workload {namespace}/{name}")
        }),
    }
}
