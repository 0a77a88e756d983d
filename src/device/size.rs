//! How large a device is, by itself and as a part of its card.

use super::model::{Model, Profile};
use crate::units::Mib;

/// Cards of one nominal size differ a little, and a full-size slice is a little smaller than its
/// card.
pub const SAME_SIZE: f64 = 0.95;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeviceSize {
    pub memory: Mib,
    /// Absent for a card with MIG off.
    pub sm_count: Option<u32>,
    pub card_memory: Mib,
    /// The part of the card that it keeps from others: the larger of its shares of the memory slots
    /// and of the compute slices, since either can fill a card.
    pub card_share: f64,
    /// The part of the card's speed that it has: the mean of its shares of the SMs and of the memory
    /// slots, which bring the bandwidth.
    pub speed_share: f64,
}

impl DeviceSize {
    /// With no profile, of the card with MIG off.
    pub fn of(model: &Model, profile: Option<&Profile>) -> Self {
        let mut size = Self {
            memory: profile.map_or(model.memory, |profile| profile.memory),
            sm_count: profile.map(|profile| profile.sm_count),
            card_memory: model.memory,
            card_share: 1.0,
            speed_share: 1.0,
        };
        if let Some((slice, full)) = profile.zip(model.full_profile()) {
            let share = |part: u32, whole: u32| f64::from(part.max(1)) / f64::from(whole.max(1));
            let slots = share(slice.slots, full.slots);
            size.card_share = slots.max(share(slice.compute_slices, full.compute_slices));
            size.speed_share = slots.midpoint(share(slice.sm_count, full.sm_count));
        }
        size
    }

    pub fn is_full_card(&self) -> bool {
        self.card_share >= 1.0
    }
}

pub fn is_same_size(a: Mib, b: Mib) -> bool {
    a.min(b) >= a.max(b).times(SAME_SIZE)
}
