//! All that is known of the memory that a container takes.

use super::eligibility::Eligibility;
use crate::frameworks::MemoryHints;
use crate::sizing::{self, Need, Outcome, Query, Run};
use crate::units::Mib;

pub struct Requirement<'a> {
    pub eligibility: Eligibility,
    /// Oldest first.
    pub runs: &'a [Run],
    pub query: Query,
    /// A run no larger than this one failed, and its launcher hid whether memory was the cause.
    pub has_hidden_failure: bool,
    /// The namespace's, for a container that has no typical run.
    pub default_memory: Option<Mib>,
    pub hints: MemoryHints,
    /// Its pod has no run time to save, so it takes the least that fits.
    pub never_ends: bool,
}

impl<'a> Requirement<'a> {
    /// For a pod that adds nothing of its own to what these runs say.
    pub fn from_runs(runs: &'a [Run], query: Query) -> Self {
        Self {
            eligibility: Eligibility::FromHistory,
            runs,
            query,
            has_hidden_failure: false,
            default_memory: None,
            hints: MemoryHints::default(),
            never_ends: false,
        }
    }

    /// For a pod that states its need.
    pub fn declared(memory: Mib) -> Self {
        Self {
            eligibility: Eligibility::Declared(memory),
            ..Self::from_runs(&[], Query::plain(None))
        }
    }

    pub(super) fn need(&self) -> Need {
        sizing::need(self.runs, &self.query)
    }

    pub(super) fn is_declared(&self) -> bool {
        matches!(self.eligibility, Eligibility::Declared(_))
    }

    /// Whether an input as large as this one has been measured to a successful end.
    pub(super) fn is_size_measured(&self) -> bool {
        self.runs
            .iter()
            .any(|run| run.peak.is_some() && self.fitted(run))
    }

    pub(super) fn has_fitted_since_last_oom(&self) -> bool {
        let newest_first = self.runs.iter().rev();
        let mut since = newest_first.take_while(|run| run.outcome != Outcome::OutOfMemory);
        since.any(|run| self.fitted(run))
    }

    fn fitted(&self, run: &Run) -> bool {
        run.outcome.is_success() && !run.unified && sizing::covers(run.size, self.query.size)
    }
}
