//! The ways of sizing that a replay compares. Each value holds what is known of one workload.

use std::collections::BTreeMap;

use crate::device::Profile;
use crate::simulation::trace::Row;
use crate::sizing::{self, MOST_RUNS, Outcome, Query, Run};
use crate::units::Mib;

/// Both baselines add VPA's default of 15%.
const BASELINE_FACTOR: f64 = 1.15;

pub trait Policy: Default {
    /// None is the whole card.
    fn first_try(&self, row: &Row) -> Option<Mib>;

    /// After the run ran out of memory on each of these. The baselines take the next size up.
    fn retry(&self, _: &Row, failed: &[&Profile]) -> Option<Mib> {
        Some(failed.last()?.memory.plus(Mib(1)))
    }

    /// From a try that has ended.
    fn learn(&mut self, _: Run) {}
}

/// All that a cluster would know of a try: a failure shows nothing but the slice.
pub fn observed(row: &Row, slice: &Profile) -> Run {
    let peak = Some(row.peak).filter(|peak| *peak <= slice.memory);
    let outcome = if peak.is_some() {
        Outcome::Succeeded
    } else {
        Outcome::OutOfMemory
    };
    Run {
        outcome,
        peak,
        capacity: Some(slice.memory),
        size: row.size,
        ..Run::default()
    }
}

#[derive(Default)]
pub struct Migfit(Vec<Run>);

fn need(history: &[Run], row: &Row) -> Option<Mib> {
    sizing::need(
        history,
        &Query {
            is_retried: true,
            ..Query::plain(row.size)
        },
    )
    .memory
}

impl Policy for Migfit {
    fn first_try(&self, row: &Row) -> Option<Mib> {
        need(&self.0, row)
    }

    fn retry(&self, row: &Row, failed: &[&Profile]) -> Option<Mib> {
        let mut known = Self(self.0.clone());
        failed
            .iter()
            .for_each(|slice| known.learn(observed(row, slice)));
        need(&known.0, row)
    }

    fn learn(&mut self, run: Run) {
        self.0.push(run);
        if self.0.len() > MOST_RUNS {
            let oldest = sizing::forgettable(&self.0).next();
            oldest.map(|index| self.0.remove(index));
        }
    }
}

#[derive(Default)]
pub struct WholeCard;

impl Policy for WholeCard {
    fn first_try(&self, _: &Row) -> Option<Mib> {
        None
    }
}

/// Exact, once any run has been measured.
#[derive(Default)]
pub struct Floor {
    is_measured: bool,
}

impl Policy for Floor {
    fn first_try(&self, row: &Row) -> Option<Mib> {
        self.is_measured.then_some(row.peak)
    }

    fn learn(&mut self, run: Run) {
        self.is_measured |= run.peak.is_some();
    }
}

#[derive(Default)]
pub struct LargestSeen(Option<Mib>);

impl Policy for LargestSeen {
    fn first_try(&self, _: &Row) -> Option<Mib> {
        Some(self.0?.times(BASELINE_FACTOR))
    }

    fn learn(&mut self, run: Run) {
        self.0 = self.0.max(run.peak);
    }
}

/// The Vertical Pod Autoscaler's memory target without its decay: the 90th percentile of a histogram.
#[derive(Default)]
pub struct Vpa {
    runs_by_bucket: BTreeMap<i32, usize>,
    runs: usize,
}

impl Vpa {
    const FIRST_BUCKET_MIB: f64 = 1e7 / (1 << 20) as f64;
    const GROWTH: f64 = 0.05;
}

impl Policy for Vpa {
    fn first_try(&self, _: &Row) -> Option<Mib> {
        let mut above = 0;
        let (bucket, _) = self.runs_by_bucket.iter().rev().find(|(_, runs)| {
            above += **runs;
            above > self.runs / 10
        })?;
        let upper_edge =
            Self::FIRST_BUCKET_MIB * ((1.0 + Self::GROWTH).powi(bucket + 1) - 1.0) / Self::GROWTH;
        Some(Mib((upper_edge * BASELINE_FACTOR).ceil() as u64))
    }

    fn learn(&mut self, run: Run) {
        let Some(peak) = run.peak else { return };
        let bucket =
            (peak.0 as f64 * Self::GROWTH / Self::FIRST_BUCKET_MIB + 1.0).log(1.0 + Self::GROWTH);
        *self.runs_by_bucket.entry(bucket as i32).or_default() += 1;
        self.runs += 1;
    }
}
