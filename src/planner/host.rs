//! Fits one pod onto one node's cards.

use std::cmp::Reverse;

use super::card::{Aim, Card, Cost, Spot, Usage};
use crate::device::{Model, Profile};
use crate::units::Mib;

/// What a pod needs of a node besides slices, or what a node has left.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Room {
    pub millicores: u64,
    pub memory: Mib,
    pub whole_cards: u32,
}

impl Room {
    pub fn less(self, other: Self) -> Self {
        Self {
            millicores: self.millicores.saturating_sub(other.millicores),
            memory: self.memory.less(other.memory),
            whole_cards: self.whole_cards.saturating_sub(other.whole_cards),
        }
    }

    /// Whole cards are left aside, since a switch of mode can make more.
    pub(super) fn holds(self, other: Self) -> bool {
        self.millicores >= other.millicores && self.memory >= other.memory
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Demand {
    /// One profile name for each slice.
    pub profiles: Vec<String>,
    pub room: Room,
}

impl Demand {
    /// The profile, if one slice is all the GPU that is asked for.
    pub(super) fn lone_slice(&self) -> Option<&str> {
        let ([name], 0) = (&self.profiles[..], self.room.whole_cards) else {
            return None;
        };
        Some(name)
    }
}

/// A node's cards.
#[derive(Clone, Debug, Default)]
pub struct Host<'a> {
    pub cards: Vec<Card<'a>>,
    pub room: Room,
    /// Its [`DrainBudget`](super::DrainBudget) is spent.
    pub is_resting: bool,
}

/// The less the better, compared field by field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Price {
    pub switches: u32,
    carved: u32,
    largest: Option<Cost>,
}

impl<'a> Host<'a> {
    /// Counts in the slices of pods that are bound here, which may not have been seen on them yet.
    pub fn honour(&mut self, profiles: &[String]) {
        let mut sorted: Vec<_> = profiles.iter().collect();
        sorted.sort_unstable();
        for alike in sorted.chunk_by(|a, b| a == b) {
            let seen = self
                .spots()
                .filter(|spot| spot.has_pod() && spot.profile.name == *alike[0])
                .count();
            for profile in alike.iter().skip(seen) {
                self.place(profile, Usage::Bound, Aim::FewChanges);
            }
        }
    }

    pub fn can_hold(&self, profiles: &[String]) -> bool {
        self.with(&Demand {
            profiles: profiles.to_vec(),
            room: Room::default(),
        })
        .is_some()
    }

    pub(super) fn spots(&self) -> impl Iterator<Item = &Spot<'a>> {
        self.cards.iter().flat_map(|card| &card.spots)
    }

    /// This host once the pod has its GPUs here. Whether it has the CPU and memory is the caller's question.
    pub(super) fn with(&self, demand: &Demand) -> Option<(Price, Self)> {
        // A slice that exists can stand where it leaves no room for the pod's others.
        let repacked = || (demand.profiles.len() > 1).then(|| self.fit(demand, Aim::TightFit))?;
        self.fit(demand, Aim::FewChanges).or_else(repacked)
    }

    fn fit(&self, demand: &Demand, aim: Aim) -> Option<(Price, Self)> {
        let (mut after, mut price) = (self.clone(), Price::default());
        while after.room.whole_cards < demand.room.whole_cards {
            after
                .cards
                .iter_mut()
                .find(|card| !card.is_whole && card.can_switch())?
                .switch();
            after.room.whole_cards += 1;
            price.switches += 1;
        }
        after.room = after.room.less(demand.room);
        for profile in self.largest_first(&demand.profiles) {
            let idled = std::iter::repeat_n(Usage::Idled, after.hidden(profile));
            for usage in idled.chain([Usage::Promised]) {
                let cost = after.place(profile, usage, aim).or_else(|| {
                    price.switches += 1;
                    after.turn_mig_on_for(profile)?;
                    after.place(profile, usage, aim)
                })?;
                price.carved += u32::from(cost.is_new || aim == Aim::TightFit);
                price.largest.get_or_insert(cost);
            }
        }
        Some((price, after))
    }

    /// As [`Self::with`] would find it. Most pods ask for one slice, and that can be priced without a copy.
    pub(super) fn price(&self, demand: &Demand) -> Option<Price> {
        if let Some(name) = demand.profiles.first() {
            match self.best_place(name, Aim::FewChanges) {
                None if self.room.whole_cards == 0 => return None,
                Some((cost, ..)) if demand.lone_slice().is_some() && self.hidden(name) == 0 => {
                    return Some(Price {
                        switches: 0,
                        carved: cost.is_new.into(),
                        largest: Some(cost),
                    });
                }
                _ => {}
            }
        }
        Some(self.has_kinds_for(demand).then(|| self.with(demand))??.0)
    }

    /// Whether its cards are of any use to the pod, busy or not.
    pub(super) fn has_kinds_for(&self, demand: &Demand) -> bool {
        let has_whole_cards = demand.room.whole_cards <= self.room.whole_cards
            || self.cards.iter().any(|card| card.is_switchable);
        has_whole_cards
            && demand
                .profiles
                .iter()
                .all(|name| self.cards_with(name).next().is_some())
    }

    /// Each card whose model has this profile, with its index.
    pub(super) fn cards_with(
        &self,
        name: &str,
    ) -> impl Iterator<Item = (usize, &Card<'a>, &'a Profile)> {
        // A node's cards are mostly of one model, so the name is looked up once.
        let mut last: Option<(&Model, _)> = None;
        self.cards
            .iter()
            .enumerate()
            .filter_map(move |(index, card)| {
                last.take_if(|(model, _)| !std::ptr::eq(*model, card.model));
                Some((
                    index,
                    card,
                    last.get_or_insert_with(|| (card.model, card.model.profile(name)))
                        .1?,
                ))
            })
    }

    /// The cost, the card's index, the profile and the start.
    fn best_place(&self, name: &str, aim: Aim) -> Option<(Cost, usize, &'a Profile, u32)> {
        let (mut least, mut place) = (Cost::MOST, None);
        for (index, card, profile) in self.cards_with(name) {
            if let Some((cost, start)) = card.best_start(profile, aim, &least) {
                (least, place) = (cost, Some((index, profile, start)));
            }
        }
        place.map(|(index, profile, start)| (least, index, profile, start))
    }

    pub(super) fn largest_first<'p>(&self, profiles: &'p [String]) -> Vec<&'p String> {
        let mut sorted: Vec<_> = profiles.iter().collect();
        sorted.sort_by_cached_key(|name| {
            let profiles = self.cards_with(name).map(|(.., profile)| profile);
            // Of two of a size, the one with fewer places to go chooses first.
            (
                Reverse(
                    profiles
                        .map(|profile| (profile.slots, Reverse(profile.starts.len())))
                        .max(),
                ),
                *name,
            )
        });
        sorted
    }

    /// The scheduler sees a node's count less its bound pods. A draining slice has left the count while its pod
    /// is still bound, so this many free slices of the name go unseen before one is of use.
    fn hidden(&self, name: &str) -> usize {
        let draining = self
            .cards
            .iter()
            .filter(|card| card.is_draining())
            .flat_map(|card| {
                card.spots
                    .iter()
                    .filter(|spot| spot.has_pod() && spot.slots.meets(card.reserved))
            });
        let idled = self.spots().filter(|spot| spot.usage == Usage::Idled);
        let is_named = |spot: &&Spot| spot.profile.name == name;
        match draining.filter(is_named).count() {
            0 => 0,
            hiding => hiding.saturating_sub(idled.filter(is_named).count()),
        }
    }

    fn place(&mut self, name: &str, usage: Usage, aim: Aim) -> Option<Cost> {
        let (cost, index, profile, start) = self.best_place(name, aim)?;
        self.cards[index].take(profile, start, usage);
        Some(cost)
    }

    fn turn_mig_on_for(&mut self, name: &str) -> Option<()> {
        // An idle card is not spare if a pod that is bound or promised needs it.
        self.room.whole_cards = self.room.whole_cards.checked_sub(1)?;
        let suits = |card: &&mut Card| {
            card.is_whole && card.can_switch() && card.model.profile(name).is_some()
        };
        self.cards.iter_mut().find(suits).map(Card::switch)
    }
}
