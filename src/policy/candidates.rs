//! The devices that a pod could be given.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::assignment::DeviceRequest;
use crate::device::{DeviceSize, Model, Profile, Resource, SAME_SIZE, is_same_size};
use crate::sizing::{Run, Speeds};
use crate::units::Mib;

/// The devices of one resource name, on one kind of node.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub resource: Resource,
    /// The kubelet may hand out any device of the name, so this is the smallest one's.
    pub memory: Mib,
    /// The largest one's.
    pub most_memory: Mib,
    /// What the driver keeps for itself on the smallest one, if that is a card with MIG off.
    pub reserved: Mib,
    /// The smallest one's. Absent for cards with MIG off.
    pub profile: Option<Profile>,
    /// The smallest one's.
    pub size: DeviceSize,
    pub has_video_decoder: bool,
    /// How many cards can be had in full under this name, with no change of MIG mode.
    pub full_cards: usize,
}

impl Candidate {
    pub fn whole_card(model: &Model) -> Self {
        Self {
            resource: Resource::Card,
            memory: model.memory,
            most_memory: model.memory,
            reserved: model.reserved.unwrap_or_default(),
            profile: None,
            size: DeviceSize::of(model, None),
            has_video_decoder: true,
            full_cards: 1,
        }
    }

    pub fn slice(model: &Model, profile: &Profile) -> Self {
        Self {
            resource: Resource::Slice(profile.name.clone()),
            memory: profile.memory,
            most_memory: profile.memory,
            reserved: Mib(0),
            profile: Some(profile.clone()),
            size: DeviceSize::of(model, Some(profile)),
            has_video_decoder: model.has_video_decoder(profile),
            full_cards: usize::from(model.full_profile() == Some(profile)),
        }
    }

    /// Takes in another card's devices of the same name, on the same node.
    pub fn merge(&mut self, other: Self) {
        let most_memory = self.most_memory.max(other.most_memory);
        let full_cards = self.full_cards + other.full_cards;
        if other.order_of_size() < self.order_of_size() {
            *self = other;
        }
        self.most_memory = most_memory;
        self.full_cards = full_cards;
    }

    pub fn request(&self) -> DeviceRequest {
        DeviceRequest {
            resource: self.resource.clone(),
            memory: self.memory,
        }
    }

    fn order_of_size(&self) -> (Mib, Option<(u32, u32)>) {
        let profile = self.profile.as_ref();
        let within_a_size = profile.map(|profile| (profile.sm_count, profile.max_instances));
        (self.memory, within_a_size)
    }

    /// Of the profiles with the least memory, the one with which a card uses the most SMs goes first.
    fn order_of_choice(&self) -> (Mib, Reverse<u32>, &Resource) {
        let sms_in_use = self.profile.as_ref().map_or(0, |profile| {
            profile.sm_count.saturating_mul(profile.max_instances)
        });
        (self.memory, Reverse(sms_in_use), &self.resource)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Candidates(Vec<Candidate>);

impl FromIterator<Candidate> for Candidates {
    fn from_iter<I: IntoIterator<Item = Candidate>>(candidates: I) -> Self {
        Self(candidates.into_iter().collect())
    }
}

impl Candidates {
    /// Of one such card in MIG mode.
    pub fn slices_of(model: &Model) -> Self {
        let profiles = model.profiles.iter();
        profiles
            .map(|profile| Candidate::slice(model, profile))
            .collect()
    }

    /// Of one such card, in either mode.
    pub fn all_of(model: &Model) -> Self {
        let mut candidates = Self::slices_of(model);
        candidates.0.push(Candidate::whole_card(model));
        candidates
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// What a history says of its speed on these devices, for an input of this size.
    pub fn speeds(&self, history: &[Run], size: Option<f64>) -> Speeds {
        let devices: Vec<_> = self.0.iter().map(|candidate| candidate.size).collect();
        Speeds::of(history, size, &devices)
    }

    /// The slices that migfit chooses among, one for each name, the smallest first. Where a name has
    /// several sizes, the smallest is trusted.
    pub fn slices(&self) -> Vec<&Candidate> {
        let is_plain = |slice: &&Candidate| slice.profile.as_ref().is_some_and(Profile::is_plain);
        let mut slices: Vec<_> = self.0.iter().filter(is_plain).collect();
        slices.sort_by_key(|slice| (&slice.resource, slice.order_of_size()));
        slices.dedup_by_key(|slice| &slice.resource);
        slices.sort_by_key(|slice| slice.order_of_choice());
        slices
    }

    /// The cards that have MIG off, one for each size, the smallest first.
    pub fn whole_cards(&self) -> Vec<&Candidate> {
        let mut cards = self.full_cards_by_size();
        cards.retain(|card| card.resource == Resource::Card);
        cards
    }

    /// With MIG on or off: one for each name and nominal size, the smallest first.
    pub(super) fn full_cards_by_size(&self) -> Vec<&Candidate> {
        let mut cards: Vec<_> = self.full_cards().collect();
        cards.sort_by_key(|card| (&card.resource, card.order_of_size()));
        cards.dedup_by(|card, kept| {
            card.resource == kept.resource && is_same_size(card.memory, kept.memory)
        });
        cards.sort_by_key(|card| card.memory);
        cards
    }

    /// The full cards of the largest size, even those that need a switch of MIG mode.
    pub(super) fn largest(&self) -> Vec<&Candidate> {
        self.0.iter().filter(|card| self.is_largest(card)).collect()
    }

    /// Whether it is a full card of the largest size.
    pub(super) fn is_largest(&self, candidate: &Candidate) -> bool {
        let largest = self.0.iter().map(|other| other.memory).max();
        candidate.size.is_full_card()
            && largest.is_some_and(|largest| is_same_size(candidate.memory, largest))
    }

    /// A run that an earlier release stored has its card's total for a capacity, and that can become
    /// its need. The same card still meets it.
    pub(super) fn without_reserved(&self, need: Mib) -> Mib {
        let mut cards = self.0.iter();
        let card = cards.find(|card| card.memory.plus(card.reserved) == need);
        card.map_or(need, |card| card.memory)
    }

    /// Whether a device with this much memory is as large as any.
    pub fn has_none_above(&self, memory: Mib) -> bool {
        let largest = self.0.iter().map(|candidate| candidate.most_memory).max();
        largest.is_some_and(|largest| memory >= largest.times(SAME_SIZE))
    }

    /// The memory that a pod can count on from the largest cards.
    pub fn full_card_memory(&self) -> Option<Mib> {
        self.largest_full_card().map(|device| device.memory)
    }

    /// The least memory that a device of this name can have. Absent if no node offers it.
    pub fn memory_of(&self, resource: &Resource) -> Option<Mib> {
        let named = self
            .0
            .iter()
            .filter(|candidate| candidate.resource == *resource);
        named.map(|candidate| candidate.memory).min()
    }

    fn full_cards(&self) -> impl Iterator<Item = &Candidate> {
        self.0.iter().filter(|candidate| candidate.full_cards > 0)
    }

    pub(super) fn largest_full_card(&self) -> Option<DeviceRequest> {
        let largest = self.full_cards().map(|candidate| candidate.memory).max()?;
        self.full_card_with(largest.times(SAME_SIZE))
    }

    fn full_card_with(&self, memory: Mib) -> Option<DeviceRequest> {
        commonest(
            self.full_cards()
                .filter(|candidate| candidate.memory >= memory),
        )
    }

    pub(super) fn any_full_card(&self) -> Option<DeviceRequest> {
        commonest(self.full_cards())
    }
}

/// Of the names that would do, the one that most cards answer to.
fn commonest<'a>(full_cards: impl Iterator<Item = &'a Candidate>) -> Option<DeviceRequest> {
    let mut by_name = BTreeMap::<&Resource, (usize, Mib)>::new();
    for candidate in full_cards {
        let entry = by_name.entry(&candidate.resource);
        let (cards, memory) = entry.or_insert((0, candidate.memory));
        *cards += candidate.full_cards;
        *memory = candidate.memory.min(*memory);
    }
    let (resource, (_, memory)) = by_name
        .into_iter()
        .min_by_key(|(_, (cards, _))| Reverse(*cards))?;
    Some(DeviceRequest {
        resource: resource.clone(),
        memory,
    })
}
