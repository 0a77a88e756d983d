//! Passes over a cluster whose agents do as they are told, or nothing.

mod preemption;
mod reasons;

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use serde_json::{Value, json};

use super::*;
use crate::api::gpu_node::{
    CardStatus, DeviceStatus, GpuNodeSpec, GpuNodeStatus, Holder, Role, WantedCard,
};
use crate::cluster::planner_input;
use crate::cluster::pod_summary::PodSummary;
use crate::device::{Model, Slice, catalog};

#[derive(Default)]
pub struct TestCluster {
    pub nodes: Vec<(Arc<Node>, Arc<GpuNode>)>,
    pub pods: Vec<Arc<PodSummary>>,
    budgets: Vec<Arc<PodDisruptionBudget>>,
    is_preemption_off: bool,
    planner: Planner,
    /// Of the last pass, by name.
    victims: Vec<String>,
    nominated: Vec<String>,
}

/// A busy slice ends in `*`, and an unhealthy one in `!`. With no slices, MIG is off.
pub fn card(slices: &str) -> CardStatus {
    let device = |text: &str| DeviceStatus {
        slice: text.trim_end_matches(['*', '!']).parse().ok(),
        busy: text.contains('*'),
        unhealthy: text.contains('!').then(|| "XID 48".into()),
        ..DeviceStatus::default()
    };
    let mut devices: Vec<_> = slices.split_whitespace().map(device).collect();
    if devices.is_empty() {
        devices.push(DeviceStatus::default());
    }
    CardStatus {
        mig_enabled: devices[0].slice.is_some(),
        devices,
        ..CardStatus::default()
    }
}

pub fn pod(uid: &str, created_second: i64, limits: Value, mut spec: Value) -> Pod {
    spec["containers"] = json!([{"name": "main", "resources": {"limits": limits}}]);
    let created = jiff::Timestamp::from_second(created_second).unwrap();
    let metadata = json!({"name": uid, "uid": uid, "creationTimestamp": created});
    serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
}

fn auto(slices: &str) -> CardStatus {
    CardStatus {
        switchable: true,
        ..card(slices)
    }
}

fn one(profile: &str) -> Value {
    json!({format!("nvidia.com/mig-{profile}"): "1"})
}

impl TestCluster {
    pub fn add_node(&mut self, name: &str, model: &Model, mut cards: Vec<CardStatus>) -> &mut Node {
        let mut spec = GpuNodeSpec::default();
        for (index, card) in cards.iter_mut().enumerate() {
            (card.uuid, card.model) = (format!("GPU-{name}-{index}"), model.name.clone());
            let slices = card
                .devices
                .iter()
                .filter_map(|device| device.slice.clone())
                .collect();
            let wanted = WantedCard {
                uuid: card.uuid.clone(),
                slices,
                ..WantedCard::default()
            };
            spec.cards.extend(card.mig_enabled.then_some(wanted));
        }
        let status = GpuNodeStatus {
            role: Role::Serving,
            cards,
            models: vec![model.clone()],
            ..Default::default()
        };
        let node = json!({
            "metadata": {"name": name, "labels": {"migfit.io/mig": "auto"}},
            "status": {"allocatable": {"cpu": "96", "memory": "1Ti"}},
        });
        let gpu_node = GpuNode {
            status: Some(status),
            ..GpuNode::new(name, spec)
        };
        self.nodes.push((
            Arc::new(serde_json::from_value(node).unwrap()),
            Arc::new(gpu_node),
        ));
        Arc::make_mut(&mut self.nodes.last_mut().unwrap().0)
    }

    /// Nodes are named by their index, and each busy slice gets a pod named `NODE/CARD/SLICE`.
    fn of<const N: usize>(nodes: [Vec<CardStatus>; N]) -> Self {
        let mut cluster = Self::default();
        for (node, mut cards) in nodes.into_iter().enumerate() {
            for (index, card) in cards.iter_mut().enumerate() {
                for device in card.devices.iter_mut().filter(|device| device.busy) {
                    let slice = device.slice.as_ref().unwrap();
                    let uid = format!("{node}/{index}/{slice}");
                    cluster.add(
                        &uid,
                        one(&slice.profile),
                        json!({"nodeName": node.to_string()}),
                    );
                    device.holders.push(Holder {
                        pod_uid: uid,
                        ..Holder::default()
                    });
                }
            }
            cluster.add_node(
                &node.to_string(),
                &catalog::model("a100-80gb").unwrap(),
                cards,
            );
        }
        cluster
    }

    fn add(&mut self, uid: &str, limits: Value, spec: Value) {
        self.pods.push(Arc::new(
            pod(uid, self.pods.len() as i64, limits, spec).into(),
        ));
    }

    fn remove(&mut self, uid: &str) {
        self.pods.retain(|pod| pod.name_any() != uid);
    }

    fn card(&mut self, node: usize, index: usize) -> &mut CardStatus {
        &mut Arc::make_mut(&mut self.nodes[node].1)
            .status
            .as_mut()
            .unwrap()
            .cards[index]
    }

    fn report(&mut self, node: usize, index: usize, slices: &str) {
        let (
            CardStatus {
                mig_enabled,
                devices,
                ..
            },
            status,
        ) = (card(slices), self.card(node, index));
        (status.mig_enabled, status.devices) = (mig_enabled, devices);
    }

    fn changes(&mut self, second: u64) -> Vec<SpecUpdate> {
        let now = Duration::from_secs(second);
        let budgets = (!self.is_preemption_off).then_some(&self.budgets[..]);
        let writes = plan_writes(&self.nodes, &self.pods, budgets, &mut self.planner, now);
        let preemptions = writes.preemptions.iter();
        self.victims = preemptions.map(|each| each.victim.name_any()).collect();
        self.victims.sort();
        let nominations = writes.nominations.iter();
        self.nominated = nominations.map(|each| each.pod.name_any()).collect();
        writes.layouts
    }

    /// Makes a pass, and writes nothing.
    fn reasons(&mut self, second: u64) -> Vec<String> {
        let nodes: Vec<_> = self.nodes.iter().collect();
        let input = planner_input::read(&nodes, self.pods.iter().map(Arc::as_ref));
        let plan = self.planner.plan(&input, Duration::from_secs(second));
        plan.wait_reasons()
            .iter()
            .map(ToString::to_string)
            .collect()
    }

    /// Writes the plan, and returns every card that is named in one. A draining slice ends in `~`.
    fn pass(&mut self, second: u64) -> Vec<String> {
        for change in self.changes(second) {
            let is_changed =
                |(node, _): &(Arc<Node>, _)| node.name_any() == change.gpu_node.name_any();
            let index = self.nodes.iter().position(is_changed).unwrap();
            Arc::make_mut(&mut self.nodes[index].1).spec.cards = change.cards;
        }
        let text = |card: &WantedCard| {
            let slice = |slice: &Slice| {
                format!(
                    "{slice}{}",
                    if card.draining.contains(slice) {
                        "~"
                    } else {
                        ""
                    }
                )
            };
            card.slices
                .iter()
                .map(slice)
                .chain(card.whole.then(|| "whole".into()))
                .collect::<Vec<_>>()
                .join(" ")
        };
        self.nodes
            .iter()
            .flat_map(|(_, gpu_node)| &gpu_node.spec.cards)
            .map(text)
            .collect()
    }
}

#[test]
fn a_plan_stands_until_a_pod_takes_a_slice_in_its_way() {
    for (present, wanted, expected) in [
        ("7g.80gb@0", "1g.10gb@6", "1g.10gb@6"),
        ("7g.80gb@0*", "1g.10gb@6", "7g.80gb@0"),
        ("7g.80gb@0", "1g.5gb@6", "7g.80gb@0"),
    ] {
        let mut cluster = TestCluster::of([vec![card(present)]]);
        Arc::make_mut(&mut cluster.nodes[0].1).spec.cards[0].slices = vec![wanted.parse().unwrap()];
        assert_eq!(cluster.pass(0), [expected]);
    }
}

#[test]
fn nothing_is_carved_for_a_pod_that_another_scheduler_holds_back() {
    for (reason, expected) in [
        ("SchedulingSkipped", "7g.80gb@0"),
        ("Unschedulable", "3g.40gb@4"),
    ] {
        let mut cluster = TestCluster::of([vec![card("7g.80gb@0")]]);
        let mut waiting = pod("p", 0, one("3g.40gb"), json!({"schedulerName": "yunikorn"}));
        let condition = json!({"type": "PodScheduled", "status": "False", "reason": reason});
        waiting.status = serde_json::from_value(json!({"conditions": [condition]})).unwrap();
        cluster.pods.push(Arc::new(waiting.into()));
        assert_eq!(cluster.pass(0), [expected]);
    }
}

#[test]
fn a_node_that_is_stale_or_paused_keeps_its_plan_and_is_given_no_pod() {
    let paused = json!({"nvidia.com/gpu.deploy.dcgm": "paused-for-driver-upgrade"});
    let (carved, left) = (["3g.40gb@4"], ["7g.80gb@0"]);
    for (labels, status, expected) in [
        (json!({}), json!({}), &carved[..]),
        (json!({}), json!({"agent": {"bootId": "now"}}), &carved[..]),
        (json!({}), json!({"agent": {"bootId": "before"}}), &left[..]),
        (
            json!({}),
            json!({"role": "Measuring", "problem": "NoDriver"}),
            &left[..],
        ),
        (paused, json!({}), &left[..]),
        (json!({}), json!({"role": "Measuring"}), &[]),
    ] {
        let mut cluster = TestCluster::of([vec![card("7g.80gb@0")]]);
        let mut both = json!({"node": cluster.nodes[0].0, "gpuNode": cluster.nodes[0].1});
        let node =
            json!({"metadata": {"labels": labels}, "status": {"nodeInfo": {"bootID": "now"}}});
        json_patch::merge(
            &mut both,
            &json!({"node": node, "gpuNode": {"status": status}}),
        );
        let mut node = serde_json::from_value(both["node"].take()).unwrap();
        crate::cluster::trim::node(&mut node);
        cluster.nodes[0] = (
            node.into(),
            serde_json::from_value(both["gpuNode"].take()).unwrap(),
        );
        cluster.add("waiting", one("3g.40gb"), json!({}));
        assert_eq!(cluster.pass(0), expected, "{labels} {status}");
    }
}

#[test]
fn any_scheduler_is_served_on_the_nodes_it_may_use_and_a_gated_pod_is_not() {
    let mut cluster = TestCluster::of([vec![card("7g.80gb@0")], vec![card("7g.80gb@0")]]);
    Arc::make_mut(&mut cluster.nodes[1].0)
        .labels_mut()
        .insert("zone".into(), "b".into());
    cluster.add(
        "gated",
        one("1g.10gb"),
        json!({"schedulingGates": [{"name": "queue"}]}),
    );
    cluster.add(
        "lost",
        one("1g.10gb"),
        json!({"nodeSelector": {"zone": "c"}}),
    );
    cluster.add(
        "other",
        one("3g.40gb"),
        json!({"schedulerName": "volcano", "nodeSelector": {"zone": "b"}}),
    );
    assert_eq!(cluster.pass(0), ["7g.80gb@0", "3g.40gb@4"]);
}

#[test]
fn a_silent_node_costs_one_pod_one_wait_and_later_pods_none() {
    let mut cluster = TestCluster::of([vec![card("7g.80gb@0")], vec![card("7g.80gb@0")]]);
    cluster.add("first", one("3g.40gb"), json!({}));
    assert_eq!(cluster.pass(0), ["3g.40gb@4", "7g.80gb@0"]);
    assert_eq!(cluster.pass(1), ["3g.40gb@4", "7g.80gb@0"]);
    assert_eq!(cluster.pass(31), ["3g.40gb@4", "3g.40gb@4"]);
    cluster.report(1, 0, "3g.40gb@4");
    cluster.add("second", one("3g.40gb"), json!({}));
    assert_eq!(cluster.pass(32), ["3g.40gb@4", "3g.40gb@0 3g.40gb@4"]);
}

#[test]
fn a_plan_that_does_not_get_its_pod_bound_moves_to_another_node() {
    let mut cluster = TestCluster::of([vec![card("3g.40gb@4")], vec![card("7g.80gb@0")]]);
    cluster.add("pod", one("3g.40gb"), json!({}));
    assert_eq!(cluster.pass(0), ["3g.40gb@4", "7g.80gb@0"]);
    cluster.pass(30);
    assert_eq!(cluster.pass(31), ["3g.40gb@4", "3g.40gb@4"]);
}

#[test]
fn nothing_is_placed_on_what_is_unhealthy() {
    let sick = CardStatus {
        unhealthy: Some("XID 79".into()),
        ..card("3g.40gb@4")
    };
    let mut cluster = TestCluster::of([vec![sick, card("3g.40gb@4!")]]);
    cluster.add("large", one("7g.80gb"), json!({}));
    cluster.add("half", one("3g.40gb"), json!({}));
    assert_eq!(cluster.pass(0), ["3g.40gb@4", "3g.40gb@0 3g.40gb@4"]);
}

#[test]
fn a_pod_on_an_unhealthy_slice_still_counts_against_the_healthy_ones() {
    let mut cluster = TestCluster::of([vec![card("1g.10gb@5 1g.10gb@6*!")]]);
    cluster.add("pod", one("1g.10gb"), json!({}));
    assert_eq!(cluster.pass(0), ["1g.10gb@4 1g.10gb@5 1g.10gb@6"]);
}

#[test]
fn a_drain_starts_after_a_minute_stays_put_and_ends_with_its_pod() {
    let mut cluster = TestCluster::of([vec![
        card("2g.20gb@0* 2g.20gb@2*"),
        card("1g.10gb@0 3g.40gb@4*"),
    ]]);
    cluster.add("large", one("7g.80gb"), json!({}));
    cluster.pass(0);
    assert_eq!(
        cluster.pass(59),
        ["2g.20gb@0 2g.20gb@2", "1g.10gb@0 3g.40gb@4"]
    );
    assert_eq!(
        cluster.pass(60),
        ["2g.20gb@0 2g.20gb@2", "1g.10gb@0~ 3g.40gb@4~"]
    );
    cluster.remove("0/0/2g.20gb@2");
    cluster.report(0, 0, "2g.20gb@0* 2g.20gb@2");
    assert_eq!(
        cluster.pass(70),
        ["2g.20gb@0 2g.20gb@2", "1g.10gb@0~ 3g.40gb@4~"]
    );
    cluster.remove("large");
    assert_eq!(
        cluster.pass(80),
        ["2g.20gb@0 2g.20gb@2", "1g.10gb@0 3g.40gb@4"]
    );
}

#[test]
fn a_drain_keeps_its_idle_slices_while_it_pauses_and_runs_two_thirds_of_the_time() {
    let mut cluster = TestCluster::of([vec![
        card("1g.10gb@5 1g.10gb@6*"),
        card("4g.40gb@0* 1g.10gb@6"),
    ]]);
    cluster.add("large", one("7g.80gb"), json!({}));
    cluster.pass(0);
    cluster.pass(60);
    cluster.add("small", one("1g.10gb"), json!({}));
    let (running, paused) = ("1g.10gb@5~ 1g.10gb@6~", "1g.10gb@5~ 1g.10gb@6");
    for (second, expected) in [
        (79, running),
        (85, paused),
        (94, paused),
        (95, running),
        (114, running),
        (115, paused),
    ] {
        assert_eq!(cluster.pass(second)[0], expected, "at {second}");
    }
    cluster.remove("small");
    assert_eq!(cluster.pass(116)[0], running);
}

#[test]
fn a_slice_that_outlasts_a_drain_is_left_alone_and_a_server_is_never_waited_for() {
    let mut cluster = TestCluster::of([vec![
        card("1g.10gb@6*"),
        card("2g.20gb@4*"),
        card("3g.40gb@4*"),
    ]]);
    Arc::make_mut(&mut cluster.pods[0]).restarts_always = true;
    cluster.add("large", one("7g.80gb"), json!({}));
    let mut after = |seconds: [u64; 3]| seconds.map(|second| cluster.pass(second))[2].clone();
    assert_eq!(
        after([0, 60, 659]),
        ["1g.10gb@6", "2g.20gb@4~", "3g.40gb@4"]
    );
    assert_eq!(
        after([660, 661, 662]),
        ["1g.10gb@6", "2g.20gb@4", "3g.40gb@4~"]
    );
    assert_eq!(
        after([1400, 1401, 1402]),
        ["1g.10gb@6", "2g.20gb@4", "3g.40gb@4"]
    );
}

#[test]
fn a_node_cools_down_after_a_drain_has_idled_it_for_long() {
    let mut cluster = TestCluster::of([vec![card("1g.10gb@6*")]]);
    cluster.add("first", one("7g.80gb"), json!({}));
    cluster.pass(0);
    assert_eq!(cluster.pass(60), ["1g.10gb@6~"]);
    cluster.add("second", one("7g.80gb"), json!({}));
    cluster.remove("first");
    // Seven eighths were idle for 500 s, which is 112.5 s too much and takes twenty times as long to earn.
    assert_eq!(cluster.pass(560), ["1g.10gb@6"]);
    assert_eq!(cluster.pass(2800), ["1g.10gb@6"]);
    assert_eq!(cluster.pass(2820), ["1g.10gb@6~"]);
}

#[test]
fn a_card_is_switched_on_demand_and_not_straight_back() {
    let mut cluster = TestCluster::of([vec![auto("7g.80gb@0")]]);
    cluster.add("whole", json!({"nvidia.com/gpu": "1"}), json!({}));
    assert_eq!(cluster.pass(0), ["7g.80gb@0"]);
    assert_eq!(cluster.pass(10), ["whole"]);
    assert_eq!(cluster.pass(11), ["whole"]);
    cluster.report(0, 0, "");
    cluster.remove("whole");
    cluster.add("small", one("1g.10gb"), json!({}));
    cluster.pass(12);
    assert_eq!(cluster.pass(129), ["whole"]);
    cluster.pass(130);
    assert_eq!(cluster.pass(131), ["1g.10gb@6"]);
    assert_eq!(cluster.pass(132), ["1g.10gb@6"]);
}

#[test]
fn a_whole_card_is_kept_for_a_pod_that_is_bound_to_it() {
    let mut cluster = TestCluster::of([vec![auto(""), card("7g.80gb@0*")]]);
    cluster.add(
        "whole",
        json!({"nvidia.com/gpu": "1"}),
        json!({"nodeName": "0"}),
    );
    cluster.add("small", one("1g.10gb"), json!({}));
    cluster.pass(0);
    assert_eq!(cluster.pass(10), ["7g.80gb@0"]);
    cluster.remove("whole");
    assert_eq!(cluster.pass(11), ["1g.10gb@6", "7g.80gb@0"]);
}
