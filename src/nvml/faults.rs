//! The faults that the driver announces. nvml-wrapper's own events leave out which slice they concern.

use nvml_wrapper::EventSet;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper_sys::bindings::{
    nvmlEventData_t, nvmlEventTypeDoubleBitEccError, nvmlEventTypeXidCriticalError,
};

use super::driver::Driver;
use super::error::{DriverError, attempt};
use super::mig::Handle;

const XID: u64 = nvmlEventTypeXidCriticalError as u64;
/// A single-bit error has been corrected, and is not asked for.
const ECC: u64 = nvmlEventTypeDoubleBitEccError as u64;
const NO_INSTANCE: u32 = u32::MAX;
const WAIT_MS: u32 = 5000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fault {
    pub card: u32,
    pub instance_id: Option<u32>,
    pub cause: FaultCause,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FaultCause {
    Xid(u64),
    Ecc,
}

pub struct FaultWatch {
    set: EventSet<'static>,
    /// By index. A card that cannot be watched is absent, and keeps no other from being.
    cards: Vec<Option<Handle>>,
}

impl Driver {
    pub fn watch_faults(self) -> Result<FaultWatch, DriverError> {
        attempt("watch for faults", || {
            let set = self.0.create_event_set()?;
            let register = |index| {
                let card = self.0.device_by_index(index)?;
                let kinds = card.supported_event_types()?.bits() & (XID | ECC);
                call!(
                    card,
                    nvmlDeviceRegisterEvents(card.handle(), kinds, set.handle())
                )
                .map(|()| card)
            };
            let cards = (0..self.0.device_count()?).map(|index| {
                register(index)
                    .inspect_err(
                        |error| tracing::warn!(card = index, %error, "cannot watch for faults"),
                    )
                    .ok()
            });
            Ok(FaultWatch {
                cards: cards.collect(),
                set,
            })
        })
    }

    /// Whether the card answers, and has no bad memory that only a reset would replace, or that nothing could.
    pub fn is_sound(self, index: u32) -> bool {
        let Ok(card) = self.0.device_by_index(index) else {
            return false;
        };
        let [
            mut corrected,
            mut uncorrected,
            mut is_pending,
            mut has_failed,
        ] = [0; 4];
        let remapped = call!(
            card,
            nvmlDeviceGetRemappedRows(
                card.handle(),
                &mut corrected,
                &mut uncorrected,
                &mut is_pending,
                &mut has_failed
            )
        );
        match remapped {
            Ok(()) => is_pending == 0 && has_failed == 0,
            Err(NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_)) => card.uuid().is_ok(),
            Err(_) => false,
        }
    }
}

impl FaultWatch {
    /// Blocks for a few seconds at most.
    pub fn next(&self) -> Result<Option<Fault>, DriverError> {
        attempt("wait for a fault", || {
            let any = self
                .cards
                .iter()
                .flatten()
                .next()
                .ok_or(NvmlError::NotSupported)?;
            // SAFETY: the struct holds only integers and a pointer that may be null.
            let mut event: nvmlEventData_t = unsafe { std::mem::zeroed() };
            match call!(
                any,
                nvmlEventSetWait_v2(self.set.handle(), &mut event, WAIT_MS)
            ) {
                Err(NvmlError::Timeout) => return Ok(None),
                result => result?,
            }
            // SAFETY: the handle is only compared.
            let is_it = |card: &Option<Handle>| {
                card.as_ref()
                    .is_some_and(|card| unsafe { card.handle() } == event.device)
            };
            Ok(self.cards.iter().position(is_it).map(|index| Fault {
                card: index as u32,
                instance_id: Some(event.gpuInstanceId).filter(|id| *id != NO_INSTANCE),
                cause: if event.eventType == XID {
                    FaultCause::Xid(event.eventData)
                } else {
                    FaultCause::Ecc
                },
            }))
        })
    }
}
