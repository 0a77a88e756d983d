//! How much of a Kueue quota other Workloads hold or wait for.

use std::hash::Hash;

use super::quota::QueueQuota;
use super::workload::{PodSetSummary, WorkloadSummary};
use crate::device::{Prices, Shares};
use crate::planner::Resources;
use crate::policy::{Candidates, Load};

/// The prices of waiting Workloads are no part of it, or they would swing with it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Demand {
    pods: u32,
    /// Their prices in a long queue.
    pub least: Shares,
    /// What those with quota have paid, and the least of those that wait.
    busy: Shares,
}

#[derive(Clone, Copy, Debug)]
pub struct QueueLoad {
    quota: QueueQuota,
    others: Demand,
}

impl Demand {
    pub fn of(workload: &WorkloadSummary, prices: &Prices) -> Self {
        let least = |set: &PodSetSummary| {
            (set.record).map_or_else(|| set.full_price(prices), |record| record.least)
        };
        Self {
            pods: workload.pods(),
            least: workload.total(least),
            busy: workload.total(|set| set.paid.unwrap_or_else(|| least(set))),
        }
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            pods: self.pods.saturating_add(other.pods),
            least: self.least.plus(other.least),
            busy: self.busy.plus(other.busy),
        }
    }

    pub fn less(self, other: Self) -> Self {
        Self {
            pods: self.pods.saturating_sub(other.pods),
            least: self.least.less(other.least),
            busy: self.busy.less(other.busy),
        }
    }
}

impl QueueLoad {
    pub(super) fn new(quota: QueueQuota, others: Demand) -> Self {
        Self { quota, others }
    }

    /// The same queue, were it long.
    pub fn long(mut self) -> Self {
        self.others.pods = u32::MAX;
        self.others.least = self.quota.shares;
        self
    }

    /// For a pod that asks for this CPU and memory, and would cost `least` in a long queue. The queue is long if its pods
    /// would fill the quota even at their least, and even if none cost more than this one. Small devices then leave no card idle.
    pub fn on(self, candidates: &Candidates, request: Resources, least: Shares) -> Load {
        let of_others = self.others.least.min(least.times(self.others.pods));
        let load = if of_others.plus(least) >= self.quota.shares {
            Load::long_queue()
        } else {
            let cards = self.quota.shares.0.div_ceil(Shares::CARD.0);
            Load::assumed(candidates, cards as usize, self.share_of(self.others.busy))
        };
        Load {
            least_share: self.quota.least_share(request),
            ..load
        }
    }

    fn share_of(self, shares: Shares) -> f64 {
        shares.0 as f64 / self.quota.shares.0.max(1) as f64
    }

    /// Equal for loads that are about the same. The longer the queue, the less one more pod matters.
    pub fn rounded(self) -> impl Hash {
        let Demand { pods, least, busy } = self.others;
        let amounts = [pods.into(), self.share_of(least), self.share_of(busy)];
        (
            self.quota.shares,
            amounts.map(|it| (it.ln_1p() * 32.0) as u32),
        )
    }
}
