//! Pods of different priorities.

use itertools::Itertools;
use proptest::prelude::*;

use super::*;
use crate::planner::CardLayout;

const SEVEN: &str = "1g.10gb@0* 1g.10gb@1* 1g.10gb@2* 1g.10gb@3* 1g.10gb@4* 1g.10gb@5* 1g.10gb@6*";

impl TestCluster {
    /// A pod that the scheduler has turned away.
    fn add_urgent(&mut self, uid: &str, limits: Value, priority: i32, mut spec: Value) {
        spec["priority"] = priority.into();
        let mut pod = pod(uid, self.pods.len() as i64, limits, spec);
        let condition = json!({
            "type": "PodScheduled", "status": "False", "reason": "Unschedulable",
            "message": "0/1 nodes are available: 1 Insufficient nvidia.com/mig-3g.40gb.",
        });
        pod.status = serde_json::from_value(json!({"conditions": [condition]})).unwrap();
        self.pods.push(Arc::new(pod.into()));
    }

    fn pod(&mut self, uid: &str) -> &mut PodSummary {
        let found = self.pods.iter_mut().find(|pod| pod.name_any() == uid);
        Arc::make_mut(found.unwrap())
    }

    /// As the starts of their slices.
    fn victims_at(&mut self, second: u64) -> String {
        self.pass(second);
        let starts = self.victims.iter().map(|name| &name[name.len() - 1..]);
        starts.collect()
    }

    fn evict(&mut self, preemptor: &str) {
        for victim in self.victims.clone() {
            let pod = self.pod(&victim);
            pod.metadata.deletion_timestamp = pod.metadata.creation_timestamp.clone();
            pod.preempted_for = Some(preemptor.into());
        }
    }

    fn protect(&mut self, uid: &str, allowed: u32) {
        self.pod(uid).labels_mut().insert("app".into(), "a".into());
        let budget = json!({
            "spec": {"selector": {"matchLabels": {"app": "a"}}},
            "status": {"disruptionsAllowed": allowed},
        });
        self.budgets = vec![serde_json::from_value(budget).unwrap()];
    }
}

fn small(start: u32) -> String {
    format!("0/0/1g.10gb@{start}")
}

/// A card with seven small pods of priority 0, and a pod of priority 10 that wants this profile.
fn seven_and(profile: &str) -> TestCluster {
    let mut cluster = TestCluster::of([vec![card(SEVEN)]]);
    cluster.add_urgent("urgent", one(profile), 10, json!({}));
    cluster
}

#[test]
fn the_victims_break_the_fewest_budgets_then_have_the_lowest_priority_then_are_the_fewest() {
    let mut cluster = seven_and("3g.40gb");
    assert_eq!(cluster.victims_at(0), "456");
    cluster.pod(&small(5)).priority = 1;
    assert_eq!(cluster.victims_at(1), "0123");
    cluster.protect(&small(0), 1);
    assert_eq!(cluster.victims_at(2), "0123");
    cluster.protect(&small(1), 1);
    assert_eq!(cluster.victims_at(3), "456");
    cluster.pod(&small(5)).priority = 10;
    assert_eq!(cluster.victims_at(4), "0123", "a budget only steers");
    cluster.pod(&small(3)).priority = 10;
    assert_eq!(cluster.victims_at(5), "");
}

#[test]
fn of_equal_victims_those_that_started_last_go() {
    let mut cluster = seven_and("2g.20gb");
    for (start, second) in [(0, 9), (1, 1), (2, 5), (3, 6), (4, 4), (5, 9)] {
        cluster.pod(&small(start)).started = jiff::Timestamp::from_second(second).ok();
    }
    assert_eq!(cluster.victims_at(0), "23");
}

#[test]
fn no_pod_is_evicted_for_one_that_may_not_preempt_or_could_not_run_there() {
    let hungry = json!({"nvidia.com/mig-3g.40gb": "1", "cpu": "97"});
    for (limits, priority, spec) in [
        (one("3g.40gb"), 0, json!({})),
        (one("3g.40gb"), -1, json!({})),
        (one("3g.40gb"), 10, json!({"preemptionPolicy": "Never"})),
        (one("3g.40gb"), 10, json!({"schedulerName": "volcano"})),
        (one("3g.40gb"), 10, json!({"nodeSelector": {"zone": "b"}})),
        (hungry, 10, json!({})),
    ] {
        let mut cluster = TestCluster::of([vec![card(SEVEN)]]);
        cluster.add_urgent("urgent", limits, priority, spec.clone());
        assert_eq!(cluster.victims_at(0), "", "{priority} {spec}");
    }
    let mut unseen = TestCluster::of([vec![card(SEVEN)]]);
    unseen.add("urgent", one("3g.40gb"), json!({"priority": 10}));
    assert_eq!(unseen.victims_at(0), "", "the scheduler has the first try");

    let mut off = seven_and("3g.40gb");
    off.is_preemption_off = true;
    assert!(!off.pass(0)[0].contains('~') && off.victims.is_empty());
    assert!(off.pass(60)[0].contains('~') && off.victims.is_empty());
}

#[test]
fn nothing_is_evicted_where_there_is_room_or_the_scheduler_preempts() {
    for (other_card, expected) in [
        (card("7g.80gb@0"), "gets a new device from gpu0 on 1"),
        (auto(""), "waits for a switch of mode on 1"),
        (
            card("3g.40gb@4* 4g.40gb@0*"),
            "lets the scheduler preempt on 1",
        ),
    ] {
        let mut cluster = TestCluster::of([vec![card(SEVEN)], vec![other_card]]);
        cluster.add_urgent("urgent", one("3g.40gb"), 10, json!({}));
        assert_eq!(cluster.reasons(0), [expected]);
        assert_eq!(cluster.victims_at(0), "");
    }
    let mut cluster = seven_and("3g.40gb");
    cluster.pod("urgent").nominated_node = Some("another plugin's".into());
    assert_eq!(cluster.victims_at(0), "");
}

#[test]
fn the_schedulers_one_victim_serves_one_pod_and_migfit_preempts_for_the_next() {
    let mut cluster = TestCluster::of([vec![card("2g.20gb@0* 2g.20gb@2* 3g.40gb@4*")]]);
    cluster.add_urgent("first", one("3g.40gb"), 10, json!({}));
    cluster.add_urgent("second", one("3g.40gb"), 10, json!({}));
    assert_eq!(cluster.victims_at(0), "02");
}

#[test]
fn a_slice_is_created_for_a_pod_that_lacks_only_what_the_scheduler_can_preempt() {
    for (priority, expected) in [(0, "3g.40gb@4"), (10, "7g.80gb@0")] {
        let mut cluster = TestCluster::of([vec![card("7g.80gb@0")]]);
        let spec = json!({"nodeName": "0", "priority": priority});
        cluster.add("cpu", json!({"cpu": "96"}), spec);
        let limits = json!({"nvidia.com/mig-3g.40gb": "1", "cpu": "1"});
        cluster.add_urgent("urgent", limits, 10, json!({}));
        assert_eq!(cluster.pass(0), [expected]);
        assert!(cluster.victims.is_empty());
    }
}

#[test]
fn a_pod_keeps_its_slice_while_the_scheduler_preempts_for_its_cpu() {
    let mut cluster = TestCluster::of([vec![card("3g.40gb@4")]]);
    cluster.add("cpu", json!({"cpu": "96"}), json!({"nodeName": "0"}));
    let limits = json!({"nvidia.com/mig-3g.40gb": "1", "cpu": "1"});
    let mut urgent = pod("urgent", 0, limits, json!({"priority": 10}));
    let condition = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "Insufficient cpu"});
    let status = json!({"conditions": [condition], "nominatedNodeName": "0"});
    urgent.status = serde_json::from_value(status).unwrap();
    cluster.pods.push(Arc::new(urgent.into()));
    cluster.add("other", one("7g.80gb"), json!({}));
    for second in [0, 31, 32] {
        assert_eq!(cluster.pass(second), ["3g.40gb@4"]);
    }
}

#[test]
fn the_pods_that_would_go_for_their_cpu_count_in_the_choice_of_node() {
    let mut cluster = TestCluster::of([vec![card("7g.80gb@0*")], vec![card(SEVEN)]]);
    let spec = json!({"nodeName": "0", "priority": 5});
    cluster.add("cpu", json!({"cpu": "96"}), spec);
    let limits = json!({"nvidia.com/mig-3g.40gb": "1", "cpu": "1"});
    cluster.add_urgent("urgent", limits, 10, json!({}));
    assert_eq!(cluster.victims_at(0), "456");
}

#[test]
fn the_room_is_kept_through_every_step_of_the_victims_exit_and_goes_to_their_preemptor() {
    let mut cluster = TestCluster::of([vec![card(SEVEN)]]);
    cluster.add("older", one("2g.20gb"), json!({"priority": 10}));
    cluster.add_urgent("urgent", one("3g.40gb"), 10, json!({}));
    cluster.add("small", one("1g.10gb"), json!({}));
    let draining = "1g.10gb@0 1g.10gb@1 1g.10gb@2 1g.10gb@3 1g.10gb@4~ 1g.10gb@5~ 1g.10gb@6~";
    assert_eq!(cluster.pass(0), [draining]);
    cluster.evict("urgent");
    let steps: [fn(&mut TestCluster); 5] = [
        |_| {},
        |cluster| cluster.remove(&small(4)),
        |cluster| cluster.card(0, 0).devices[4].holders.clear(),
        |cluster| cluster.card(0, 0).devices[4].busy = false,
        // The agent can be ahead of the pod's status.
        |cluster| cluster.card(0, 0).devices[5].busy = false,
    ];
    for (step, second) in steps.into_iter().zip(1..) {
        step(&mut cluster);
        assert_eq!(cluster.pass(second), [draining], "step {second}");
        assert!(cluster.victims.is_empty() && cluster.nominated.is_empty());
    }
    cluster.remove(&small(5));
    cluster.remove(&small(6));
    cluster.card(0, 0).devices[6].busy = false;
    let cleared = "1g.10gb@0 1g.10gb@1 1g.10gb@2 1g.10gb@3 3g.40gb@4";
    for second in [6, 7] {
        assert_eq!(cluster.pass(second), [cleared]);
        assert_eq!(cluster.nominated, ["urgent"]);
    }
}

#[test]
fn a_new_leader_goes_on_with_the_victims_that_are_leaving() {
    let mut cluster = seven_and("3g.40gb");
    cluster.pod(&small(5)).priority = 1;
    assert_eq!(cluster.victims_at(0), "0123");
    cluster.evict("urgent");
    cluster.pod(&small(5)).priority = 0;
    cluster.planner = Planner::default();
    assert!(cluster.pass(0)[0].starts_with("1g.10gb@0~"));
    assert!(cluster.victims.is_empty());
    assert_eq!(cluster.reasons(0), ["waits for its victims on 0"]);
}

#[test]
fn several_pods_preempt_on_one_node_at_once_and_share_a_victim() {
    let mut cluster = seven_and("3g.40gb");
    cluster.add_urgent("second", one("2g.20gb"), 10, json!({}));
    assert_eq!(cluster.victims_at(0), "01456");

    let mut cluster = TestCluster::of([vec![card("7g.80gb@0*"), card("7g.80gb@0*")]]);
    for number in 0..7 {
        cluster.add_urgent(&number.to_string(), one("1g.10gb"), 10, json!({}));
    }
    cluster.pass(0);
    assert_eq!(cluster.victims, ["0/0/7g.80gb@0"]);
}

/// If the count fell at any step, the scheduler would preempt a second pod.
#[test]
fn a_pod_that_preempts_during_a_drain_costs_one_victim() {
    for (start, is_preemption_off) in (0..7).cartesian_product([false, true]) {
        let mut cluster = TestCluster::of([vec![card(SEVEN)]]);
        cluster.is_preemption_off = is_preemption_off;
        cluster.add("large", one("3g.40gb"), json!({}));
        cluster.pass(0);
        assert_eq!(cluster.pass(60)[0].matches('~').count(), 3);
        cluster.add_urgent("urgent", one("1g.10gb"), 10, json!({}));
        let steps: [fn(&mut TestCluster, u32); 6] = [
            |_, _| {},
            |cluster, start| {
                cluster.victims = vec![small(start)];
                cluster.evict("");
            },
            |cluster, _| cluster.pod("urgent").nominated_node = Some("0".into()),
            |cluster, start| cluster.remove(&small(start)),
            |cluster, start| cluster.card(0, 0).devices[start as usize].holders.clear(),
            |cluster, start| cluster.card(0, 0).devices[start as usize].busy = false,
        ];
        for (step, change) in (0..).zip(steps) {
            change(&mut cluster, start);
            // A drain that has lost its room starts again in the next pass.
            for second in [61 + 2 * step, 62 + 2 * step] {
                let plan = cluster.pass(second);
                assert!(
                    !plan[0].contains('~') && cluster.victims.is_empty(),
                    "victim {start}, step {step}: {plan:?}"
                );
            }
        }
    }
}

#[test]
fn the_scheduler_preempts_for_a_small_pod_once_the_victims_of_a_pod_ahead_have_left() {
    let mut cluster = seven_and("3g.40gb");
    cluster.add_urgent("behind", one("1g.10gb"), 5, json!({}));
    assert_eq!(cluster.victims_at(0), "456");
    cluster.evict("urgent");
    for second in [1, 61, 300] {
        assert_eq!(cluster.pass(second)[0].matches('~').count(), 3);
        assert!(cluster.victims.is_empty());
    }
    (4..7).for_each(|start| cluster.remove(&small(start)));
    let freed = &mut cluster.card(0, 0).devices[4..];
    freed.iter_mut().for_each(|device| device.busy = false);
    assert!(!cluster.pass(301)[0].contains('~') && cluster.victims.is_empty());
    assert_eq!(cluster.reasons(302)[0], "lets the scheduler preempt on 0");
}

#[test]
fn a_card_is_emptied_and_switched_for_a_pod_that_wants_it_whole() {
    let mut cluster = TestCluster::of([vec![auto(SEVEN), auto("3g.40gb@4*"), card("2g.20gb@0*")]]);
    cluster.add_urgent("urgent", json!({"nvidia.com/gpu": "1"}), 10, json!({}));
    cluster.pass(0);
    assert_eq!(cluster.victims, ["0/1/3g.40gb@4"]);
    cluster.remove("0/1/3g.40gb@4");
    cluster.report(0, 1, "3g.40gb@4");
    assert_eq!(cluster.pass(1)[1], "whole");
}

#[test]
fn a_pod_that_was_not_bound_to_its_room_preempts_no_more() {
    let mut cluster = TestCluster::of([vec![card("7g.80gb@0*")], vec![card(SEVEN)]]);
    cluster.add_urgent("urgent", one("3g.40gb"), 10, json!({}));
    assert_eq!(cluster.victims_at(0), "0");
    cluster.remove("0/0/7g.80gb@0");
    cluster.report(0, 0, "3g.40gb@4");
    for second in [1, 31, 32, 400] {
        assert_eq!(cluster.victims_at(second), "");
    }
}

#[test]
fn no_pod_is_evicted_from_a_node_that_the_preemptors_anti_affinity_rules_out() {
    let mut cluster = TestCluster::of([vec![card("2g.20gb@0* 2g.20gb@4*")], vec![card(SEVEN)]]);
    for (node, _) in &mut cluster.nodes {
        let name = node.name_any();
        Arc::make_mut(node).labels_mut().insert("host".into(), name);
    }
    let replica = cluster.pod("0/0/2g.20gb@0");
    replica.priority = 10;
    replica.labels_mut().insert("app".into(), "a".into());
    let term = json!({"labelSelector": {"matchLabels": {"app": "a"}}, "topologyKey": "host"});
    let anti = json!({"requiredDuringSchedulingIgnoredDuringExecution": [term]});
    let spec = json!({"affinity": {"podAntiAffinity": anti}});
    cluster.add_urgent("urgent", one("3g.40gb"), 10, spec);
    assert_eq!(cluster.victims_at(0), "456");
}

#[test]
fn a_victim_that_is_ten_minutes_past_its_grace_period_is_given_up_for_others() {
    let mut cluster = seven_and("3g.40gb");
    cluster.pass(0);
    cluster.evict("urgent");
    cluster
        .pod(&small(4))
        .metadata
        .deletion_grace_period_seconds = Some(1800);
    for second in [600, 601, 2399, 2400] {
        assert_eq!(cluster.victims_at(second), "");
    }
    assert_eq!(cluster.victims_at(2401), "0123");
}

#[test]
fn a_pod_that_loses_its_room_to_a_higher_one_takes_what_that_one_was_clearing() {
    let mut cluster = TestCluster::of([vec![card("7g.80gb@0*")], vec![card(SEVEN)]]);
    cluster.add_urgent("high", one("4g.40gb"), 20, json!({}));
    cluster.pass(0);
    cluster.evict("high");
    cluster.pod("0/0/7g.80gb@0").priority = 5;
    cluster.add_urgent("middle", one("4g.40gb"), 10, json!({}));
    assert_eq!(cluster.victims_at(1), "0123");
    for victim in cluster.victims.clone() {
        cluster.remove(&victim);
    }
    cluster.card(1, 0).devices[..4]
        .iter_mut()
        .for_each(|device| device.busy = false);
    cluster.pass(2);
    assert_eq!(cluster.nominated, ["middle"]);
    cluster.pod("middle").nominated_node = Some("1".into());
    assert_eq!(cluster.victims_at(3), "");
    assert_eq!(cluster.pass(4)[0], "7g.80gb@0~");
    assert!(cluster.victims.is_empty());
}

#[test]
fn a_drain_does_not_withhold_the_profile_for_which_the_scheduler_is_preempting() {
    let mut cluster = seven_and("1g.10gb");
    cluster.pod("urgent").nominated_node = Some("0".into());
    cluster.victims = vec![small(0)];
    cluster.evict("");
    cluster.add_urgent("other", one("3g.40gb"), 5, json!({}));
    for second in 0..3 {
        assert!(!cluster.pass(second)[0].contains('~'), "at {second}");
    }
}

#[test]
fn an_idle_card_gets_its_full_slice_back_while_a_pod_could_be_preempted_for_one() {
    for (other, expected) in [("7g.80gb@0*", "7g.80gb@0"), ("3g.40gb@4*", "1g.10gb@6")] {
        let mut cluster = TestCluster::of([vec![card("1g.10gb@6"), card(other)]]);
        cluster.pass(0);
        assert_eq!(cluster.pass(9)[0], "1g.10gb@6");
        assert_eq!(cluster.pass(10)[0], expected);
    }
}

proptest! {
    #[test]
    fn the_victims_are_the_cheapest_that_any_placement_has(
        held in prop::collection::vec((any::<prop::sample::Index>(), any::<prop::sample::Index>(), 0..4), 1..40),
        wanted in any::<prop::sample::Index>(),
        priority in 0..5,
    ) {
        let model = catalog::model("a100-80gb").unwrap();
        let profiles: Vec<_> = model.plain_profiles().collect();
        let wanted = *wanted.get(&profiles);
        let (mut slices, mut priorities) = (Vec::new(), Vec::new());
        for (profile, start, priority) in held {
            let profile = *profile.get(&profiles);
            slices.push(profile.at(*start.get(&profile.starts)));
            if profile == wanted || !CardLayout::is_legal(&model, &slices) {
                slices.pop();
            } else {
                priorities.push(priority);
            }
        }
        prop_assume!(!slices.is_empty());
        let text: String = slices.iter().map(|slice| format!("{slice}* ")).collect();
        let mut cluster = TestCluster::of([vec![card(&text)]]);
        for (pod, priority) in cluster.pods.iter_mut().zip(&priorities) {
            Arc::make_mut(pod).priority = *priority;
        }
        cluster.add_urgent("urgent", one(&wanted.name), priority, json!({}));

        let cost_at = |start: &u32| {
            let collides = |slice: &Slice| !CardLayout::is_legal(&model, &[slice.clone(), wanted.at(*start)]);
            let held = slices.iter().zip(&priorities).filter(|(slice, _)| collides(slice));
            let in_the_way: Vec<_> = held.map(|(_, priority)| *priority).collect();
            (in_the_way.iter().copied().max(), in_the_way.len())
        };
        let possible = wanted.starts.iter().map(cost_at).filter(|(highest, _)| *highest < Some(priority));
        let expected = possible.min().unwrap_or((None, 0));
        cluster.pass(0);
        let victims = cluster.victims.clone();
        let highest = victims.iter().map(|victim| cluster.pod(victim).priority).max();
        prop_assert_eq!((highest, victims.len()), expected);
    }
}
