//! What the report advises.

use super::*;
use crate::api::gpu_node::Role;

fn actions(cluster: &Cluster) -> Vec<String> {
    let changes = cluster.report().changes;
    changes.iter().map(|it| it.action.to_string()).collect()
}

fn in_mode(mode: &'static str, history: &[Value]) -> Cluster {
    Cluster {
        mode: Some(mode),
        ..Cluster::with(history)
    }
}

fn decided(decision: &str) -> Value {
    run("7g.80gb", json!({"decision": decision}))
}

#[test]
fn a_mode_is_advised_only_to_a_namespace_that_is_short_of_it_today() {
    let observed = "Kept nvidia.com/gpu in observe mode, where enforce would choose a full card";
    let reserved = [run(
        "whole",
        json!({"reserved": true, "decision": observed}),
    )];
    assert_eq!(actions(&Cluster::with(&reserved)), ["measure"]);
    in_mode("observe", &reserved).assert_says(&["namespace lab migfit.io/mode=measure"]);
    for mode in ["measure", "enforce"] {
        let words = in_mode(mode, &reserved).words();
        assert!(!words.contains("measure"), "{words}");
    }

    in_mode("measure", &[plain("whole")]).assert_says(&[
        "1. Put namespace lab in enforce mode. Frees 0.45 card-hours, 45% of the total. \
         kubectl label --overwrite namespace lab migfit.io/mode=enforce",
    ]);
    assert_eq!(actions(&in_mode("enforce", &[plain("whole")])), [""; 0]);
}

#[test]
fn cards_that_migfit_may_not_carve_are_named() {
    let mut measuring = node("a", "a100-80gb", false);
    measuring.status.as_mut().unwrap().role = Role::Measuring;
    let mut cluster = in_mode("enforce", &[plain("whole")]);
    cluster.nodes = Some(vec![measuring]);
    cluster.assert_says(&["1. Hand the cards of a to migfit"]);
    cluster.mode = Some("measure");
    cluster.assert_says(&["enforce mode. It also takes MIG under migfit's control on a."]);
}

#[test]
fn what_keeps_a_pod_from_its_slice_is_named_with_its_owner() {
    for (reason, change) in [
        (
            "it declares 60.0 GiB in migfit.io/memory",
            "Lower migfit.io/memory to 7168Mi on the pods of Job/train in lab.",
        ),
        (
            "it is a notebook, so only migfit.io/memory can size it",
            "Set migfit.io/memory: 7168Mi on the pods of Job/train in lab, if 6.0 GiB is as much",
        ),
        (
            "its image tag can move, so earlier runs prove nothing",
            "Set migfit.io/workload on the pods of Job/train",
        ),
        ("it names that profile", "ask for nvidia.com/gpu in place"),
    ] {
        let history = [decided(reason)];
        in_mode("enforce", &history).assert_says(&[change]);
        in_mode("measure", &history).assert_says(&[change, "It also takes enforce mode."]);
    }
}

#[test]
fn a_change_that_the_owner_has_made_is_not_advised_again() {
    let lowered = decided("it declares 7.0 GiB in migfit.io/memory");
    for earlier in [
        "it is a notebook",
        "it declares 60.0 GiB in migfit.io/memory",
    ] {
        let cluster = in_mode(
            "enforce",
            &[decided(earlier), decided(earlier), lowered.clone()],
        );
        assert_eq!(actions(&cluster), [""; 0], "{earlier}");
    }
}

#[test]
fn a_sweep_of_one_off_workloads_is_told_to_share_a_name() {
    let mut cluster = in_mode("enforce", &[]);
    for number in 0..3 {
        let change = json!({"setup": {"image": "ab"}, "owner": format!("Job/lr-{number}")});
        let history = [run("7g.80gb", change)];
        let name = format!("python-{number}");
        assert_eq!(actions(&cluster), [""; 0]);
        cluster
            .workloads
            .push(workload("lab", &name, json!({}), &history));
    }
    cluster.assert_says(&["Give the pods of Job/lr-0 and 2 more in lab one migfit.io/workload"]);
}

#[test]
fn the_three_that_gain_most_are_given_in_order() {
    let mut cluster = in_mode("enforce", &[]);
    for hours in [2, 4, 1, 3] {
        let change = json!({"decision": "it is a notebook", "seconds": hours * 3600});
        let history = [run("7g.80gb", change)];
        let name = format!("notebook-{hours}");
        cluster
            .workloads
            .push(workload("lab", &name, json!({}), &history));
    }
    let changes = cluster.json()["changes"].take();
    let names = changes.as_array().unwrap().iter();
    let names: Vec<_> = names.map(|change| &change["workloads"][0]).collect();
    assert_eq!(names, ["notebook-4", "notebook-3", "notebook-2"]);
    assert_eq!(changes[0]["to_save_hours"], 3.428571);
}
