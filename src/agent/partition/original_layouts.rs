//! How each card was before migfit served it. GpuNode.status keeps that until the card is handed back.

use std::collections::{BTreeMap, BTreeSet};

use super::changes;
use super::role::AgentRole;
use crate::api::gpu_node::{CardStatus, OriginalLayout};
use crate::nvml::NvmlCard;

/// By card UUID.
#[derive(Clone, Default)]
pub struct OriginalLayouts(BTreeMap<String, OriginalLayout>);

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
    fn is_restored(&self, card: &NvmlCard) -> bool {
        self.of(card).is_some_and(|original| {
            changes::to_original(card, original, &BTreeSet::new()).is_none()
        })
    }

    pub fn update<'a>(&mut self, cards: impl Iterator<Item = &'a NvmlCard>, role: &AgentRole) {
        for card in cards {
            match role {
                AgentRole::Serve(_) => {
                    self.0
                        .entry(card.uuid.clone())
                        .or_insert_with(|| OriginalLayout {
                            mig_enabled: card.mig_mode.is_on(),
                            slices: card.slices(),
                        });
                }
                AgentRole::Restore if self.is_restored(card) => {
                    self.0.remove(&card.uuid);
                }
                AgentRole::Restore | AgentRole::Measure(_) => {}
            }
        }
    }
}
