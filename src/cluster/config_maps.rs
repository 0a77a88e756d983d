//! The ConfigMaps that a pod's containers read.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{ConfigMap, Container, KeyToPath, Pod, Volume};
use kube::{Api, Client, ResourceExt};

use super::pods::{self, TooLarge};
use super::readable;
use crate::api::admitted;
use crate::api::names::is_subdomain_name;

/// By name.
pub type ConfigMaps = BTreeMap<String, ConfigMap>;

/// Every pod mounts this one, and it says nothing of the work.
const CLUSTER_CA: &str = "kube-root-ca.crt";
/// Each takes a call, and can hold a mebibyte.
const MOST_CONFIG_MAPS: usize = 64;

/// Those of [`used_by_pod`] that exist. They are read afresh, not cached: one that has just been
/// edited must not pass for the old one.
pub async fn read(client: &Client, namespace: &str, pod: &Pod) -> Result<ConfigMaps> {
    let api = Api::<ConfigMap>::namespaced(client.clone(), namespace);
    pods::check_size(pod)?;
    let mut names = used_by_pod(pod);
    TooLarge::check(names.len(), MOST_CONFIG_MAPS, "ConfigMaps")?;
    // The API server has not validated the pod yet, and these names go into a URL.
    names.retain(|name| is_subdomain_name(name));
    let read = async |name: String| {
        readable::get(&api, &name)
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

/// A container's use of a ConfigMap.
struct Reference<'a> {
    name: &'a String,
    /// Of a variable that takes one value.
    key: Option<&'a String>,
    /// The container starts without it.
    is_optional: bool,
}

impl<'a> Reference<'a> {
    fn whole(name: &'a String, optional: Option<bool>) -> Self {
        Self {
            name,
            key: None,
            is_optional: optional == Some(true),
        }
    }
}

fn in_mounts<'a>(pod: &'a Pod, container: &'a Container) -> Vec<Reference<'a>> {
    let mut found = Vec::new();
    for mount in container.volume_mounts.iter().flatten() {
        let Some(volume) = pods::volume(pod, mount) else {
            continue;
        };
        let projections = volume
            .projected
            .iter()
            .flat_map(|projected| projected.sources.iter().flatten());
        for source in projections.flat_map(|source| &source.config_map) {
            found.push(Reference::whole(&source.name, source.optional));
        }
        if let Some(source) = &volume.config_map {
            found.push(Reference::whole(&source.name, source.optional));
        }
    }
    found.retain(|reference| reference.name != CLUSTER_CA);
    found
}

/// Those of the container, and of the init containers that fill its volumes.
fn references<'a>(pod: &'a Pod, container: &'a Container) -> Vec<Reference<'a>> {
    let mut found = Vec::new();
    for container in pods::feeding_init_containers(pod, container)
        .into_iter()
        .chain([container])
    {
        found.extend(in_mounts(pod, container));
        let sources = container.env_from.iter().flatten();
        for source in sources.flat_map(|source| &source.config_map_ref) {
            found.push(Reference::whole(&source.name, source.optional));
        }
        let sources = container
            .env
            .iter()
            .flatten()
            .flat_map(|variable| &variable.value_from);
        for source in sources.flat_map(|source| &source.config_map_key_ref) {
            found.push(Reference {
                key: Some(&source.key),
                ..Reference::whole(&source.name, source.optional)
            });
        }
    }
    found
}

fn names<'a>(references: impl IntoIterator<Item = Reference<'a>>) -> BTreeSet<String> {
    references
        .into_iter()
        .map(|reference| reference.name.clone())
        .collect()
}

pub fn mounted_by(pod: &Pod, container: &Container) -> BTreeSet<String> {
    names(in_mounts(pod, container))
}

/// All that bear on the work of its GPU containers, and of those whose request was dropped.
pub fn used_by_pod(pod: &Pod) -> BTreeSet<String> {
    let records = admitted::records(pod);
    let containers = pods::containers(pod).filter(|container| {
        records.contains_key(&container.name) || !pods::container_gpus(container).is_empty()
    });
    names(containers.flat_map(|container| references(pod, container)))
}

/// Those that it waits for before it starts, since they or a key of theirs are missing.
pub fn missing(pod: &Pod, container: &Container, found: &ConfigMaps) -> BTreeSet<String> {
    let is_found = |reference: &Reference| {
        found.get(reference.name).is_some_and(|config_map| {
            reference
                .key
                .is_none_or(|key| config_map.data.iter().any(|data| data.contains_key(key)))
        })
    };
    let mut references = references(pod, container);
    references.retain(|reference| !reference.is_optional && !is_found(reference));
    names(references)
}

/// Those of which a variable takes one value.
pub fn used_by_key(pod: &Pod, container: &Container) -> BTreeSet<String> {
    let references = references(pod, container).into_iter();
    names(references.filter(|reference| reference.key.is_some()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_that_kubernetes_allows_is_read_and_no_path() {
        assert!(is_subdomain_name(&format!("{}.v2", "a".repeat(200))));
        for name in ["", "..", "a/b", "a?b", &"a".repeat(254)] {
            assert!(!is_subdomain_name(name), "{name}");
        }
    }
}
