//! Profiles, GPU instances and compute instances.

use std::ffi::c_uint;

use nvml_wrapper_sys::bindings::{
    nvmlComputeInstanceProfileInfo_v2_t as ComputeProfileInfo, nvmlGpuInstanceInfo_t,
    nvmlGpuInstancePlacement_t as Placement, nvmlGpuInstanceProfileInfo_v2_t as ProfileInfo,
};

use super::{Handle, Kind, check_version, put, put_all, put_text};
use crate::world::Refusal;

const LAST_PROFILE_CONSTANT: c_uint = 16;

export! {
    fn nvmlDeviceGetGpuInstanceProfileInfoV(world, device: Handle, constant: c_uint, info: Option<&mut ProfileInfo>) {
        let info = info.filter(|_| constant <= LAST_PROFILE_CONSTANT).ok_or(Refusal::InvalidArgument)?;
        check_version::<ProfileInfo>(info.version, 2)?;
        let needs_mig_on = world.has_driver_before([536, 0]);
        let card = device.card(Kind::Card, world)?;
        if needs_mig_on && !card.mig {
            return Err(Refusal::NotSupported);
        }
        let mut profiles = card.profiles()?.iter();
        let profile = profiles.find(|profile| profile.nvml_constant == constant).ok_or(Refusal::NotSupported)?;
        info.id = profile.id;
        info.sliceCount = profile.compute_slices;
        info.instanceCount = card.model().reported_count(profile.max_instances);
        info.multiprocessorCount = profile.sm_count;
        info.memorySizeMB = profile.memory_mib;
        put_text(info.name.as_mut_ptr(), 96, &format!("MIG {}", profile.name))
    }

    fn nvmlDeviceGetGpuInstancePossiblePlacements_v2(
        world, device: Handle, profile_id: c_uint, buffer: *mut Placement, count: Option<&mut c_uint>
    ) {
        let profile = device.card(Kind::Card, world)?.profile(profile_id)?;
        let all: Vec<_> = profile.starts.iter().map(|&start| Placement { start, size: profile.slots }).collect();
        put(count, all.len() as c_uint)?;
        if buffer.is_null() { Ok(()) } else { put_all(buffer, &all) }
    }

    fn nvmlDeviceCreateGpuInstanceWithPlacement(
        world, device: Handle, profile_id: c_uint, placement: Option<&Placement>, made: Option<&mut Handle>
    ) {
        let card = device.card(Kind::Card, world)?;
        let slots = card.profile(profile_id)?.slots;
        let placement = placement.filter(|placement| placement.size == slots).ok_or(Refusal::InvalidArgument)?;
        let id = card.create_instance(profile_id, placement.start)?;
        put(made, Handle::new(Kind::GpuInstance, device.card_index(), id))
    }

    fn nvmlDeviceGetGpuInstances(
        world, device: Handle, profile_id: c_uint, buffer: *mut Handle, count: Option<&mut c_uint>
    ) {
        let card = device.card(Kind::Card, world)?;
        if !card.mig {
            return Err(Refusal::NotSupported);
        }
        let profile = card.profile(profile_id)?;
        let alike = card.instances.iter().filter(|instance| instance.profile == profile.name);
        let handles: Vec<_> = alike.map(|i| Handle::new(Kind::GpuInstance, device.card_index(), i.id)).collect();
        put(count, handles.len() as c_uint)?;
        put_all(buffer, &handles)
    }

    fn nvmlGpuInstanceGetInfo(world, handle: Handle, info: Option<&mut nvmlGpuInstanceInfo_t>) {
        let card = handle.card(Kind::GpuInstance, world)?;
        let instance = card.instance(handle.instance_id())?;
        let profile = card.profile_of(instance);
        put(info, nvmlGpuInstanceInfo_t {
            device: handle.sibling(Kind::Card).0 as _,
            id: instance.id,
            profileId: profile.id,
            placement: Placement { start: instance.start, size: profile.slots },
        })
    }

    fn nvmlGpuInstanceDestroy(world, handle: Handle) {
        handle.card(Kind::GpuInstance, world)?.destroy_instance(handle.instance_id())
    }

    fn nvmlGpuInstanceGetComputeInstanceProfileInfoV(
        world, handle: Handle, constant: c_uint, engines: c_uint, info: Option<&mut ComputeProfileInfo>
    ) {
        let info = info.filter(|_| engines == 0).ok_or(Refusal::InvalidArgument)?;
        check_version::<ComputeProfileInfo>(info.version, 2)?;
        let card = handle.card(Kind::GpuInstance, world)?;
        let parent = card.profile_of(card.instance(handle.instance_id())?);
        let profile = card.model().compute_profile(parent, constant).ok_or(Refusal::NotSupported)?;
        info.id = constant;
        info.sliceCount = profile.slices;
        info.instanceCount = parent.compute_slices / profile.slices;
        info.multiprocessorCount = profile.sm_count;
        Ok(())
    }

    fn nvmlGpuInstanceCreateComputeInstance(world, handle: Handle, profile_id: c_uint, made: Option<&mut Handle>) {
        handle.card(Kind::GpuInstance, world)?.create_compute(handle.instance_id(), profile_id)?;
        put(made, handle.sibling(Kind::ComputeInstance))
    }

    fn nvmlGpuInstanceGetComputeInstances(
        world, handle: Handle, profile_id: c_uint, buffer: *mut Handle, count: Option<&mut c_uint>
    ) {
        let instance = handle.card(Kind::GpuInstance, world)?.instance(handle.instance_id())?;
        let alike = instance.compute.iter().filter(|compute| compute.profile_id == profile_id);
        let handles: Vec<_> = alike.map(|_| handle.sibling(Kind::ComputeInstance)).collect();
        put(count, handles.len() as c_uint)?;
        put_all(buffer, &handles)
    }

    fn nvmlComputeInstanceDestroy(world, handle: Handle) {
        handle.card(Kind::ComputeInstance, world)?.destroy_compute(handle.instance_id())
    }
}
