//! The node's cards, through NVML. Every call blocks.

/// Calls a function through its symbol, because the generated methods panic when a driver lacks it.
macro_rules! call {
    ($device:expr, $function:ident($($argument:expr),*)) => {
        nvml_sym($device.nvml().lib().$function.as_ref()).and_then(|function| {
            // SAFETY: handles come from this NVML session, and each pointer is null where NVML allows it,
            // or else points to more values than any card has, or as many as NVML is told.
            nvml_try(unsafe { function($($argument),*) })
        })
    };
}

mod card;
#[allow(unsafe_code)]
mod condition;
mod driver;
mod error;
#[allow(unsafe_code)]
mod faults;
mod meter;
#[allow(unsafe_code)]
mod mig;
#[allow(unsafe_code)]
mod processes;
mod usable;

pub use self::card::{DeviceNumbers, DeviceState, NvmlCard, NvmlDevice, NvmlMigMode};
pub use self::condition::Condition;
pub use self::driver::Driver;
pub use self::error::DriverError;
pub use self::faults::{Fault, FaultCause};
pub use self::meter::Meter;
pub use self::usable::UsableDevice;
