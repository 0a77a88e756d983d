//! All that is known of the memory that a container takes.

use super::eligibility::Eligibility;
use crate::frameworks::MemoryHints;
use crate::sizing::{self, Evidence, Need, Outcome, Query, Run};
use crate::units::Mib;

/// Why a failure on a shrunk device calls for a full card.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AfterFailure {
    Unexplained,
    LastTry,
}

pub struct Requirement<'a> {
    pub eligibility: Eligibility,
    /// Oldest first.
    pub runs: &'a [Run],
    pub query: Query,
    /// Those of related work that can stand for it. Empty unless enough agree.
    pub related_runs: &'a [Run],
    /// Related work has succeeded under other workloads' names.
    pub has_related_workloads: bool,
    pub after_failure: Option<AfterFailure>,
    /// A device that its failures rule out, whatever its peaks say.
    pub too_small: Option<Mib>,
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
            related_runs: &[],
            has_related_workloads: false,
            after_failure: None,
            too_small: None,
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

    /// A guess, so only for a pod that will be retried. It has the margin of a proof.
    pub(super) fn need_by_related_work(&self) -> Option<(Mib, Evidence)> {
        let query = Query {
            is_retried: false,
            ..self.query
        };
        let need = sizing::need(self.related_runs, &query);
        Some((
            need.memory.filter(|_| self.query.is_retried)?,
            need.evidence,
        ))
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
        let mut since =
            newest_first.take_while(|run| run.outcome != Outcome::OutOfMemory || run.carried_on);
        // A search for the largest batch runs out of memory on any card, and then does its work.
        since.any(|run| self.fitted(run) || (run.carried_on && !run.unified))
    }

    fn fitted(&self, run: &Run) -> bool {
        run.outcome.is_success() && !run.unified && sizing::covers(run.size, self.query.size)
    }
}
