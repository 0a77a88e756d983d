//! Sums over runs, which add up the same way for a workload, a namespace and the cluster.

use std::iter::Sum;
use std::ops::AddAssign;

use jiff::Timestamp;

use super::records::CountedRun;
use crate::sizing::Outcome;
use crate::units::Mib;

#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub runs: u64,
    /// All that were ever recorded, whatever the period.
    pub total_runs: u64,
    pub running_runs: u64,

    pub untimed_runs: u64,
    pub oom_runs: u64,
    /// They reserved their memory up front, so their peak is no need.
    pub reserved_runs: u64,
    pub first_started: Option<Timestamp>,
    pub first_ended: Option<Timestamp>,
    pub last_ended: Option<Timestamp>,
    held_by_all: Mean,
    /// These two are over the runs whose use was seen.
    held: Mean,
    used: Mean,
    pub waits: Durations,
    pub turnarounds: Durations,
    pub card_hours: f64,
    /// Against a full card for each run.
    pub saved: Saving,
    /// By workloads that cost more card-hours on slices than they would have on full cards.
    pub lost_hours: f64,
    pub to_save: Saving,
    /// Of runs for which no slice is proved, so that what they could save is unknown.
    pub unsized_card_hours: f64,
}

/// Memory, weighted by time.
#[derive(Clone, Copy, Debug, Default)]
struct Mean {
    mib_seconds: f64,
    seconds: f64,
}

/// In seconds.
#[derive(Clone, Debug, Default)]
pub struct Durations(Vec<u32>);

/// In card-hours.
#[derive(Clone, Copy, Debug, Default)]
pub struct Saving {
    pub hours: f64,
    /// If a slice is no slower wherever its slowdown has not been measured.
    pub unslowed_hours: f64,
    /// The part of `hours` that rests on the speed of a device that was not timed.
    pub assumed_hours: f64,
    /// The part that is servers', notebooks' and the like, whose speed is not known.
    pub server_hours: f64,
    pub is_measured: bool,
    pub is_assumed: bool,
}

impl Tally {
    /// One run's counts, memory and times.
    pub fn of(counted: &CountedRun) -> Self {
        let record = counted.record;
        let run = &record.run;
        // An untimed run weighs a second, so that it still has figures.
        let seconds = f64::from(counted.seconds.unwrap_or(0).max(1)) * counted.device.count as f64;
        let mean = |memory: Option<Mib>| {
            memory.map_or(Mean::default(), |memory| Mean {
                mib_seconds: memory.0 as f64 * seconds,
                seconds,
            })
        };
        let is_oom = run.outcome == Outcome::OutOfMemory;
        Self {
            runs: 1,
            running_runs: counted.is_running.into(),
            untimed_runs: counted.seconds.is_none().into(),
            oom_runs: is_oom.into(),
            reserved_runs: (run.used().is_none() && run.peak.is_some() && !is_oom).into(),
            first_started: counted.started,
            first_ended: record.ended,
            last_ended: record.ended,
            held_by_all: mean(run.capacity),
            held: mean(run.used().and(run.capacity)),
            used: mean(run.used()),
            waits: Durations(record.wait_seconds.into_iter().collect()),
            turnarounds: Durations(record.turnaround_seconds().into_iter().collect()),
            card_hours: counted.card_hours(),
            ..Self::default()
        }
    }

    /// A saving below zero is told as a loss.
    pub fn set_losses_apart(&mut self) {
        self.lost_hours = (-self.saved.hours).max(0.0);
        self.saved.hours = self.saved.hours.max(0.0);
        self.saved.unslowed_hours = self.saved.unslowed_hours.max(0.0);
    }

    /// Over the same runs as the use, unless none showed it.
    pub fn mean_held(&self) -> Option<Mib> {
        self.held.memory().or(self.held_by_all.memory())
    }

    pub fn mean_used(&self) -> Option<Mib> {
        self.used.memory()
    }

    pub fn used_share(&self) -> Option<f64> {
        (self.held.mib_seconds > 0.0).then(|| self.used.mib_seconds / self.held.mib_seconds)
    }

    /// Absent where nothing was found, and no slice is proved for most of the hours.
    pub fn known_to_save(&self) -> Option<Saving> {
        let is_mostly_sized = self.unsized_card_hours <= self.card_hours / 2.0;
        (self.to_save.hours > 0.0 || is_mostly_sized).then_some(self.to_save)
    }

    /// How many times these runs' work the same card-hours could do, when pods queue.
    pub fn possible_work_ratio(&self) -> Option<f64> {
        let left = self.card_hours - self.known_to_save()?.hours;
        (left > 0.0).then(|| self.card_hours / left)
    }

    /// How many times the work of a full card for each run these card-hours did.
    pub fn achieved_work_ratio(&self) -> Option<f64> {
        let on_full_cards = self.card_hours + self.saved.hours - self.lost_hours;
        (self.card_hours > 0.0).then(|| on_full_cards.max(0.0) / self.card_hours)
    }

    /// What the savings' slowdown rests on. Absent if they involve none.
    pub fn slowdown(&self) -> Option<&'static str> {
        let is_measured = self.saved.is_measured || self.to_save.is_measured;
        let is_assumed = self.saved.is_assumed || self.to_save.is_assumed;
        match (is_measured, is_assumed) {
            (true, true) => Some("mixed"),
            (true, false) => Some("measured"),
            (false, true) => Some("assumed"),
            (false, false) => None,
        }
    }
}

impl<'a> Sum<&'a Self> for Tally {
    fn sum<I: Iterator<Item = &'a Self>>(tallies: I) -> Self {
        let earlier = |a: Option<Timestamp>, b| a.into_iter().chain(b).min();
        let mut sum = Self::default();
        for tally in tallies {
            sum.runs += tally.runs;
            sum.total_runs = sum.total_runs.saturating_add(tally.total_runs);
            sum.running_runs += tally.running_runs;

            sum.untimed_runs += tally.untimed_runs;
            sum.oom_runs += tally.oom_runs;
            sum.reserved_runs += tally.reserved_runs;
            sum.first_started = earlier(sum.first_started, tally.first_started);
            sum.first_ended = earlier(sum.first_ended, tally.first_ended);
            sum.last_ended = sum.last_ended.max(tally.last_ended);
            sum.held_by_all += tally.held_by_all;
            sum.held += tally.held;
            sum.used += tally.used;
            sum.waits.0.extend(&tally.waits.0);
            sum.turnarounds.0.extend(&tally.turnarounds.0);
            sum.card_hours += tally.card_hours;
            sum.saved += tally.saved;
            sum.lost_hours += tally.lost_hours;
            sum.to_save += tally.to_save;
            sum.unsized_card_hours += tally.unsized_card_hours;
        }
        sum
    }
}

impl Mean {
    fn memory(self) -> Option<Mib> {
        (self.seconds > 0.0).then(|| Mib((self.mib_seconds / self.seconds).round() as u64))
    }
}

impl AddAssign for Mean {
    fn add_assign(&mut self, other: Self) {
        self.mib_seconds += other.mib_seconds;
        self.seconds += other.seconds;
    }
}

impl Durations {
    /// The least that this many per cent of them do not exceed.
    pub fn percentile(&self, percent: usize) -> Option<u32> {
        let mut sorted = self.0.clone();
        sorted.sort_unstable();
        let rank = (sorted.len() * percent).div_ceil(100);
        sorted.get(rank.checked_sub(1)?).copied()
    }
}

impl Saving {
    pub fn certain(hours: f64) -> Self {
        Self {
            hours,
            unslowed_hours: hours,
            ..Self::default()
        }
    }
}

impl AddAssign for Saving {
    fn add_assign(&mut self, other: Self) {
        self.hours += other.hours;
        self.unslowed_hours += other.unslowed_hours;
        self.assumed_hours += other.assumed_hours;
        self.server_hours += other.server_hours;
        self.is_measured |= other.is_measured;
        self.is_assumed |= other.is_assumed;
    }
}
