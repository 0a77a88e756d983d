//! How each card was before migfit served it. GpuNode.status keeps that until the card is handed back.

use std::collections::{BTreeMap, BTreeSet};

use super::changes;
use super::role::AgentRole;
use crate::api::gpu_node::{CardStatus, OriginalLayout};
use crate::nvml::NvmlCard;

/// By card UUID.
#[derive(Clone, Default)]
pub struct OriginalLayouts(BTreeMap<String, OriginalLayout>);

fn as_it_is(card: &NvmlCard) -> OriginalLayout {
    let slices = card
        .devices
        .iter()
        .filter_map(|device| device.slice.clone())
        .collect();
    OriginalLayout {
        mig_enabled: card.mig_enabled == Some(true),
        slices,
    }
}

impl OriginalLayouts {
    pub fn as_reported(cards: &[CardStatus]) -> Self {
        Self(
            cards
                .iter()
                .filter_map(|card| Some((card.uuid.clone(), card.found.clone()?)))
                .collect(),
        )
    }

    pub fn of(&self, card: &NvmlCard) -> Option<&OriginalLayout> {
        self.0.get(&card.uuid)
    }

    /// With nothing left to do, even if no device is busy.
    fn is_back(&self, card: &NvmlCard) -> bool {
        self.of(card)
            .is_some_and(|found| changes::back_to(card, found, &BTreeSet::new()).is_none())
    }

    pub fn update<'a>(&mut self, cards: impl Iterator<Item = &'a NvmlCard>, duty: &AgentRole) {
        for card in cards {
            match duty {
                AgentRole::Serve(_) => drop(
                    self.0
                        .entry(card.uuid.clone())
                        .or_insert_with(|| as_it_is(card)),
                ),
                AgentRole::Restore if self.is_back(card) => drop(self.0.remove(&card.uuid)),
                AgentRole::Restore | AgentRole::Measure(_) => {}
            }
        }
    }
}
