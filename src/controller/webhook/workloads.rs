//! Prices a Kueue Workload as it is made or rewritten, before Kueue can admit it.

use anyhow::{Context, Result};
use serde_json::Value;

use super::server::Source;
use crate::admission::read_object;
use crate::api::kueue::Workload;
use crate::api::names;
use crate::cluster::kueue::WorkloadSummary;

pub async fn patch(
    source: &impl Source,
    namespace: &str,
    json: &Value,
    is_new: bool,
) -> Result<json_patch::Patch> {
    let mut workload: Workload = read_object(json).context("cannot read the Workload")?;
    workload.metadata.namespace = Some(namespace.into());
    // Kueue can be set to copy a Job's annotations, which its author writes.
    if let Some(annotations) = workload.metadata.annotations.as_mut().filter(|_| is_new) {
        annotations.remove(names::PRICING);
    }
    let summary = WorkloadSummary::from(&workload);
    let pricing = source.pricing(&workload, &summary).await?;
    let operations = pricing.map(|pricing| pricing.patch(&workload, &summary));
    Ok(serde_json::from_value(
        operations.unwrap_or_default().into(),
    )?)
}
