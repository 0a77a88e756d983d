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

impl Fault {
    pub fn of_card(card: u32, cause: FaultCause) -> Self {
        Self {
            card,
            instance_id: None,
            cause,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FaultCause {
    Xid(u64),
    Ecc,
    RemapFailed,
    Lost,
    ResetRequired,
    Hung,
}

/// Of one card, so that a card that hangs keeps no other from being watched.
pub struct FaultWatch {
    set: EventSet<'static>,
    card: Handle,
    index: u32,
}

impl Driver {
    pub fn watch_faults(self, index: u32) -> Result<FaultWatch, DriverError> {
        attempt("watch for faults", || {
            let set = self.0.create_event_set()?;
            let card = self.0.device_by_index(index)?;
            let kinds = card.supported_event_types()?.bits() & (XID | ECC);
            call!(
                card,
                nvmlDeviceRegisterEvents(card.handle(), kinds, set.handle())
            )?;
            Ok(FaultWatch { set, card, index })
        })
    }
}

impl FaultWatch {
    /// Blocks for a few seconds at most.
    pub fn next(&self) -> Result<Option<Fault>, DriverError> {
        attempt("wait for a fault", || {
            // SAFETY: the struct holds only integers and a pointer that may be null.
            let mut event: nvmlEventData_t = unsafe { std::mem::zeroed() };
            match call!(
                self.card,
                nvmlEventSetWait_v2(self.set.handle(), &mut event, WAIT_MS)
            ) {
                Err(NvmlError::Timeout) => return Ok(None),
                result => result?,
            }
            Ok(Some(Fault {
                card: self.index,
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
