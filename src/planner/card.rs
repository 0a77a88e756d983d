//! One card's layout while it is being planned.

use std::cmp::Reverse;
use std::ptr;

use smallvec::SmallVec;

use crate::device::{Model, Profile, Slice};

/// A set of a card's memory slots.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Slots(u64);

impl Slots {
    pub const ALL: Self = Self(u64::MAX);

    pub fn of(profile: &Profile, start: u32) -> Self {
        match start.checked_add(profile.slots) {
            Some(end @ ..64) => Self((1 << end) - (1 << start)),
            // No card has so many.
            _ => Self::ALL,
        }
    }

    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn count_below(self, end: u32) -> u32 {
        (self.0 & !u64::MAX.unbounded_shl(end)).count_ones()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// Kept until its room is needed.
    Free,
    Busy,
    /// Busy with something that is not expected to end.
    Lasting,
    /// Left where it is, and of use to no pod.
    Broken,
    /// Kept for a pod that is bound, and has not been seen on a slice.
    Bound,
    /// To a waiting pod.
    Promised,
    /// Free, but hidden from the scheduler by a pod on a draining slice of the same name.
    Idled,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Spot<'a> {
    pub profile: &'a Profile,
    pub start: u32,
    pub slots: Slots,
    pub usage: Usage,
}

impl Spot<'_> {
    pub fn has_pod(&self) -> bool {
        matches!(self.usage, Usage::Busy | Usage::Lasting | Usage::Bound)
    }
}

#[derive(Clone, Debug)]
pub struct Card<'a> {
    pub(super) model: &'a Model,
    /// In line, since a plan copies and scans many cards.
    pub(super) spots: SmallVec<[Spot<'a>; 7]>,
    /// The model's number of slots.
    pub(super) size: u32,
    /// Being cleared for one pod.
    pub(super) reserved: Slots,
    /// MIG is off.
    pub is_whole: bool,
    /// MIG may be turned on or off, once no slice is in use.
    pub is_switchable: bool,
    /// Nothing is placed on it.
    pub is_closed: bool,
}

/// What counts most in placing a slice.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Aim {
    FewChanges,
    TightFit,
}

/// The less the better, compared field by field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cost {
    pub is_new: bool,
    /// Filling the fullest card first keeps others whole.
    card_room: u32,
    slices_destroyed: u32,
    room_left: Reverse<u64>,
}

impl Cost {
    /// More than any placement's.
    pub const MOST: Self = Self {
        is_new: true,
        card_room: u32::MAX,
        slices_destroyed: u32::MAX,
        room_left: Reverse(0),
    };
}

impl<'a> Card<'a> {
    /// A card with a slice that its model does not describe is closed, since what that covers is unknown.
    pub fn new<'s>(model: &'a Model, slices: impl IntoIterator<Item = (&'s Slice, Usage)>) -> Self {
        let mut card = Self::empty(model);
        for (slice, usage) in slices {
            match model.profile(&slice.profile) {
                Some(profile) => card.add(profile, slice.start, usage),
                None => card.is_closed = true,
            }
        }
        card
    }

    pub fn empty(model: &'a Model) -> Self {
        let (spots, reserved) = Default::default();
        let size = model.full_profile().map_or(0, |full| full.slots);
        Self {
            model,
            spots,
            size,
            reserved,
            is_whole: false,
            is_switchable: false,
            is_closed: false,
        }
    }

    /// Whether a card of this model can hold all these slices at once.
    pub fn is_legal(model: &'a Model, slices: &[Slice]) -> bool {
        let mut card = Self::empty(model);
        slices.iter().all(|slice| {
            let fits =
                |profile: &&Profile| card.open_starts(profile).any(|start| start == slice.start);
            let profile = model.profile(&slice.profile).filter(fits);
            profile
                .map(|profile| card.add(profile, slice.start, Usage::Busy))
                .is_some()
        })
    }

    /// The layout to carve. With MIG on it is never empty, since NVIDIA's validator crash-loops on such a card.
    pub fn slices(&self) -> Vec<Slice> {
        let mut slices: Vec<_> = self
            .spots
            .iter()
            .map(|spot| spot.profile.at(spot.start))
            .collect();
        if slices.is_empty() && !self.is_whole {
            slices.extend(self.model.full_profile().map(|profile| profile.at(0)));
        }
        slices.sort();
        slices
    }

    /// Those of its slices that are to take no new pod.
    pub fn draining(&self) -> Vec<Slice> {
        if !self.is_draining() {
            return Vec::new();
        }
        let is_in_the_way = |slice: &Slice| {
            let profile = self.model.profile(&slice.profile);
            profile.is_some_and(|profile| Slots::of(profile, slice.start).meets(self.reserved))
        };
        self.slices().into_iter().filter(is_in_the_way).collect()
    }

    /// Where a slice of this profile could be made without disturbing a pod or a promise.
    pub fn open_starts<'p>(&self, profile: &'p Profile) -> impl Iterator<Item = u32> + use<'p> {
        let blocked = if self.may_add(profile, Slots::default()) {
            self.blocked()
        } else {
            Slots::ALL
        };
        profile
            .starts
            .iter()
            .copied()
            .filter(move |start| !Slots::of(profile, *start).meets(blocked))
    }

    /// Destroys the idle slices in the way.
    pub fn take(&mut self, profile: &'a Profile, start: u32, usage: Usage) {
        self.clear(Slots::of(profile, start));
        self.add(profile, start, usage);
    }

    pub(super) fn clear(&mut self, slots: Slots) {
        self.spots.retain(|spot| !spot.slots.meets(slots));
    }

    fn add(&mut self, profile: &'a Profile, start: u32, usage: Usage) {
        self.spots.push(Spot {
            profile,
            start,
            slots: Slots::of(profile, start),
            usage,
        });
    }

    pub(super) fn is_draining(&self) -> bool {
        self.reserved != Slots::default()
    }

    pub(super) fn takes_slices(&self) -> bool {
        !self.is_whole && !self.is_closed
    }

    pub(super) fn can_switch(&self) -> bool {
        self.is_switchable && !self.is_closed && self.blocked() == Slots::default()
    }

    pub(super) fn switch(&mut self) {
        self.spots.clear();
        self.is_whole = !self.is_whole;
    }

    /// Whether the profile's limit allows one more, once these slots are cleared.
    pub(super) fn may_add(&self, profile: &Profile, cleared: Slots) -> bool {
        let alike = self
            .taken()
            .filter(|spot| ptr::eq(spot.profile, profile) && !spot.slots.meets(cleared));
        self.takes_slices() && alike.count() < profile.max_instances as usize
    }

    fn taken(&self) -> impl Iterator<Item = &Spot<'a>> {
        self.spots.iter().filter(|spot| spot.usage != Usage::Free)
    }

    fn blocked(&self) -> Slots {
        self.taken()
            .fold(self.reserved, |slots, spot| slots.and(spot.slots))
    }

    /// The cheapest start for a profile, if that costs less than `to_beat`.
    pub(super) fn best_start(
        &self,
        profile: &Profile,
        aim: Aim,
        to_beat: &Cost,
    ) -> Option<(Cost, u32)> {
        let (mut blocked, mut ready_starts, mut made, mut taken) = (self.reserved, 0u64, 0, 0);
        // One look at each slice, since a plan spends most of its time here.
        for spot in &self.spots {
            let (is_alike, is_free) = (ptr::eq(spot.profile, profile), spot.usage == Usage::Free);
            blocked = blocked.and(if is_free {
                Slots::default()
            } else {
                spot.slots
            });
            ready_starts |= u64::from(is_alike & is_free).unbounded_shl(spot.start);
            made += u32::from(is_alike);
            taken += u32::from(is_alike & !is_free);
        }
        let weighs_changes = aim == Aim::FewChanges;
        let at_best = Cost {
            is_new: weighs_changes && made == taken,
            card_room: self.size.saturating_sub(blocked.0.count_ones()),
            slices_destroyed: 0,
            room_left: Reverse(u64::MAX),
        };
        if !self.takes_slices() || taken >= profile.max_instances || *to_beat <= at_best {
            return None;
        }
        let (mut least, mut best) = (*to_beat, None);
        for &start in &profile.starts {
            let (slots, is_ready) = (
                Slots::of(profile, start),
                ready_starts.unbounded_shr(start) & 1 == 1,
            );
            // An idle slice counts against the profile's limit too, so at the limit only those will do.
            if slots.meets(blocked) || (made >= profile.max_instances && !is_ready) {
                continue;
            }
            let destroyed = self
                .spots
                .iter()
                .filter(|spot| weighs_changes && spot.slots.meets(slots));
            let at_least = Cost {
                is_new: weighs_changes && !is_ready,
                slices_destroyed: destroyed.count() as u32,
                ..at_best
            };
            // The last field is the dearest to find, and seldom decides.
            if at_least < least {
                let cost = Cost {
                    room_left: Reverse(self.room_beside(blocked.and(slots))),
                    ..at_least
                };
                if cost < least || cost == least && best > Some(start) {
                    (least, best) = (cost, Some(start));
                }
            }
        }
        best.map(|start| (least, start))
    }

    /// Counts the placements that stay open, each outweighing any number of smaller ones.
    fn room_beside(&self, blocked: Slots) -> u64 {
        let weight = |profile: &Profile| {
            let open = profile
                .starts
                .iter()
                .filter(|start| !Slots::of(profile, **start).meets(blocked));
            (open.count() as u64) << (4 * profile.slots.min(14))
        };
        self.model
            .plain_profiles()
            .map(weight)
            .fold(0, u64::saturating_add)
    }
}
