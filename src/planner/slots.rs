//! Sets of a card's memory slots.

use crate::device::Profile;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Slots(u64);

impl Slots {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u64::MAX);

    /// Those that a slice of this profile covers, from this start.
    pub fn of(profile: &Profile, start: u32) -> Self {
        Self::range(start, profile.slots)
    }

    pub fn range(start: u32, length: u32) -> Self {
        match start.checked_add(length) {
            Some(end @ ..64) => Self((1 << end) - (1 << start)),
            // No card has so many.
            _ => Self::ALL,
        }
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn count(self) -> u32 {
        self.0.count_ones()
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn intersection(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn difference(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}
