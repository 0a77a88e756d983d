//! The bounds that a pod's author, its GpuWorkload and its namespace put on the choice.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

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
    pub quotas: Vec<Quota>,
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

/// A ResourceQuota, as far as it concerns GPUs.
#[derive(Clone, Debug)]
pub struct Quota {
    pub name: String,
    pub hard: BTreeMap<Resource, f64>,
    /// By other pods than the one in question.
    pub used: BTreeMap<Resource, f64>,
}

impl Quota {
    pub fn add_used(&mut self, resource: &Resource, count: f64) {
        let used = self.used.entry(resource.clone()).or_default();
        *used = (*used + count).max(0.0);
    }
}

/// Whether the API server would admit one more of these now.
pub(super) fn quota_has_room(quotas: &[Quota], resource: &Resource) -> bool {
    let has_room = |quota: &Quota| {
        let used = quota.used.get(resource).copied().unwrap_or(0.0);
        quota.hard.get(resource).is_none_or(|hard| used < *hard)
    };
    quota_objection(quotas, resource).is_none() && quotas.iter().all(has_room)
}

/// Where quotas limit some devices and not this one, a pod that is moved onto it would escape them.
pub(super) fn escapes_quota(quotas: &[Quota], resource: &Resource) -> bool {
    let limited = || quotas.iter().flat_map(|quota| quota.hard.keys());
    limited().next().is_some() && !limited().any(|name| name == resource)
}

#[derive(Clone, Debug, PartialEq)]
pub enum QuotaObjection {
    /// The pod would be refused.
    AllowsNone { quota: String, slice: Resource },
    /// The pod would slip past the quota.
    CountsOnlyCards { quota: String, slice: Resource },
}

/// Quota is counted after mutation, so a slice's name could slip past a limit, or run into one.
pub fn quota_objection(quotas: &[Quota], resource: &Resource) -> Option<QuotaObjection> {
    if *resource == Resource::Card {
        return None;
    }
    let slice = resource.clone();
    if let Some(quota) = quotas
        .iter()
        .find(|quota| quota.hard.get(resource) == Some(&0.0))
    {
        let quota = quota.name.clone();
        return Some(QuotaObjection::AllowsNone { quota, slice });
    }
    if quotas.iter().any(|quota| quota.hard.contains_key(resource)) {
        return None;
    }
    let quota = quotas
        .iter()
        .find(|quota| quota.hard.contains_key(&Resource::Card))?;
    let quota = quota.name.clone();
    Some(QuotaObjection::CountsOnlyCards { quota, slice })
}

impl fmt::Display for QuotaObjection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AllowsNone { quota, slice } => {
                write!(f, "ResourceQuota {quota} allows no {slice}")
            }
            Self::CountsOnlyCards { quota, slice } => {
                write!(
                    f,
                    "ResourceQuota {quota} limits {} but not {slice}",
                    Resource::Card
                )
            }
        }
    }
}
