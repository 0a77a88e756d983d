//! Turning MIG on and off.

use super::*;

fn auto<'a>(model: &'a Model, cards: &[(&str, &str)]) -> NodeLayout<'a> {
    let mut node = node(model, cards);
    for card in &mut node.cards {
        card.access = CardAccess::SwitchMode;
    }
    node
}

fn whole(cards: u32) -> QueuedPod {
    let mut pod = overdue("");
    pod.demand.resources.whole_cards = cards;
    pod
}

#[test]
fn a_pod_with_several_gpus_gets_them_all_on_one_node_or_none() {
    let (model, idle, busy) = (a100(), ("", "7g.80gb@0"), ("1g.10gb@6", ""));
    let mut nodes = [
        auto(&model, &[idle, busy]),
        auto(&model, &[idle, busy, idle]),
    ];
    assert_eq!(
        plan(&mut nodes, &[whole(4), whole(2)]),
        [WAITS, PodOutcome::Assigned(1)]
    );
    assert_eq!(
        nodes.map(|node| layout(&node).join(",")),
        ["7g.80gb@0,1g.10gb@6", ",1g.10gb@6,"]
    );
}

#[test]
fn nothing_is_switched_for_a_pod_that_another_card_serves() {
    let model = a100();
    let mut off = auto(&model, &[("", "")]);
    off.cards[0].mode = MigMode::Disabled;
    off.free.whole_cards = 1;
    for (pod, expected) in [
        (whole(1), 0),
        (overdue("7g.80gb"), 1),
        (overdue("1g.10gb"), 1),
    ] {
        let mut nodes = [off.clone(), auto(&model, &[("", "7g.80gb@0")])];
        assert_eq!(plan(&mut nodes, &[pod]), [PodOutcome::Assigned(expected)]);
        assert_eq!(
            nodes.map(|node| node.cards[0].mode),
            [MigMode::Disabled, MigMode::Enabled]
        );
    }
}

#[test]
fn only_a_switchable_card_is_switched_or_drained_to_be() {
    let model = a100();
    assert_eq!(
        plan(
            &mut [node(&model, &[("", ""), ("1g.10gb@6", "")])],
            &[whole(1)]
        ),
        [WAITS]
    );
    let mut nodes = [auto(&model, &[("1g.10gb@6", "")])];
    let [PodOutcome::Draining(drain)] = &plan(&mut nodes, &[whole(1)])[..] else {
        panic!("no drain")
    };
    let mut nodes = [auto(&model, &[("", "1g.10gb@6")])];
    assert_eq!(
        plan(
            &mut nodes,
            &[QueuedPod {
                drain: Some(drain.clone()),
                ..whole(1)
            }]
        ),
        [HERE]
    );
    assert_eq!(nodes[0].cards[0].mode, MigMode::Disabled);
}
