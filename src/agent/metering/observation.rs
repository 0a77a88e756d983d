//! What was seen of one container.

use std::collections::BTreeMap;

use super::process::Process;
use super::process_peaks::{AllocatorStats, ProcessPeaks};
use crate::frameworks::{DetectedFramework, Framework};
use crate::sizing::Outcome;
use crate::units::Mib;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observation {
    /// By device label.
    pub devices: BTreeMap<String, DeviceReading>,
    pub seen: DetectedFramework,
    pub reserved: bool,
    pub unified: bool,
    pub partly_watched: bool,
    pub python_path: Option<String>,
    pub peaks: ProcessPeaks,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DeviceReading {
    pub peak: Mib,
    pub capacity: Mib,
    pub sm_count: Option<u32>,
}

impl Observation {
    /// One sample of a device, on which these processes of the container used `reading.peak`.
    pub fn add_sample(
        &mut self,
        label: &str,
        reading: DeviceReading,
        processes: &[(u32, &Process)],
    ) {
        let highest = self.devices.entry(label.to_owned()).or_insert(reading);
        highest.peak = highest.peak.max(reading.peak);
        self.add_processes(processes, reading.peak);
    }

    pub fn add_processes(&mut self, processes: &[(u32, &Process)], memory: Mib) {
        for (_, process) in processes {
            self.seen = self.seen.and(process.seen);
            self.reserved |= process.reserves;
            self.unified |= process.spills;
            if self.python_path.is_none() {
                self.python_path.clone_from(&process.python_path);
            }
        }
        let pids: Vec<_> = processes.iter().map(|(pid, _)| *pid).collect();
        self.peaks.sample(&pids, memory);
    }

    pub fn largest_reading(&self) -> Option<&DeviceReading> {
        self.devices.values().max_by_key(|reading| reading.peak)
    }

    /// A server's cache counts as live data, and the probe does not say which of several devices it means.
    pub fn allocator_stats(&self, outcome: Outcome) -> Option<AllocatorStats> {
        let always_reserves = self.seen.framework.is_some_and(Framework::always_reserves);
        if self.unified || always_reserves || self.devices.len() > 1 {
            return None;
        }
        self.peaks.allocator_stats(outcome)
    }
}
