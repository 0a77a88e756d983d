//! The ways of sizing that a replay compares. Each value holds what is known of one workload.

use std::collections::BTreeMap;

use crate::device::Profile;
use crate::simulation::card::MigCard;
use crate::simulation::history::{History, observed};
use crate::simulation::trace::Row;
use crate::sizing::Run;
use crate::units::Mib;

/// Both baselines add VPA's default of 15%.
const BASELINE_FACTOR: f64 = 1.15;

pub trait SizingRule: Default {
    fn first_try<'c>(&self, row: &Row, card: &MigCard<'c>) -> &'c Profile;

    /// After the run ran out of memory on each of these. The baselines take the next size up.
    fn retry<'c>(&self, _: &Row, failed: &[&Profile], card: &MigCard<'c>) -> &'c Profile {
        slice_or_whole(failed.last().map(|last| last.memory.plus(Mib(1))), card)
    }

    /// From a try that has ended.
    fn learn(&mut self, _: Run) {}
}

fn slice_or_whole<'c>(need: Option<Mib>, card: &MigCard<'c>) -> &'c Profile {
    need.map_or(card.whole, |need| card.slice_for(need))
}

#[derive(Clone, Default)]
pub struct Migfit {
    history: History,
}

impl SizingRule for Migfit {
    fn first_try<'c>(&self, row: &Row, card: &MigCard<'c>) -> &'c Profile {
        card.select(&self.history.requirement(row.size))
    }

    fn retry<'c>(&self, row: &Row, failed: &[&Profile], card: &MigCard<'c>) -> &'c Profile {
        let mut known = self.clone();
        for slice in failed {
            known.learn(observed(row, slice));
        }
        known.first_try(row, card)
    }

    fn learn(&mut self, run: Run) {
        self.history.add(run);
    }
}

#[derive(Default)]
pub struct WholeCard;

impl SizingRule for WholeCard {
    fn first_try<'c>(&self, _: &Row, card: &MigCard<'c>) -> &'c Profile {
        card.whole
    }
}

/// Exact, once any run has been measured.
#[derive(Default)]
pub struct Floor {
    is_measured: bool,
}

impl SizingRule for Floor {
    fn first_try<'c>(&self, row: &Row, card: &MigCard<'c>) -> &'c Profile {
        slice_or_whole(self.is_measured.then_some(row.peak), card)
    }

    fn learn(&mut self, run: Run) {
        self.is_measured |= run.peak.is_some();
    }
}

#[derive(Default)]
pub struct LargestSeen(Option<Mib>);

impl SizingRule for LargestSeen {
    fn first_try<'c>(&self, _: &Row, card: &MigCard<'c>) -> &'c Profile {
        slice_or_whole(self.0.map(|peak| peak.times(BASELINE_FACTOR)), card)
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

    fn target(&self) -> Option<Mib> {
        let mut above = 0;
        for (bucket, runs) in self.runs_by_bucket.iter().rev() {
            above += runs;
            if above > self.runs / 10 {
                let growth = (1.0 + Self::GROWTH).powi(bucket + 1) - 1.0;
                let upper_edge = Self::FIRST_BUCKET_MIB * growth / Self::GROWTH;
                return Some(Mib((upper_edge * BASELINE_FACTOR).ceil() as u64));
            }
        }
        None
    }
}

impl SizingRule for Vpa {
    fn first_try<'c>(&self, _: &Row, card: &MigCard<'c>) -> &'c Profile {
        slice_or_whole(self.target(), card)
    }

    fn learn(&mut self, run: Run) {
        let Some(peak) = run.peak else { return };
        let bucket =
            (peak.0 as f64 * Self::GROWTH / Self::FIRST_BUCKET_MIB + 1.0).log(1.0 + Self::GROWTH);
        *self.runs_by_bucket.entry(bucket as i32).or_default() += 1;
        self.runs += 1;
    }
}
