//! A card and its devices, as the driver showed them.

use std::collections::BTreeMap;

use nvml_wrapper::error::NvmlError;

use super::error::{DriverError, attempt};
use super::meter::Meter;
use crate::device::{Model, Slice};
use crate::units::Mib;

#[derive(Clone, Default)]
pub struct NvmlCard {
    pub index: u32,
    pub uuid: String,
    pub model: Model,
    pub mig_mode: NvmlMigMode,
    pub numa_node: Option<u32>,
    /// The slices, or with MIG off the card itself.
    pub devices: Vec<NvmlDevice>,
    /// Of the devices that are ready, by UUID.
    pub meters: BTreeMap<String, Meter>,
    /// The same.
    pub numbers: BTreeMap<String, DeviceNumbers>,
}

/// The numbers by which the kernel knows a device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeviceNumbers {
    /// Of the card. It is not its index, and can change with its mode.
    pub minor: u32,
    /// The IDs of the GPU instance and the compute instance.
    pub instances: Option<(u32, u32)>,
}

/// A switch that the driver refused for now takes place at the card's next reset.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum NvmlMigMode {
    #[default]
    Unsupported,
    Off,
    OffUntilReset,
    On,
    OnUntilReset,
}

#[derive(Clone)]
pub struct NvmlDevice {
    pub slice: Option<Slice>,
    /// By which the driver names the slice in a fault.
    pub instance_id: Option<u32>,
    pub memory: Mib,
    pub sm_count: Option<u32>,
    pub state: DeviceState,
}

#[derive(Clone, Debug, PartialEq)]
pub enum DeviceState {
    Ready {
        uuid: String,
    },
    /// A GPU instance with no compute instance: it holds its slots and runs nothing.
    HalfMade,
    /// Another tool has divided it into smaller compute instances.
    Divided,
}

impl NvmlMigMode {
    pub fn is_on(self) -> bool {
        matches!(self, Self::On | Self::OnUntilReset)
    }
}

impl NvmlCard {
    pub fn slices(&self) -> Vec<Slice> {
        self.devices
            .iter()
            .filter_map(|device| device.slice.clone())
            .collect()
    }

    /// Absent unless the device is ready.
    pub fn meter(&self, device: &NvmlDevice) -> Option<&Meter> {
        self.meters.get(device.uuid()?)
    }

    pub fn numbers(&self, device: &NvmlDevice) -> Result<DeviceNumbers, DriverError> {
        let numbers = device.uuid().and_then(|uuid| self.numbers.get(uuid));
        attempt("read a device's numbers", || {
            numbers.copied().ok_or(NvmlError::NotFound)
        })
    }
}

impl NvmlDevice {
    pub fn uuid(&self) -> Option<&str> {
        match &self.state {
            DeviceState::Ready { uuid } => Some(uuid),
            DeviceState::HalfMade | DeviceState::Divided => None,
        }
    }
}
