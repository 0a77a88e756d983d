//! What a cluster would know of one workload of a trace.

use super::trace::Row;
use crate::device::Profile;
use crate::policy::Requirement;
use crate::sizing::{self, MOST_RUNS, Outcome, Query, Run};

/// Trimmed as a GpuWorkload's is.
#[derive(Clone, Default)]
pub struct History(Vec<Run>);

impl History {
    pub fn add(&mut self, run: Run) {
        self.0.push(run);
        if self.0.len() > MOST_RUNS {
            let oldest = sizing::forgettable(&self.0).next();
            if let Some(index) = oldest {
                self.0.remove(index);
            }
        }
    }

    /// Of a pod that may be retried.
    pub fn requirement(&self, size: Option<f64>) -> Requirement<'_> {
        let query = Query {
            is_retried: true,
            ..Query::plain(size)
        };
        Requirement::from_runs(&self.0, query)
    }
}

/// All that a cluster would know of a try: a failure shows nothing but the slice.
pub fn observed(row: &Row, slice: &Profile) -> Run {
    let fits = row.peak <= slice.memory;
    Run {
        outcome: if fits {
            Outcome::Succeeded
        } else {
            Outcome::OutOfMemory
        },
        peak: fits.then_some(row.peak),
        capacity: Some(slice.memory),
        size: row.size,
        ..Run::default()
    }
}
