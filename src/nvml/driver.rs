//! Reads and changes the cards.

use std::collections::BTreeMap;
use std::path::Path;

use nvml_wrapper::Nvml;
use nvml_wrapper::error::{NvmlError, nvml_try};
use nvml_wrapper_sys::bindings::NVML_AFFINITY_SCOPE_NODE;

use super::card::{DeviceNumbers, DeviceState, NvmlCard, NvmlDevice, NvmlMigMode};
use super::error::{DriverError, attempt};
use super::meter::{Accounting, Capacity};
use super::mig::{self, Handle, KnownProfile};
use crate::device::{MigMode, Model, Slice, catalog};

#[derive(Clone, Copy)]
pub struct Driver(pub(super) &'static Nvml);

impl Driver {
    /// The session lasts as long as the process, because opening one is slow under load.
    pub fn load() -> Result<Self, DriverError> {
        let nvml = attempt("load NVIDIA's driver library", Nvml::init)?;
        Ok(Self(Box::leak(Box::new(nvml))))
    }

    /// Names the one library, since the root's other libraries may not suit this program.
    pub fn load_from(root: Option<&Path>) -> Result<Self, DriverError> {
        let Some(root) = root else {
            return Self::load();
        };
        let multiarch = format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH);
        let folders = ["lib64", "usr/lib64", &multiarch, "lib", "usr/lib", ""];
        let paths = folders.map(|folder| root.join(folder).join("libnvidia-ml.so.1"));
        let action = format!("load NVIDIA's driver library from {}", root.display());
        let nvml = attempt(action, || {
            let path = paths.iter().find(|path| path.exists());
            let path = path.ok_or(NvmlError::LibraryNotFound)?;
            Nvml::builder().lib_path(path.as_os_str()).init()
        })?;
        Ok(Self(Box::leak(Box::new(nvml))))
    }

    pub fn card_count(self) -> Result<u32, DriverError> {
        attempt("count the cards", || self.0.device_count())
    }

    pub fn read_card(self, index: u32) -> Result<NvmlCard, DriverError> {
        attempt(format_args!("read card {index}"), || {
            let handle = self.0.device_by_index(index)?;
            let mig_mode = mig_mode(&handle)?;
            let profiles = match mig_mode {
                NvmlMigMode::Unsupported => Vec::new(),
                _ => mig::profiles(&handle)?,
            };
            let mut card = NvmlCard {
                index,
                model: model(&handle, &profiles)?,
                uuid: handle.uuid()?,
                mig_mode,
                numa_node: numa_node(&handle),
                devices: Vec::new(),
                meters: BTreeMap::new(),
                numbers: BTreeMap::new(),
            };
            if mig_mode.is_on() {
                add_slices(&mut card, &handle, &profiles)?;
            } else {
                add_whole_card(&mut card, handle);
            }
            Ok(card)
        })
    }

    pub fn version(self) -> Result<String, DriverError> {
        attempt("read the driver's version", || self.0.sys_driver_version())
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

    pub fn switch_mig(self, card: u32, switch: MigMode) -> Result<(), DriverError> {
        let state = match switch {
            MigMode::Enabled => "on",
            MigMode::Disabled => "off",
        };
        attempt(format_args!("turn MIG {state}"), || {
            let card = self.0.device_by_index(card)?;
            // The call can succeed while its second result says that the mode did not change.
            nvml_try(card.set_mig_mode(switch == MigMode::Enabled)?)
        })
    }
}

pub(super) fn mig_mode(card: &Handle) -> Result<NvmlMigMode, NvmlError> {
    let mode = match card.mig_mode() {
        Err(NvmlError::NotSupported) => return Ok(NvmlMigMode::Unsupported),
        other => other?,
    };
    Ok(match (mode.current == 1, mode.pending == 1) {
        (true, true) => NvmlMigMode::On,
        (true, false) => NvmlMigMode::OnUntilReset,
        (false, true) => NvmlMigMode::OffUntilReset,
        (false, false) => NvmlMigMode::Off,
    })
}

fn model(card: &Handle, profiles: &[KnownProfile]) -> Result<Model, NvmlError> {
    let capability = card.cuda_compute_capability().ok();
    let capacity = Capacity::of(card)?;
    let mut model = Model {
        name: card.name()?,
        memory: capacity.usable,
        reserved: Some(capacity.reserved).filter(|reserved| reserved.0 > 0),
        compute_capability: capability.and_then(|capability| capability.major.try_into().ok()),
        profiles: profiles.iter().map(|known| known.profile.clone()).collect(),
    };
    catalog::correct_counts(&mut model);
    Ok(model)
}

/// The NUMA node nearest to the card, if exactly one is.
fn numa_node(card: &Handle) -> Option<u32> {
    let mask = *card
        .memory_affinity(1, NVML_AFFINITY_SCOPE_NODE)
        .ok()?
        .first()?;
    mask.is_power_of_two().then(|| mask.trailing_zeros())
}

/// A card without a minor number can still be measured.
fn add_whole_card(card: &mut NvmlCard, handle: Handle) {
    if let Ok(minor) = handle.minor_number() {
        card.numbers.insert(
            card.uuid.clone(),
            DeviceNumbers {
                minor,
                instances: None,
            },
        );
    }
    card.meters
        .insert(card.uuid.clone(), Accounting::of(&handle).meter(handle));
    card.devices.push(NvmlDevice {
        slice: None,
        instance_id: None,
        memory: card.model.memory,
        sm_count: card.model.full_profile().map(|profile| profile.sm_count),
        state: DeviceState::Ready {
            uuid: card.uuid.clone(),
        },
    });
}

/// Read from GPU instances, since one that is half-made has no MIG device.
fn add_slices(
    card: &mut NvmlCard,
    handle: &Handle,
    profiles: &[KnownProfile],
) -> Result<(), NvmlError> {
    let (accounting, minor) = (Accounting::of(handle), handle.minor_number().ok());
    let mut mig_devices = BTreeMap::new();
    for mig_device in mig::devices(handle)?.into_values() {
        mig_devices.insert(mig::instance_id(&mig_device)?, mig_device);
    }
    for known in profiles {
        let profile = &known.profile;
        for instance in mig::instances(handle, known)? {
            let mut sm_count = profile.sm_count;
            let state = match (
                &instance.compute_sizes()?[..],
                mig_devices.remove(&instance.id),
            ) {
                ([size], Some(mig_device)) if size.slices == profile.compute_slices => {
                    let uuid = mig_device.uuid()?;
                    sm_count = size.reduced_sm_count.unwrap_or(sm_count);
                    let instances = Some((instance.id, mig::compute_instance_id(&mig_device)?));
                    let numbers = minor.map(|minor| DeviceNumbers { minor, instances });
                    card.numbers
                        .extend(numbers.map(|numbers| (uuid.clone(), numbers)));
                    card.meters
                        .insert(uuid.clone(), accounting.meter(mig_device));
                    DeviceState::Ready { uuid }
                }
                ([], _) => DeviceState::HalfMade,
                _ => DeviceState::Divided,
            };
            card.devices.push(NvmlDevice {
                slice: Some(profile.at(instance.start)),
                instance_id: Some(instance.id),
                memory: profile.memory,
                sm_count: Some(sm_count),
                state,
            });
        }
    }
    card.devices.sort_by(|a, b| a.slice.cmp(&b.slice));
    Ok(())
}
