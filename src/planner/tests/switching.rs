//! Turning MIG on and off.

use super::*;

fn auto<'a>(model: &'a Model, cards: &[(&str, &str)]) -> Host<'a> {
    let mut host = host(model, cards);
    host.cards
        .iter_mut()
        .for_each(|card| card.is_switchable = true);
    host
}

fn whole(cards: u32) -> Waiting {
    let mut pod = overdue("");
    pod.demand.room.whole_cards = cards;
    pod
}

#[test]
fn a_pod_with_several_gpus_gets_them_all_on_one_node_or_none() {
    let (model, idle, busy) = (a100(), ("", "7g.80gb@0"), ("1g.10gb@6", ""));
    let mut hosts = [
        auto(&model, &[idle, busy]),
        auto(&model, &[idle, busy, idle]),
    ];
    assert_eq!(
        plan(&mut hosts, &[whole(4), whole(2)]),
        [WAITS, Outcome::Served(1)]
    );
    assert_eq!(
        hosts.map(|host| layout(&host).join(",")),
        ["7g.80gb@0,1g.10gb@6", ",1g.10gb@6,"]
    );
}

#[test]
fn nothing_is_switched_for_a_pod_that_another_card_serves() {
    let model = a100();
    let mut off = auto(&model, &[("", "")]);
    (off.cards[0].is_whole, off.room.whole_cards) = (true, 1);
    for (pod, expected) in [
        (whole(1), 0),
        (overdue("7g.80gb"), 1),
        (overdue("1g.10gb"), 1),
    ] {
        let mut hosts = [off.clone(), auto(&model, &[("", "7g.80gb@0")])];
        assert_eq!(plan(&mut hosts, &[pod]), [Outcome::Served(expected)]);
        assert_eq!(hosts.map(|host| host.cards[0].is_whole), [true, false]);
    }
}

#[test]
fn only_a_switchable_card_is_switched_or_drained_to_be() {
    let model = a100();
    assert_eq!(
        plan(
            &mut [host(&model, &[("", ""), ("1g.10gb@6", "")])],
            &[whole(1)]
        ),
        [WAITS]
    );
    let mut hosts = [auto(&model, &[("1g.10gb@6", "")])];
    let [Outcome::Draining(drain)] = &plan(&mut hosts, &[whole(1)])[..] else {
        panic!("no drain")
    };
    let mut hosts = [auto(&model, &[("", "1g.10gb@6")])];
    assert_eq!(
        plan(
            &mut hosts,
            &[Waiting {
                drain: Some(drain.clone()),
                ..whole(1)
            }]
        ),
        [HERE]
    );
    assert!(hosts[0].cards[0].is_whole);
}
