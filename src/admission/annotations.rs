//! Reads the labels and annotations by which people steer migfit.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::ResourceExt;
use strum::VariantNames;

use crate::api::names::{self, Mode};
use crate::cluster::pods;
use crate::frameworks::Framework;
use crate::sizing::parse_size;
use crate::text::one_line;
use crate::units::Mib;

const INPUTS: [&str; 6] = [
    names::WORKLOAD,
    names::SIZE,
    names::MEMORY,
    names::MIN_COMPUTE,
    names::FRAMEWORK,
    names::PROBE,
];
const OF_NAMESPACES: [&str; 5] = [
    names::SHRINK_SERVERS,
    names::POLICY,
    names::MAX_SLOWDOWN,
    names::DEFAULT_MEMORY,
    names::JAX_CACHE,
];
pub const OUTPUTS: [&str; 5] = [
    names::DECISION,
    names::SLICE,
    names::PEAK,
    names::ADMITTED,
    names::REPLACING,
];

#[derive(Debug, thiserror::Error)]
pub enum BadInput {
    #[error("{place} {key} is {value:?}, not {expected}")]
    Value {
        place: &'static str,
        key: String,
        value: String,
        expected: String,
    },
    #[error("the annotation {key} is unknown; migfit reads {}", INPUTS.join(", "))]
    UnknownKey { key: String },
    #[error("the annotation {key} belongs on the namespace")]
    NamespacesKey { key: String },
    #[error("the annotation {key} names no container that asks for a GPU")]
    UnknownContainer { key: String },
}

#[derive(Clone, Debug, Default)]
pub struct Annotations {
    pub workload: Option<String>,
    /// Whether `workload` was given for this container alone.
    pub workload_is_own: bool,
    pub size: Option<f64>,
    pub memory: Option<Mib>,
    pub min_compute: Option<u32>,
    pub framework: Option<Framework>,
    pub probe: Option<bool>,
}

const MEMORY_FORM: &str = "an amount of memory such as 8Gi";

fn read<T>(
    place: &'static str,
    map: &BTreeMap<String, String>,
    key: &str,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>, BadInput> {
    let bad = |value: &str| BadInput::Value {
        place,
        key: key.into(),
        value: one_line(value, 40),
        expected: expected.into(),
    };
    map.get(key)
        .map(|value| parse(value.trim()).ok_or_else(|| bad(value)))
        .transpose()
}

/// The namespace's mode, lowered by the pod's.
pub fn mode(namespace: &Namespace, pod: &Pod) -> Result<Mode, BadInput> {
    let of = |place, labels| {
        read(
            place,
            labels,
            names::MODE_LABEL,
            "off, observe, measure or enforce",
            Mode::from_label,
        )
    };
    let allowed = of("the namespace's label", namespace.labels())?.unwrap_or(Mode::Off);
    Ok(of("the pod's label", pod.labels())?.map_or(allowed, |own| own.min(allowed)))
}

pub fn default_memory(namespace: &Namespace) -> Result<Option<Mib>, BadInput> {
    read(
        "the namespace's annotation",
        namespace.annotations(),
        names::DEFAULT_MEMORY,
        MEMORY_FORM,
        |text| Mib::from_user(text).ok(),
    )
}

/// A misspelt key may be a declared need, so it is not passed over.
pub fn check_keys(pod: &Pod) -> Result<(), BadInput> {
    let has_gpu = |name: &str| pods::gpu_containers(pod).any(|container| container.name == name);
    for key in pod
        .annotations()
        .keys()
        .filter(|key| key.starts_with(names::PREFIX))
    {
        if INPUTS.contains(&key.as_str()) || OUTPUTS.contains(&key.as_str()) {
            continue;
        }
        if OF_NAMESPACES.contains(&key.as_str()) {
            return Err(BadInput::NamespacesKey { key: key.clone() });
        }
        match INPUTS
            .iter()
            .find_map(|input| key.strip_prefix(input)?.strip_prefix('.'))
        {
            Some(container) if has_gpu(container) => {}
            Some(_) => {
                return Err(BadInput::UnknownContainer {
                    key: one_line(key, 80),
                });
            }
            None => {
                return Err(BadInput::UnknownKey {
                    key: one_line(key, 80),
                });
            }
        }
    }
    Ok(())
}

pub fn of_container(pod: &Pod, container: &str) -> Result<Annotations, BadInput> {
    let place = "the annotation";
    let all = pod.annotations();
    let key = |name: &str| {
        Some(format!("{name}.{container}"))
            .filter(|own| all.contains_key(own))
            .unwrap_or(name.to_owned())
    };
    let frameworks = format!("one of {}", Framework::VARIANTS.join(", "));
    Ok(Annotations {
        workload: read(place, all, &key(names::WORKLOAD), "a name", |text| {
            (!text.is_empty()).then(|| text.to_owned())
        })?,
        workload_is_own: key(names::WORKLOAD) != names::WORKLOAD,
        size: read(
            place,
            all,
            &key(names::SIZE),
            "a positive number",
            parse_size,
        )?,
        memory: read(place, all, &key(names::MEMORY), MEMORY_FORM, |text| {
            Mib::from_user(text).ok()
        })?,
        min_compute: read(
            place,
            all,
            &key(names::MIN_COMPUTE),
            "a whole number from 1 to 7",
            |text| text.parse().ok().filter(|slices| (1..=7).contains(slices)),
        )?,
        framework: read(place, all, &key(names::FRAMEWORK), &frameworks, |text| {
            text.parse().ok()
        })?,
        probe: read(place, all, &key(names::PROBE), "true or false", |text| {
            text.parse().ok()
        })?,
    })
}
