//! What a need rests on, in words that go into a sentence.

use std::fmt;

use super::run::{Fact, Probed};
use crate::units::Mib;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Evidence {
    NoRuns,
    NoSuccess,
    NoSuccessAtSize,
    OutOfMemory {
        on: Mib,
    },
    Reserved {
        on: Mib,
    },
    Peak {
        peak: Mib,
        runs: usize,
    },
    Probed(Probed),
    /// From a fit, for a size that no run had.
    Estimate {
        peak: Mib,
        runs: usize,
    },
}

impl Evidence {
    /// What runs were seen to take. A reservation or an estimate has none.
    pub fn measured_peak(self) -> Option<Mib> {
        match self {
            Self::Peak { peak, .. } => Some(peak),
            Self::Probed(probed) => Some(probed.demand()),
            _ => None,
        }
    }

    /// Whether the need that rests on it is only a guess, so that the run may well take far less.
    pub fn is_guess(self) -> bool {
        matches!(self, Self::Estimate { .. } | Self::OutOfMemory { .. })
    }

    /// The largest peak of these runs.
    pub(super) fn of_peaks<'a>(facts: impl Iterator<Item = &'a Fact<'a>>) -> Option<Self> {
        let mut runs = 0;
        let peaks = facts
            .filter_map(|fact| Some((fact.peak()?.0, fact.run)))
            .inspect(|_| runs += 1);
        let (peak, run) = peaks.max_by_key(|(peak, run)| (*peak, run.probed.is_some()))?;
        Some(run.probed.map_or(Self::Peak { peak, runs }, Self::Probed))
    }
}

impl fmt::Display for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::NoRuns => write!(f, "it has no history"),
            Self::NoSuccess => write!(
                f,
                "no run has yet been measured from start to a successful end"
            ),
            Self::NoSuccessAtSize => write!(f, "no measured run had an input known to be as large"),
            Self::OutOfMemory { on } => write!(f, "a run ran out of memory on {on}"),
            Self::Reserved { on } => {
                write!(
                    f,
                    "earlier runs reserved memory up front, and show only that {on} is enough"
                )
            }
            Self::Probed(Probed {
                live_peak,
                outside_pool,
                ..
            }) => {
                write!(
                    f,
                    "the probe saw up to {live_peak} of live data, with {outside_pool} outside the pool"
                )
            }
            Self::Peak { peak, runs: 1 } => write!(f, "1 earlier run peaked at {peak}"),
            Self::Peak { peak, runs } => write!(f, "{runs} earlier runs peaked at up to {peak}"),
            Self::Estimate { peak, runs: 1 } => {
                write!(
                    f,
                    "its peak is an estimate of {peak}, from 1 run of another size"
                )
            }
            Self::Estimate { peak, runs } => {
                write!(
                    f,
                    "its peak is an estimate of {peak}, from {runs} runs of other sizes"
                )
            }
        }
    }
}
