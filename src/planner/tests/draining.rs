//! Clearing room for a pod that has waited.

use super::*;

fn draining(host: &Host) -> String {
    host.cards
        .iter()
        .flat_map(Card::draining)
        .map(|slice| slice.to_string())
        .collect::<Vec<_>>()
        .join(" ")
}

/// The pod, with the drain that it gets on this host.
fn with_drain(host: &Host, pod: Waiting) -> Waiting {
    match plan(&mut [host.clone()], std::slice::from_ref(&pod)).remove(0) {
        Outcome::Draining(drain) => Waiting {
            drain: Some(drain),
            ..pod
        },
        other => panic!("{other:?}"),
    }
}

#[test]
fn only_the_cheapest_placement_is_drained_and_no_later_pod_gets_its_room() {
    let model = a100();
    let mut hosts = [host(
        &model,
        &[("1g.10gb@0 1g.10gb@1 2g.20gb@2 2g.20gb@4", "1g.10gb@6")],
    )];
    let outcomes = plan(&mut hosts, &[overdue("3g.40gb"), pod("1g.10gb")]);
    assert!(matches!(outcomes[..], [Outcome::Draining(_), WAITS]));
    assert_eq!(draining(&hosts[0]), "2g.20gb@4 1g.10gb@6");
    assert_eq!(hosts[0].cards[0].slices().len(), 5);
}

#[test]
fn the_pod_gets_the_room_once_it_is_clear() {
    let model = a100();
    let large = with_drain(&host(&model, &[("1g.10gb@6", "")]), overdue("7g.80gb"));
    let mut hosts = [host(&model, &[("", "1g.10gb@6")])];
    assert_eq!(plan(&mut hosts, &[large, pod("1g.10gb")]), [HERE, WAITS]);
    assert_eq!(
        (layout(&hosts[0]), draining(&hosts[0])),
        (vec!["7g.80gb@0".into()], String::new())
    );
}

#[test]
fn a_drain_ends_when_room_comes_free_elsewhere() {
    let model = a100();
    let busy = host(&model, &[("1g.10gb@6", "")]);
    let large = with_drain(&busy, overdue("7g.80gb"));
    let mut hosts = [busy, host(&model, &[("", "")])];
    assert_eq!(
        plan(&mut hosts, &[large, pod("1g.10gb")]),
        [Outcome::Served(1), HERE]
    );
    assert_eq!(draining(&hosts[0]), "");
}

#[test]
fn a_pod_whose_line_moves_drains_only_once_it_is_far_overtaken() {
    let model = a100();
    for (priority, created_second, expected) in [
        (0, 29, ""),
        (0, 30, "1g.10gb@6"),
        (-1, 0, "1g.10gb@6"),
        (1, 50, ""),
    ] {
        let mut hosts = [host(&model, &[("7g.80gb@0", ""), ("1g.10gb@6", "")])];
        let last_admitted = Some(Rank {
            priority: Reverse(priority),
            created_second,
        });
        plan(
            &mut hosts,
            &[Waiting {
                last_admitted,
                ..overdue("7g.80gb")
            }],
        );
        assert_eq!(draining(&hosts[0]), expected, "{last_admitted:?}");
    }
}

#[test]
fn a_node_has_one_drain() {
    let model = a100();
    let mut hosts = vec![host(&model, &[("1g.10gb@6", ""), ("1g.10gb@5", "")]); 2];
    let outcomes = plan(&mut hosts, &vec![overdue("7g.80gb"); 3]);
    assert!(matches!(
        outcomes[..],
        [Outcome::Draining(_), Outcome::Draining(_), WAITS]
    ));
    assert_eq!(
        hosts.iter().map(draining).collect::<Vec<_>>(),
        ["1g.10gb@6"; 2]
    );
}

#[test]
fn no_drain_starts_or_stands_in_the_way_of_a_higher_rank() {
    let model = a100();
    let full = host(&model, &[("4g.40gb@0 3g.40gb@4", "")]);
    let urgent = |profile| Waiting {
        rank: Rank {
            priority: Reverse(1),
            created_second: 0,
        },
        ..pod(profile)
    };
    for large in [overdue("7g.80gb"), with_drain(&full, overdue("7g.80gb"))] {
        for (other, expected) in [
            ("3g.40gb", ""),
            ("1g.10gb", ""),
            ("1g.5gb", "4g.40gb@0 3g.40gb@4"),
        ] {
            let mut hosts = [full.clone()];
            plan(&mut hosts, &[large.clone(), urgent(other)]);
            assert_eq!(draining(&hosts[0]), expected, "{other}");
        }
    }
}

#[test]
fn no_drain_hides_a_slice_that_is_promised_to_a_higher_rank() {
    let model = a100();
    let mut hosts = [host(
        &model,
        &[("1g.10gb@6", ""), ("4g.40gb@0", "1g.10gb@6")],
    )];
    assert_eq!(
        plan(&mut hosts, &[pod("1g.10gb"), overdue("7g.80gb")]),
        [HERE, WAITS]
    );
}

#[test]
fn a_pod_beside_a_drain_gets_enough_slices_for_the_scheduler_to_see_one() {
    let model = a100();
    let mut hosts = [host(&model, &[("1g.10gb@6", ""), ("4g.40gb@0", "")])];
    let outcomes = plan(
        &mut hosts,
        &[
            overdue("7g.80gb"),
            pod("1g.10gb"),
            pod("1g.10gb"),
            pod("1g.10gb"),
        ],
    );
    assert!(matches!(
        outcomes[..],
        [Outcome::Draining(_), HERE, HERE, WAITS]
    ));
    assert_eq!(
        layout(&hosts[0])[1],
        "4g.40gb@0 1g.10gb@4 1g.10gb@5 1g.10gb@6"
    );
}

#[test]
fn a_slice_of_the_right_name_is_drained_only_for_a_pod_that_needs_several() {
    let model = a100();
    for (profiles, expected) in [("3g.40gb", ""), ("3g.40gb 3g.40gb", "3g.40gb@0 3g.40gb@4")] {
        let mut hosts = [host(&model, &[("3g.40gb@0 3g.40gb@4", "")])];
        let last_admitted = Some(Rank {
            priority: Reverse(-1),
            created_second: 0,
        });
        plan(
            &mut hosts,
            &[Waiting {
                last_admitted,
                ..overdue(profiles)
            }],
        );
        assert_eq!(draining(&hosts[0]), expected);
    }
}

#[test]
fn a_drain_may_last_as_long_as_its_pod_had_waited() {
    let (model, hours) = (a100(), Duration::from_hours);
    let busy = host(&model, &[("1g.10gb@6", "")]);
    let large = with_drain(
        &busy,
        Waiting {
            waited: hours(2),
            ..pod("7g.80gb")
        },
    );
    let after = |waited| {
        plan(
            &mut [busy.clone()],
            &[Waiting {
                waited,
                ..large.clone()
            }],
        )
        .remove(0)
    };
    assert!(matches!(after(hours(3)), Outcome::Draining(_)));
    assert_eq!(after(hours(4)), Outcome::GaveUp(0));
}

#[test]
fn a_resting_node_is_drained_last_and_only_for_a_pod_that_is_far_overtaken() {
    let model = a100();
    let resting = Host {
        is_resting: true,
        ..host(&model, &[("1g.10gb@6", "")])
    };
    let overtaken = Waiting {
        last_admitted: Some(Rank {
            created_second: 30,
            ..Rank::default()
        }),
        ..overdue("7g.80gb")
    };
    for (pod, expected) in [(overdue("7g.80gb"), ""), (overtaken.clone(), "1g.10gb@6")] {
        let mut hosts = [resting.clone()];
        plan(&mut hosts, &[pod]);
        assert_eq!(draining(&hosts[0]), expected);
    }
    let mut hosts = [resting, host(&model, &[("1g.10gb@5 1g.10gb@6", "")])];
    plan(&mut hosts, &[overtaken]);
    assert_eq!(hosts.each_ref().map(draining), ["", "1g.10gb@5 1g.10gb@6"]);
}

#[test]
fn a_budget_is_charged_for_the_slots_that_a_drain_idles() {
    let (model, seconds) = (a100(), Duration::from_secs);
    let (mut hosts, mut budget) = (
        [host(&model, &[("4g.40gb@0", ""), ("7g.80gb@0", "")])],
        DrainBudget::default(),
    );
    let (undrained, last_admitted) = (
        hosts[0].clone(),
        Some(Rank {
            created_second: 30,
            ..Rank::default()
        }),
    );
    budget.note(&undrained, seconds(0));
    assert!(budget.is_untouched());
    plan(
        &mut hosts,
        &[Waiting {
            last_admitted,
            ..overdue("7g.80gb")
        }],
    );
    budget.note(&hosts[0], seconds(0));
    // A quarter of the node is idle and a twentieth may be, so five minutes are gone in 25.
    assert_eq!(
        [1499, 1501].map(|second| budget.is_spent(seconds(second))),
        [false, true]
    );
    budget.note(&undrained, seconds(2000));
    assert_eq!(budget.renewal(), Some(seconds(4001)));
    assert_eq!(
        [3999, 4001].map(|second| budget.is_spent(seconds(second))),
        [true, false]
    );

    let hours = |count: u64| seconds(count * 3600);
    budget.note(&hosts[0], hours(2));
    budget.note(&undrained, hours(50));
    let is_spent =
        [hours(56) - seconds(1), hours(56) + seconds(1)].map(|time| budget.is_spent(time));
    assert_eq!(is_spent, [true, false], "no rest outlasts six hours");
}
