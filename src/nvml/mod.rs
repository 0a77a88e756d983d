//! The node's cards, through NVML. Every call blocks.

/// Calls a function through its symbol, because the generated methods panic when a driver lacks it.
macro_rules! call {
    ($device:expr, $function:ident($($argument:expr),*)) => {
        nvml_sym($device.nvml().lib().$function.as_ref()).and_then(|function| {
            // SAFETY: handles come from this NVML session, and each pointer is null where NVML allows it,
            // or else points to as many values as NVML has said that it can write.
            nvml_try(unsafe { function($($argument),*) })
        })
    };
}

#[allow(unsafe_code)]
mod faults;
#[allow(unsafe_code)]
mod mig;

use std::collections::BTreeMap;
use std::sync::Arc;

use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::{NvmlError, nvml_try};
use nvml_wrapper_sys::bindings::NVML_AFFINITY_SCOPE_NODE;

pub use self::faults::{Cause, Fault};
use crate::device::{Model, Slice};
use crate::units::Mib;

type Handle = nvml_wrapper::Device<'static>;

#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {}", describe(.cause))]
pub struct DriverError {
    action: String,
    cause: NvmlError,
}

fn describe(error: &NvmlError) -> String {
    match error {
        // The wrapper has no name for this code.
        NvmlError::UnexpectedVariant(23) => "the card has no room for it".into(),
        NvmlError::InUse => "it is in use, by a process or by a monitor such as DCGM".into(),
        other => other.to_string(),
    }
}

fn attempt<T>(
    action: impl ToString,
    call: impl FnOnce() -> Result<T, NvmlError>,
) -> Result<T, DriverError> {
    call().map_err(|cause| DriverError {
        action: action.to_string(),
        cause,
    })
}

#[derive(Clone)]
pub struct NvmlCard {
    pub index: u32,
    pub uuid: String,
    pub model: Model,
    /// Absent on a card that has no MIG.
    pub mig_enabled: Option<bool>,
    /// A change of mode was refused, and will take place at the next reset.
    pub is_switch_pending: bool,
    pub numa_node: Option<u32>,
    /// The slices, or with MIG off the card itself.
    pub devices: Vec<NvmlDevice>,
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

#[derive(Clone)]
pub enum DeviceState {
    Ready {
        uuid: String,
        meter: Meter,
    },
    /// A GPU instance with no compute instance: it holds its slots and runs nothing.
    HalfMade,
    /// Another tool has divided it into smaller compute instances.
    Divided,
}

/// Reads one device. It must not be used once its slice is destroyed: NVML reuses the handle.
#[derive(Clone)]
pub struct Meter(Arc<Handle>);

/// The numbers by which the kernel knows a device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Address {
    /// Of the card. It is not its index, and can change with its mode.
    pub minor: u32,
    /// The IDs of the GPU instance and the compute instance.
    pub instances: Option<(u32, u32)>,
}

#[derive(Clone, Copy)]
pub struct Driver(&'static Nvml);

impl Driver {
    /// The session lasts as long as the process, because opening one is slow under load.
    pub fn load() -> Result<Self, DriverError> {
        let nvml = attempt("load NVIDIA's driver library", Nvml::init)?;
        Ok(Self(Box::leak(Box::new(nvml))))
    }

    pub fn card_count(self) -> Result<u32, DriverError> {
        attempt("count the cards", || self.0.device_count())
    }

    pub fn read_card(self, index: u32) -> Result<NvmlCard, DriverError> {
        attempt(format_args!("read card {index}"), || {
            let card = self.0.device_by_index(index)?;
            let (mig_enabled, is_switch_pending) = match card.mig_mode() {
                Err(NvmlError::NotSupported) => (None, false),
                mode => mode.map(|mode| (Some(mode.current == 1), mode.pending != mode.current))?,
            };
            let profiles = if mig_enabled.is_some() {
                mig::profiles(&card)?
            } else {
                Vec::new()
            };
            let model = Model {
                name: card.name()?,
                memory: Mib::from_bytes(card.memory_info()?.total),
                compute_capability: card
                    .cuda_compute_capability()
                    .ok()
                    .and_then(|found| found.major.try_into().ok()),
                profiles: profiles.iter().map(|known| known.profile.clone()).collect(),
            };
            let (uuid, numa_node) = (card.uuid()?, numa_node(&card));
            let devices = if mig_enabled == Some(true) {
                slices(&card, &profiles)?
            } else {
                vec![NvmlDevice {
                    slice: None,
                    instance_id: None,
                    memory: model.memory,
                    sm_count: model.full_profile().map(|profile| profile.sm_count),
                    state: DeviceState::Ready {
                        uuid: uuid.clone(),
                        meter: Meter(Arc::new(card)),
                    },
                }]
            };
            Ok(NvmlCard {
                index,
                uuid,
                model,
                mig_enabled,
                is_switch_pending,
                numa_node,
                devices,
            })
        })
    }

    pub fn version(self) -> Result<String, DriverError> {
        attempt("read the driver's version", || self.0.sys_driver_version())
    }

    pub fn address(self, card: u32, device: &NvmlDevice) -> Result<Address, DriverError> {
        attempt("read a device's numbers", || {
            let DeviceState::Ready { meter, .. } = &device.state else {
                return Err(NvmlError::NotFound);
            };
            let with_compute = |id| mig::compute_instance_id(&meter.0).map(|compute| (id, compute));
            let instances = device.instance_id.map(with_compute).transpose()?;
            Ok(Address {
                minor: self.0.device_by_index(card)?.minor_number()?,
                instances,
            })
        })
    }

    /// Makes the slice, or finishes it if it is half-made.
    pub fn create(self, card: u32, slice: &Slice) -> Result<(), DriverError> {
        attempt(format_args!("create {slice}"), || {
            mig::create(&self.0.device_by_index(card)?, slice)
        })
    }

    pub fn destroy(self, card: u32, slice: &Slice) -> Result<(), DriverError> {
        attempt(format_args!("destroy {slice}"), || {
            mig::destroy(&self.0.device_by_index(card)?, slice)
        })
    }

    pub fn set_mig(self, card: u32, enabled: bool) -> Result<(), DriverError> {
        // The call can succeed while its second result says that the mode did not change.
        attempt(
            if enabled {
                "turn MIG on"
            } else {
                "turn MIG off"
            },
            || nvml_try(self.0.device_by_index(card)?.set_mig_mode(enabled)?),
        )
    }
}

/// The NUMA node nearest to the card, if exactly one is.
fn numa_node(card: &Handle) -> Option<u32> {
    let mask = *card
        .memory_affinity(1, NVML_AFFINITY_SCOPE_NODE)
        .ok()?
        .first()?;
    mask.is_power_of_two().then(|| mask.trailing_zeros())
}

/// Read from GPU instances, since one that is half-made has no MIG device.
fn slices(card: &Handle, profiles: &[mig::KnownProfile]) -> Result<Vec<NvmlDevice>, NvmlError> {
    let mut handles = BTreeMap::new();
    for index in 0..card.mig_device_count()? {
        match card.mig_device_by_index(index) {
            Err(NvmlError::NotFound) => {}
            found => {
                let handle = found?;
                handles.insert(mig::instance_id(&handle)?, handle);
            }
        }
    }
    let mut devices = Vec::new();
    for known in profiles {
        for instance in mig::instances(card, known)? {
            let state = match (&instance.compute_sizes()?[..], handles.remove(&instance.id)) {
                ([size], Some(handle)) if *size == known.profile.compute_slices => {
                    DeviceState::Ready {
                        uuid: handle.uuid()?,
                        meter: Meter(Arc::new(handle)),
                    }
                }
                ([], _) => DeviceState::HalfMade,
                _ => DeviceState::Divided,
            };
            let profile = &known.profile;
            devices.push(NvmlDevice {
                slice: Some(profile.at(instance.start)),
                instance_id: Some(instance.id),
                memory: profile.memory,
                sm_count: Some(profile.sm_count),
                state,
            });
        }
    }
    devices.sort_by(|a, b| a.slice.cmp(&b.slice));
    Ok(devices)
}

impl NvmlDevice {
    pub fn uuid(&self) -> Option<&str> {
        match &self.state {
            DeviceState::Ready { uuid, .. } => Some(uuid),
            DeviceState::HalfMade | DeviceState::Divided => None,
        }
    }
}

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
