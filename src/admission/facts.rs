//! What a decision needs to know of the cluster.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, PersistentVolumeClaim, Pod, ResourceQuota};
use kube::{Api, Client, ResourceExt};

use super::program::config_map_names;
use crate::api::names;
use crate::cluster::fleet::Fleet;
use crate::cluster::history::{History, Origin};
use crate::cluster::owner::Owner;
use crate::cluster::pods;

#[derive(Clone, Copy)]
pub struct Lookup<'a> {
    pub workload: &'a str,
    pub origin: &'a Origin,
    pub size: Option<f64>,
}

/// Finds a history in the pod's namespace.
pub type Histories = Box<dyn Fn(Lookup) -> History + Send + Sync>;

pub struct Facts {
    pub namespace: Arc<Namespace>,
    pub fleet: Arc<Fleet>,
    pub quotas: Vec<Arc<ResourceQuota>>,
    /// Those that the pod's GPU containers read, and that exist.
    pub config_maps: BTreeMap<String, ConfigMap>,
    pub jax_cache: Option<PersistentVolumeClaim>,
    pub owner: Owner,
    pub histories: Histories,
}

/// Read afresh, not cached: one that has just been edited must not pass for the old one.
pub async fn read_config_maps(
    client: &Client,
    namespace: &str,
    pod: &Pod,
) -> Result<BTreeMap<String, ConfigMap>> {
    let api = Api::<ConfigMap>::namespaced(client.clone(), namespace);
    let names: std::collections::BTreeSet<_> = pods::gpu_containers(pod)
        .flat_map(|container| config_map_names(pod, container))
        .collect();
    let read = async |name: String| {
        api.get_opt(&name)
            .await
            .with_context(|| format!("cannot read ConfigMap {name:?}"))
    };
    let found = futures::future::try_join_all(names.into_iter().map(read)).await?;
    Ok(found
        .into_iter()
        .flatten()
        .map(|config_map| (config_map.name_any(), config_map))
        .collect())
}

/// The claim that the namespace names for JAX's compilation cache.
pub async fn read_jax_cache(
    client: &Client,
    namespace: &Namespace,
) -> Result<Option<PersistentVolumeClaim>> {
    let name = namespace
        .annotations()
        .get(names::JAX_CACHE)
        .map(|name| name.trim());
    let Some(name) = name.filter(|name| name.split('.').all(names::is_object_name)) else {
        return Ok(None);
    };
    let api = Api::namespaced(client.clone(), &namespace.name_any());
    api.get_opt(name)
        .await
        .with_context(|| format!("cannot read the claim {name:?}"))
}
