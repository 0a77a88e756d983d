//! Sums over runs, which add up the same way for a workload, a namespace and the cluster.

use std::iter::Sum;
use std::ops::{Add, Neg};

use jiff::Timestamp;
use serde::{Serialize, Serializer};
use serde_json::json;

use crate::api::gpu_workload::RunRecord;
use crate::sizing::Outcome;
use crate::units::Mib;

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub runs: u64,
    /// With those that histories have dropped, and those that were seen on no GPU.
    pub total_runs: u64,
    /// A server that is still running has no time yet.
    pub untimed_runs: u64,
    pub oom_runs: u64,
    /// They reserved their memory up front, so their peak is no need.
    pub reserved_runs: u64,
    pub first_ended: Option<Timestamp>,
    pub last_ended: Option<Timestamp>,
    pub held_by_all: Mean,
    /// These two are over the runs whose use was seen.
    pub held: Mean,
    pub used: Mean,
    pub card_hours: f64,
    pub saved: Saving,
    pub to_save: Saving,
    /// Of runs for which no slice is proved, so that what they could save is unknown.
    pub unsized_card_hours: f64,
}

/// Memory, weighted by time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mean {
    mib_seconds: f64,
    seconds: f64,
}

/// In card-hours.
#[derive(Clone, Copy, Debug, Default)]
pub struct Saving {
    pub hours: f64,
    /// If a slice is no slower wherever its slowdown has not been measured.
    pub unslowed_hours: f64,
    pub is_measured: bool,
    pub is_assumed: bool,
}

impl Tally {
    /// One run's counts and memory.
    pub fn of(RunRecord { run, ended, .. }: &RunRecord, devices: usize) -> Self {
        // An untimed run weighs a second, so that a server that has never ended still has figures.
        let seconds = f64::from(run.seconds.unwrap_or(0).max(1)) * devices as f64;
        let mean = |memory: Option<Mib>| {
            memory.map_or(Mean::default(), |memory| Mean {
                mib_seconds: memory.0 as f64 * seconds,
                seconds,
            })
        };
        let is_oom = run.outcome == Outcome::OutOfMemory;
        Self {
            runs: 1,
            untimed_runs: run.seconds.is_none().into(),
            oom_runs: is_oom.into(),
            reserved_runs: (run.used().is_none() && !is_oom).into(),
            first_ended: *ended,
            last_ended: *ended,
            held_by_all: mean(run.capacity),
            held: mean(run.used().and(run.capacity)),
            used: mean(run.used()),
            ..Self::default()
        }
    }

    /// Over the same runs as the use, unless none showed it.
    pub fn mean_held(&self) -> Option<Mib> {
        self.held.memory().or(self.held_by_all.memory())
    }

    /// Absent where no slice is proved for any of the hours.
    pub fn known_to_save(&self) -> Option<Saving> {
        (self.unsized_card_hours == 0.0 || self.unsized_card_hours < self.card_hours)
            .then_some(self.to_save)
    }

    /// What the savings' slowdown rests on. Absent if they involve no slice.
    pub fn slowdown(&self) -> Option<&'static str> {
        match self.saved + self.to_save {
            Saving {
                is_measured: true,
                is_assumed: true,
                ..
            } => Some("mixed"),
            Saving {
                is_measured: true, ..
            } => Some("measured"),
            Saving {
                is_assumed: true, ..
            } => Some("assumed"),
            _ => None,
        }
    }
}

impl Serialize for Tally {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // Adding zero turns -0 into 0.
        let hours = |hours: f64| (hours * 1e6).round() / 1e6 + 0.0;
        let fields = json!({
            "runs": self.runs,
            "total_runs": self.total_runs,
            "untimed_runs": self.untimed_runs,
            "oom_runs": self.oom_runs,
            "reserved_runs": self.reserved_runs,
            "first_ended": self.first_ended,
            "last_ended": self.last_ended,
            "held_mib": self.mean_held().map(|memory| memory.0),
            "used_mib": self.used.memory().map(|memory| memory.0),
            "card_hours": hours(self.card_hours),
            "saved_hours": hours(self.saved.hours),
            "saved_hours_unslowed": hours(self.saved.unslowed_hours),
            "to_save_hours": hours(self.to_save.hours),
            "to_save_hours_unslowed": hours(self.to_save.unslowed_hours),
            "unsized_hours": hours(self.unsized_card_hours),
            "slowdown": self.slowdown(),
        });
        fields.serialize(serializer)
    }
}

impl Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        tallies.fold(Self::default(), |a, b| Self {
            runs: a.runs + b.runs,
            total_runs: a.total_runs.saturating_add(b.total_runs),
            untimed_runs: a.untimed_runs + b.untimed_runs,
            oom_runs: a.oom_runs + b.oom_runs,
            reserved_runs: a.reserved_runs + b.reserved_runs,
            first_ended: a.first_ended.into_iter().chain(b.first_ended).min(),
            last_ended: a.last_ended.max(b.last_ended),
            held_by_all: a.held_by_all + b.held_by_all,
            held: a.held + b.held,
            used: a.used + b.used,
            card_hours: a.card_hours + b.card_hours,
            saved: a.saved + b.saved,
            to_save: a.to_save + b.to_save,
            unsized_card_hours: a.unsized_card_hours + b.unsized_card_hours,
        })
    }
}

impl Mean {
    pub fn memory(self) -> Option<Mib> {
        (self.seconds > 0.0).then(|| Mib((self.mib_seconds / self.seconds).round() as u64))
    }
}

impl Add for Mean {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            mib_seconds: self.mib_seconds + other.mib_seconds,
            seconds: self.seconds + other.seconds,
        }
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

impl Add for Saving {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            hours: self.hours + other.hours,
            unslowed_hours: self.unslowed_hours + other.unslowed_hours,
            is_measured: self.is_measured || other.is_measured,
            is_assumed: self.is_assumed || other.is_assumed,
        }
    }
}

impl Neg for Saving {
    type Output = Self;

    fn neg(self) -> Self {
        Self {
            hours: -self.hours,
            unslowed_hours: -self.unslowed_hours,
            ..self
        }
    }
}
