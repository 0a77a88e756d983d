//! Reads a container's spec, and the ConfigMaps behind it, as a program.

use k8s_openapi::api::core::v1::{Container, EnvVar, Pod};
use kube::ResourceExt;

use super::mounted::mounted_files;
use crate::api::names::{CUDA_VISIBLE_DEVICES, NVIDIA_VISIBLE_DEVICES};
use crate::cluster::config_maps::ConfigMaps;
use crate::cluster::pods;
use crate::frameworks::{Argv, MANAGED_VARIABLES, Program, SpecEnv, SpecValue};
use crate::policy;

/// Whether the webhook may set or drop this variable.
pub fn is_managed(variable: &str) -> bool {
    MANAGED_VARIABLES.contains(&variable)
        || [CUDA_VISIBLE_DEVICES, NVIDIA_VISIBLE_DEVICES].contains(&variable)
}

pub fn program(pod: &Pod, container: &Container, config_maps: &ConfigMaps) -> Program {
    let mut env = SpecEnv::new();
    for source in container.env_from.iter().flatten() {
        if let Some(reference) = &source.config_map_ref
            && let Some(config_map) = config_maps.get(&reference.name)
        {
            let prefix = source.prefix.as_deref().unwrap_or_default();
            for (name, value) in config_map.data.iter().flatten() {
                env.insert(format!("{prefix}{name}"), SpecValue::Known(value.clone()));
            }
        }
    }
    for variable in container.env.iter().flatten() {
        let value = value(pod, variable, config_maps).map_or(SpecValue::Hidden, SpecValue::from);
        env.insert(variable.name.clone(), value);
    }
    Program::new(
        container.image.clone().unwrap_or_default(),
        argv(container),
        env,
    )
    .with_scripts(&mounted_files(pod, container, config_maps))
}

/// By its own command, or through a volume that git or another container fills.
pub fn fetches_code(
    pod: &Pod,
    container: &Container,
    own: &Program,
    config_maps: &ConfigMaps,
) -> bool {
    let beside = pod.spec.iter().flat_map(|spec| &spec.containers);
    let mut others = pods::feeding_init_containers(pod, container);
    others
        .extend(beside.filter(|other| {
            other.name != container.name && pods::share_a_volume(other, container)
        }));
    let mounts = container.volume_mounts.iter().flatten();
    let mut repositories = mounts.filter_map(|mount| pods::volume(pod, mount)?.git_repo.as_ref());
    policy::fetches_code(own)
        || repositories.any(|git| {
            !git.revision
                .as_deref()
                .is_some_and(policy::is_fixed_revision)
        })
        || others
            .iter()
            .any(|other| policy::fetches_code(&program(pod, other, config_maps)))
}

fn argv(container: &Container) -> Argv {
    let words = container.command.iter().chain(&container.args).flatten();
    Argv(words.cloned().collect())
}

fn value<'a>(pod: &'a Pod, variable: &'a EnvVar, config_maps: &'a ConfigMaps) -> Option<&'a str> {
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
