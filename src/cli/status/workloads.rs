//! The Workloads that hold quota for GPUs in Kueue, or wait for some, and their prices.

use std::cmp::Reverse;

use kube::ResourceExt;
use serde::Serialize;

use crate::cluster::kueue::WorkloadSummary;
use crate::device::{Prices, Shares};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, strum::Display)]
pub enum WorkloadState {
    Admitted,
    Requeuing,
    Waiting,
}

#[derive(Serialize)]
pub struct WorkloadView {
    pub namespace: String,
    pub workload: String,
    /// Its LocalQueue.
    pub queue: String,
    pub state: WorkloadState,
    /// For all its pods.
    pub shares: Shares,
    /// Absent if migfit has not priced it.
    pub message: Option<String>,
}

/// Those with quota come first, and the others in Kueue's order.
pub fn views(mut workloads: Vec<WorkloadSummary>, prices: &Prices) -> Vec<WorkloadView> {
    workloads.retain(WorkloadSummary::is_in_line);
    workloads.sort_by_key(|it| (state(it), Reverse(it.priority), it.creation_timestamp()));
    let view = |workload: WorkloadSummary| WorkloadView {
        namespace: workload.namespace().unwrap_or_default(),
        workload: workload.name_any(),
        state: state(&workload),
        shares: workload.total(|set| set.price(prices)),
        queue: workload.local_queue,
        message: workload.sentence,
    };
    workloads.into_iter().map(view).collect()
}

fn state(workload: &WorkloadSummary) -> WorkloadState {
    if workload.is_requeuing() {
        WorkloadState::Requeuing
    } else if workload.admitted_by.is_some() {
        WorkloadState::Admitted
    } else {
        WorkloadState::Waiting
    }
}
