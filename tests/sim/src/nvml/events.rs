//! Events. A process has one set, which hears of a card's events from the time that the card is registered.

use std::collections::BTreeMap;
use std::ffi::{c_uint, c_ulonglong};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use nvml_wrapper_sys::bindings::nvmlEventData_t;

use super::{Handle, Kind, put};
use crate::world::{Event, Refusal, World};

const DOUBLE_BIT_ECC: c_ulonglong = 0x2;
const XID: c_ulonglong = 0x8;
const SUPPORTED: c_ulonglong = 0x1 | DOUBLE_BIT_ECC | XID;

/// For each registered card: the kinds of event, and the index of the first that has not been delivered.
static REGISTERED: Mutex<BTreeMap<usize, (c_ulonglong, usize)>> = Mutex::new(BTreeMap::new());

fn kind(event: &Event) -> c_ulonglong {
    event.xid.map_or(DOUBLE_BIT_ECC, |_| XID)
}

fn deliver(world: &World, data: &mut nvmlEventData_t) -> Result<(), Refusal> {
    let mut registered = REGISTERED.lock().unwrap();
    for (index, event) in world.events.iter().enumerate() {
        let Some((kinds, next)) = registered.get_mut(&event.card) else {
            continue;
        };
        if index >= *next && *kinds & kind(event) != 0 {
            *next = index + 1;
            data.device = Handle::new(Kind::Card, event.card, 0).0 as _;
            (data.eventType, data.eventData) = (kind(event), event.xid.unwrap_or(0));
            data.gpuInstanceId = event.instance.unwrap_or(c_uint::MAX);
            data.computeInstanceId = event.instance.map_or(c_uint::MAX, |_| 0);
            return Ok(());
        }
    }
    Err(Refusal::Timeout)
}

/// Not made by `export!`, which would hold the world's lock while it waits.
#[unsafe(no_mangle)]
extern "C" fn nvmlEventSetWait_v2(
    _set: usize,
    data: Option<&mut nvmlEventData_t>,
    timeout_ms: c_uint,
) -> c_uint {
    let Some(data) = data else {
        return Refusal::InvalidArgument as c_uint;
    };
    let give_up = Instant::now() + Duration::from_millis(timeout_ms.into());
    loop {
        let code = super::call("nvmlEventSetWait_v2", |world| deliver(world, data));
        if code != Refusal::Timeout as c_uint || Instant::now() >= give_up {
            return code;
        }
        std::thread::sleep(Duration::from_millis(250));
    }
}

export! {
    fn nvmlEventSetCreate(_, set: Option<&mut usize>) {
        put(set, 1)
    }

    fn nvmlEventSetFree(_, _set: usize) {
        REGISTERED.lock().unwrap().clear();
        Ok(())
    }

    fn nvmlDeviceGetSupportedEventTypes(world, device: Handle, kinds: Option<&mut c_ulonglong>) {
        device.card(Kind::Card, world)?;
        put(kinds, SUPPORTED)
    }

    fn nvmlDeviceRegisterEvents(world, device: Handle, kinds: c_ulonglong, _set: usize) {
        device.card(Kind::Card, world)?;
        if kinds & !SUPPORTED != 0 {
            return Err(Refusal::NotSupported);
        }
        REGISTERED.lock().unwrap().insert(device.card_index(), (kinds, world.events.len()));
        Ok(())
    }

    fn nvmlDeviceGetRemappedRows(
        world, device: Handle, corrected: Option<&mut c_uint>, uncorrected: Option<&mut c_uint>,
        is_pending: Option<&mut c_uint>, has_failed: Option<&mut c_uint>
    ) {
        let pending = device.card(Kind::Card, world)?.remap_pending.into();
        put(corrected, 0)?;
        put(uncorrected, pending)?;
        put(is_pending, pending)?;
        put(has_failed, 0)
    }
}
