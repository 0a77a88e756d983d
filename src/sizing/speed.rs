//! How long a workload's run takes on each device, from the times of its earlier runs.

use std::time::Duration;

use super::run::{Outcome, Run, covers, usable_size};
use super::speed_curve::{SpeedClass, SpeedCurve, Timing, fit_curves};
use crate::device::{DeviceSize, is_same_size};
use crate::units::Mib;

/// Times are compared only between inputs whose sizes are about this close.
const ALIKE: f64 = 1.05;

#[derive(Clone, Debug, Default)]
pub struct Speeds {
    /// A full card is one with this much memory.
    largest_card: Mib,
    likely: SpeedCurve,
    /// The steepest curve that the runs leave plausible.
    cautious: SpeedCurve,
    /// Of all sizes.
    timings: Vec<Timing>,
    /// That of the size in question.
    size_band: Option<i64>,
    /// Seconds, of the runs up to the nearest size that covers the one in question, or else of all.
    covering: Vec<(SpeedClass, f64)>,
}

impl Speeds {
    /// `devices` are those that the workload can be given. A run on any other says nothing of the
    /// curve, and its time counts as a full card's.
    pub fn of(history: &[Run], size: Option<f64>, devices: &[DeviceSize]) -> Self {
        let card_sizes = devices.iter().map(|device| device.card_memory);
        let mut speeds = Self {
            largest_card: card_sizes.max().unwrap_or_default(),
            size_band: size_band(size),
            ..Self::default()
        };
        let timed = || history.iter().filter(|run| run.is_timed());
        let nearest = size.and_then(|size| {
            let sizes = timed().filter_map(|run| run.size);
            sizes.filter(|other| *other >= size).reduce(f64::min)
        });
        for run in timed() {
            let seconds = f64::from(run.seconds.unwrap_or(0).max(1));
            let class = device_of(run, devices).map(|device| speeds.class_of(device));
            if nearest.is_none() || covers(nearest, run.size) {
                let class = class.unwrap_or(SpeedClass::FULL_CARD);
                speeds.covering.push((class, seconds));
            }
            // A run that spills to the host is slow for another reason.
            if let Some(class) = class.filter(|_| !run.unified) {
                speeds.timings.push(Timing {
                    class,
                    size_band: size_band(run.size),
                    log_seconds: seconds.ln(),
                });
            }
        }
        (speeds.likely, speeds.cautious) = fit_curves(&speeds.timings);
        speeds
    }

    /// How many times as long a run takes on this device as on a full card of the largest size.
    pub fn slowdown(&self, device: &DeviceSize) -> f64 {
        self.likely.slowdown(self.class_of(device))
    }

    pub fn is_untimed(&self) -> bool {
        self.timings.is_empty()
    }

    /// Whether only full cards have been timed, and one run of this size on a slice would show the curve.
    pub fn awaits_a_trial(&self) -> bool {
        let mut timings = self.timings.iter();
        let has_this_size = timings
            .clone()
            .any(|timing| timing.size_band == self.size_band);
        has_this_size && timings.all(|timing| timing.class.speed_share >= 1.0)
    }

    /// How many runs were timed on devices like this one.
    pub fn timed_runs(&self, device: &DeviceSize) -> usize {
        let class = self.class_of(device);
        let timings = self.timings.iter();
        timings.filter(|timing| timing.class == class).count()
    }

    /// What a run of this size would take on the device. Absent if none of this size was timed.
    pub fn typical_time(&self, device: &DeviceSize) -> Option<Duration> {
        let mut on_a_full_card = Vec::new();
        for timing in &self.timings {
            if timing.size_band == self.size_band {
                on_a_full_card.push(timing.log_seconds - self.likely.slowdown(timing.class).ln());
            }
        }
        let mean = on_a_full_card.iter().sum::<f64>() / on_a_full_card.len() as f64;
        Duration::try_from_secs_f64(mean.exp() * self.slowdown(device)).ok()
    }

    /// What the slowest run could have taken on this device. A missed deadline loses the run, so
    /// this allows for what is not yet known of the curve. Absent if no run was timed.
    pub fn longest_time(&self, device: &DeviceSize) -> Option<Duration> {
        let there = self.class_of(device);
        let times = self.covering.iter().flat_map(|(here, seconds)| {
            [&self.likely, &self.cautious]
                .map(|curve| seconds * curve.slowdown(there) / curve.slowdown(*here))
        });
        Duration::try_from_secs_f64(times.reduce(f64::max)?.round()).ok()
    }

    fn class_of(&self, device: &DeviceSize) -> SpeedClass {
        let is_largest = is_same_size(device.card_memory, self.largest_card);
        SpeedClass {
            speed_share: device.speed_share,
            card_size: if is_largest || self.largest_card < device.card_memory {
                1.0
            } else {
                device.card_memory.0.max(1) as f64 / self.largest_card.0 as f64
            },
        }
    }
}

impl Run {
    pub fn is_timed(&self) -> bool {
        self.outcome == Outcome::Succeeded && self.seconds.is_some()
    }
}

fn size_band(size: Option<f64>) -> Option<i64> {
    usable_size(size).map(|size| size.log(ALIKE).round() as i64)
}

/// A run records its device's memory, and a slice's SMs.
fn device_of<'a>(run: &Run, devices: &'a [DeviceSize]) -> Option<&'a DeviceSize> {
    let capacity = run.capacity?;
    let could_be = |device: &&DeviceSize| {
        let has_its_sms = match (run.sm_count, device.sm_count) {
            (Some(own), Some(other)) => own == other,
            _ => device.is_full_card(),
        };
        has_its_sms && is_same_size(capacity, device.memory)
    };
    let possible = devices.iter().filter(could_be);
    possible.min_by_key(|device| device.memory.0.abs_diff(capacity.0))
}
