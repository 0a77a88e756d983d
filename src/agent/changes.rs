//! What must be done to a card to bring it to the wanted layout.

use std::collections::BTreeSet;

use super::devices::DeviceId;
use crate::api::names::MigPolicy;
use crate::gpu::{Card, DeviceState};
use crate::layout::Slice;

#[derive(Debug, Default, PartialEq)]
pub struct Change {
    /// To be withdrawn first, and destroyed if they are slices.
    pub doomed: BTreeSet<DeviceId>,
    pub enable_mig: bool,
    pub create: Vec<Slice>,
}

/// Nothing, if the card is right or a busy device is in the way: half a change would serve no one.
pub fn change(
    card: &Card,
    wanted: Option<&[Slice]>,
    policy: MigPolicy,
    busy: &BTreeSet<DeviceId>,
) -> Option<Change> {
    let present: Vec<_> = card.devices.iter().filter_map(|device| device.slice.clone()).collect();
    let wanted = wanted.filter(|wanted| is_possible(card, wanted)).unwrap_or(&present);
    let ids = |keep: &dyn Fn(Option<&Slice>) -> bool| {
        let devices = card.devices.iter().filter(|device| keep(device.slice.as_ref()));
        devices.map(|device| DeviceId::of(card, device)).collect()
    };
    let is_made = |slice: &Slice| {
        let mut devices = card.devices.iter();
        devices.any(|device| {
            device.slice.as_ref() == Some(slice) && !matches!(device.state, DeviceState::HalfMade)
        })
    };
    let change = match card.mig_enabled? {
        false if policy == MigPolicy::Enable => {
            Change { doomed: ids(&|_| true), enable_mig: true, create: Vec::new() }
        }
        false => return None,
        true => Change {
            doomed: ids(&|slice| slice.is_some_and(|slice| !wanted.contains(slice))),
            enable_mig: false,
            create: wanted.iter().filter(|slice| !is_made(slice)).cloned().collect(),
        },
    };
    (change != Change::default() && change.doomed.is_disjoint(busy)).then_some(change)
}

/// Nothing is destroyed for a layout that the driver would refuse.
fn is_possible(card: &Card, wanted: &[Slice]) -> bool {
    !wanted.is_empty() && crate::layout::Card::is_legal(&card.model, wanted)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::Device;
    use crate::layout::catalog;
    use crate::units::Mib;

    fn slices(text: &str) -> Vec<Slice> {
        text.split_whitespace().map(|slice| slice.parse().unwrap()).collect()
    }

    fn ids(text: &str) -> BTreeSet<DeviceId> {
        text.split_whitespace().map(|slice| DeviceId::parse(&format!("GPU-a/{slice}")).unwrap()).collect()
    }

    fn card(present: &str, state: DeviceState) -> Card {
        let device =
            |slice| Device { slice: Some(slice), memory: Mib(0), sm_count: None, state: state.clone() };
        let devices = slices(present).into_iter().map(device).collect();
        Card {
            index: 0,
            uuid: "GPU-a".into(),
            model: catalog::model("a100-80gb").unwrap(),
            mig_enabled: Some(true),
            numa_node: None,
            devices,
        }
    }

    fn towards(wanted: &str, busy: &str) -> Option<Change> {
        change(
            &card("2g.20gb@0 2g.20gb@2 3g.40gb@4", DeviceState::Divided),
            Some(&slices(wanted)),
            MigPolicy::Keep,
            &ids(busy),
        )
    }

    #[test]
    fn only_what_differs_is_changed() {
        let expected =
            Change { doomed: ids("2g.20gb@0 2g.20gb@2"), enable_mig: false, create: slices("4g.40gb@0") };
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
    fn a_half_made_slice_is_finished() {
        let change = change(&card("1g.10gb@0", DeviceState::HalfMade), None, MigPolicy::Keep, &ids(""));
        assert_eq!(change, Some(Change { create: slices("1g.10gb@0"), ..Change::default() }));
    }
}
