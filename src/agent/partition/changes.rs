//! What must be done to a card to bring it to the wanted layout.

use std::collections::BTreeSet;

use super::modes::ModeGoal;
use crate::agent::devices::DeviceId;
use crate::api::gpu_node::{OriginalLayout, WantedCard};
use crate::device::Slice;
use crate::nvml::{DeviceState, NvmlCard};

#[derive(Debug, Default, PartialEq)]
pub struct LayoutChange {
    /// To be withdrawn first, and destroyed if they are slices.
    pub doomed: BTreeSet<DeviceId>,
    pub set_mig: Option<bool>,
    pub create: Vec<Slice>,
}

/// Nothing, if the card is right or a busy device is in the way: half a change would serve no one.
pub fn change(
    card: &NvmlCard,
    wanted: Option<&WantedCard>,
    mode: ModeGoal,
    busy: &BTreeSet<DeviceId>,
) -> Option<LayoutChange> {
    let wants_mig = match mode {
        ModeGoal::AsFound => None,
        ModeGoal::On | ModeGoal::Off => Some(mode == ModeGoal::On),
        ModeGoal::OnDemand => wanted
            .filter(|wanted| wanted.whole || is_possible(card, &wanted.slices))
            .map(|wanted| !wanted.whole),
    };
    let present: Vec<_> = card
        .devices
        .iter()
        .filter_map(|device| device.slice.clone())
        .collect();
    let slices = wanted
        .map(|wanted| &wanted.slices)
        .filter(|wanted| is_possible(card, wanted));
    towards(card, wants_mig, slices.unwrap_or(&present), busy)
}

/// As [`change`], to how the card was found, even if that was with no slice.
pub fn back_to(
    card: &NvmlCard,
    found: &OriginalLayout,
    busy: &BTreeSet<DeviceId>,
) -> Option<LayoutChange> {
    if card.is_switch_pending && card.mig_enabled == Some(found.mig_enabled) {
        return Some(LayoutChange {
            set_mig: card.mig_enabled,
            ..LayoutChange::default()
        });
    }
    towards(card, Some(found.mig_enabled), &found.slices, busy)
}

fn towards(
    card: &NvmlCard,
    wants_mig: Option<bool>,
    wanted: &[Slice],
    busy: &BTreeSet<DeviceId>,
) -> Option<LayoutChange> {
    let ids = |keep: &dyn Fn(Option<&Slice>) -> bool| {
        let devices = card
            .devices
            .iter()
            .filter(|device| keep(device.slice.as_ref()));
        devices.map(|device| DeviceId::of(card, device)).collect()
    };
    let is_made = |slice: &Slice| {
        let mut devices = card.devices.iter();
        devices.any(|device| {
            device.slice.as_ref() == Some(slice) && !matches!(device.state, DeviceState::HalfMade)
        })
    };
    let change = match card.mig_enabled? {
        is_on if wants_mig == Some(!is_on) => LayoutChange {
            doomed: ids(&|_| true),
            set_mig: wants_mig,
            create: Vec::new(),
        },
        false => return None,
        true => LayoutChange {
            doomed: ids(&|slice| slice.is_some_and(|slice| !wanted.contains(slice))),
            set_mig: None,
            create: wanted
                .iter()
                .filter(|slice| !is_made(slice))
                .cloned()
                .collect(),
        },
    };
    (change != LayoutChange::default() && change.doomed.is_disjoint(busy)).then_some(change)
}

/// Nothing is destroyed for a layout that the driver would refuse.
fn is_possible(card: &NvmlCard, wanted: &[Slice]) -> bool {
    !wanted.is_empty() && crate::planner::Card::is_legal(&card.model, wanted)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::catalog;
    use crate::nvml::NvmlDevice;
    use crate::units::Mib;

    fn slices(text: &str) -> Vec<Slice> {
        text.split_whitespace()
            .map(|slice| slice.parse().unwrap())
            .collect()
    }

    fn ids(text: &str) -> BTreeSet<DeviceId> {
        text.split_whitespace()
            .map(|slice| DeviceId::parse(&format!("GPU-a/{slice}")).unwrap())
            .collect()
    }

    fn card(present: &str, state: DeviceState) -> NvmlCard {
        let device = |slice| NvmlDevice {
            slice: Some(slice),
            instance_id: None,
            memory: Mib(0),
            sm_count: None,
            state: state.clone(),
        };
        let devices = slices(present).into_iter().map(device).collect();
        NvmlCard {
            index: 0,
            uuid: "GPU-a".into(),
            model: catalog::model("a100-80gb").unwrap(),
            mig_enabled: Some(true),
            is_switch_pending: false,
            numa_node: None,
            devices,
        }
    }

    fn towards(wanted: &str, busy: &str) -> Option<LayoutChange> {
        change(
            &card("2g.20gb@0 2g.20gb@2 3g.40gb@4", DeviceState::Divided),
            Some(&WantedCard {
                slices: slices(wanted),
                ..WantedCard::default()
            }),
            ModeGoal::AsFound,
            &ids(busy),
        )
    }

    #[test]
    fn only_what_differs_is_changed() {
        let expected = LayoutChange {
            doomed: ids("2g.20gb@0 2g.20gb@2"),
            set_mig: None,
            create: slices("4g.40gb@0"),
        };
        assert_eq!(towards("4g.40gb@0 3g.40gb@4", "3g.40gb@4"), Some(expected));
        assert_eq!(towards("2g.20gb@0 2g.20gb@2 3g.40gb@4", ""), None);
    }

    #[test]
    fn one_busy_slice_in_the_way_stops_the_whole_change() {
        assert_eq!(towards("7g.80gb@0", "2g.20gb@2"), None);
    }

    #[test]
    fn a_layout_that_cannot_be_carved_destroys_nothing() {
        for wanted in ["", "7g.80gb@1", "9g.90gb@0", "7g.80gb@0 1g.10gb@0"] {
            assert_eq!(towards(wanted, ""), None, "{wanted}");
        }
    }

    #[test]
    fn mig_is_turned_off_only_on_demand_and_only_when_the_card_is_idle() {
        let whole = WantedCard {
            whole: true,
            ..WantedCard::default()
        };
        let towards = |mode, busy| {
            change(
                &card("1g.10gb@0", DeviceState::Divided),
                Some(&whole),
                mode,
                &ids(busy),
            )
        };
        let expected = LayoutChange {
            doomed: ids("1g.10gb@0"),
            set_mig: Some(false),
            create: Vec::new(),
        };
        assert_eq!(towards(ModeGoal::OnDemand, ""), Some(expected));
        assert_eq!(
            (
                towards(ModeGoal::OnDemand, "1g.10gb@0"),
                towards(ModeGoal::AsFound, "")
            ),
            (None, None)
        );
    }

    #[test]
    fn a_card_goes_back_to_how_it_was_found_around_a_busy_slice_that_belongs_there() {
        let back = |mig_enabled, found, busy| {
            let found = OriginalLayout {
                mig_enabled,
                slices: slices(found),
            };
            back_to(
                &card("1g.10gb@0 3g.40gb@4", DeviceState::Divided),
                &found,
                &ids(busy),
            )
        };
        let all = || LayoutChange {
            doomed: ids("1g.10gb@0 3g.40gb@4"),
            ..LayoutChange::default()
        };
        assert_eq!(back(true, "", ""), Some(all()));
        assert_eq!(
            back(false, "", ""),
            Some(LayoutChange {
                set_mig: Some(false),
                ..all()
            })
        );
        let around = LayoutChange {
            doomed: ids("1g.10gb@0"),
            set_mig: None,
            create: slices("3g.40gb@0"),
        };
        assert_eq!(back(true, "3g.40gb@0 3g.40gb@4", "3g.40gb@4"), Some(around));
        assert_eq!(
            (
                back(true, "3g.40gb@0 3g.40gb@4", "1g.10gb@0"),
                back(false, "", "3g.40gb@4")
            ),
            (None, None)
        );
    }

    #[test]
    fn a_switch_that_waits_for_a_reset_is_taken_back() {
        let card = NvmlCard {
            mig_enabled: Some(false),
            is_switch_pending: true,
            ..card("", DeviceState::Divided)
        };
        assert_eq!(
            back_to(&card, &OriginalLayout::default(), &ids("")),
            Some(LayoutChange {
                set_mig: Some(false),
                ..LayoutChange::default()
            })
        );
    }

    #[test]
    fn a_half_made_slice_is_finished() {
        let change = change(
            &card("1g.10gb@0", DeviceState::HalfMade),
            None,
            ModeGoal::AsFound,
            &ids(""),
        );
        assert_eq!(
            change,
            Some(LayoutChange {
                create: slices("1g.10gb@0"),
                ..LayoutChange::default()
            })
        );
    }
}
