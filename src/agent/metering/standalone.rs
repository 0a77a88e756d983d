//! Measures this process's descendants on the machine's own GPUs, with no Kubernetes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use super::observation::{DeviceReading, Observation};
use super::probe::ProbeListener;
use super::process::{self, Process};
use super::sampler::{LONGEST_GAP, SAMPLE_EVERY};
use crate::api::gpu_node::device_label;
use crate::frameworks::DetectedFramework;
use crate::nvml::{Driver, DriverError, Meter, UsableDevice};
use crate::sizing::{Outcome, Run};
use crate::units::Mib;

/// Stands for all the processes of the command, where the driver gives PIDs that are not this namespace's.
const UNKNOWN_PID: u32 = 0;
/// Less than any CUDA context.
const NOISE: Mib = Mib(64);
/// A card that has not answered by then is skipped.
const OPEN_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Measurement {
    pub run: Run,
    pub seen: DetectedFramework,
    pub devices: Vec<String>,
    /// The driver did not list the command's processes, so the rise in its device's memory was taken.
    pub is_by_difference: bool,
}

#[derive(Default)]
struct CommandFindings {
    by_process: Observation,
    by_difference: Observation,
    reporters: BTreeMap<u32, Process>,
    /// By device label.
    sampled_at: BTreeMap<String, Instant>,
    /// The labels of the devices whose samples could have missed a peak.
    with_gaps: BTreeSet<String>,
    is_over: bool,
}

struct CommandDevice {
    label: String,
    meter: Meter,
    capacity: Mib,
    used_before: Mib,
    /// Each listed process, if it is one of the command's.
    known: BTreeMap<u32, Option<Process>>,
}

/// Each card has a thread, so that one that hangs holds up neither the others nor the command.
pub struct CommandMeter {
    findings: Arc<Mutex<CommandFindings>>,
    /// Each thread says once how many devices its card has, and hangs up when it ends.
    threads: mpsc::Receiver<(u32, Result<usize, DriverError>)>,
    /// The cards that are not measured, each with the reason.
    pub skipped: Vec<String>,
}

impl CommandMeter {
    /// Samples from now on. It needs no root.
    pub fn open() -> Result<Self> {
        let driver = Driver::load()?;
        let card_count = driver.card_count()?;
        let (opened, threads) = mpsc::channel();
        let mut meter = Self {
            findings: Arc::default(),
            threads,
            skipped: Vec::new(),
        };
        for index in 0..card_count {
            let (opened, findings) = (opened.clone(), meter.findings.clone());
            let work = move || match CommandDevice::all_of(driver, index) {
                Ok(devices) => {
                    _ = opened.send((index, Ok(devices.len())));
                    sample_until_over(devices, &findings);
                }
                Err(error) => _ = opened.send((index, Err(error))),
            };
            thread::Builder::new()
                .spawn(work)
                .context("cannot start a thread")?;
        }
        drop(opened);
        let device_count = meter.wait_for_cards(card_count);
        ensure!(
            device_count > 0,
            "the driver shows no GPU that a program could use{}",
            meter
                .skipped
                .iter()
                .map(|why| format!("; {why}"))
                .collect::<String>()
        );
        Ok(meter)
    }

    /// Returns how many devices they have.
    fn wait_for_cards(&mut self, card_count: u32) -> usize {
        let give_up = Instant::now() + OPEN_TIMEOUT;
        let next = || {
            self.threads
                .recv_timeout(give_up.saturating_duration_since(Instant::now()))
                .ok()
        };
        let answers: BTreeMap<_, _> = std::iter::from_fn(next).take(card_count as usize).collect();
        for index in 0..card_count {
            let why = match answers.get(&index) {
                Some(Ok(1..)) => continue,
                Some(Ok(0)) => "it is in MIG mode, with no slice to be seen".into(),
                Some(Err(error)) => error.to_string(),
                None => "it does not answer".into(),
            };
            self.skipped
                .push(format!("{}: {why}", device_label(index, None)));
        }
        answers.into_values().flatten().sum()
    }

    pub fn serve_probe(&self, folder: &Path) -> Result<()> {
        let findings = self.findings.clone();
        let listener = ProbeListener::install(folder)?;
        tokio::spawn(listener.serve(move |pid, report| {
            let findings = &mut *findings.lock();
            findings
                .reporters
                .entry(pid)
                .or_insert_with(|| process::inspect(pid));
            findings.by_process.peaks.report(pid, report.clone());
            findings.by_difference.peaks.report(UNKNOWN_PID, report);
        }));
        Ok(())
    }

    pub fn measurement(&self, outcome: Outcome) -> Option<Measurement> {
        let CommandFindings {
            by_process,
            by_difference,
            reporters,
            sampled_at,
            with_gaps,
            ..
        } = &mut *self.findings.lock();
        let is_by_difference = by_process.devices.is_empty();
        for reporter in reporters.values() {
            by_difference.add_processes(&[(UNKNOWN_PID, reporter)], Mib(0));
        }
        let observation = if is_by_difference {
            by_difference
        } else {
            by_process
        };
        let largest = observation.largest_reading()?;
        let stats = observation
            .allocator_stats(outcome)
            .filter(|_| !is_by_difference || reporters.len() == 1);
        let has_gap = |label: &String| {
            with_gaps.contains(label)
                || sampled_at
                    .get(label)
                    .is_some_and(|at| at.elapsed() > LONGEST_GAP)
        };
        let run = Run {
            outcome,
            peak: Some(largest.peak),
            capacity: Some(largest.capacity),
            reserved: observation.reserved,
            unified: observation.unified,
            probed: stats.map(|stats| stats.probed),
            partly_watched: observation.devices.keys().any(has_gap),
            ..Run::default()
        };
        let seen = observation
            .seen
            .and(stats.map(|stats| stats.seen).unwrap_or_default());
        Some(Measurement {
            run,
            seen,
            devices: observation.devices.keys().cloned().collect(),
            is_by_difference,
        })
    }
}

impl Drop for CommandMeter {
    /// The process should not exit in the middle of a driver call, unless that hangs.
    fn drop(&mut self) {
        self.findings.lock().is_over = true;
        while self.threads.recv_timeout(LONGEST_GAP).is_ok() {}
    }
}

fn sample_until_over(mut devices: Vec<CommandDevice>, findings: &Mutex<CommandFindings>) {
    while !findings.lock().is_over {
        for device in &mut devices {
            device.sample(findings);
        }
        thread::sleep(SAMPLE_EVERY);
    }
}

impl CommandDevice {
    fn all_of(driver: Driver, card: u32) -> Result<Vec<Self>, DriverError> {
        let open = |device: UsableDevice| {
            Ok(Self {
                used_before: device.meter.used()?,
                label: device.label,
                meter: device.meter,
                capacity: device.memory,
                known: BTreeMap::new(),
            })
        };
        driver.usable_devices(card)?.into_iter().map(open).collect()
    }

    fn sample(&mut self, findings: &Mutex<CommandFindings>) {
        let used = self.meter.used();
        let listed = self.meter.processes();
        let CommandFindings {
            by_process,
            by_difference,
            sampled_at,
            with_gaps,
            ..
        } = &mut *findings.lock();
        let last = sampled_at.insert(self.label.clone(), Instant::now());
        if used.is_err() || last.is_some_and(|at| at.elapsed() > LONGEST_GAP) {
            with_gaps.insert(self.label.clone());
        }
        let Ok(used) = used else { return };
        let listed = listed.unwrap_or_default();
        self.known.retain(|pid, _| listed.contains_key(pid));
        for pid in listed.keys() {
            let is_ours = || process::lineage(*pid).any(|ancestor| ancestor == std::process::id());
            self.known
                .entry(*pid)
                .or_insert_with(|| is_ours().then(|| process::inspect(*pid)));
        }
        let ours: Vec<_> = self
            .known
            .iter()
            .filter_map(|(pid, process)| Some((*pid, process.as_ref()?)))
            .collect();
        let reading = |peak| DeviceReading {
            peak,
            capacity: self.capacity,
            sm_count: None,
        };
        let rise = used.less(self.used_before);
        if !ours.is_empty() {
            let sum = Mib(ours
                .iter()
                .filter_map(|(pid, _)| listed.get(pid))
                .map(|memory| memory.0)
                .sum());
            let is_alone = ours.len() == listed.len();
            let memory = if is_alone { sum.max(rise) } else { sum };
            by_process.add_sample(&self.label, reading(memory), &ours);
        } else if rise > NOISE
            && !listed
                .keys()
                .any(|pid| process::lineage(*pid).nth(1).is_some())
        {
            by_difference.add_sample(
                &self.label,
                reading(rise),
                &[(UNKNOWN_PID, &Process::default())],
            );
        }
    }
}
