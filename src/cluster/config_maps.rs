//! The ConfigMaps that a pod's containers read.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{ConfigMap, Container, KeyToPath, Pod, Volume};
use kube::{Api, Client, ResourceExt};

use super::pods;
use crate::api::names::is_object_name;

/// By name.
pub type ConfigMaps = BTreeMap<String, ConfigMap>;

/// Every pod mounts this one, and it says nothing of the work.
const CLUSTER_CA: &str = "kube-root-ca.crt";

/// Those of its GPU containers that exist. They are read afresh, not cached: one that has just been
/// edited must not pass for the old one.
pub async fn read(client: &Client, namespace: &str, pod: &Pod) -> Result<ConfigMaps> {
    let api = Api::<ConfigMap>::namespaced(client.clone(), namespace);
    let names: BTreeSet<_> = pods::gpu_containers(pod)
        .flat_map(|container| used_by(pod, container))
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

/// Each ConfigMap in the volume, with the keys that it is limited to.
pub fn in_volume(volume: &Volume) -> Vec<(&String, &[KeyToPath])> {
    let mut found = Vec::new();
    for source in volume
        .projected
        .iter()
        .flat_map(|projected| projected.sources.iter().flatten())
    {
        if let Some(source) = &source.config_map {
            found.push((&source.name, source.items.as_deref().unwrap_or_default()));
        }
    }
    if let Some(source) = &volume.config_map {
        found.push((&source.name, source.items.as_deref().unwrap_or_default()));
    }
    found
}

pub fn mounted_by(pod: &Pod, container: &Container) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for volume in pod
        .spec
        .iter()
        .flat_map(|spec| spec.volumes.iter().flatten())
    {
        if container
            .volume_mounts
            .iter()
            .flatten()
            .any(|mount| mount.name == volume.name)
        {
            names.extend(in_volume(volume).into_iter().map(|(name, _)| name.clone()));
        }
    }
    names.remove(CLUSTER_CA);
    names
}

fn used_by(pod: &Pod, container: &Container) -> BTreeSet<String> {
    let mut names = mounted_by(pod, container);
    for source in container.env_from.iter().flatten() {
        if let Some(reference) = &source.config_map_ref {
            names.insert(reference.name.clone());
        }
    }
    for variable in container.env.iter().flatten() {
        if let Some(source) = &variable.value_from
            && let Some(reference) = &source.config_map_key_ref
        {
            names.insert(reference.name.clone());
        }
    }
    // The API server has not validated the pod yet, and these names go into a URL.
    names.retain(|name| name.split('.').all(is_object_name));
    names
}
