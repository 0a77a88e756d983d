//! Lists a device's processes. nvml-wrapper trusts the driver's count of them, and the size of their records.

use std::collections::BTreeMap;

use nvml_wrapper::Nvml;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};

use super::mig::Handle;
use crate::device::DriverVersion;
use crate::units::Mib;

/// The second is tried if the driver finds the first too small.
const ROOM: [u32; 2] = [256, 1 << 16];
const NOT_AVAILABLE: u64 = u64::MAX;

/// A record begins with a PID and a number of bytes, in one 64-bit word each.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RecordWords {
    Usual = 3,
    /// Drivers 535.43 to 535.86 added a field without renaming the function.
    Long = 4,
}

#[derive(Clone, Copy)]
pub enum Engine {
    Compute,
    Graphics,
}

impl RecordWords {
    pub fn of(nvml: &Nvml) -> Self {
        Self::in_version(&nvml.sys_driver_version().unwrap_or_default())
    }

    fn in_version(version: &str) -> Self {
        match DriverVersion::parse(version) {
            Some(DriverVersion(535, ..98)) => Self::Long,
            _ => Self::Usual,
        }
    }
}

/// Each process's memory, by PID.
pub fn list(
    device: &Handle,
    engine: Engine,
    words: RecordWords,
) -> Result<BTreeMap<u32, Mib>, NvmlError> {
    for room in ROOM {
        // Room for long records, whatever the version says.
        let mut buffer = vec![0_u64; room as usize * RecordWords::Long as usize];
        let (mut count, records) = (room, buffer.as_mut_ptr().cast());
        let listed = match engine {
            Engine::Compute => call!(
                device,
                nvmlDeviceGetComputeRunningProcesses_v3(device.handle(), &mut count, records)
            ),
            Engine::Graphics => call!(
                device,
                nvmlDeviceGetGraphicsRunningProcesses_v3(device.handle(), &mut count, records)
            ),
        };
        match listed {
            Err(NvmlError::InsufficientSize(_)) => continue,
            other => other?,
        }
        let records = buffer.chunks_exact(words as usize);
        return Ok(records
            .take(count.min(room) as usize)
            .filter_map(read)
            .collect());
    }
    Err(NvmlError::InsufficientSize(None))
}

fn read(record: &[u64]) -> Option<(u32, Mib)> {
    let [pid, bytes] = *record.first_chunk::<2>()?;
    let pid = u32::from_ne_bytes(*pid.to_ne_bytes().first_chunk::<4>()?);
    let bytes = if bytes == NOT_AVAILABLE { 0 } else { bytes };
    Some((pid, Mib::from_bytes(bytes)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_535_drivers_have_long_records() {
        for (version, expected) in [
            ("535.43.02", RecordWords::Long),
            ("535.86.10", RecordWords::Long),
            ("535.104.05", RecordWords::Usual),
            ("550.54.14", RecordWords::Usual),
            ("525.85.12", RecordWords::Usual),
            ("", RecordWords::Usual),
        ] {
            assert_eq!(RecordWords::in_version(version), expected, "{version}");
        }
    }
}
