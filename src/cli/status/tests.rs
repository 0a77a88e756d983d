use std::sync::Arc;

use serde_json::{Value, from_value, json};

use super::waiting::WaitCategory;
use super::*;
use crate::admission::assumed;
use crate::device::catalog;

const SMALL: &str = "nvidia.com/mig-1g.10gb";
const FULL: &str = "nvidia.com/mig-7g.80gb";

/// One served A100 with these devices and this plan. `change` is merged into the card's status.
fn one_card(devices: Value, mut wanted: Value, change: Value) -> ClusterNodes {
    let (node, mut gpu_node) = assumed::node("a", &catalog::model("a100-80gb").unwrap(), 1, true);
    let card = &mut gpu_node.status.as_mut().unwrap().cards[0];
    let mut changed = json!(card);
    changed["devices"] = devices;
    json_patch::merge(&mut changed, &change);
    *card = from_value(changed).unwrap();
    if wanted.is_object() {
        wanted["uuid"] = json!("");
        gpu_node.spec.cards = vec![from_value(wanted).unwrap()];
    }
    let node = Arc::new(node);
    ClusterNodes {
        all: vec![node.clone()],
        with_gpus: vec![(node, Arc::new(gpu_node))],
    }
}

fn held(slice: &str, memory: &str, namespace: &str, pod: &str, peak: &str) -> Value {
    json!({"slice": slice, "memory": memory, "busy": true, "holders": [{"namespace": namespace, "pod": pod, "peak": peak}]})
}

fn pod(name: &str, resource: &str, spec: Value) -> Pod {
    let mut pod = json!({
        "metadata": {"namespace": "lab", "name": name, "creationTimestamp": "1970-01-01T00:00:00Z"},
        "spec": {"containers": [{"name": "main", "resources": {"limits": {resource: "1"}}}]},
        "status": {"conditions": [{"type": "PodScheduled", "status": "False", "message": "Insufficient cpu."}]},
    });
    json_patch::merge(&mut pod["spec"], &spec);
    from_value(pod).unwrap()
}

fn status(nodes: Option<&ClusterNodes>, namespace: Option<&str>, pods: &[Pod]) -> StatusView {
    let mut pods = pods.to_vec();
    for (index, pod) in pods.iter_mut().enumerate() {
        pod.metadata.uid = Some(index.to_string());
    }
    let all = pods.iter().map(PodSummary::from).collect();
    pods.retain(|pod| namespace.is_none() || pod.metadata.namespace.as_deref() == namespace);
    let pods = VisiblePods {
        all,
        ..VisiblePods::new(pods)
    };
    StatusView::new(
        nodes,
        &[],
        namespace.map(String::from),
        &pods,
        Timestamp::from_second(150).unwrap(),
    )
    .unwrap()
}

#[test]
fn draws_each_slice_at_its_place_and_width() {
    let devices = json!([
        held("3g.40gb@4", "40192Mi", "lab", "fold", "20000Mi"),
        held("1g.10gb@0", "9728Mi", "bio", "fit", "6340Mi"),
        {"slice": "1g.10gb@1", "memory": "9728Mi", "unhealthy": "XID 94"},
        {"slice": "1g.10gb@3", "memory": "9728Mi"},
    ]);
    let nodes = one_card(
        devices,
        json!({"slices": ["1g.10gb@2"], "draining": ["3g.40gb@4"]}),
        json!({"model": "NVIDIA A100-SXM4-80GB"}),
    );
    let pods: Vec<_> = (0..5)
        .map(|number| pod(&format!("p{number}"), FULL, json!({})))
        .collect();
    let expected = "\
a (serving):
  gpu0  NVIDIA A100-SXM4-80GB
    │1g.10gb │1g.10gb │        │1g.10gb │3g.40gb                            │
    │██████░░│faulty  │········│free    │██████████████████░░░░░░░░░░░░░░░░░│
    1g.10gb@0     6.2 GiB of 9.5 GiB    bio/fit
    1g.10gb@1           - of 9.5 GiB    idle (unhealthy: XID 94)
    3g.40gb@4    19.5 GiB of 39.2 GiB   lab/fold (draining)
    carving 1g.10gb@2

Waiting: 5 pods
  lab/p0, lab/p1, lab/p2 and 2 more: 1 x nvidia.com/mig-7g.80gb, for 2m
    Draining: gpu0 on a is being drained for a pod early in the queue, with 1
    pod still to finish.
";
    assert_eq!(draw::status(&status(Some(&nodes), None, &pods)), expected);
    let own = draw::status(&status(Some(&nodes), Some("lab"), &[]));
    assert!(
        own.contains("6.2 GiB of 9.5 GiB    in use") && !own.contains("bio"),
        "{own}"
    );
}

#[test]
fn says_why_a_pod_waits() {
    let reasons = |nodes: ClusterNodes, pods: &[Pod]| -> Vec<_> {
        status(Some(&nodes), None, pods)
            .waiting
            .iter()
            .map(|pod| pod.reason)
            .collect()
    };
    let [small, full, whole] =
        [SMALL, FULL, "nvidia.com/gpu"].map(|resource| pod("p", resource, json!({})));
    let gated = pod(
        "p",
        SMALL,
        json!({"schedulingGates": [{"name": "example.org/queue"}]}),
    );
    let elsewhere = pod("p", SMALL, json!({"nodeSelector": {"zone": "b"}}));
    let one_busy = || json!([held("1g.10gb@6", "9728Mi", "lab", "fit", "6Gi")]);
    assert_eq!(
        reasons(
            one_card(one_busy(), json!(null), json!({})),
            &[small.clone(), full.clone(), whole.clone(), gated, elsewhere]
        ),
        [
            WaitCategory::Scheduler,
            WaitCategory::Busy,
            WaitCategory::NoSuchGpu,
            WaitCategory::Gated,
            WaitCategory::NoSuchGpu
        ]
    );

    let idle = || json!([{"slice": "1g.10gb@6", "memory": "9728Mi"}]);
    let two = [full.clone(), full];
    for (wanted, change, expected) in [
        (
            json!({"slices": ["7g.80gb@0"]}),
            json!({}),
            [WaitCategory::Partitioning, WaitCategory::Busy],
        ),
        (
            json!({"slices": ["7g.80gb@0"]}),
            json!({"problem": "in use"}),
            [WaitCategory::DriverRefused, WaitCategory::Busy],
        ),
        (
            json!(null),
            json!({"unhealthy": "XID 79"}),
            [WaitCategory::Unhealthy; 2],
        ),
    ] {
        assert_eq!(reasons(one_card(idle(), wanted, change), &two), expected);
    }
    let switching = one_card(
        idle(),
        json!({"slices": [], "whole": true}),
        json!({"switchable": true}),
    );
    assert_eq!(reasons(switching, &[whole]), [WaitCategory::Partitioning]);

    let mut cordoned = one_card(idle(), json!(null), json!({}));
    Arc::make_mut(&mut cordoned.with_gpus[0].0).spec =
        from_value(json!({"unschedulable": true})).unwrap();
    let text = draw::status(&status(Some(&cordoned), None, &[small]));
    assert!(
        text.contains("(serving, cordoned)") && text.contains("No node that migfit watches"),
        "{text}"
    );
}

#[test]
fn the_pod_of_higher_priority_is_the_one_that_a_slice_is_created_for() {
    let nodes = one_card(json!([]), json!({"slices": ["7g.80gb@0"]}), json!({}));
    let pods = [
        pod("low", FULL, json!({})),
        pod("high", FULL, json!({"priority": 5})),
    ];
    let first = &status(Some(&nodes), None, &pods).waiting[0];
    assert_eq!(
        (first.pod.as_str(), first.reason),
        ("high", WaitCategory::Partitioning)
    );
}

#[test]
fn without_the_nodes_it_gives_the_schedulers_words() {
    let text = draw::status(&status(
        None,
        Some("lab"),
        &[pod("p", SMALL, json!({})), pod("plain", "cpu", json!({}))],
    ));
    assert!(text.contains("Waiting in namespace lab: 1 pod\n"), "{text}");
    assert!(
        text.ends_with("Scheduler: The scheduler says: Insufficient cpu.\n"),
        "{text}"
    );
}

#[test]
fn text_cannot_steer_the_terminal_and_odd_slices_keep_the_bar_whole() {
    let hostile = "x\u{1b}[2J\r\nforged\u{9b}";
    let devices = json!([
        held(&format!("{hostile}@0"), "0Mi", hostile, hostile, "9Gi"),
        {"slice": "3g.40gb@0", "memory": "1Mi", "unhealthy": hostile},
        {"slice": "7g.80gb@999", "memory": "1Mi"},
    ]);
    let nodes = one_card(devices, json!(null), json!({"problem": hostile}));
    let gated = pod(
        hostile,
        SMALL,
        json!({"schedulingGates": [{"name": hostile}]}),
    );
    let text = draw::status(&status(Some(&nodes), None, &[gated]));
    assert!(
        text.chars().all(|c| c == '\n' || !c.is_control()),
        "{text:?}"
    );
    let widths: Vec<_> = text
        .lines()
        .filter(|line| line.contains('│'))
        .map(|line| line.chars().count())
        .collect();
    assert_eq!(widths, [77, 77]);
}

fn categories(nodes: &ClusterNodes, namespace: Option<&str>, pods: &[Pod]) -> Vec<WaitCategory> {
    let waiting = status(Some(nodes), namespace, pods).waiting;
    waiting.iter().map(|pod| pod.reason).collect()
}

#[test]
fn the_empty_slots_of_a_draining_card_are_no_room() {
    let devices = json!([held("1g.10gb@6", "9728Mi", "lab", "fit", "6Gi")]);
    let plan = json!({"slices": ["1g.10gb@6"], "draining": ["1g.10gb@6"]});
    let nodes = one_card(devices, plan, json!({}));
    let pods = [
        pod("large", FULL, json!({})),
        pod("small", SMALL, json!({})),
    ];
    assert_eq!(categories(&nodes, None, &pods), [WaitCategory::Draining; 2]);
}

#[test]
fn pods_that_are_not_shown_still_take_their_room() {
    let nodes = one_card(json!([{"slice": "7g.80gb@0"}]), json!(null), json!({}));
    let own = pod("own", FULL, json!({}));
    assert_eq!(
        categories(&nodes, Some("lab"), std::slice::from_ref(&own)),
        [WaitCategory::Scheduler]
    );
    for spec in [json!({"priority": 5}), json!({"nodeName": "a"})] {
        let mut other = pod("other", FULL, spec);
        other.metadata.namespace = Some("bio".into());
        let pods = [own.clone(), other];
        assert_eq!(categories(&nodes, Some("lab"), &pods), [WaitCategory::Busy]);
    }
}

#[test]
fn a_busy_whole_card_is_no_room_for_a_user_who_cannot_see_its_pod() {
    let whole = [pod("p", "nvidia.com/gpu", json!({}))];
    for (busy, expected) in [(true, WaitCategory::Busy), (false, WaitCategory::Scheduler)] {
        let nodes = one_card(
            json!([{"busy": busy}]),
            json!(null),
            json!({"migEnabled": false}),
        );
        assert_eq!(categories(&nodes, Some("lab"), &whole), [expected]);
    }
}

#[test]
fn a_node_that_is_only_measured_offers_the_slices_that_it_has_and_no_more() {
    let mut nodes = one_card(json!([{"slice": "1g.10gb@6"}]), json!(null), json!({}));
    let node = Arc::make_mut(&mut nodes.with_gpus[0].0);
    node.metadata.labels = None;
    node.status = from_value(json!({"capacity": {SMALL: "1"}})).unwrap();
    let pods = [
        pod("first", SMALL, json!({})),
        pod("second", SMALL, json!({})),
    ];
    assert_eq!(
        categories(&nodes, None, &pods),
        [WaitCategory::Scheduler, WaitCategory::Busy]
    );
}

#[test]
fn kueues_workloads_are_grouped_by_state_and_price() {
    let workload = |name: &str, sentence: &str, change: Value| {
        let spec = json!({"containers": [{"resources": {"limits": {"nvidia.com/gpu": 1}}}], "overhead": {"migfit.io/rebate": "24"}});
        let mut workload = json!({
            "metadata": {"namespace": "lab", "name": name, "annotations": {"migfit.io/price": sentence}},
            "spec": {"queueName": "q", "podSets": [{"name": "main", "count": 2, "template": {"spec": spec}}]},
        });
        json_patch::merge(&mut workload, &change);
        from_value(workload).unwrap()
    };
    let paid = json!({"name": "main", "count": 2, "resourceUsage": {"migfit.io/gpu-shares": "16"}});
    let all = vec![
        workload("a", "1 run", json!({})),
        workload("b", "2 run", json!({})),
        workload("paused", "", json!({"spec": {"active": false}})),
        workload(
            "c",
            "Earlier.",
            json!({"status": {"admission": {"podSetAssignments": [paid]}}}),
        ),
    ];
    let without = status(None, None, &[]);
    assert!(json!(without).get("workloads").is_none());
    let with = without.with_workloads(all, None);
    let expected = "
In Kueue: 3 Workloads
  Admitted in q, at 16 shares each: lab/c
    Earlier.
  Waiting in q, at 8 shares each: lab/a, lab/b
    1 run
";
    assert!(
        draw::status(&with).ends_with(expected),
        "{}",
        draw::status(&with)
    );
    assert_eq!(
        json!(with)["workloads"][0],
        json!({"namespace": "lab", "workload": "c", "queue": "q", "state": "Admitted", "shares": 16, "message": "Earlier."})
    );
}
