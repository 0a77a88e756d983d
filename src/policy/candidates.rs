//! The devices that a pod could be given.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::assignment::DeviceRequest;
use crate::device::{Model, Profile, Resource};
use crate::units::Mib;

/// Cards of one nominal size differ a little, and a full-size slice is a little smaller than its
/// card.
pub const SAME_SIZE: f64 = 0.95;

/// The devices of one resource name, on one kind of node.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub resource: Resource,
    /// The kubelet may hand out any device of the name, so this is the smallest one's.
    pub memory: Mib,
    /// The largest one's.
    pub most_memory: Mib,
    /// The smallest one's. Absent for cards with MIG off.
    pub profile: Option<Profile>,
    /// How many cards can be had in full under this name, with no change of MIG mode.
    pub full_cards: usize,
}

impl Candidate {
    pub fn whole_card(model: &Model) -> Self {
        Self {
            resource: Resource::Card,
            memory: model.memory,
            most_memory: model.memory,
            profile: None,
            full_cards: 1,
        }
    }

    pub fn slice(model: &Model, profile: &Profile) -> Self {
        Self {
            resource: Resource::Slice(profile.name.clone()),
            memory: profile.memory,
            most_memory: profile.memory,
            profile: Some(profile.clone()),
            full_cards: usize::from(model.full_profile() == Some(profile)),
        }
    }

    /// Takes in another card's devices of the same name, on the same node.
    pub fn merge(&mut self, other: Self) {
        self.memory = self.memory.min(other.memory);
        self.most_memory = self.most_memory.max(other.most_memory);
        self.full_cards += other.full_cards;
        let profiles = self.profile.take().into_iter().chain(other.profile);
        self.profile = profiles.min_by_key(profile_size);
    }
}

fn profile_size(profile: &Profile) -> (Mib, u32, u32) {
    (profile.memory, profile.sm_count, profile.max_instances)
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

    /// The profiles that migfit chooses among, one for each name. Where a name has several sizes,
    /// the smallest is trusted.
    pub fn profiles(&self) -> Vec<&Profile> {
        let mut by_name = BTreeMap::<&str, &Profile>::new();
        for profile in self
            .0
            .iter()
            .filter_map(|candidate| candidate.profile.as_ref())
        {
            if profile.is_plain() {
                let smallest = by_name.entry(&profile.name).or_insert(profile);
                if profile_size(profile) < profile_size(smallest) {
                    *smallest = profile;
                }
            }
        }
        by_name.into_values().collect()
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
    pub(super) fn memory_of(&self, resource: &Resource) -> Option<Mib> {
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

    pub(super) fn full_card_with(&self, memory: Mib) -> Option<DeviceRequest> {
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
