//! What a decision needs to know of the cluster.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Namespace, PersistentVolumeClaim};

use crate::cluster::config_maps::ConfigMaps;
use crate::cluster::history::{History, Origin};
use crate::cluster::inventory::Inventory;
use crate::cluster::kueue::KueueTerms;
use crate::cluster::limit_range::LimitRanges;
use crate::cluster::owner::Owner;
use crate::policy::{Policy, Quota};

#[derive(Clone, Copy)]
pub struct HistoryKey<'a> {
    pub workload: &'a str,
    pub origin: &'a Origin,
    pub size: Option<f64>,
}

pub struct ClusterSnapshot {
    pub namespace: Arc<Namespace>,
    pub inventory: Arc<Inventory>,
    /// For a namespace that names none.
    pub default_policy: Policy,
    /// Those that the pod counts against.
    pub quotas: Vec<Quota>,
    pub limit_ranges: LimitRanges,
    /// Those that the pod's GPU containers read, and that exist.
    pub config_maps: ConfigMaps,
    pub jax_cache: Option<PersistentVolumeClaim>,
    pub owner: Owner,
    pub kueue: KueueTerms,
    /// migfit could have the pod made again while it waits.
    pub is_replaceable: bool,
    /// Finds a history in the pod's namespace.
    pub histories: Box<dyn Fn(HistoryKey) -> History + Send + Sync>,
}
