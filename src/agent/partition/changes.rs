//! What must be done to a card to bring it to the wanted layout.

use std::collections::BTreeSet;

use super::modes::ModeGoal;
use crate::agent::device_id::DeviceId;
use crate::api::gpu_node::{OriginalLayout, WantedCard};
use crate::device::{MigMode, Slice};
use crate::nvml::{DeviceState, NvmlCard, NvmlMigMode};

/// In the order in which it is done.
#[derive(Debug, Default, PartialEq)]
pub struct LayoutChange {
    /// To be withdrawn first, and destroyed if they are slices.
    pub doomed: BTreeSet<DeviceId>,
    pub switch: Option<MigMode>,
    pub create: Vec<Slice>,
}

/// Nothing, if the card is right or a busy device is in the way: half a change would serve no one.
pub fn to_wanted(
    card: &NvmlCard,
    wanted: Option<&WantedCard>,
    goal: ModeGoal,
    busy: &BTreeSet<DeviceId>,
) -> Option<LayoutChange> {
    let slices = wanted
        .map(|wanted| &wanted.slices)
        .filter(|slices| is_possible(card, slices));
    let mode = match goal {
        ModeGoal::On => Some(MigMode::Enabled),
        ModeGoal::Off => Some(MigMode::Disabled),
        ModeGoal::OnDemand if wanted.is_some_and(|wanted| wanted.whole) => Some(MigMode::Disabled),
        ModeGoal::OnDemand if slices.is_some() => Some(MigMode::Enabled),
        ModeGoal::OnDemand | ModeGoal::AsFound => None,
    };
    towards(card, mode, slices.unwrap_or(&card.slices()), busy)
}

/// As [`to_wanted`], to how the card was found, even if that was with no slice.
pub fn to_original(
    card: &NvmlCard,
    original: &OriginalLayout,
    busy: &BTreeSet<DeviceId>,
) -> Option<LayoutChange> {
    let mode = if original.mig_enabled {
        MigMode::Enabled
    } else {
        MigMode::Disabled
    };
    match (card.mig_mode, mode) {
        // This takes back a switch that waits for a reset.
        (NvmlMigMode::OnUntilReset, MigMode::Enabled)
        | (NvmlMigMode::OffUntilReset, MigMode::Disabled) => Some(LayoutChange {
            switch: Some(mode),
            ..LayoutChange::default()
        }),
        _ => towards(card, Some(mode), &original.slices, busy),
    }
}

/// Without a `mode`, the card keeps the one that it has.
fn towards(
    card: &NvmlCard,
    mode: Option<MigMode>,
    wanted: &[Slice],
    busy: &BTreeSet<DeviceId>,
) -> Option<LayoutChange> {
    if card.mig_mode == NvmlMigMode::Unsupported {
        return None;
    }
    let change = match (card.mig_mode.is_on(), mode) {
        (true, Some(MigMode::Disabled)) | (false, Some(MigMode::Enabled)) => LayoutChange {
            doomed: card
                .devices
                .iter()
                .map(|device| DeviceId::of(card, device))
                .collect(),
            switch: mode,
            create: Vec::new(),
        },
        (true, _) => to_slices(card, wanted),
        (false, _) => return None,
    };
    (change != LayoutChange::default() && change.doomed.is_disjoint(busy)).then_some(change)
}

fn to_slices(card: &NvmlCard, wanted: &[Slice]) -> LayoutChange {
    let mut change = LayoutChange {
        create: wanted.to_vec(),
        ..LayoutChange::default()
    };
    for device in &card.devices {
        let Some(slice) = &device.slice else { continue };
        if !wanted.contains(slice) {
            change.doomed.insert(DeviceId::of(card, device));
        } else if device.state != DeviceState::HalfMade {
            change.create.retain(|missing| missing != slice);
        }
    }
    change
}

/// Nothing is destroyed for a layout that the driver would refuse.
fn is_possible(card: &NvmlCard, wanted: &[Slice]) -> bool {
    !wanted.is_empty() && crate::planner::CardLayout::is_legal(&card.model, wanted)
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
            mig_mode: NvmlMigMode::On,
            devices,
            ..NvmlCard::default()
        }
    }

    fn towards(wanted: &str, busy: &str) -> Option<LayoutChange> {
        to_wanted(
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
            switch: None,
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
    fn a_layout_that_cannot_be_created_destroys_nothing() {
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
            to_wanted(
                &card("1g.10gb@0", DeviceState::Divided),
                Some(&whole),
                mode,
                &ids(busy),
            )
        };
        let expected = LayoutChange {
            doomed: ids("1g.10gb@0"),
            switch: Some(MigMode::Disabled),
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
            to_original(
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
                switch: Some(MigMode::Disabled),
                ..all()
            })
        );
        let around = LayoutChange {
            doomed: ids("1g.10gb@0"),
            switch: None,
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
            mig_mode: NvmlMigMode::OffUntilReset,
            ..card("", DeviceState::Divided)
        };
        assert_eq!(
            to_original(&card, &OriginalLayout::default(), &ids("")),
            Some(LayoutChange {
                switch: Some(MigMode::Disabled),
                ..LayoutChange::default()
            })
        );
    }

    #[test]
    fn a_half_made_slice_is_finished() {
        let change = to_wanted(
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
