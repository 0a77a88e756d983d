//! Finds the room on one node that is cheapest to take from pods of lower priority.
//!
//! The scheduler preempts for CPU, memory, whole cards and slices that exist. It cannot know that
//! small slices stand in the way of a large one, so migfit evicts the pods on those.

use std::cmp::Reverse;
use std::ptr;

use super::assign::QueuedPod;
use super::card::{CardAccess, Occupancy};
use super::drain::Reservation;
use super::input::BoundPod;
use super::node::NodeLayout;
use super::resources::Resources;
use super::slots::Slots;
use super::victims::{Cost, Occupant, Victims};
use crate::device::MigMode;

/// One pod's room on one node.
pub struct Preemption<'a> {
    /// The pod's devices exist, so the scheduler makes the room.
    pub is_schedulers: bool,
    pub in_the_way: InTheWay<'a>,
    pub reservation: Reservation,
    /// The node with the pod's slices in place.
    pub after: NodeLayout<'a>,
}

/// What must leave some slots.
#[derive(Clone, Default)]
pub struct InTheWay<'a> {
    pub pods: Vec<&'a BoundPod<'a>>,
    pub busy_slices: usize,
    /// Those of the busy slices whose pods have ended.
    pub ended: usize,
    /// Those whose occupant is not known.
    pub unknown: usize,
}

/// The less the better, compared field by field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PreemptionScore {
    /// The scheduler preempts wherever it can, whatever migfit does.
    is_schedulers: Reverse<bool>,
    cost: Cost,
    busy_slices: usize,
}

/// One pod's look at one node.
pub struct Search<'s, 'a> {
    pub pod: &'s QueuedPod,
    pub node: usize,
    pub layout: &'s NodeLayout<'a>,
    pub victims: &'s Victims<'a>,
}

impl<'a> Search<'_, 'a> {
    /// Whether the node has the CPU and memory is [another question](Self::has_cpu_and_memory).
    pub fn best(&self) -> Option<Preemption<'a>> {
        self.lower_pods().next()?;
        // Devices that exist are the scheduler's even during a drain. If migfit freed one, the others
        // would be counted again before it was, and the scheduler would preempt a second pod.
        self.cheapest(true).or_else(|| {
            let found = self.cheapest(false)?;
            (self.victims.may_evict || found.in_the_way.busy_slices == 0).then_some(found)
        })
    }

    /// Whether the drain of a pod ahead keeps the scheduler from starting to preempt here. The pause
    /// would last a grace period, in which that pod's victims would be followed onto their slices.
    pub fn awaits_a_pause(&self) -> bool {
        let mut names = self.pod.demand.profiles.iter();
        (self.layout.must_not_pause || self.layout.awaits_victims)
            && self.pod.nominated_by_scheduler() != Some(self.node)
            && names.any(|name| self.layout.is_draining_name(name))
    }

    /// Each device in turn gets the cheapest room that is left, the largest first.
    fn cheapest(&self, is_schedulers: bool) -> Option<Preemption<'a>> {
        let demand = &self.pod.demand;
        let mut found = Preemption {
            is_schedulers,
            in_the_way: InTheWay::default(),
            reservation: Reservation::empty(self.layout),
            after: self.layout.clone(),
        };
        let obtainable = self.free_without(self.lower_pods());
        for _ in obtainable.whole_cards..demand.resources.whole_cards {
            let cards = found.after.cards.iter().enumerate();
            let switchable = cards.filter(|(_, card)| {
                !is_schedulers && card.takes_slices() && card.access == CardAccess::SwitchMode
            });
            let places = switchable.map(|(index, _)| (index, Slots::ALL, ()));
            let (card, in_the_way, ()) = self.cheapest_of(&found, places)?;
            found.in_the_way = in_the_way;
            found.reservation.add(card, Slots::ALL);
            found.after.cards[card].switch_to(MigMode::Disabled);
            found.after.free.whole_cards += 1;
        }
        for name in self.layout.largest_first(&demand.profiles) {
            let cards = found.after.cards_with(name);
            let places = cards.flat_map(|(index, card, profile)| {
                profile.starts.iter().filter_map(move |&start| {
                    let slots = Slots::of(profile, start);
                    let may_create = !is_schedulers && card.access != CardAccess::ExistingDevices;
                    let is_possible = (may_create || card.has_slice(profile, start))
                        && card.may_add(profile, slots);
                    is_possible.then_some((index, slots, (profile, start)))
                })
            });
            let (card, in_the_way, (profile, start)) = self.cheapest_of(&found, places)?;
            found.in_the_way = in_the_way;
            found.reservation.add(card, Slots::of(profile, start));
            found.after.cards[card].take(profile, start, Occupancy::Promised);
        }
        Some(found)
    }

    /// Each place is a card, its slots, and whatever the caller knows it by.
    fn cheapest_of<T>(
        &self,
        so_far: &Preemption<'a>,
        places: impl Iterator<Item = (usize, Slots, T)>,
    ) -> Option<(usize, InTheWay<'a>, T)> {
        let cards = &so_far.after.cards;
        let open = places.filter(|(card, slots, _)| !slots.overlaps(cards[*card].claimed));
        let possible = open.filter_map(|(card, slots, place)| {
            let mut in_the_way = so_far.in_the_way.clone();
            self.add_occupants(&mut in_the_way, &so_far.after, card, slots)?;
            let room_left = cards[card].room_beside(cards[card].blocked().union(slots));
            (in_the_way.unknown == 0).then_some((card, in_the_way, place, room_left))
        });
        let (card, in_the_way, place, _) =
            possible.min_by_key(|(_, in_the_way, _, room_left)| {
                let cost = self.victims.cost(&in_the_way.pods);
                (cost, in_the_way.busy_slices, Reverse(*room_left))
            })?;
        Some((card, in_the_way, place))
    }

    /// Absent if something there will not make way.
    pub fn in_the_way_of(&self, reservation: &Reservation) -> Option<InTheWay<'a>> {
        let mut in_the_way = InTheWay::default();
        for (card, slots) in reservation.cards() {
            self.layout.cards[card].takes_slices().then_some(())?;
            self.add_occupants(&mut in_the_way, self.layout, card, slots)?;
        }
        Some(in_the_way)
    }

    fn add_occupants(
        &self,
        in_the_way: &mut InTheWay<'a>,
        layout: &NodeLayout,
        card: usize,
        slots: Slots,
    ) -> Option<()> {
        let priority = self.pod.priority();
        for placement in layout.cards[card].overlapping(slots) {
            match self
                .victims
                .occupant(self.node, card, placement, priority)?
            {
                Occupant::None => continue,
                Occupant::Pod(pod) if !in_the_way.has(pod) => in_the_way.pods.push(pod),
                Occupant::Pod(_) => {}
                Occupant::Ended => in_the_way.ended += 1,
                Occupant::Unknown => in_the_way.unknown += 1,
            }
            in_the_way.busy_slices += 1;
        }
        Some(())
    }

    fn lower_pods(&self) -> impl Iterator<Item = &'a BoundPod<'a>> {
        self.victims.below(self.node, self.pod.priority())
    }

    fn free_without(&self, pods: impl IntoIterator<Item = &'a BoundPod<'a>>) -> Resources {
        self.victims.free_without(self.node, self.layout.free, pods)
    }

    /// If need be, by more preemption.
    pub fn has_cpu_and_memory(&self) -> bool {
        let obtainable = self.free_without(self.lower_pods());
        obtainable.covers_cpu_and_memory(self.pod.demand.resources)
    }

    /// With the pods in the way alone.
    pub fn score(&self, found: &Preemption<'a>) -> PreemptionScore {
        PreemptionScore {
            is_schedulers: Reverse(found.is_schedulers),
            cost: self.victims.cost(&found.in_the_way.pods),
            busy_slices: found.in_the_way.busy_slices,
        }
    }

    /// With those too that the scheduler will then preempt for their CPU and memory.
    pub fn full_score(&self, found: &Preemption<'a>) -> PreemptionScore {
        let mut others: Vec<_> = self.lower_pods().collect();
        others.retain(|pod| !found.in_the_way.has(pod));
        others.sort_by_key(|pod| self.victims.cost(&[pod]));
        let mut pods = found.in_the_way.pods.clone();
        for other in others {
            let free = self.free_without(pods.iter().copied());
            let lacking = self.pod.demand.resources.less(free);
            if !lacking
                .less(other.demand.resources)
                .covers_cpu_and_memory(lacking)
            {
                pods.push(other);
            }
        }
        PreemptionScore {
            cost: self.victims.cost(&pods),
            ..self.score(found)
        }
    }
}

impl InTheWay<'_> {
    fn has(&self, pod: &BoundPod) -> bool {
        self.pods.iter().any(|other| ptr::eq(*other, pod))
    }
}
