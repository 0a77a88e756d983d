//! Samples each device's memory, and credits it to the containers that use the device.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::cgroup::RunId;
use super::probe::ProbeReport;
use super::process::{self, Process, inspect};
use super::process_peaks::{AllocatorStats, ProcessPeaks};
use crate::agent::devices::DeviceId;
use crate::agent::lock;
use crate::api::gpu_node::device_label;
use crate::cluster::watch::Trigger;
use crate::frameworks::{DetectedFramework, Framework};
use crate::nvml::{self, DeviceState, Meter, NvmlCard};
use crate::units::Mib;

pub const SAMPLE_EVERY: Duration = Duration::from_millis(100);
/// Listing processes takes the driver's lock for milliseconds, so it follows changes in memory.
const LIST_AFTER_CHANGE: Duration = Duration::from_millis(500);
const LIST_WHEN_STEADY: Duration = Duration::from_secs(5);
/// A longer silence could hide a peak.
const LONGEST_GAP: Duration = Duration::from_secs(3);

/// What was seen of one container.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observation {
    /// By device label.
    pub devices: BTreeMap<String, Reading>,
    pub seen: DetectedFramework,
    pub reserved: bool,
    pub unified: bool,
    pub partly_watched: bool,
    pub python_path: Option<String>,
    pub peaks: ProcessPeaks,
}

impl Observation {
    pub fn add(&mut self, processes: &[(u32, &Process)], memory: Mib) {
        for (_, process) in processes {
            self.seen = self.seen.and(process.seen);
            self.reserved |= process.reserves;
            self.unified |= process.spills;
            if self.python_path.is_none() {
                self.python_path.clone_from(&process.python_path);
            }
        }
        self.peaks.sample(
            &processes.iter().map(|(pid, _)| *pid).collect::<Vec<_>>(),
            memory,
        );
    }

    /// A server's cache counts as live data, and the probe does not say which of several devices it means.
    pub fn allocator_stats(&self, as_upper_bound: bool) -> Option<AllocatorStats> {
        let is_moot = self.unified
            || self.seen.framework.is_some_and(Framework::always_reserves)
            || self.devices.len() > 1;
        self.peaks
            .allocator_stats(as_upper_bound)
            .filter(|_| !is_moot)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Reading {
    pub peak: Mib,
    pub capacity: Mib,
    pub sm_count: Option<u32>,
}

struct Target {
    label: String,
    meter: Meter,
    blank: Reading,
    processes: BTreeMap<u32, (Process, Mib)>,
    /// When processes were last listed, and the memory in use then.
    listed: Option<(Instant, Mib)>,
    last: Option<Sample>,
}

#[derive(Clone, Copy)]
struct Sample {
    at: Instant,
    used: Mib,
    follows_a_gap: bool,
    /// Most samples repeat the one before, and show only that the device is still watched.
    is_news: bool,
}

#[derive(Default)]
struct Findings {
    runs: BTreeMap<RunId, (Instant, Observation)>,
    /// The runs that had a process when last listed.
    present: BTreeSet<RunId>,
    occupied: BTreeSet<DeviceId>,
}

/// Two locks, so that a driver call that hangs keeps no one from what was found before.
#[derive(Clone, Default)]
pub struct Sampler {
    targets: Arc<Mutex<BTreeMap<DeviceId, Target>>>,
    findings: Arc<Mutex<Findings>>,
}

impl Sampler {
    pub fn start(trigger: Trigger) -> std::io::Result<Self> {
        let sampler = Self::default();
        let shared = sampler.clone();
        std::thread::Builder::new()
            .name("sampler".into())
            .spawn(move || {
                loop {
                    if shared.sample_all() {
                        trigger.notify();
                    }
                    std::thread::sleep(SAMPLE_EVERY);
                }
            })?;
        Ok(sampler)
    }

    /// Samples this card's devices from now on, in place of those that it had.
    pub fn watch(&self, card: &NvmlCard) {
        let mut targets = lock(&self.targets);
        let mut before: BTreeMap<_, _> = targets
            .extract_if(.., |id, _| id.card_uuid == card.uuid)
            .collect();
        for device in &card.devices {
            let DeviceState::Ready { meter, .. } = &device.state else {
                continue;
            };
            let id = DeviceId::of(card, device);
            let target = match before.remove(&id) {
                Some(target) => Target {
                    meter: meter.clone(),
                    ..target
                },
                None => Target {
                    label: device_label(card.index, device.slice.as_ref()),
                    meter: meter.clone(),
                    blank: Reading {
                        peak: Mib(0),
                        capacity: device.memory,
                        sm_count: device.sm_count,
                    },
                    processes: BTreeMap::new(),
                    listed: None,
                    last: None,
                },
            };
            targets.insert(id, target);
        }
    }

    /// Returns once no call on these devices is under way.
    pub fn pause(&self, ids: &BTreeSet<DeviceId>) {
        lock(&self.targets).retain(|id, _| !ids.contains(id));
    }

    /// The devices that have a process.
    pub fn occupied(&self) -> BTreeSet<DeviceId> {
        lock(&self.findings).occupied.clone()
    }

    pub fn observation(&self, run: &str) -> Option<Observation> {
        let findings = lock(&self.findings);
        let (at, observation) = findings.runs.get(run)?;
        // A driver that hangs or fails until the run is over leaves no later sample to show the gap.
        let stalled = findings.present.contains(run) && at.elapsed() > LONGEST_GAP;
        Some(Observation {
            partly_watched: observation.partly_watched || stalled,
            ..observation.clone()
        })
    }

    pub fn report(&self, pid: u32, report: ProbeReport) {
        let run = process::run_of(pid);
        if let Some((_, observation)) = lock(&self.findings).runs.get_mut(&run.unwrap_or_default())
        {
            observation.peaks.report(pid, report);
        }
    }

    /// Forgets containers that are off the GPU and that no pod names. A new one may precede its pod's status.
    pub fn forget_all_but(&self, named: &BTreeSet<RunId>) {
        lock(&self.findings)
            .runs
            .retain(|run, (at, _)| named.contains(run) || at.elapsed() < Duration::from_secs(600));
    }

    /// Returns whether the set of occupied devices changed.
    fn sample_all(&self) -> bool {
        let (mut targets, mut has_news) = (lock(&self.targets), false);
        for target in targets.values_mut() {
            // A failure leaves a gap, which marks the run. It is not logged, at ten a second.
            let Ok(sample) = target.sample() else {
                continue;
            };
            lock(&self.findings).credit(target, sample);
            has_news |= sample.is_news;
        }
        let occupied = targets
            .iter()
            .filter(|(_, target)| !target.processes.is_empty())
            .map(|(id, _)| id);
        let mut findings = lock(&self.findings);
        let has_changed = !occupied.clone().eq(&findings.occupied);
        if has_changed || has_news {
            findings.occupied = occupied.cloned().collect();
            findings.present = targets.values().flat_map(Target::runs).cloned().collect();
        }
        has_changed
    }
}

impl Findings {
    fn credit(&mut self, target: &Target, sample: Sample) {
        if !sample.is_news {
            for run in target.runs() {
                self.runs
                    .get_mut(run)
                    .into_iter()
                    .for_each(|(at, _)| *at = sample.at);
            }
            return;
        }
        for (run, memory) in shares(sample.used, target.processes.values()) {
            let (at, observation) = self
                .runs
                .entry(run.clone())
                .or_insert((sample.at, Observation::default()));
            *at = sample.at;
            let reading = observation
                .devices
                .entry(target.label.clone())
                .or_insert(target.blank);
            reading.peak = reading.peak.max(memory);
            observation.partly_watched |= sample.follows_a_gap;
            let processes = target
                .processes
                .iter()
                .map(|(pid, (process, _))| (*pid, process));
            let own: Vec<_> = processes
                .filter(|(_, process)| process.run.as_ref() == Some(run))
                .collect();
            observation.add(&own, memory);
        }
    }
}

impl Target {
    fn runs(&self) -> impl Iterator<Item = &RunId> {
        self.processes
            .values()
            .filter_map(|(process, _)| process.run.as_ref())
    }

    fn sample(&mut self) -> Result<Sample, nvml::DriverError> {
        let used = self.meter.used()?;
        let due = self.listed.is_none_or(|(at, used_then)| {
            let changed = used != used_then;
            at.elapsed() > LIST_WHEN_STEADY
                || changed && (self.processes.is_empty() || at.elapsed() > LIST_AFTER_CHANGE)
        });
        if due {
            let listed = self.meter.processes()?;
            let mut known = std::mem::take(&mut self.processes);
            let process = |(pid, memory)| {
                (
                    pid,
                    (
                        known
                            .remove(&pid)
                            .map_or_else(|| inspect(pid), |(process, _)| process),
                        memory,
                    ),
                )
            };
            self.processes = listed.into_iter().map(process).collect();
            self.listed = Some((Instant::now(), used));
        }
        let at = Instant::now();
        let follows_a_gap = self.last.is_none_or(|last| at - last.at >= LONGEST_GAP);
        let is_news = due || follows_a_gap || self.last.is_none_or(|last| last.used != used);
        Ok(*self.last.insert(Sample {
            at,
            used,
            follows_a_gap,
            is_news,
        }))
    }
}

/// A container that has the device to itself is charged all of it, since managed memory shows only there.
fn shares<'a>(
    used: Mib,
    processes: impl Iterator<Item = &'a (Process, Mib)>,
) -> Vec<(&'a RunId, Mib)> {
    let mut sums = BTreeMap::<Option<&RunId>, Mib>::new();
    for (process, memory) in processes {
        let sum = sums.entry(process.run.as_ref()).or_default();
        *sum = sum.plus(*memory);
    }
    let least = if sums.len() == 1 { used } else { Mib(0) };
    sums.into_iter()
        .filter_map(|(run, sum)| Some((run?, sum.max(least))))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn charged(used: u64, processes: &[(Option<&str>, u64)]) -> Vec<(String, u64)> {
        let process = |(run, mib): &(Option<&str>, u64)| {
            (
                Process {
                    run: run.map(String::from),
                    ..Process::default()
                },
                Mib(*mib),
            )
        };
        let processes: Vec<_> = processes.iter().map(process).collect();
        shares(Mib(used), processes.iter())
            .into_iter()
            .map(|(run, memory)| (run.clone(), memory.0))
            .collect()
    }

    #[test]
    fn a_sole_user_is_charged_the_device_and_sharers_their_own_processes() {
        assert_eq!(
            charged(900, &[(Some("a"), 100), (Some("a"), 200)]),
            [("a".into(), 900)]
        );
        assert_eq!(
            charged(900, &[(Some("a"), 100), (Some("b"), 200)]),
            [("a".into(), 100), ("b".into(), 200)]
        );
        assert_eq!(
            charged(900, &[(Some("a"), 100), (None, 700)]),
            [("a".into(), 100)]
        );
    }
}
