//! Samples each device's memory, and credits it to the containers that use the device.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::cgroup::RunId;
use super::observation::{DeviceReading, Observation};
use super::probe_report::ProbeReport;
use super::process::{self, Process};
use crate::agent::device_id::DeviceId;
use crate::agent::last_error::LastError;
use crate::api::gpu_node::device_label;
use crate::cluster::watch::Trigger;
use crate::nvml::{DriverError, Fault, FaultCause, Meter, NvmlCard};
use crate::units::Mib;

pub const SAMPLE_EVERY: Duration = Duration::from_millis(100);
/// Listing processes takes the driver's lock for milliseconds, so it follows changes in memory.
const LIST_AFTER_CHANGE: Duration = Duration::from_millis(500);
const LIST_WHEN_STEADY: Duration = Duration::from_secs(5);
/// A longer silence could hide a peak.
pub const LONGEST_GAP: Duration = Duration::from_secs(3);
/// A new container may be on the GPU before its pod's status names it.
const KEEP_UNNAMED: Duration = Duration::from_secs(600);

struct SampledDevice {
    label: String,
    meter: Meter,
    capacity: Mib,
    sm_count: Option<u32>,
    processes: BTreeMap<u32, (Process, Mib)>,
    /// When processes were last listed, and the memory in use then.
    listed: Option<(Instant, Mib)>,
    sampled_at: Option<Instant>,
    last_error: LastError,
}

#[derive(Clone, Copy)]
struct MemorySample {
    at: Instant,
    used: Mib,
    follows_a_gap: bool,
}

#[derive(Default)]
struct SamplerFindings {
    /// Each with the time of its last sample.
    runs: BTreeMap<RunId, (Instant, Observation)>,
    /// By card index.
    cards: BTreeMap<u32, CardFindings>,
    /// When each sample that is under way began, by card index.
    sampling_since: BTreeMap<u32, Instant>,
}

#[derive(Clone, Default, PartialEq)]
struct CardFindings {
    /// The runs that had a process when last listed.
    present: BTreeSet<RunId>,
    occupied: BTreeSet<DeviceId>,
    fault: Option<FaultCause>,
}

type CardDevices = Arc<Mutex<BTreeMap<DeviceId, SampledDevice>>>;

/// Only the lock on one card's devices is held during a driver call. So a call that hangs holds up
/// no other card, and keeps no one from what was found before.
#[derive(Clone, Default)]
pub struct Sampler {
    /// By card index.
    devices: Arc<Mutex<BTreeMap<u32, CardDevices>>>,
    findings: Arc<Mutex<SamplerFindings>>,
}

impl Sampler {
    /// Each card needs a thread that runs this.
    pub fn sample_for_ever(&self, card: u32, trigger: &Trigger) {
        loop {
            let found = self.sample_card(card);
            let mut findings = self.findings.lock();
            findings.sampling_since.remove(&card);
            let before = findings.cards.entry(card).or_default();
            if before.occupied != found.occupied || before.fault != found.fault {
                trigger.notify();
            }
            *before = found;
            drop(findings);
            std::thread::sleep(SAMPLE_EVERY);
        }
    }

    fn devices_of(&self, card: u32) -> CardDevices {
        self.devices.lock().entry(card).or_default().clone()
    }

    /// Samples this card's devices from now on, in place of those that it had.
    pub fn watch(&self, card: &NvmlCard) {
        let devices = self.devices_of(card.index);
        let mut devices = devices.lock();
        let mut before = std::mem::take(&mut *devices);
        for device in &card.devices {
            let Some(meter) = card.meter(device).cloned() else {
                continue;
            };
            let id = DeviceId::of(card, device);
            let sampled = match before.remove(&id) {
                Some(sampled) => SampledDevice { meter, ..sampled },
                None => SampledDevice {
                    label: device_label(card.index, device.slice.as_ref()),
                    meter,
                    capacity: device.memory,
                    sm_count: device.sm_count,
                    processes: BTreeMap::new(),
                    listed: None,
                    sampled_at: None,
                    last_error: LastError::default(),
                },
            };
            devices.insert(id, sampled);
        }
    }

    /// Returns once no call on these devices is under way.
    pub fn pause(&self, card: u32, ids: &BTreeSet<DeviceId>) {
        self.devices_of(card)
            .lock()
            .retain(|id, _| !ids.contains(id));
    }

    /// The devices that have a process.
    pub fn occupied(&self) -> BTreeSet<DeviceId> {
        let cards = &self.findings.lock().cards;
        cards
            .values()
            .flat_map(|card| card.occupied.clone())
            .collect()
    }

    /// What the driver blamed on each card in its last round of samples.
    pub fn faults(&self) -> Vec<Fault> {
        let cards = &self.findings.lock().cards;
        let fault =
            |(index, card): (&u32, &CardFindings)| Some(Fault::of_card(*index, card.fault?));
        cards.iter().filter_map(fault).collect()
    }

    /// Absent between rounds of samples.
    pub fn sampling_since(&self, card: u32) -> Option<Instant> {
        self.findings.lock().sampling_since.get(&card).copied()
    }

    pub fn observation(&self, run: &str) -> Option<Observation> {
        let findings = self.findings.lock();
        let (at, observation) = findings.runs.get(run)?;
        let mut observation = observation.clone();
        // A driver that hangs or fails until the run is over leaves no later sample to show the gap.
        let is_present = findings
            .cards
            .values()
            .any(|card| card.present.contains(run));
        observation.partly_watched |= is_present && at.elapsed() > LONGEST_GAP;
        Some(observation)
    }

    pub fn report(&self, pid: u32, report: ProbeReport) {
        if let Some(run) = process::run_of(pid)
            && let Some((_, observation)) = self.findings.lock().runs.get_mut(&run)
        {
            observation.peaks.report(pid, report);
        }
    }

    /// Forgets containers that are off the GPU and that no pod names.
    pub fn forget_all_but(&self, named: &BTreeSet<RunId>) {
        let runs = &mut self.findings.lock().runs;
        runs.retain(|run, (at, _)| named.contains(run) || at.elapsed() < KEEP_UNNAMED);
    }

    fn sample_card(&self, card: u32) -> CardFindings {
        let mut found = CardFindings::default();
        for (id, device) in self.devices_of(card).lock().iter_mut() {
            self.findings
                .lock()
                .sampling_since
                .insert(card, Instant::now());
            let sampled = device.sample();
            if let Some(error) = device.last_error.if_new(&sampled) {
                tracing::warn!(device = device.label, error, "cannot sample");
            }
            match sampled {
                Ok(sample) => self.findings.lock().credit(device, sample),
                // A failure leaves a gap, which marks the run.
                Err(error) => found.fault = found.fault.or(error.fault()),
            }
            found.present.extend(device.runs());
            if !device.processes.is_empty() {
                found.occupied.insert(id.clone());
            }
        }
        found
    }
}

impl SamplerFindings {
    fn credit(&mut self, device: &SampledDevice, sample: MemorySample) {
        for (run, memory) in shares(sample.used, device.processes.values()) {
            let (at, observation) = self
                .runs
                .entry(run.clone())
                .or_insert((sample.at, Observation::default()));
            *at = sample.at;
            observation.partly_watched |= sample.follows_a_gap;
            let reading = DeviceReading {
                peak: memory,
                capacity: device.capacity,
                sm_count: device.sm_count,
            };
            observation.add_sample(&device.label, reading, &device.processes_of(run));
        }
    }
}

impl SampledDevice {
    fn runs(&self) -> impl Iterator<Item = RunId> {
        self.processes
            .values()
            .filter_map(|(process, _)| process.run.clone())
    }

    fn processes_of(&self, run: &RunId) -> Vec<(u32, &Process)> {
        let all = self
            .processes
            .iter()
            .map(|(pid, (process, _))| (*pid, process));
        all.filter(|(_, process)| process.run.as_ref() == Some(run))
            .collect()
    }

    fn sample(&mut self) -> Result<MemorySample, DriverError> {
        // With no figure of the device's own, each container is charged its processes.
        let used = if self.meter.is_by_process() {
            Mib(0)
        } else {
            self.meter.used()?
        };
        if self.is_listing_due(used) {
            self.list_processes()?;
            self.listed = Some((Instant::now(), used));
        }
        let at = Instant::now();
        let follows_a_gap = self.sampled_at.is_none_or(|last| at - last >= LONGEST_GAP);
        self.sampled_at = Some(at);
        Ok(MemorySample {
            at,
            used,
            follows_a_gap,
        })
    }

    fn is_listing_due(&self, used: Mib) -> bool {
        let Some((at, used_then)) = self.listed else {
            return true;
        };
        if self.meter.is_by_process() {
            return at.elapsed() > LIST_AFTER_CHANGE;
        }
        if used == used_then {
            return at.elapsed() > LIST_WHEN_STEADY;
        }
        self.processes.is_empty() || at.elapsed() > LIST_AFTER_CHANGE
    }

    fn list_processes(&mut self) -> Result<(), DriverError> {
        let listed = self.meter.processes()?;
        let mut known = std::mem::take(&mut self.processes);
        for (pid, memory) in listed {
            let process = match known.remove(&pid) {
                Some((process, _)) => process,
                None => process::inspect(pid),
            };
            self.processes.insert(pid, (process, memory));
        }
        Ok(())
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
