//! Reads a container's spec, and the ConfigMaps behind it, as a program.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{ConfigMap, Container, EnvVar, Pod, Volume};
use kube::ResourceExt;

use super::mounted;
use crate::api::names::{CUDA_VISIBLE_DEVICES, NVIDIA_VISIBLE_DEVICES, is_object_name};
use crate::frameworks::{Argv, Env, MANAGED_VARIABLES, Program};

/// Every pod mounts this one, and it says nothing of the work.
const CLUSTER_CA: &str = "kube-root-ca.crt";

/// Whether the webhook may set or drop this variable.
pub fn is_managed(variable: &str) -> bool {
    MANAGED_VARIABLES.contains(&variable)
        || [CUDA_VISIBLE_DEVICES, NVIDIA_VISIBLE_DEVICES].contains(&variable)
}

pub fn mounted_config_maps(pod: &Pod, container: &Container) -> BTreeSet<String> {
    let is_mounted = |volume: &&Volume| {
        container
            .volume_mounts
            .iter()
            .flatten()
            .any(|mount| mount.name == volume.name)
    };
    let volumes = pod
        .spec
        .iter()
        .flat_map(|spec| spec.volumes.iter().flatten())
        .filter(is_mounted);
    let names = volumes.flat_map(mounted::sources).map(|(name, _)| name);
    names.filter(|name| *name != CLUSTER_CA).cloned().collect()
}

pub fn config_map_names(pod: &Pod, container: &Container) -> BTreeSet<String> {
    let whole = container
        .env_from
        .iter()
        .flatten()
        .filter_map(|source| Some(&source.config_map_ref.as_ref()?.name));
    let keyed = container.env.iter().flatten().filter_map(|variable| {
        Some(
            &variable
                .value_from
                .as_ref()?
                .config_map_key_ref
                .as_ref()?
                .name,
        )
    });
    let mut names = mounted_config_maps(pod, container);
    names.extend(whole.chain(keyed).cloned());
    // The API server has not validated the pod yet, and these names go into a URL.
    names.retain(|name| !name.is_empty() && name.split('.').all(is_object_name));
    names
}

pub fn program(
    pod: &Pod,
    container: &Container,
    config_maps: &BTreeMap<String, ConfigMap>,
) -> Program {
    let mut env = Env::new();
    for source in container.env_from.iter().flatten() {
        let data = source
            .config_map_ref
            .as_ref()
            .and_then(|reference| config_maps.get(&reference.name)?.data.as_ref());
        let prefix = source.prefix.as_deref().unwrap_or_default();
        env.extend(
            data.into_iter()
                .flatten()
                .map(|(name, value)| (format!("{prefix}{name}"), value.clone())),
        );
    }
    for variable in container.env.iter().flatten() {
        env.insert(
            variable.name.clone(),
            value(pod, variable, config_maps)
                .unwrap_or(Program::HIDDEN)
                .to_owned(),
        );
    }
    Program::new(
        container.image.clone().unwrap_or_default(),
        argv(container),
        env,
    )
}

fn argv(container: &Container) -> Argv {
    let words = container.command.iter().chain(&container.args).flatten();
    Argv(words.cloned().collect())
}

fn value<'a>(
    pod: &'a Pod,
    variable: &'a EnvVar,
    config_maps: &'a BTreeMap<String, ConfigMap>,
) -> Option<&'a str> {
    let Some(source) = &variable.value_from else {
        return Some(variable.value.as_deref().unwrap_or_default());
    };
    let found = match &source.config_map_key_ref {
        Some(reference) => config_maps
            .get(&reference.name)?
            .data
            .as_ref()?
            .get(&reference.key),
        None => match source
            .field_ref
            .as_ref()?
            .field_path
            .strip_suffix("']")?
            .split_once("['")?
        {
            ("metadata.annotations", key) => pod.annotations().get(key),
            ("metadata.labels", key) => pod.labels().get(key),
            _ => None,
        },
    };
    found.map(String::as_str)
}
