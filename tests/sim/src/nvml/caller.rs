//! What the calling process may do and see.
//!
//! That comes from its environment and not its UID, so that any user can test both cases.

use crate::world::{Device, Refusal, World};

/// These need root, or the `mig/config` capability.
const PRIVILEGED: [&str; 6] = [
    "nvmlDeviceSetMigMode",
    "nvmlDeviceGetGpuInstancePossiblePlacements",
    "nvmlDeviceGetGpuInstances",
    "nvmlDeviceCreateGpuInstance",
    "nvmlGpuInstance",
    "nvmlComputeInstance",
];

fn granted_slice() -> Option<String> {
    let devices = std::env::var("NVIDIA_VISIBLE_DEVICES").ok();
    devices.filter(|uuid| uuid.starts_with("MIG-"))
}

pub fn may_call(function: &str) -> bool {
    let is_user = || std::env::var("NVIDIA_SIM_CALLER").is_ok_and(|caller| caller == "user");
    !PRIVILEGED.iter().any(|name| function.starts_with(name))
        || !is_user() && granted_slice().is_none()
}

/// The only slice of a container that was given one.
pub fn own_slice(world: &World) -> Option<Device> {
    world.device_by_uuid(&granted_slice()?)
}

pub fn visible_cards(world: &World) -> Vec<usize> {
    match own_slice(world) {
        Some(slice) => vec![slice.card],
        None => (0..world.cards.len()).collect(),
    }
}

/// The sum over a card's slices needs the `mig/monitor` capability, which such a container lacks.
pub fn may_monitor(instance: Option<u32>) -> Result<(), Refusal> {
    if instance.is_none() && granted_slice().is_some() {
        return Err(Refusal::NoPermission);
    }
    Ok(())
}
