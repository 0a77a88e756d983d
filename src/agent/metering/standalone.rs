//! Measures this process's descendants on the machine's own GPUs, with no Kubernetes.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tokio::task::block_in_place;

use super::observation::{DeviceReading, Observation};
use super::probe::ProbeListener;
use super::process::{self, Process};
use super::sampler::SAMPLE_EVERY;
use crate::api::gpu_node::device_label;
use crate::frameworks::DetectedFramework;
use crate::nvml::{Driver, Meter};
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
struct CommandFindings {
    by_process: Observation,
    by_difference: Observation,
    reporters: BTreeMap<u32, Process>,
}

struct CommandDevice {
    label: String,
    meter: Meter,
    capacity: Mib,
    used_before: Mib,
    /// Each listed process, if it is one of the command's.
    known: BTreeMap<u32, Option<Process>>,
}

pub struct CommandMeter {
    devices: Vec<CommandDevice>,
    findings: Arc<Mutex<CommandFindings>>,
}

impl CommandMeter {
    pub fn open() -> Result<Self> {
        let driver = Driver::load()?;
        let mut devices = Vec::new();
        for index in 0..driver.card_count()? {
            let card = driver.read_card(index)?;
            for device in &card.devices {
                let Some(meter) = card.meter(device) else {
                    continue;
                };
                devices.push(CommandDevice {
                    label: device_label(index, device.slice.as_ref()),
                    meter: meter.clone(),
                    capacity: device.memory,
                    used_before: meter.used()?,
                    known: BTreeMap::new(),
                });
            }
        }
        ensure!(
            !devices.is_empty(),
            "the driver shows no GPU that a program could use"
        );
        Ok(Self {
            devices,
            findings: Arc::default(),
        })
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

    pub async fn sample_for_ever(&mut self) -> Infallible {
        loop {
            block_in_place(|| {
                for device in &mut self.devices {
                    device.sample(&self.findings);
                }
            });
            tokio::time::sleep(SAMPLE_EVERY).await;
        }
    }

    pub fn measurement(&self, outcome: Outcome) -> Option<Measurement> {
        let CommandFindings {
            by_process,
            by_difference,
            reporters,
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
        let run = Run {
            outcome,
            peak: Some(largest.peak),
            capacity: Some(largest.capacity),
            reserved: observation.reserved,
            unified: observation.unified,
            probed: stats.map(|stats| stats.probed),
            partly_watched: observation.partly_watched,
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

impl CommandDevice {
    fn sample(&mut self, findings: &Mutex<CommandFindings>) {
        let used = self.meter.used();
        let listed = self.meter.processes();
        let CommandFindings {
            by_process,
            by_difference,
            ..
        } = &mut *findings.lock();
        let Ok(used) = used else {
            by_process.partly_watched = true;
            by_difference.partly_watched = true;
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
