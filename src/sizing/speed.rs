//! How long a run takes on each device. Time is taken to grow as SMs shrink.

use std::time::Duration;

use super::run::{Outcome, Run, covers};
use crate::device::Profile;

#[derive(Clone, Debug, Default)]
pub struct Speeds {
    timings: Vec<Timing>,
}

#[derive(Clone, Copy, Debug)]
struct Timing {
    seconds: u32,
    /// Absent where the run's card did not say, which counts as a full card.
    sm_count: Option<u32>,
}

impl Speeds {
    /// From the successful runs up to the nearest size that covers this one, or from all of them.
    pub fn of(history: &[Run], size: Option<f64>) -> Self {
        let succeeded = || {
            history
                .iter()
                .filter(|run| run.outcome == Outcome::Succeeded)
        };
        let nearest = size.and_then(|size| {
            let sizes = succeeded().filter_map(|run| run.size);
            sizes.filter(|other| *other >= size).reduce(f64::min)
        });
        let mut timings = Vec::new();
        for run in succeeded() {
            if let Some(seconds) = run.seconds
                && (nearest.is_none() || covers(nearest, run.size))
            {
                timings.push(Timing {
                    seconds,
                    sm_count: run.sm_count,
                });
            }
        }
        Self { timings }
    }

    /// How many times as long a run takes on this profile as on a full card.
    pub fn slowdown(&self, profile: &Profile, full_card_sms: u32) -> f64 {
        f64::from(full_card_sms) / f64::from(profile.sm_count.max(1))
    }

    /// What the slowest run would have taken on this profile. Absent if none was timed.
    pub fn longest_time(&self, profile: &Profile, full_card_sms: u32) -> Option<Duration> {
        let sm_seconds = self.timings.iter().map(|timing| {
            u64::from(timing.seconds) * u64::from(timing.sm_count.unwrap_or(full_card_sms))
        });
        let seconds = sm_seconds.max()?.div_ceil(profile.sm_count.max(1).into());
        Some(Duration::from_secs(seconds))
    }
}
