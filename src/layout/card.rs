//! One card's layout while it is being planned.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::{Model, Profile, Slice};

#[derive(Clone, Debug)]
pub struct Card<'a> {
    model: &'a Model,
    /// In use, or promised to a pod.
    taken: BTreeSet<Slice>,
    /// Kept until their room is needed.
    free: BTreeSet<Slice>,
}

/// The less the better, compared field by field.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cost {
    /// Filling the fullest card first keeps others whole.
    card_room: u32,
    slices_destroyed: usize,
    /// How many placements stay open for each profile, the largest first.
    room_left: Reverse<Vec<usize>>,
}

impl<'a> Card<'a> {
    pub fn new(model: &'a Model, taken: BTreeSet<Slice>, free: BTreeSet<Slice>) -> Self {
        Self { model, taken, free }
    }

    pub fn empty(model: &'a Model) -> Self {
        Self::new(model, BTreeSet::new(), BTreeSet::new())
    }

    /// Whether a card of this model can hold all these slices at once.
    pub fn is_legal(model: &'a Model, slices: &[Slice]) -> bool {
        let mut card = Self::empty(model);
        slices.iter().all(|slice| {
            let profile = model.profile(&slice.profile);
            let fits = profile.is_some_and(|profile| card.open_placements(profile).contains(slice));
            card.take(slice.clone());
            fits
        })
    }

    /// The layout to carve. It is never empty, since NVIDIA's validator crash-loops on such a card.
    pub fn slices(&self) -> Vec<Slice> {
        let mut slices: Vec<_> = self.taken.union(&self.free).cloned().collect();
        if slices.is_empty() {
            slices.extend(self.model.full_profile().map(|profile| profile.at(0)));
        }
        slices
    }

    pub(super) fn count_taken(&self, profile: &str) -> usize {
        self.taken.iter().filter(|slice| slice.profile == profile).count()
    }

    pub(super) fn slots_of(&self, profile: &str) -> u32 {
        self.model.profile(profile).map_or(0, |profile| profile.slots)
    }

    fn overlap(&self, a: &Slice, b: &Slice) -> bool {
        let end = |slice: &Slice| slice.start.saturating_add(self.slots_of(&slice.profile));
        a.start < end(b) && b.start < end(a)
    }

    fn open_placements(&self, profile: &Profile) -> Vec<Slice> {
        if self.count_taken(&profile.name) >= profile.max_instances as usize {
            return Vec::new();
        }
        let slices = profile.starts.iter().map(|start| profile.at(*start));
        slices.filter(|slice| !self.taken.iter().any(|taken| self.overlap(slice, taken))).collect()
    }

    /// The cheapest place for a profile. One that is carved already always beats one that is not.
    pub(super) fn best_placement(&self, profile: &str) -> Option<((bool, Cost), Slice)> {
        let open = self.open_placements(self.model.profile(profile)?).into_iter();
        open.map(|slice| ((!self.free.contains(&slice), self.cost(&slice)), slice)).min()
    }

    fn cost(&self, slice: &Slice) -> Cost {
        let mut after = self.clone();
        after.take(slice.clone());
        let mut profiles: Vec<_> = self.model.plain_profiles().collect();
        profiles.sort_by_key(|profile| Reverse((profile.slots, profile.compute_slices)));
        let used: u32 = self.taken.iter().map(|slice| self.slots_of(&slice.profile)).sum();
        Cost {
            card_room: profiles.first().map_or(0, |full| full.slots.saturating_sub(used)),
            slices_destroyed: self.free.len() - after.free.len(),
            room_left: Reverse(profiles.iter().map(|profile| after.open_placements(profile).len()).collect()),
        }
    }

    pub(super) fn take(&mut self, slice: Slice) {
        let in_the_way: Vec<_> =
            self.free.iter().filter(|free| self.overlap(free, &slice)).cloned().collect();
        self.free.retain(|free| !in_the_way.contains(free));
        self.taken.insert(slice);
    }
}
