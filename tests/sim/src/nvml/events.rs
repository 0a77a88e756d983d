//! Events, and the state of a card's memory. A set hears of a card's events from the time that the card is registered.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint, c_ulonglong};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use nvml_wrapper_sys::bindings::field_id::{
    NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, NVML_FI_DEV_REMAPPED_FAILURE, NVML_FI_DEV_REMAPPED_PENDING,
};
use nvml_wrapper_sys::bindings::{nvmlEventData_t, nvmlFieldValue_t};

use super::{Handle, Kind, put};
use crate::world::{Card, Event, Refusal, World};

const DOUBLE_BIT_ECC: c_ulonglong = 0x2;
const XID: c_ulonglong = 0x8;
const SUPPORTED: c_ulonglong = 0x1 | DOUBLE_BIT_ECC | XID;

const UNSIGNED_INT: c_uint = 1;
const DRAIN_AND_RESET: c_uint = 4;

/// The kinds of event, and the index of the first that has not been delivered.
type Subscription = (c_ulonglong, usize);

/// By set and card.
static REGISTERED: Mutex<BTreeMap<(usize, usize), Subscription>> = Mutex::new(BTreeMap::new());
static NEXT_SET: AtomicUsize = AtomicUsize::new(1);

/// The driver does not say while the card has GPU instances.
fn is_remap_pending(card: &Card) -> Result<bool, Refusal> {
    let pending = card.instances.is_empty().then_some(card.remap_pending);
    pending.ok_or(Refusal::NotSupported)
}

fn kind(event: &Event) -> c_ulonglong {
    event.xid.map_or(DOUBLE_BIT_ECC, |_| XID)
}

fn deliver(world: &World, set: usize, data: &mut nvmlEventData_t) -> Result<(), Refusal> {
    let mut registered = REGISTERED.lock().unwrap();
    for (index, event) in world.events.iter().enumerate() {
        let Some((kinds, next)) = registered.get_mut(&(set, event.card)) else {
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
    let is_lost = |&(of, card): &(usize, usize)| of == set && world.cards[card].lost;
    if registered.keys().any(is_lost) {
        return Err(Refusal::GpuIsLost);
    }
    Err(Refusal::Timeout)
}

/// Not made by `export!`, which would hold the world's lock while it waits.
#[unsafe(no_mangle)]
extern "C" fn nvmlEventSetWait_v2(
    set: usize,
    data: Option<&mut nvmlEventData_t>,
    timeout_ms: c_uint,
) -> c_uint {
    let Some(data) = data else {
        return Refusal::InvalidArgument as c_uint;
    };
    let give_up = Instant::now() + Duration::from_millis(timeout_ms.into());
    loop {
        let code = super::call("nvmlEventSetWait_v2", |world| deliver(world, set, data));
        if code != Refusal::Timeout as c_uint || Instant::now() >= give_up {
            return code;
        }
        std::thread::sleep(Duration::from_millis(250));
    }
}

export! {
    fn nvmlEventSetCreate(_, set: Option<&mut usize>) {
        put(set, NEXT_SET.fetch_add(1, Ordering::SeqCst))
    }

    fn nvmlEventSetFree(_, set: usize) {
        REGISTERED.lock().unwrap().retain(|(of, _), _| *of != set);
        Ok(())
    }

    fn nvmlDeviceGetSupportedEventTypes(world, device: Handle, kinds: Option<&mut c_ulonglong>) {
        device.card(Kind::Card, world)?;
        put(kinds, SUPPORTED)
    }

    fn nvmlDeviceRegisterEvents(world, device: Handle, kinds: c_ulonglong, set: usize) {
        device.card(Kind::Card, world)?;
        if kinds & !SUPPORTED != 0 {
            return Err(Refusal::NotSupported);
        }
        REGISTERED.lock().unwrap().insert((set, device.card_index()), (kinds, world.events.len()));
        Ok(())
    }

    fn nvmlDeviceGetRemappedRows(
        world, device: Handle, corrected: Option<&mut c_uint>, uncorrected: Option<&mut c_uint>,
        is_pending: Option<&mut c_uint>, has_failed: Option<&mut c_uint>
    ) {
        let pending = is_remap_pending(device.card(Kind::Card, world)?)?.into();
        put(corrected, 0)?;
        put(uncorrected, pending)?;
        put(is_pending, pending)?;
        put(has_failed, 0)
    }

    fn nvmlDeviceGetFieldValues(world, device: Handle, count: c_int, values: *mut nvmlFieldValue_t) {
        let has_recovery_actions = !world.has_driver_before([570, 0]);
        let card = device.card(Kind::Card, world)?;
        // SAFETY: NVML's contract has the caller provide `count` values.
        for field in unsafe { std::slice::from_raw_parts_mut(values, count as usize) } {
            let value = match field.fieldId {
                NVML_FI_DEV_GET_GPU_RECOVERY_ACTION if has_recovery_actions => {
                    Ok(if card.remap_pending { DRAIN_AND_RESET } else { 0 })
                }
                NVML_FI_DEV_REMAPPED_PENDING => is_remap_pending(card).map(c_uint::from),
                NVML_FI_DEV_REMAPPED_FAILURE => is_remap_pending(card).map(|_| 0),
                _ => Err(Refusal::NotSupported),
            };
            field.nvmlReturn = value.map_or_else(|refusal| refusal as c_uint, |_| 0);
            field.valueType = UNSIGNED_INT;
            field.value.uiVal = value.unwrap_or(0);
        }
        Ok(())
    }
}
