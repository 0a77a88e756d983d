//! migfit's record on a Kueue Workload: what it must remember from one price to the next.

use std::collections::BTreeMap;

use jiff::Timestamp;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::names;
use crate::device::Shares;

/// In bytes. A longer annotation is not migfit's.
const LONGEST: usize = 4 << 10;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PricingRecord {
    /// Those that ask for GPUs, by name.
    pub pod_sets: BTreeMap<String, PodSetRecord>,
    /// It has been requeued for a pod that missed the webhook.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_missed_webhook: bool,
    /// Its queue could never admit it at this price.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub exceeds_quota: bool,
    /// migfit has deactivated the Workload, and owes it a reactivation.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_requeuing: bool,
    /// When Kueue last took its rebate for a resource of its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lacked_transformation: Option<Timestamp>,
}

/// The amounts are for one pod.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PodSetRecord {
    /// Its price in a long queue.
    pub least: Shares,
    /// What one of its pods has needed. The price never falls below it.
    pub floor: Shares,
    /// It has had a rebate since it was last queued, so its admission may rest on one that is gone.
    pub was_rebated: bool,
}

pub fn record(workload: &impl ResourceExt) -> Option<PricingRecord> {
    let text = workload.annotations().get(names::PRICING)?;
    serde_json::from_str(Some(text).filter(|text| text.len() <= LONGEST)?).ok()
}
