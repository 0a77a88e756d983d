//! Slices that are made on demand, with no plan.

use std::time::Duration;

use super::cards::SimulatedCards;
use super::queue::{PodId, Queue, SharingPolicy};
use super::scenario::Scenario;
use crate::device::Profile;
use crate::planner::{CardLayout, Occupancy};

/// Takes the first card with room, at the lowest start.
pub struct FirstFit<'a> {
    cards: SimulatedCards<'a>,
}

impl<'a> FirstFit<'a> {
    pub fn new(scenario: Scenario<'a>) -> Self {
        Self {
            cards: SimulatedCards::new(scenario),
        }
    }

    fn place(&mut self, pod: PodId, profile: &'a Profile) -> Option<&'a Profile> {
        for (card, slices) in self.cards.cards.iter().enumerate() {
            let slices = slices.iter().map(|(slice, state)| match state.pod {
                Some(_) => (slice, Occupancy::Busy),
                None => (slice, Occupancy::Free),
            });
            let mut layout = CardLayout::new(self.cards.scenario.model, slices);
            if let Some(start) = layout.open_starts(profile).next() {
                layout.take(profile, start, Occupancy::Promised);
                self.cards.partition(card, layout.slices(), &[]);
                return self.cards.bind(pod, profile);
            }
        }
        None
    }
}

impl<'a> SharingPolicy<'a> for FirstFit<'a> {
    fn fill(&mut self, queue: &mut Queue<'a>, _: Duration) {
        self.cards.bind_all(queue);
        queue.start_each(|pod, profile| self.place(pod, profile));
    }

    fn end(&mut self, pod: PodId) {
        self.cards.end(pod);
    }

    fn layout_changes(&self) -> usize {
        self.cards.layout_changes
    }
}
