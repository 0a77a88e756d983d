//! The bounds that a pod's author, its GpuWorkload and its namespace put on the choice.

use std::collections::BTreeMap;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

use super::allowance::Allowance;
use super::quota::Quota;
use crate::device::Resource;
use crate::sizing::Query;
use crate::units::Mib;

/// How much a pod gets beyond the least device that fits it.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    JsonSchema,
    Display,
    EnumString,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Policy {
    #[default]
    Balanced,
    Smallest,
}

impl Policy {
    pub const NAMES: &str = "balanced or smallest";
}

/// A number of at least 1.
pub fn parse_max_slowdown(text: &str) -> Option<f64> {
    let times: f64 = text.trim().parse().ok()?;
    (times.is_finite() && times >= 1.0).then_some(times)
}

#[derive(Clone, Debug, Default)]
pub struct Limits {
    pub policy: Policy,
    /// The least need that is assumed, unless the pod declares its own.
    pub min_memory: Option<Mib>,
    pub max_memory: Option<Mib>,
    /// A share of the peak, in place of the learned margin.
    pub margin: Option<f64>,
    /// A profile that is given whatever the history says.
    pub profile: Option<String>,
    pub max_slowdown: Option<f64>,
    pub min_compute_slices: Option<u32>,
    pub needs_video_decoder: bool,
    /// The time that this one run may take.
    pub deadline: Option<Duration>,
    /// Those that the pod counts against.
    pub quotas: Vec<Quota>,
    /// Each with the LimitRange that would refuse it.
    pub ruled_out: BTreeMap<Resource, String>,
    pub allowance: Option<Allowance>,
}

impl Limits {
    /// For a pod that gets one try, and may use its whole device.
    pub fn query(&self, size: Option<f64>) -> Query {
        Query {
            margin: self.margin,
            ..Query::plain(size)
        }
    }
}
