//! Measures this process's descendants on the machine's own GPUs, with no Kubernetes.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};

use super::probe;
use super::process::{self, Process};
use super::sampler::{Observation, Reading, SAMPLE_EVERY};
use crate::agent::{blocking, lock};
use crate::api::gpu_node::device_label;
use crate::frameworks::DetectedFramework;
use crate::nvml::{DeviceState, Driver, Meter};
use crate::sizing::{Outcome, Run};
use crate::units::Mib;

/// Stands for all the processes of the command, where the driver gives PIDs that are not this namespace's.
const UNKNOWN_PID: u32 = 0;
/// Less than any CUDA context.
const NOISE: Mib = Mib(64);

pub struct Measurement {
    pub run: Run,
    pub seen: DetectedFramework,
    pub devices: Vec<String>,
    /// The driver did not list the command's processes, so the rise in its device's memory was taken.
    pub is_by_difference: bool,
}

#[derive(Default)]
struct Findings {
    by_process: Observation,
    by_difference: Observation,
    reporters: BTreeMap<u32, Process>,
}

struct Target {
    label: String,
    meter: Meter,
    capacity: Mib,
    used_before: Mib,
    /// Each listed process, if it is one of the command's.
    known: BTreeMap<u32, Option<Process>>,
}

pub struct CommandMeter {
    targets: Vec<Target>,
    findings: Arc<Mutex<Findings>>,
}

impl CommandMeter {
    pub fn open() -> Result<Self> {
        let driver = Driver::load()?;
        let mut targets = Vec::new();
        for index in 0..driver.card_count()? {
            for device in driver.read_card(index)?.devices {
                let DeviceState::Ready { meter, .. } = device.state else {
                    continue;
                };
                let (label, used_before) =
                    (device_label(index, device.slice.as_ref()), meter.used()?);
                targets.push(Target {
                    label,
                    meter,
                    capacity: device.memory,
                    used_before,
                    known: BTreeMap::new(),
                });
            }
        }
        ensure!(
            !targets.is_empty(),
            "the driver shows no GPU that a program could use"
        );
        Ok(Self {
            targets,
            findings: Arc::default(),
        })
    }

    pub fn serve_probe(&self, folder: &Path) -> Result<()> {
        let findings = self.findings.clone();
        probe::serve(folder, move |pid, report| {
            let findings = &mut *lock(&findings);
            findings
                .reporters
                .entry(pid)
                .or_insert_with(|| process::inspect(pid));
            findings.by_process.peaks.report(pid, report.clone());
            findings.by_difference.peaks.report(UNKNOWN_PID, report);
        })
    }

    pub async fn sample_for_ever(&mut self) -> Infallible {
        loop {
            blocking(|| {
                self.targets
                    .iter_mut()
                    .for_each(|target| target.sample(&self.findings))
            });
            tokio::time::sleep(SAMPLE_EVERY).await;
        }
    }

    pub fn measurement(&self, outcome: Outcome) -> Option<Measurement> {
        let Findings {
            by_process,
            by_difference,
            reporters,
        } = &mut *lock(&self.findings);
        let is_by_difference = by_process.devices.is_empty();
        for reporter in reporters.values() {
            by_difference.add(&[(UNKNOWN_PID, reporter)], Mib(0));
        }
        let observation = if is_by_difference {
            by_difference
        } else {
            by_process
        };
        let largest = observation
            .devices
            .values()
            .max_by_key(|reading| reading.peak)?;
        let allocator_stats = observation
            .allocator_stats(outcome == Outcome::Succeeded)
            .filter(|_| !is_by_difference || reporters.len() == 1);
        let run = Run {
            outcome,
            peak: Some(largest.peak),
            capacity: Some(largest.capacity),
            reserved: observation.reserved,
            unified: observation.unified,
            probed: allocator_stats.map(|allocator_stats| allocator_stats.probed),
            partly_watched: observation.partly_watched,
            ..Run::default()
        };
        let seen = observation.seen.and(
            allocator_stats
                .map(|allocator_stats| allocator_stats.seen)
                .unwrap_or_default(),
        );
        Some(Measurement {
            run,
            seen,
            devices: observation.devices.keys().cloned().collect(),
            is_by_difference,
        })
    }
}

impl Target {
    fn sample(&mut self, findings: &Mutex<Findings>) {
        let (used, listed) = (self.meter.used(), self.meter.processes());
        let Findings {
            by_process,
            by_difference,
            ..
        } = &mut *lock(findings);
        let Ok(used) = used else {
            (by_process.partly_watched, by_difference.partly_watched) = (true, true);
            return;
        };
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
        let note = |observation: &mut Observation, processes: &[(u32, &Process)], memory: Mib| {
            let blank = Reading {
                capacity: self.capacity,
                ..Reading::default()
            };
            let reading = observation
                .devices
                .entry(self.label.clone())
                .or_insert(blank);
            reading.peak = reading.peak.max(memory);
            observation.add(processes, memory);
        };
        let rise = used.less(self.used_before);
        if !ours.is_empty() {
            let sum = Mib(ours
                .iter()
                .filter_map(|(pid, _)| listed.get(pid))
                .map(|memory| memory.0)
                .sum());
            note(
                by_process,
                &ours,
                if ours.len() == listed.len() {
                    sum.max(rise)
                } else {
                    sum
                },
            );
        } else if rise > NOISE
            && !listed
                .keys()
                .any(|pid| process::lineage(*pid).nth(1).is_some())
        {
            note(by_difference, &[(UNKNOWN_PID, &Process::default())], rise);
        }
    }
}
