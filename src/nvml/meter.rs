//! Reads the memory of one device.

use std::collections::BTreeMap;
use std::sync::Arc;

use nvml_wrapper::error::NvmlError;

use super::error::{DriverError, attempt};
use super::mig::Handle;
use super::processes::{self, Engine, RecordWords};
use crate::units::Mib;

/// It must not be used once its slice is destroyed: NVML reuses the handle.
#[derive(Clone)]
pub struct Meter {
    handle: Arc<Handle>,
    accounting: Accounting,
}

/// How the driver accounts for one card's memory.
#[derive(Clone, Copy)]
pub(super) struct Accounting {
    record_words: RecordWords,
    is_by_process: bool,
}

impl Accounting {
    /// Where a card is a NUMA node, the kernel keeps the pages of ended processes, and they count
    /// as used. A GB10 gives no figure at all.
    pub fn of(card: &Handle) -> Self {
        let is_numa_node = match card.numa_node_id() {
            Ok(_) => true,
            Err(NvmlError::NotSupported) => false,
            // An older driver lacks the call.
            Err(_) => card.name().is_ok_and(|name| name.contains("GH200")),
        };
        Self {
            record_words: RecordWords::of(card.nvml()),
            is_by_process: is_numa_node
                || matches!(card.memory_info(), Err(NvmlError::NotSupported)),
        }
    }

    pub fn meter(self, handle: Handle) -> Meter {
        Meter {
            handle: Arc::new(handle),
            accounting: self,
        }
    }
}

pub(super) struct Capacity {
    pub usable: Mib,
    /// For the driver and the firmware.
    pub reserved: Mib,
}

impl Capacity {
    pub fn of(device: &Handle) -> Result<Self, NvmlError> {
        let (total, reserved) = match device.memory_info() {
            Ok(memory) => (memory.total, memory.reserved),
            // A GB10 has no memory of its own.
            Err(NvmlError::NotSupported) => (host_bytes().ok_or(NvmlError::NotSupported)?, 0),
            Err(error) => return Err(error),
        };
        let reserved = Mib::from_bytes(reserved);
        Ok(Self {
            usable: Mib::from_bytes(total).less(reserved),
            reserved,
        })
    }
}

fn host_bytes() -> Option<u64> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let total = text
        .lines()
        .find_map(|line| line.strip_prefix("MemTotal:"))?;
    let kib: u64 = total.split_whitespace().next()?.parse().ok()?;
    kib.checked_mul(1024)
}

impl Meter {
    /// Whether [`Self::used`] is only the sum of the processes, and so as slow as listing them.
    pub fn is_by_process(&self) -> bool {
        self.accounting.is_by_process
    }

    pub fn used(&self) -> Result<Mib, DriverError> {
        if self.is_by_process() {
            return Ok(self.processes()?.into_values().fold(Mib(0), Mib::plus));
        }
        attempt("read the memory in use", || {
            Ok(Mib::from_bytes(self.handle.memory_info()?.used))
        })
    }

    /// Each process's memory, by PID.
    pub fn processes(&self) -> Result<BTreeMap<u32, Mib>, DriverError> {
        let list = |engine| processes::list(&self.handle, engine, self.accounting.record_words);
        let compute = attempt("list the processes", || list(Engine::Compute))?;
        // Most slices have no graphics engine, and may refuse the question.
        let mut all = list(Engine::Graphics).unwrap_or_default();
        all.extend(compute);
        Ok(all)
    }
}
