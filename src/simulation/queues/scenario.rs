//! A cluster, and the jobs that come to it.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::device::{Model, Profile};
use crate::simulation::card::MigCard;
use crate::simulation::trace::{Row, Trace};

/// A century, which leaves sums of times far from overflow.
const LONGEST_SECONDS: f64 = 100.0 * 365.0 * 86400.0;

/// An index into the jobs, which are in order of age.
pub type JobId = usize;

pub struct SimulatedJob<'a> {
    /// Its place in the trace.
    pub index: usize,
    pub row: &'a Row,
    /// The smallest slice that holds its peak.
    pub profile: &'a Profile,
    /// On the trace's clock, in seconds.
    pub submitted: f64,
    /// Since the first job's.
    pub arrival: Duration,
    /// On a whole card.
    pub length: Duration,
}

/// What a slice does to a job's time.
#[derive(Clone, Copy)]
pub enum Slowdown {
    None,
    /// The time grows as the share of the SMs falls.
    BySms,
    /// As the trace's speeds say.
    Measured,
}

#[derive(Clone, Copy)]
pub struct Scenario<'a> {
    pub model: &'a Model,
    pub whole: &'a Profile,
    pub nodes: usize,
    pub cards_per_node: usize,
    pub jobs: &'a [SimulatedJob<'a>],
    pub slowdown: Slowdown,
}

impl Scenario<'_> {
    pub fn cards(self) -> usize {
        self.nodes * self.cards_per_node
    }

    pub fn time_on(self, job: &SimulatedJob, slice: &Profile) -> Duration {
        match self.slowdown {
            Slowdown::None => job.length,
            Slowdown::BySms => job.length * self.whole.sm_count / slice.sm_count.max(1),
            Slowdown::Measured => {
                let speeds = job.row.speeds;
                job.length
                    .div_f64(speeds.on(slice.compute_slices, self.whole.compute_slices))
            }
        }
    }
}

/// Each run that fits the card, in order of arrival. Those that arrive together keep the trace's order.
pub fn jobs<'a>(
    trace: &'a Trace,
    card: &MigCard<'a>,
    at_once: bool,
) -> Result<Vec<SimulatedJob<'a>>> {
    let rows = || {
        let rows = trace.rows.iter().enumerate();
        rows.filter(|(_, row)| row.peak <= card.whole.memory)
    };
    let starts = rows().filter_map(|(_, row)| row.start);
    let first = starts.reduce(f64::min).unwrap_or(0.0);
    let mut jobs = Vec::new();
    for (index, row) in rows() {
        let submitted = row.start.filter(|_| !at_once).unwrap_or(first);
        ensure!(
            (submitted - first).max(row.seconds) <= LONGEST_SECONDS,
            "it spans over a century: give times in seconds"
        );
        jobs.push(SimulatedJob {
            index,
            row,
            profile: card.slice_for(row.peak),
            submitted,
            arrival: Duration::from_secs_f64(submitted - first),
            length: Duration::from_secs_f64(row.seconds),
        });
    }
    ensure!(
        !jobs.is_empty(),
        "none of its runs fits {}",
        card.model.name
    );
    jobs.sort_by_key(|job| job.arrival);
    Ok(jobs)
}
