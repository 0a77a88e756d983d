//! What may become of each card's MIG mode.

use std::collections::BTreeMap;

use crate::api::names::MigPolicy;
use crate::nvml::NvmlCard;

/// From Hopper on, a card changes its mode without a reset.
const FIRST_WITHOUT_RESET: u32 = 9;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ModeGoal {
    AsFound,
    On,
    Off,
    OnDemand,
}

/// By card index. The cards that stay whole are, as far as possible, ones that already are.
pub fn modes<'a>(
    cards: impl Iterator<Item = &'a NvmlCard>,
    policy: MigPolicy,
    whole_cards: usize,
) -> BTreeMap<u32, ModeGoal> {
    let mut cards: Vec<_> = cards.collect();
    cards.sort_by_key(|card| (card.mig_enabled, card.index));
    let mode = |(rank, card): (usize, &NvmlCard)| {
        let (stays_whole, needs_no_reset) = (
            rank < whole_cards,
            card.model.compute_capability >= Some(FIRST_WITHOUT_RESET),
        );
        let mode = match policy {
            _ if card.mig_enabled.is_none() => ModeGoal::AsFound,
            MigPolicy::Enable if !stays_whole => ModeGoal::On,
            MigPolicy::Auto if needs_no_reset && stays_whole => ModeGoal::Off,
            MigPolicy::Auto if needs_no_reset => ModeGoal::OnDemand,
            _ => ModeGoal::AsFound,
        };
        (card.index, mode)
    };
    cards.into_iter().enumerate().map(mode).collect()
}

#[cfg(test)]
mod tests {
    use super::ModeGoal::*;
    use super::*;
    use crate::device::catalog;

    #[test]
    fn whole_cards_are_kept_and_only_what_needs_no_reset_switches_on_demand() {
        let card = |index, key, mig_enabled| {
            let model = catalog::model(key).unwrap();
            NvmlCard {
                index,
                uuid: String::new(),
                model,
                mig_enabled,
                is_switch_pending: false,
                numa_node: None,
                devices: Vec::new(),
            }
        };
        let cards = [
            card(0, "h100-80gb", Some(true)),
            card(1, "h100-80gb", Some(false)),
            card(2, "a100-80gb", Some(true)),
        ];
        for (policy, whole_cards, expected) in [
            (MigPolicy::Keep, 2, [AsFound, AsFound, AsFound]),
            (MigPolicy::Enable, 0, [On, On, On]),
            (MigPolicy::Enable, 1, [On, AsFound, On]),
            (MigPolicy::Auto, 1, [OnDemand, Off, AsFound]),
            (MigPolicy::Auto, 2, [Off, Off, AsFound]),
        ] {
            assert_eq!(
                modes(cards.iter(), policy, whole_cards)
                    .into_values()
                    .collect::<Vec<_>>(),
                expected,
                "{policy:?}"
            );
        }
    }
}
