//! What may become of each card's MIG mode.

use std::collections::BTreeMap;

use crate::api::names::MigPolicy;
use crate::nvml::{NvmlCard, NvmlMigMode};

/// From Hopper on, a card changes its mode without a reset.
const FIRST_WITHOUT_RESET: u32 = 9;

pub fn switches_without_reset(card: &NvmlCard) -> bool {
    let capability = card.model.compute_capability;
    card.mig_mode != NvmlMigMode::Unsupported
        && capability.is_some_and(|major| major >= FIRST_WITHOUT_RESET)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ModeGoal {
    AsFound,
    On,
    Off,
    OnDemand,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ModeGoals {
    ByCardIndex(BTreeMap<u32, ModeGoal>),
    /// So every card stays as found.
    WholeCardsLabelIsNoNumber,
}

impl ModeGoals {
    /// The cards that stay whole are, as far as possible, ones that already are.
    pub fn new<'a>(
        cards: impl Iterator<Item = &'a NvmlCard>,
        policy: MigPolicy,
        whole_cards_label: Option<&str>,
    ) -> Self {
        let Ok(whole_cards) = whole_cards_label.unwrap_or("0").parse::<usize>() else {
            return Self::WholeCardsLabelIsNoNumber;
        };
        let mut cards: Vec<_> = cards.collect();
        cards.sort_by_key(|card| {
            let has_mig = card.mig_mode != NvmlMigMode::Unsupported;
            (has_mig, card.mig_mode.is_on(), card.index)
        });
        let mut goals = BTreeMap::new();
        for (rank, card) in cards.into_iter().enumerate() {
            let stays_whole = rank < whole_cards;
            let needs_no_reset = switches_without_reset(card);
            let goal = match policy {
                _ if card.mig_mode == NvmlMigMode::Unsupported => ModeGoal::AsFound,
                MigPolicy::Enable if !stays_whole => ModeGoal::On,
                MigPolicy::Auto if needs_no_reset && stays_whole => ModeGoal::Off,
                MigPolicy::Auto if needs_no_reset => ModeGoal::OnDemand,
                _ => ModeGoal::AsFound,
            };
            goals.insert(card.index, goal);
        }
        Self::ByCardIndex(goals)
    }

    pub fn of(&self, card: &NvmlCard) -> ModeGoal {
        match self {
            Self::ByCardIndex(goals) => *goals.get(&card.index).unwrap_or(&ModeGoal::AsFound),
            Self::WholeCardsLabelIsNoNumber => ModeGoal::AsFound,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::ModeGoal::*;
    use super::*;
    use crate::device::catalog;

    #[test]
    fn whole_cards_are_kept_and_only_what_needs_no_reset_switches_on_demand() {
        let card = |index, key, mig_mode| NvmlCard {
            index,
            model: catalog::model(key).unwrap(),
            mig_mode,
            ..NvmlCard::default()
        };
        let cards = [
            card(0, "h100-80gb", NvmlMigMode::On),
            card(1, "h100-80gb", NvmlMigMode::Off),
            card(2, "a100-80gb", NvmlMigMode::On),
        ];
        for (policy, label, expected) in [
            (MigPolicy::Keep, Some("2"), [AsFound, AsFound, AsFound]),
            (MigPolicy::Enable, None, [On, On, On]),
            (MigPolicy::Enable, Some("1"), [On, AsFound, On]),
            (MigPolicy::Enable, Some("one"), [AsFound, AsFound, AsFound]),
            (MigPolicy::Auto, Some("1"), [OnDemand, Off, AsFound]),
            (MigPolicy::Auto, Some("2"), [Off, Off, AsFound]),
        ] {
            let goals = ModeGoals::new(cards.iter(), policy, label);
            assert_eq!(
                cards.each_ref().map(|card| goals.of(card)),
                expected,
                "{policy:?} {label:?}"
            );
        }
    }
}
