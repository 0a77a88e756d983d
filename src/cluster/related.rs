//! What a decision takes from the recorded runs of related work.

use std::sync::Arc;

use crate::api::admitted::Relation;
use crate::api::gpu_workload::{GpuWorkload, RunRecord};
use crate::sizing::{self, RelatedRun, Run};

#[derive(Clone, Debug, Default)]
pub struct RelatedWork {
    /// Those that can stand for the pod, oldest first. Empty unless enough agree.
    pub runs: Vec<Run>,
    /// Whether a related run has succeeded in another workload than the pod's own.
    pub has_other_workloads: bool,
}

/// Of a namespace's workloads, oldest first. Sizes are the author's word that memory differs, so
/// only runs of this size count.
pub fn records<'a>(
    workloads: &'a [Arc<GpuWorkload>],
    relation: &Relation,
    size: Option<f64>,
) -> Vec<&'a RunRecord> {
    let statuses = workloads
        .iter()
        .filter_map(|workload| workload.status.as_ref());
    let is_related = |record: &&RunRecord| {
        let other = record.setup.relation.as_ref();
        record.run.size == size && other.is_some_and(|other| other.shared == relation.shared)
    };
    let mut records: Vec<_> = statuses
        .flat_map(|status| &status.history)
        .filter(is_related)
        .collect();
    records.sort_by_key(|record| record.ended);
    records
}

impl RelatedWork {
    /// `own_successes` of these records are the pod's own workload's.
    pub fn of(records: &[&RunRecord], relation: &Relation, own_successes: usize) -> Self {
        let runs: Vec<_> = records.iter().map(|record| &record.run).collect();
        let mut related = Vec::new();
        for index in sizing::worth_comparing(&runs) {
            let RunRecord { run, setup, .. } = records[index];
            let settings = setup.relation.as_ref().map(Relation::settings);
            related.push(RelatedRun {
                settings: settings.unwrap_or_default(),
                run,
            });
        }
        let successes = runs.iter().filter(|run| run.outcome.is_success()).count();
        Self {
            runs: sizing::agreeing_runs(&related, &relation.settings()),
            has_other_workloads: successes > own_successes,
        }
    }
}
