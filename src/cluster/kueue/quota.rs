//! How much each ClusterQueue could admit, were it and its cohort empty.

use std::collections::HashMap;
use std::sync::Arc;

use kube::ResourceExt;

use crate::api::kueue::{ClusterQueue, ResourceQuota};
use crate::api::names::GPU_SHARES;
use crate::device::Shares;
use crate::planner::Resources;
use crate::units::parse_quantity;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct QueueQuota {
    pub shares: Shares,
    /// Of any one flavor.
    pub most: Shares,
    /// Absent where the queue sets no limit that can be read.
    cores: Option<f64>,
    bytes: Option<f64>,
}

impl QueueQuota {
    /// By the queue's name. `capacity` stands for shares that only a Cohort states.
    pub fn of_all(queues: &[Arc<ClusterQueue>], capacity: Shares) -> HashMap<String, Self> {
        let mut of_cohorts = HashMap::<_, f64>::new();
        for queue in queues {
            for (flavor, quota) in queue.quotas() {
                let key = (&*queue.spec.cohort_name, flavor, &*quota.name);
                *of_cohorts.entry(key).or_default() += nominal(quota);
            }
        }
        let of_queue = |queue: &Arc<ClusterQueue>| {
            let cohort = &*queue.spec.cohort_name;
            let limit = |flavor, quota: &ResourceQuota| match &quota.borrowing_limit {
                _ if cohort.is_empty() => Some(nominal(quota)),
                Some(borrowed) => Some(nominal(quota) + parse_quantity(&borrowed.0)?),
                None => (of_cohorts.get(&(cohort, flavor, &*quota.name)).copied())
                    .filter(|sum| *sum > 0.0),
            };
            let by_flavor = |resource: &'static str| {
                let quotas = queue.quotas().filter(move |(_, it)| it.name == resource);
                quotas.map(|(flavor, quota)| limit(flavor, quota))
            };
            let total = |resource| {
                by_flavor(resource)
                    .sum::<Option<f64>>()
                    .filter(|sum| *sum > 0.0)
            };
            let shares =
                || by_flavor(GPU_SHARES).map(|it| it.map_or(capacity, |it| Shares(it as u64)));
            let quota = Self {
                shares: shares().sum(),
                most: shares().max().unwrap_or_default(),
                cores: total("cpu"),
                bytes: total("memory"),
            };
            (queue.name_any(), quota)
        };
        queues.iter().map(of_queue).collect()
    }

    /// The part of a card that a pod's CPU and memory keep from others, whatever its device.
    pub fn least_share(self, request: Resources) -> f64 {
        let part = |asked: f64, quota: Option<f64>| quota.map_or(0.0, |quota| asked / quota);
        let of_cpu = part(request.millicores as f64 / 1000.0, self.cores);
        let of_memory = part(request.memory.bytes() as f64, self.bytes);
        let cards = self.shares.0 as f64 / Shares::CARD.0 as f64;
        (of_cpu.max(of_memory) * cards).min(1.0)
    }
}

fn nominal(quota: &ResourceQuota) -> f64 {
    parse_quantity(&quota.nominal_quota.0).unwrap_or(0.0)
}
