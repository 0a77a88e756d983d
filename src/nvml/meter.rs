//! Reads the memory in use on one device.

use std::collections::BTreeMap;
use std::sync::Arc;

use nvml_wrapper::enums::device::UsedGpuMemory;

use super::error::{DriverError, attempt};
use super::mig::Handle;
use crate::units::Mib;

/// It must not be used once its slice is destroyed: NVML reuses the handle.
#[derive(Clone)]
pub struct Meter(pub(super) Arc<Handle>);

impl Meter {
    pub fn used(&self) -> Result<Mib, DriverError> {
        attempt("read the memory in use", || {
            Ok(Mib::from_bytes(self.0.memory_info()?.used))
        })
    }

    /// Each process's memory, by PID.
    pub fn processes(&self) -> Result<BTreeMap<u32, Mib>, DriverError> {
        let compute = attempt("list the processes", || self.0.running_compute_processes())?;
        // Most slices have no graphics engine, and may refuse the question.
        let graphics = self.0.running_graphics_processes().unwrap_or_default();
        let sized =
            graphics
                .into_iter()
                .chain(compute)
                .map(|process| match process.used_gpu_memory {
                    UsedGpuMemory::Used(bytes) => (process.pid, Mib::from_bytes(bytes)),
                    UsedGpuMemory::Unavailable => (process.pid, Mib(0)),
                });
        Ok(sized.collect())
    }
}
