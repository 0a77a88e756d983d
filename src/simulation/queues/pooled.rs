//! Cards with no placement rules: any slices fit together whose memory and compute add up.

use std::collections::HashMap;
use std::time::Duration;

use super::queue::{PodId, Queue, SharingPolicy};
use super::scenario::Scenario;
use crate::device::Profile;

#[derive(Clone, Copy)]
struct FreeCapacity {
    slots: u32,
    compute_slices: u32,
}

pub struct Pooled<'a> {
    cards: Vec<FreeCapacity>,
    running: HashMap<PodId, (usize, &'a Profile)>,
}

impl Pooled<'_> {
    pub fn new(scenario: Scenario) -> Self {
        let whole = FreeCapacity {
            slots: scenario.whole.slots,
            compute_slices: scenario.whole.compute_slices,
        };
        Self {
            cards: vec![whole; scenario.cards()],
            running: HashMap::new(),
        }
    }
}

impl<'a> SharingPolicy<'a> for Pooled<'a> {
    fn fill(&mut self, queue: &mut Queue<'a>, _: Duration) {
        queue.start_each(|pod, profile| {
            let fits = |left: &FreeCapacity| {
                left.slots >= profile.slots && left.compute_slices >= profile.compute_slices
            };
            let roomy = self
                .cards
                .iter_mut()
                .enumerate()
                .filter(|(_, left)| fits(left));
            let (card, left) = roomy.min_by_key(|(_, left)| left.slots)?;
            left.slots -= profile.slots;
            left.compute_slices -= profile.compute_slices;
            self.running.insert(pod, (card, profile));
            Some(profile)
        });
    }

    fn end(&mut self, pod: PodId) {
        if let Some((card, profile)) = self.running.remove(&pod) {
            self.cards[card].slots += profile.slots;
            self.cards[card].compute_slices += profile.compute_slices;
        }
    }
}
