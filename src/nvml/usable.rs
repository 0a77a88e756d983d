//! The devices that a program here could use, read without root.
//!
//! Listing GPU instances and placements is privileged, and a container with one slice may not read
//! its card's memory. So each MIG device is asked about itself.

use nvml_wrapper::error::NvmlError;

use super::card::NvmlMigMode;
use super::driver::{Driver, mig_mode};
use super::error::{DriverError, attempt};
use super::meter::{Accounting, Capacity, Meter};
use super::mig;
use crate::api::gpu_node::device_label;
use crate::units::Mib;

pub struct UsableDevice {
    /// A slice's placement is not known, so it has the number that `nvidia-smi -L` gives it.
    pub label: String,
    pub uuid: String,
    pub memory: Mib,
    pub meter: Meter,
}

impl Driver {
    pub fn name_and_mig_mode(self, index: u32) -> Result<(String, NvmlMigMode), DriverError> {
        attempt(format_args!("read card {index}"), || {
            let card = self.0.device_by_index(index)?;
            Ok((card.name()?, mig_mode(&card)?))
        })
    }

    pub fn usable_devices(self, index: u32) -> Result<Vec<UsableDevice>, DriverError> {
        attempt(format_args!("read card {index}"), || {
            let card = self.0.device_by_index(index)?;
            let accounting = Accounting::of(&card);
            let device = |label, handle: mig::Handle| {
                let memory = Capacity::of(&handle)?.usable;
                Ok::<_, NvmlError>(UsableDevice {
                    label,
                    uuid: handle.uuid()?,
                    memory,
                    meter: accounting.meter(handle),
                })
            };
            let card_label = device_label(index, None);
            if !mig_mode(&card)?.is_on() {
                return Ok(vec![device(card_label, card)?]);
            }
            let slices = mig::devices(&card)?.into_iter().map(|(number, handle)| {
                let name = handle.name().unwrap_or_default();
                let profile = name
                    .rsplit_once("MIG ")
                    .map_or("slice", |(_, profile)| profile);
                device(
                    format!("{card_label}/{profile} (MIG device {number})"),
                    handle,
                )
            });
            slices.collect()
        })
    }
}
