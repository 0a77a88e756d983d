//! The MIG calls that nvml-wrapper lacks, or gets wrong: its `possible_placements` is always empty.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ptr::null_mut;

use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper_sys::bindings::{
    NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED, nvmlComputeInstance_t,
    nvmlComputeInstanceProfileInfo_v2_t, nvmlGpuInstance_t, nvmlGpuInstanceInfo_t,
    nvmlGpuInstancePlacement_t, nvmlGpuInstanceProfileInfo_v2_t,
};

use crate::device::{Profile, Slice};
use crate::units::Mib;

pub type Handle = nvml_wrapper::Device<'static>;

type Result<T> = std::result::Result<T, NvmlError>;

/// More than any header defines, so that a newer driver's profiles are found too.
const PROFILE_CONSTANTS: std::ops::Range<u32> = 0..32;

/// More instances or placements than any card has. NVML takes no length for these buffers, and
/// its own counts can be too low.
const ROOM: usize = 64;

/// `fill` gets a buffer, and a place for how many values it has written.
fn list<T: Copy>(empty: T, fill: impl FnOnce(*mut T, &mut u32) -> Result<()>) -> Result<Vec<T>> {
    let (mut values, mut count) = (vec![empty; ROOM], ROOM as u32);
    fill(values.as_mut_ptr(), &mut count)?;
    values.truncate(count as usize);
    Ok(values)
}

fn version_2<T>() -> u32 {
    size_of::<T>() as u32 | 2 << 24
}

/// A driver refuses a profile that the card lacks in one way, and a constant that it does not know in another.
fn exists(result: Result<()>) -> Result<bool> {
    match result {
        Err(NvmlError::NotSupported | NvmlError::InvalidArg) => Ok(false),
        other => other.map(|()| true),
    }
}

pub struct KnownProfile {
    /// Differs between cards, and from the constant that finds it.
    id: u32,
    pub profile: Profile,
}

pub fn profiles(card: &Handle) -> Result<Vec<KnownProfile>> {
    let mut profiles = Vec::new();
    for constant in PROFILE_CONSTANTS {
        // SAFETY: the struct holds only integers.
        let mut info: nvmlGpuInstanceProfileInfo_v2_t = unsafe { std::mem::zeroed() };
        info.version = version_2::<nvmlGpuInstanceProfileInfo_v2_t>();
        if !exists(call!(
            card,
            nvmlDeviceGetGpuInstanceProfileInfoV(card.handle(), constant, &mut info)
        ))? {
            continue;
        }
        let placements = placements(card, info.id)?;
        let is_new = profiles
            .iter()
            .all(|known: &KnownProfile| known.id != info.id);
        let Some(first) = placements.first().filter(|_| is_new) else {
            continue;
        };
        let name: String = info
            .name
            .iter()
            .take_while(|c| **c != 0)
            .map(|c| char::from(c.to_ne_bytes()[0]))
            .collect();
        let profile = Profile {
            name: Profile::name_from_nvml(&name),
            memory: Mib(info.memorySizeMB),
            compute_slices: info.sliceCount,
            sm_count: info.multiprocessorCount,
            max_instances: info.instanceCount,
            slots: first.size,
            starts: placements.iter().map(|placement| placement.start).collect(),
        };
        profiles.push(KnownProfile {
            id: info.id,
            profile,
        });
    }
    Ok(profiles)
}

fn placements(card: &Handle, profile_id: u32) -> Result<Vec<nvmlGpuInstancePlacement_t>> {
    let empty = nvmlGpuInstancePlacement_t { start: 0, size: 0 };
    let placements = list(empty, |buffer, count| {
        call!(
            card,
            nvmlDeviceGetGpuInstancePossiblePlacements_v2(card.handle(), profile_id, buffer, count)
        )
    });
    match placements {
        Err(NvmlError::NotSupported | NvmlError::InvalidArg) => Ok(Vec::new()),
        other => other,
    }
}

/// The MIG devices that the caller may see, by their index.
pub fn devices(card: &Handle) -> Result<BTreeMap<u32, Handle>> {
    let mut handles = BTreeMap::new();
    for index in 0..card.mig_device_count()? {
        match card.mig_device_by_index(index) {
            Err(NvmlError::NotFound) => {}
            other => _ = handles.insert(index, other?),
        }
    }
    Ok(handles)
}

pub fn instance_id(mig_device: &Handle) -> Result<u32> {
    let mut id = 0;
    call!(
        mig_device,
        nvmlDeviceGetGpuInstanceId(mig_device.handle(), &mut id)
    )?;
    Ok(id)
}

pub fn compute_instance_id(mig_device: &Handle) -> Result<u32> {
    let mut id = 0;
    call!(
        mig_device,
        nvmlDeviceGetComputeInstanceId(mig_device.handle(), &mut id)
    )?;
    Ok(id)
}

pub struct GpuInstance<'a> {
    card: &'a Handle,
    handle: nvmlGpuInstance_t,
    pub id: u32,
    pub start: u32,
}

pub fn instances<'a>(card: &'a Handle, known: &KnownProfile) -> Result<Vec<GpuInstance<'a>>> {
    let handles = list(null_mut(), |buffer, count| {
        call!(
            card,
            nvmlDeviceGetGpuInstances(card.handle(), known.id, buffer, count)
        )
    })?;
    handles
        .into_iter()
        .map(|handle| GpuInstance::read(card, handle))
        .collect()
}

#[derive(Clone, Copy)]
pub struct ComputeSize {
    pub slices: u32,
    /// Absent unless a compute instance of as many slices could have more SMs.
    pub reduced_sm_count: Option<u32>,
}

/// An H100's 1g.20gb offers one-slice profiles of 16 and of 26 SMs. Among equals the lowest ID is
/// the one that NVIDIA's container toolkit knows.
fn best_of_size(
    profiles: &[nvmlComputeInstanceProfileInfo_v2_t],
    slices: u32,
) -> Option<&nvmlComputeInstanceProfileInfo_v2_t> {
    let of_size = profiles.iter().filter(|info| info.sliceCount == slices);
    of_size.max_by_key(|info| (info.multiprocessorCount, Reverse(info.id)))
}

impl<'a> GpuInstance<'a> {
    fn read(card: &'a Handle, handle: nvmlGpuInstance_t) -> Result<Self> {
        // SAFETY: the struct holds only integers and a pointer that may be null.
        let mut info: nvmlGpuInstanceInfo_t = unsafe { std::mem::zeroed() };
        call!(card, nvmlGpuInstanceGetInfo(handle, &mut info))?;
        Ok(Self {
            card,
            handle,
            id: info.id,
            start: info.placement.start,
        })
    }

    fn compute_profiles(&self) -> Result<Vec<nvmlComputeInstanceProfileInfo_v2_t>> {
        let mut profiles = Vec::new();
        for constant in PROFILE_CONSTANTS {
            // SAFETY: the struct holds only integers.
            let mut info: nvmlComputeInstanceProfileInfo_v2_t = unsafe { std::mem::zeroed() };
            info.version = version_2::<nvmlComputeInstanceProfileInfo_v2_t>();
            let shared = NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED;
            if exists(call!(
                self.card,
                nvmlGpuInstanceGetComputeInstanceProfileInfoV(
                    self.handle,
                    constant,
                    shared,
                    &mut info
                )
            ))? {
                profiles.push(info);
            }
        }
        // Nothing promises that two constants never stand for one profile.
        profiles.sort_by_key(|info| info.id);
        profiles.dedup_by_key(|info| info.id);
        Ok(profiles)
    }

    fn compute_instances(&self) -> Result<Vec<(nvmlComputeInstance_t, ComputeSize)>> {
        let profiles = self.compute_profiles()?;
        let mut all = Vec::new();
        for info in &profiles {
            let handles = list(null_mut(), |buffer, count| {
                call!(
                    self.card,
                    nvmlGpuInstanceGetComputeInstances(self.handle, info.id, buffer, count)
                )
            })?;
            let best = best_of_size(&profiles, info.sliceCount).unwrap_or(info);
            let size = ComputeSize {
                slices: info.sliceCount,
                reduced_sm_count: Some(info.multiprocessorCount)
                    .filter(|own| *own < best.multiprocessorCount),
            };
            all.extend(handles.into_iter().map(|handle| (handle, size)));
        }
        Ok(all)
    }

    pub fn compute_sizes(&self) -> Result<Vec<ComputeSize>> {
        Ok(self
            .compute_instances()?
            .into_iter()
            .map(|(_, size)| size)
            .collect())
    }

    fn fill(&self, compute_slices: u32) -> Result<()> {
        let profiles = self.compute_profiles()?;
        let best = best_of_size(&profiles, compute_slices).ok_or(NvmlError::NotSupported)?;
        call!(
            self.card,
            nvmlGpuInstanceCreateComputeInstance(self.handle, best.id, &mut null_mut())
        )
    }

    fn destroy(self) -> Result<()> {
        for (handle, _) in self.compute_instances()? {
            call!(self.card, nvmlComputeInstanceDestroy(handle))?;
        }
        call!(self.card, nvmlGpuInstanceDestroy(self.handle))
    }
}

fn find<'a>(card: &'a Handle, slice: &Slice) -> Result<(KnownProfile, Option<GpuInstance<'a>>)> {
    let known = profiles(card)?
        .into_iter()
        .find(|known| known.profile.name == slice.profile);
    let known = known.ok_or(NvmlError::NotSupported)?;
    let instance = instances(card, &known)?
        .into_iter()
        .find(|instance| instance.start == slice.start);
    Ok((known, instance))
}

pub fn create(card: &Handle, slice: &Slice) -> Result<()> {
    let (known, existing) = find(card, slice)?;
    if let Some(half_made) = existing {
        return half_made.fill(known.profile.compute_slices);
    }
    let placement = nvmlGpuInstancePlacement_t {
        start: slice.start,
        size: known.profile.slots,
    };
    let mut handle = null_mut();
    call!(
        card,
        nvmlDeviceCreateGpuInstanceWithPlacement(card.handle(), known.id, &placement, &mut handle)
    )?;
    let instance = GpuInstance::read(card, handle)?;
    instance
        .fill(known.profile.compute_slices)
        .inspect_err(|_| {
            // If this fails too, the slice is found half-made and finished later.
            if let Err(error) = instance.destroy() {
                tracing::warn!(%slice, %error, "cannot remove a half-made slice");
            }
        })
}

pub fn destroy(card: &Handle, slice: &Slice) -> Result<()> {
    find(card, slice)?.1.map_or(Ok(()), GpuInstance::destroy)
}
