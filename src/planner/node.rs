//! Fits one pod onto one node's cards.

use std::cmp::Reverse;

use super::card::{CardAccess, CardLayout, Occupancy, Placement, PlacementScore, Preference};
use super::resources::{Demand, Resources};
use crate::device::{MigMode, Model, Profile};

/// Whether these slices, one for each profile name, fit together on empty cards of these models.
pub fn can_hold<'a>(models: impl IntoIterator<Item = &'a Model>, profiles: &[String]) -> bool {
    let node = NodeLayout {
        cards: models.into_iter().map(CardLayout::empty).collect(),
        ..NodeLayout::default()
    };
    node.can_hold(profiles)
}

/// A node's cards while they are being planned.
#[derive(Clone, Debug, Default)]
pub struct NodeLayout<'a> {
    pub cards: Vec<CardLayout<'a>>,
    pub free: Resources,
    /// Its [`DrainBudget`](super::budget::DrainBudget) is spent.
    pub is_in_cooldown: bool,
    /// Its drain may not [pause](Self::is_paused_for) for the pods that are still to come.
    pub must_not_pause: bool,
    /// migfit is preempting here for a pod that has had its turn.
    pub awaits_victims: bool,
}

/// How well a node suits a pod. The less the better, compared field by field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeScore {
    pub mode_switches: u32,
    slices_created: u32,
    /// Absent for a pod that asks for no slice.
    largest_slice: Option<PlacementScore>,
}

/// Where on a node one more slice would go.
struct BestPlacement<'a> {
    score: PlacementScore,
    card: usize,
    profile: &'a Profile,
    start: u32,
}

impl<'a> NodeLayout<'a> {
    /// Counts in the slices of pods that are bound here, which may not have been seen on them yet.
    pub fn assume(&mut self, mut profiles: Vec<&str>) {
        profiles.sort_unstable();
        for alike in profiles.chunk_by(|a, b| a == b) {
            let name = alike[0];
            let seen = self
                .placements()
                .filter(|placement| placement.has_pod() && placement.profile.name == name)
                .count();
            for _ in seen..alike.len() {
                self.place(name, Occupancy::Assumed, Preference::FewChanges);
            }
        }
    }

    pub fn can_hold(&self, profiles: &[String]) -> bool {
        let demand = Demand {
            profiles: profiles.to_vec(),
            resources: Resources::default(),
        };
        self.with(&demand).is_some()
    }

    pub fn placements(&self) -> impl Iterator<Item = &Placement<'a>> {
        self.cards.iter().flat_map(|card| &card.placements)
    }

    pub fn is_draining(&self) -> bool {
        self.cards.iter().any(CardLayout::is_draining)
    }

    /// This node once the pod has its GPUs here. Whether it has the CPU and memory is the caller's question.
    pub fn with(&self, demand: &Demand) -> Option<(NodeScore, Self)> {
        match self.fit(demand, Preference::FewChanges) {
            // A slice that exists can stand where it leaves no room for the pod's others.
            None if demand.profiles.len() > 1 => self.fit(demand, Preference::TightFit),
            fitted => fitted,
        }
    }

    fn fit(&self, demand: &Demand, preference: Preference) -> Option<(NodeScore, Self)> {
        let mut after = self.clone();
        let mut score = NodeScore::default();
        while after.free.whole_cards < demand.resources.whole_cards {
            after.turn_mig_off()?;
            score.mode_switches += 1;
        }
        after.free = after.free.less(demand.resources);
        for name in self.largest_first(&demand.profiles) {
            if self.withholds(name) {
                return None;
            }
            let placed = match after.place(name, Occupancy::Promised, preference) {
                Some(placed) => placed,
                None => {
                    after.turn_mig_on_for(name)?;
                    score.mode_switches += 1;
                    after.place(name, Occupancy::Promised, preference)?
                }
            };
            if placed.is_new || preference == Preference::TightFit {
                score.slices_created += 1;
            }
            score.largest_slice.get_or_insert(placed);
        }
        Some((score, after))
    }

    /// As [`Self::with`] would find it. Most pods ask for one slice, and that is scored without a copy.
    pub fn score(&self, demand: &Demand) -> Option<NodeScore> {
        if let Some(name) = demand.profiles.first() {
            match self.best_placement(name, Preference::FewChanges) {
                None if self.free.whole_cards == 0 => return None,
                Some(best) if demand.lone_slice().is_some() && !self.withholds(name) => {
                    return Some(NodeScore {
                        mode_switches: 0,
                        slices_created: best.score.is_new.into(),
                        largest_slice: Some(best.score),
                    });
                }
                _ => {}
            }
        }
        if !self.has_cards_for(demand) {
            return None;
        }
        let (score, _) = self.with(demand)?;
        Some(score)
    }

    /// Whether its cards are of any use to the pod, busy or not.
    pub fn has_cards_for(&self, demand: &Demand) -> bool {
        let may_switch = |card: &CardLayout| card.access == CardAccess::SwitchMode;
        let has_whole_cards = demand.resources.whole_cards <= self.free.whole_cards
            || self.cards.iter().any(may_switch);
        let has_profile = |name: &String| self.cards_with(name).next().is_some();
        has_whole_cards && demand.profiles.iter().all(has_profile)
    }

    /// Each card whose model has this profile, with its index.
    pub fn cards_with(
        &self,
        name: &str,
    ) -> impl Iterator<Item = (usize, &CardLayout<'a>, &'a Profile)> {
        let cards = self.cards.iter().enumerate();
        cards.filter_map(|(index, card)| Some((index, card, card.model.profile(name)?)))
    }

    /// Of equals, that on the first card.
    fn best_placement(&self, name: &str, preference: Preference) -> Option<BestPlacement<'a>> {
        let on_each_card = self.cards_with(name).filter_map(|(index, card, profile)| {
            let (score, start) = card.best_start(profile, preference)?;
            Some(BestPlacement {
                score,
                card: index,
                profile,
                start,
            })
        });
        on_each_card.min_by_key(|best| best.score)
    }

    pub fn largest_first<'p>(&self, profiles: &'p [String]) -> Vec<&'p String> {
        let mut sorted: Vec<_> = profiles.iter().collect();
        sorted.sort_by_cached_key(|name| {
            // Of two of a size, the one with fewer places to go chooses first.
            let sizes = self
                .cards_with(name)
                .map(|(_, _, profile)| (profile.slots, Reverse(profile.starts.len())));
            (Reverse(sizes.max()), *name)
        });
        sorted
    }

    /// Whether a drain waits for a pod on a slice of this name. The agent then withholds all the
    /// node's slices of the name, since a count below the bound pods would multiply preemption.
    pub fn is_draining_name(&self, name: &str) -> bool {
        let mut draining = self.cards.iter().flat_map(CardLayout::pods_draining);
        self.is_draining() && draining.any(|placement| placement.profile.name == name)
    }

    fn withholds(&self, name: &str) -> bool {
        self.must_not_pause && self.is_draining_name(name)
    }

    /// Whether a pod has been promised a slice that the drain would withhold. The drain then holds
    /// on to its idle slices alone, until that pod is bound.
    pub fn is_paused_for(&self, name: &str) -> bool {
        self.is_draining_name(name)
            && self.placements().any(|placement| {
                placement.occupancy == Occupancy::Promised && placement.profile.name == name
            })
    }

    pub fn is_paused(&self) -> bool {
        let mut draining = self.cards.iter().flat_map(CardLayout::pods_draining);
        draining.any(|placement| self.is_paused_for(&placement.profile.name))
    }

    fn place(
        &mut self,
        name: &str,
        occupancy: Occupancy,
        preference: Preference,
    ) -> Option<PlacementScore> {
        let best = self.best_placement(name, preference)?;
        self.cards[best.card].take(best.profile, best.start, occupancy);
        Some(best.score)
    }

    fn turn_mig_off(&mut self) -> Option<()> {
        let mut cards = self.cards.iter_mut();
        let card = cards.find(|card| card.can_switch_to(MigMode::Disabled))?;
        card.switch_to(MigMode::Disabled);
        self.free.whole_cards += 1;
        Some(())
    }

    fn turn_mig_on_for(&mut self, name: &str) -> Option<()> {
        // An idle card is not spare if a pod that is bound or promised needs it.
        self.free.whole_cards = self.free.whole_cards.checked_sub(1)?;
        let card = self.cards.iter_mut().find(|card| {
            card.can_switch_to(MigMode::Enabled) && card.model.profile(name).is_some()
        })?;
        card.switch_to(MigMode::Enabled);
        Some(())
    }
}
