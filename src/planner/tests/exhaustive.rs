//! Placements against a search of every layout of one card, which shares no code with the planner.

use std::collections::BTreeMap;

use super::*;

type Layout = BTreeSet<Slice>;

fn fits(model: &Model, layout: &Layout, profile: &Profile, start: u32) -> bool {
    let is_apart = |other: &Slice| {
        start + profile.slots <= other.start
            || other.start + model.profile(&other.profile).unwrap().slots <= start
    };
    let alike = layout
        .iter()
        .filter(|other| other.profile == profile.name)
        .count();
    alike < profile.max_instances as usize && layout.iter().all(is_apart)
}

/// Each layout that has one more slice, of this profile.
fn additions(model: &Model, layout: &Layout, profile: &Profile) -> Vec<Layout> {
    let starts = profile
        .starts
        .iter()
        .filter(|start| fits(model, layout, profile, **start));
    starts
        .map(|start| layout.iter().cloned().chain([profile.at(*start)]).collect())
        .collect()
}

fn every_layout(model: &Model) -> BTreeSet<Layout> {
    let (mut found, mut open) = (BTreeSet::from([Layout::new()]), vec![Layout::new()]);
    while let Some(layout) = open.pop() {
        let next = model
            .profiles
            .iter()
            .flat_map(|profile| additions(model, &layout, profile));
        open.extend(next.filter(|next| found.insert(next.clone())));
    }
    found
}

fn models() -> impl Iterator<Item = Model> {
    catalog::models()
        .into_iter()
        .map(|(_, model)| model)
        .filter(|model| !model.profiles.is_empty())
}

#[test]
fn a_slice_is_placed_whenever_it_can_be_and_leaves_the_largest_room_that_any_place_would() {
    for model in models() {
        let largest_room = |layout: &Layout| {
            let open = |profile: &&Profile| {
                profile
                    .starts
                    .iter()
                    .any(|at| fits(&model, layout, profile, *at))
            };
            model
                .plain_profiles()
                .filter(open)
                .map(|profile| profile.slots)
                .max()
        };
        for busy in every_layout(&model) {
            for profile in &model.profiles {
                let mut nodes = [NodeLayout {
                    cards: vec![card(&model, &busy, &Layout::new())],
                    ..NodeLayout::default()
                }];
                let options = additions(&model, &busy, profile);
                let is_assigned = plan(&mut nodes, &[pod(&profile.name)]) == [HERE];
                assert_eq!(
                    is_assigned,
                    !options.is_empty(),
                    "{} beside {busy:?}",
                    profile.name
                );
                if is_assigned {
                    let chosen: Layout = nodes[0].cards[0].slices().into_iter().collect();
                    assert!(options.contains(&chosen), "{chosen:?}");
                    assert_eq!(
                        Some(largest_room(&chosen)),
                        options.iter().map(largest_room).max(),
                        "{chosen:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn any_slices_that_can_share_a_card_are_fitted_onto_an_idle_one() {
    for model in models() {
        let names = |layout: &Layout| {
            let mut names: Vec<_> = layout.iter().map(|slice| slice.profile.clone()).collect();
            names.sort();
            names
        };
        let possible: BTreeMap<_, _> = every_layout(&model)
            .into_iter()
            .map(|layout| (names(&layout), layout))
            .collect();
        let idle = |free: &Layout| NodeLayout {
            cards: vec![card(&model, &Layout::new(), free)],
            ..NodeLayout::default()
        };
        for (profiles, layout) in &possible {
            for profile in &model.profiles {
                let in_the_way = profile
                    .starts
                    .iter()
                    .map(|start| Layout::from([profile.at(*start)]));
                for free in in_the_way {
                    assert!(idle(&free).can_hold(profiles), "{profiles:?} over {free:?}");
                }
                let mut more = [&profiles[..], std::slice::from_ref(&profile.name)].concat();
                more.sort();
                assert_eq!(
                    idle(layout).can_hold(&more),
                    possible.contains_key(&more),
                    "{more:?} over {layout:?}"
                );
            }
        }
    }
}
