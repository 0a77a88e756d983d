//! What a framework is told about a container, and what it answers.

use std::collections::BTreeMap;

use super::{DetectedFramework, Program};
use crate::sizing::{CONTEXT_RESERVE, Probed};
use crate::units::Mib;

/// What earlier runs showed of a program, apart from its need.
#[derive(Clone, Debug, Default)]
pub struct Learned {
    pub seen: DetectedFramework,
    /// A JAX fraction that was in force though migfit had not set it, so a script may be setting it.
    pub own_fraction: Option<f64>,
    /// It had unified memory, though migfit had not turned that on.
    pub spills: bool,
    /// A run that was given a JAX fraction never reached the GPU.
    pub fell_back: bool,
    /// The image's own, which may be empty.
    pub python_path: Option<String>,
    /// The latest report from the probe, if it was of JAX's pool.
    pub jax_pool: Option<Probed>,
    /// Whether the probe reported on the latest successful run.
    pub probe_reports: bool,
}

#[derive(Clone, Copy)]
pub struct LaunchContext<'a> {
    pub program: &'a Program,
    pub learned: &'a Learned,
    pub size: Option<f64>,
    pub gpus: u32,
    pub host_memory_limit: Option<Mib>,
    /// The largest device that it may use.
    pub largest: Option<Mib>,
    /// Absent where migfit leaves the device to the pod.
    pub device: Option<AssignedDevice>,
    /// Whether earlier runs have shown a peak for this size.
    pub is_measured: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct AssignedDevice {
    pub memory: Mib,
    pub is_slice: bool,
    /// It may be a V100 or a T4.
    pub is_capability_7: bool,
    /// Taking the whole pool at once would neither hide the need nor harm a neighbour.
    pub may_preallocate: bool,
    /// A need above the device's memory.
    pub spill_for: Option<Mib>,
}

impl AssignedDevice {
    /// Two decimals, rounded down.
    pub(super) fn share_without(self, reserve: Mib) -> String {
        format!(
            "0.{:02}",
            (self.memory.less(reserve).0.saturating_mul(100) / self.memory.0.max(1)).clamp(1, 99)
        )
    }

    pub(super) fn pool_share(self) -> String {
        self.share_without(CONTEXT_RESERVE)
    }
}

#[derive(Debug, Default)]
pub struct EnvSettings {
    pub set: Vec<(&'static str, String)>,
    /// For each variable in `set` that extends the pod's own value, what stands before that.
    pub prefixes: BTreeMap<String, String>,
    pub warnings: Vec<String>,
}

impl EnvSettings {
    pub fn set(&mut self, name: &'static str, value: impl Into<String>) {
        self.set.retain(|(other, _)| *other != name);
        self.set.push((name, value.into()));
    }

    pub fn extend(&mut self, name: &'static str, first: &str, separator: char, rest: &str) {
        let prefix = if rest.is_empty() {
            first.to_owned()
        } else {
            format!("{first}{separator}")
        };
        self.set(name, format!("{prefix}{rest}"));
        self.prefixes.insert(name.into(), prefix);
    }

    pub fn warn(&mut self, text: impl Into<String>) {
        self.warnings.push(text.into());
    }

    pub fn value(&self, name: &str) -> Option<&str> {
        self.set
            .iter()
            .find(|(other, _)| *other == name)
            .map(|(_, value)| value.as_str())
    }
}

#[cfg(any(test, feature = "fuzz"))]
impl<'a> LaunchContext<'a> {
    pub fn on(memory_mib: u64, program: &'a Program, learned: &'a Learned) -> Self {
        let device = AssignedDevice {
            memory: Mib(memory_mib),
            is_slice: true,
            ..AssignedDevice::default()
        };
        Self {
            program,
            learned,
            size: None,
            gpus: 1,
            host_memory_limit: None,
            largest: None,
            device: Some(device),
            is_measured: false,
        }
    }
}
