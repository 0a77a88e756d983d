//! Everything that the reconciler asks of the node's cards.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::agent::device_id::DeviceId;
use crate::device::{MigMode, Slice};
use crate::nvml::{Condition, Fault, NvmlCard};

/// Cards are named by index.
pub trait CardPort {
    fn card_count(&self) -> Result<u32>;

    /// The card's devices are sampled from now on.
    fn read(&mut self, card: u32) -> Result<NvmlCard>;

    /// Writes what a container runtime needs in order to give out the card's devices.
    fn prepare(&mut self, card: &NvmlCard) -> Result<()>;

    fn is_prepared(&self, id: &DeviceId) -> bool;

    /// Comes before each change to the card, and lets go of the devices that are to be destroyed.
    fn release(&mut self, card: u32, ids: &BTreeSet<DeviceId>);

    /// Makes the slice, or finishes it if it is half-made.
    fn create(&mut self, card: u32, slice: &Slice) -> Result<()>;

    fn destroy(&mut self, card: u32, slice: &Slice) -> Result<()>;

    fn switch_mig(&mut self, card: u32, switch: MigMode) -> Result<()>;

    /// The devices that have a process.
    fn occupied(&self) -> BTreeSet<DeviceId>;

    /// Those that the driver has announced since the last call, or that a call on the card has shown.
    fn take_faults(&mut self) -> Vec<Fault>;

    fn condition(&mut self, card: u32) -> Result<Condition>;
}
