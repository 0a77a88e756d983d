//! How busy the cards are that one pod may use.

use super::assignment::DeviceRequest;
use super::candidates::{Candidate, Candidates};
use super::preemption::Preempting;
use crate::device::Resource;
use crate::units::Mib;

#[derive(Clone, Debug, Default)]
pub struct Load {
    pub pools: Vec<CardPool>,
    /// What could start now, once the pods that wait have had their turn.
    pub free: Vec<FreeDevice>,
    /// Empty unless the pod may preempt, and outranks another.
    pub preempting: Vec<Preempting>,
    /// The part of a card that the pod's CPU and memory keep from others, whatever its device.
    pub least_share: f64,
    /// Present if the pod already waits, and is counted in this load.
    pub current: Option<Current>,
    /// It is no cluster's, so no run will follow from which to learn.
    pub is_assumed: bool,
    /// Its figures are made up.
    pub is_long_queue: bool,
}

/// Cards of one size.
#[derive(Clone, Copy, Debug, Default)]
pub struct CardPool {
    pub card_memory: Mib,
    pub cards: usize,
    pub empty_cards: usize,
    /// In cards: what pods hold, and what waiting pods ask for.
    pub busy: f64,
    /// The part of `busy` that is in slices smaller than a card.
    pub sliced: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct FreeDevice {
    pub device: DeviceRequest,
    pub is_on_empty_card: bool,
}

/// What a waiting pod asks for now.
#[derive(Clone, Debug)]
pub struct Current {
    pub resource: Resource,
    /// The least that its node affinity allows, where whole cards differ. Zero if that is unknown.
    pub memory: Mib,
    /// The planner has found it a device.
    pub has_room: bool,
}

impl Load {
    /// For deciding with no cluster: this many cards are tightly packed, and `share` of them is held
    /// or asked for.
    pub fn assumed(candidates: &Candidates, cards: usize, share: f64) -> Self {
        let busy = share * cards as f64;
        let room = (cards as f64 - busy).max(0.0);
        let devices = [candidates.slices(), candidates.whole_cards()].concat();
        let fitting = devices
            .into_iter()
            .filter(|device| device.size.card_share <= room);
        let free = fitting.map(|device| FreeDevice {
            device: device.request(),
            is_on_empty_card: room >= 1.0,
        });
        Self {
            pools: vec![CardPool {
                card_memory: Mib::UNLIMITED,
                cards,
                empty_cards: room as usize,
                busy,
                sliced: busy,
            }],
            free: free.collect(),
            is_assumed: true,
            ..Self::default()
        }
    }

    /// So high that only the work which a part of a card gets done counts.
    pub fn long_queue() -> Self {
        Self {
            is_long_queue: true,
            ..Self::assumed(&Candidates::default(), 1, 100.0)
        }
    }

    /// All the cards that have this much memory, as one pool.
    pub(super) fn on_cards_with(&self, card_memory: Mib) -> CardPool {
        let mut sum = CardPool {
            card_memory,
            ..CardPool::default()
        };
        for pool in &self.pools {
            if pool.card_memory >= card_memory {
                sum.cards += pool.cards;
                sum.empty_cards += pool.empty_cards;
                sum.busy += pool.busy;
                sum.sliced += pool.sliced;
            }
        }
        sum
    }

    pub(super) fn can_start(&self, candidate: &Candidate) -> bool {
        self.free_like(candidate).next().is_some()
    }

    pub(super) fn has_empty_card_for(&self, candidate: &Candidate) -> bool {
        self.free_like(candidate).any(|free| free.is_on_empty_card)
    }

    fn free_like(&self, candidate: &Candidate) -> impl Iterator<Item = &FreeDevice> {
        self.free.iter().filter(|free| {
            free.device.resource == candidate.resource && free.device.memory >= candidate.memory
        })
    }

    /// Which of these the pod asks for now.
    pub(super) fn current_among<'a>(&self, devices: &[&'a Candidate]) -> Option<&'a Candidate> {
        let current = self.current.as_ref()?;
        let named = devices.iter().copied().filter(|device| {
            device.resource == current.resource
                && (device.resource != Resource::Card || device.memory >= current.memory)
        });
        named.min_by_key(|device| device.memory)
    }

    /// Which of these the pod is about to start on.
    pub(super) fn promised_among<'a>(&self, devices: &[&'a Candidate]) -> Option<&'a Candidate> {
        self.current.as_ref().filter(|current| current.has_room)?;
        self.current_among(devices)
    }
}

impl CardPool {
    /// It is above 1 while pods queue.
    pub(super) fn busy_share(&self) -> f64 {
        self.busy.max(0.0) / self.cards.max(1) as f64
    }
}
