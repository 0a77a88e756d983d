//! What a decision needs to know of the cluster.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Node, Pod, ResourceQuota};
use kube::{Api, Client, ResourceExt};

use super::program::config_map_names;
use crate::api::gpu_node::GpuNode;
use crate::api::gpu_workload::History;
use crate::api::pods;

/// Finds the history of a workload in the pod's namespace, for a pod of the given size.
pub type Histories = Box<dyn Fn(&str, Option<f64>) -> History + Send + Sync>;

pub struct Facts {
    pub namespace: Arc<Namespace>,
    pub nodes: Vec<(Arc<Node>, Arc<GpuNode>)>,
    pub quotas: Vec<Arc<ResourceQuota>>,
    /// Those that the pod's GPU containers read, and that exist.
    pub config_maps: BTreeMap<String, ConfigMap>,
    /// The `activeDeadlineSeconds` of the pod's Job.
    pub job_deadline_seconds: Option<i64>,
    pub histories: Histories,
}

/// Read afresh, not cached: one that has just been edited must not pass for the old one.
pub async fn read_config_maps(
    client: &Client,
    namespace: &str,
    pod: &Pod,
) -> Result<BTreeMap<String, ConfigMap>> {
    let api = Api::<ConfigMap>::namespaced(client.clone(), namespace);
    let names: std::collections::BTreeSet<_> =
        pods::gpu_containers(pod).flat_map(|container| config_map_names(pod, container)).collect();
    let read = async |name: String| {
        api.get_opt(&name).await.with_context(|| format!("cannot read ConfigMap {name:?}"))
    };
    let found = futures::future::try_join_all(names.into_iter().map(read)).await?;
    Ok(found.into_iter().flatten().map(|config_map| (config_map.name_any(), config_map)).collect())
}

pub fn job_name(pod: &Pod) -> Option<&str> {
    let mut owners = pod.owner_references().iter();
    owners
        .find(|owner| owner.kind == "Job" && owner.api_version == "batch/v1")
        .map(|owner| owner.name.as_str())
}

pub fn deadline_of(job: &Job) -> Option<i64> {
    job.spec.as_ref()?.active_deadline_seconds
}
