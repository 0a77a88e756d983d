//! Identity, memory and processes, of cards and of MIG devices.

use std::ffi::{c_char, c_int, c_uint, c_ulong};

use nvml_wrapper_sys::bindings::{nvmlMemory_v2_t, nvmlProcessInfo_t};

use super::{Handle, Kind, caller, check_version, put, put_all, put_text};
use crate::kernel;
use crate::world::{MIB, Refusal};

const NO_INSTANCE: c_uint = c_uint::MAX;

/// The record of drivers 535.43 to 535.86, which is longer under the same function's name.
#[derive(Clone, Copy)]
#[repr(C)]
struct LongProcessInfo {
    info: nvmlProcessInfo_t,
    protected_bytes: u64,
}

export! {
    fn nvmlDeviceGetCount_v2(world, count: Option<&mut c_uint>) {
        put(count, caller::visible_cards(world).len() as c_uint)
    }

    fn nvmlDeviceGetHandleByIndex_v2(world, index: c_uint, found: Option<&mut Handle>) {
        let card = *caller::visible_cards(world).get(index as usize).ok_or(Refusal::InvalidArgument)?;
        let handle = Handle::new(Kind::Card, card, 0);
        handle.card(Kind::Card, world)?;
        put(found, handle)
    }

    fn nvmlDeviceGetName(world, device: Handle, buffer: *mut c_char, length: c_uint) {
        let (card, instance) = device.device(world)?;
        let name = &card.model().name;
        match instance {
            Some(id) => put_text(buffer, length, &format!("{name} MIG {}", card.instance(id)?.profile)),
            None => put_text(buffer, length, name),
        }
    }

    fn nvmlDeviceGetNumaNodeId(world, device: Handle, node: Option<&mut c_uint>) {
        if !device.card(Kind::Card, world)?.model().is_numa_node() {
            return Err(Refusal::NotSupported);
        }
        put(node, 1 + device.card_index() as c_uint)
    }

    fn nvmlDeviceGetCudaComputeCapability(world, device: Handle, major: Option<&mut c_int>, minor: Option<&mut c_int>) {
        let capability = device.card(Kind::Card, world)?.model().compute_capability;
        put(major, capability.0)?;
        put(minor, capability.1)
    }

    fn nvmlDeviceGetUUID(world, device: Handle, buffer: *mut c_char, length: c_uint) {
        match device.device(world)? {
            (card, Some(id)) => put_text(buffer, length, &card.compute(id)?.uuid),
            (card, None) => put_text(buffer, length, &card.uuid),
        }
    }

    fn nvmlDeviceGetMemoryAffinity(world, device: Handle, words: c_uint, nodes: *mut c_ulong, _scope: c_uint) {
        device.card(Kind::Card, world)?;
        // Four cards to a NUMA node.
        let mut mask = vec![0; words as usize];
        put(mask.first_mut(), 1 << (device.card_index() / 4))?;
        put_all(nodes, &mask)
    }

    fn nvmlDeviceGetMemoryInfo_v2(world, device: Handle, memory: Option<&mut nvmlMemory_v2_t>) {
        let memory = memory.ok_or(Refusal::InvalidArgument)?;
        check_version::<nvmlMemory_v2_t>(memory.version, 2)?;
        let (card, instance) = device.device(world)?;
        caller::may_monitor(instance)?;
        if card.model().uses_host_memory() {
            return Err(Refusal::NotSupported);
        }
        let usable = card.usable_bytes(instance)?;
        memory.reserved = instance.map_or(card.model().reserved_mib() * MIB, |_| 0);
        memory.total = usable + memory.reserved;
        memory.used = card.used_bytes(instance).max(card.kept_bytes);
        memory.free = usable - memory.used;
        Ok(())
    }

    fn nvmlDeviceGetComputeRunningProcesses_v3(
        world, device: Handle, count: Option<&mut c_uint>, buffer: *mut nvmlProcessInfo_t
    ) {
        let count = count.ok_or(Refusal::InvalidArgument)?;
        let has_long_records = !world.has_driver_before([535, 0]) && world.has_driver_before([535, 98]);
        let (card, instance) = device.device(world)?;
        caller::may_monitor(instance)?;
        let visible = card.processes_on(instance).filter(|process| process.pid != 0);
        let infos: Vec<_> = visible
            .map(|process| nvmlProcessInfo_t {
                pid: process.pid,
                usedGpuMemory: process.bytes,
                gpuInstanceId: process.instance.unwrap_or(NO_INSTANCE),
                computeInstanceId: process.instance.map_or(NO_INSTANCE, |_| 0),
            })
            .collect();
        let room = std::mem::replace(count, infos.len() as c_uint);
        match infos.len() {
            0 => Ok(()),
            needed if needed > room as usize => Err(Refusal::InsufficientSize),
            _ if has_long_records => {
                let long: Vec<_> = infos.iter().map(|&info| LongProcessInfo { info, protected_bytes: 0 }).collect();
                put_all(buffer.cast(), &long)
            }
            _ => put_all(buffer, &infos),
        }
    }

    fn nvmlDeviceGetGraphicsRunningProcesses_v3(
        world, device: Handle, count: Option<&mut c_uint>, _buffer: *mut nvmlProcessInfo_t
    ) {
        device.device(world)?;
        put(count, 0)
    }

    fn nvmlDeviceGetMigMode(world, device: Handle, current: Option<&mut c_uint>, pending: Option<&mut c_uint>) {
        let card = device.card(Kind::Card, world)?;
        if card.model().profiles.is_empty() {
            return Err(Refusal::NotSupported);
        }
        put(current, card.mig.into())?;
        put(pending, card.mig.into())
    }

    fn nvmlDeviceSetMigMode(world, device: Handle, mode: c_uint, activation: Option<&mut c_uint>) {
        // A busy card is reported in the second result, while the call itself succeeds.
        match device.card(Kind::Card, world)?.set_mig(mode == 1) {
            Err(Refusal::InUse) => put(activation, Refusal::InUse as c_uint),
            result => result.and_then(|()| put(activation, 0)),
        }
    }

    fn nvmlDeviceGetMaxMigDeviceCount(world, device: Handle, count: Option<&mut c_uint>) {
        let profiles = &device.card(Kind::Card, world)?.model().profiles;
        put(count, profiles.iter().map(|profile| profile.max_instances).max().unwrap_or(0))
    }

    fn nvmlDeviceGetMigDeviceHandleByIndex(world, device: Handle, index: c_uint, found: Option<&mut Handle>) {
        let own = caller::own_slice(world);
        let card = device.card(Kind::Card, world)?;
        let id = match own {
            Some(slice) => slice.instance.filter(|_| index == 0),
            None => card.instance_at(index).map(|instance| instance.id),
        };
        put(found, Handle::new(Kind::MigDevice, device.card_index(), id.ok_or(Refusal::NotFound)?))
    }

    fn nvmlDeviceGetMinorNumber(world, device: Handle, minor: Option<&mut c_uint>) {
        device.card(Kind::Card, world)?;
        put(minor, kernel::card_minor(world, device.card_index()))
    }

    fn nvmlDeviceGetComputeInstanceId(world, device: Handle, id: Option<&mut c_uint>) {
        device.device(world)?.1.ok_or(Refusal::NotSupported)?;
        put(id, 0)
    }

    fn nvmlDeviceGetGpuInstanceId(world, device: Handle, id: Option<&mut c_uint>) {
        put(id, device.device(world)?.1.ok_or(Refusal::NotSupported)?)
    }
}
