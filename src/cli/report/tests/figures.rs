//! Savings, ratios, waits and what fits.

use super::*;
use crate::device::Model;
use crate::units::Mib;

/// The prior's time on an A100's `1g.10gb`, whose shares of the slots and SMs are 1/8 and 1/7.
fn prior_slowdown() -> f64 {
    let share = (1.0 / 8.0 + 1.0 / 7.0) / 2.0_f64;
    (0.75 + (0.5 / share).powi(2)).sqrt()
}

#[test]
fn runs_that_use_little_of_a_card_have_a_gain_that_says_it_is_assumed() {
    let cluster = Cluster::with(&[plain("whole"), plain("whole")]);
    cluster.assert_figures(json!({
        "used_percent": 7.5, "fits": "1g.10gb", "saved_hours": 0, "possible_work_ratio": 1.83,
        "to_save_hours": 2.0 * (1.0 - prior_slowdown() / 7.0), "to_save_hours_unslowed": 12.0 / 7.0,
        "slowdown": "assumed",
    }));
    cluster.assert_says(&[
        "Pods used 8% of the GPU memory",
        "could do 1.8 times the work. That rests on an assumed speed",
    ]);
}

#[test]
fn measured_times_give_the_saving_and_only_the_measuring_run_is_not_still_to_save() {
    // Twice as slow on a seventh of the card: 2/7 of a card-hour in place of one.
    let slice = || run("1g.10gb", json!({"seconds": 7200}));
    let mut history = vec![plain("7g.80gb"), slice()];
    let near = |cluster: &Cluster, field: &str, expected: f64| {
        let found = cluster.json()["total"][field].as_f64().unwrap();
        assert!((found / expected - 1.0).abs() < 0.05, "{field} is {found}");
    };
    let cluster = Cluster::with(&history);
    cluster.assert_figures(json!({
        "card_hours": 9.0 / 7.0, "to_save_hours": 0, "slowdown": "measured", "fits": "1g.10gb",
        "held_mib": (80896 + 2 * 9728 + 1) / 3, "used_mib": 6144,
    }));
    near(&cluster, "saved_hours", 5.0 / 7.0);
    near(&cluster, "achieved_work_ratio", 14.0 / 9.0);

    // With room to spare it got a full card again.
    history.push(plain("7g.80gb"));
    let cluster = Cluster::with(&history);
    near(&cluster, "to_save_hours", 5.0 / 7.0);
    cluster.assert_says(&[
        "rests on measured run times",
        "When pods queue, migfit frees 0.7",
    ]);
}

#[test]
fn times_of_other_sizes_or_slices_do_not_make_a_saving_measured() {
    let small = run("1g.10gb", json!({"size": 2}));
    Cluster::with(&[run("whole", json!({"size": 9, "peak": "70Gi"})), small])
        .assert_figures(json!({"slowdown": "assumed"}));
    let history = [plain("whole"), plain("3g.40gb"), plain("whole")];
    let total = &Cluster::with(&history).json()["total"];
    assert_eq!(total["slowdown"], "mixed");
    assert_eq!(total["to_save_hours_assumed"], total["to_save_hours"]);
}

#[test]
fn work_that_scales_with_its_slice_gains_nothing_and_a_loss_is_no_saving() {
    let slow = || run("1g.10gb", json!({"seconds": 9 * 3600}));
    let full = || plain("whole");
    let cluster = Cluster::with(&[full(), full(), full(), slow(), slow(), slow()]);
    cluster.assert_figures(json!({"saved_hours": 0, "to_save_hours": 0, "possible_work_ratio": 1}));
    assert!(cluster.json()["total"]["lost_hours"].as_f64() > Some(0.3));
    cluster.assert_says(&["little or no more work", "card-hours more on slices"]);

    let oom = run("1g.10gb", json!({"outcome": "OutOfMemory"}));
    Cluster::with(&[oom, run("whole", json!({"peak": "70Gi"}))]).assert_figures(json!({
        "saved_hours": 0, "saved_hours_unslowed": 0, "lost_hours": 1.0 / 7.0, "oom_runs": 1, "used_mib": 71680,
    }));
}

#[test]
fn a_gain_stays_within_the_owners_limits() {
    let unslowed = |spec, decision: &str| {
        let history = [run("whole", json!({"decision": decision}))];
        let cluster = Cluster {
            workloads: vec![workload("lab", "fit", spec, &history)],
            ..Cluster::default()
        };
        cluster.json()["total"]["to_save_hours_unslowed"].take()
    };
    assert_eq!(unslowed(json!({"minMemory": "30Gi"}), ""), 0.5);
    assert_eq!(unslowed(json!({"maxSlowdown": 1.5}), ""), 0.5);
    for reason in [
        "it is a rank of a distributed job, and slices have no peer-to-peer links",
        "migfit.io/min-compute rules out smaller slices",
    ] {
        assert_eq!(unslowed(json!({}), reason), 0.0, "{reason}");
    }
}

#[test]
fn a_reservation_is_no_need() {
    let reserved = || run("whole", json!({"reserved": true, "peak": "60Gi"}));
    let cluster = Cluster::with(&[reserved()]);
    cluster.assert_figures(json!({
        "held_mib": 81920, "used_mib": null, "fits": null, "unsized_hours": 1, "reserved_runs": 1,
        "used_percent": null, "possible_work_ratio": null,
    }));
    cluster.assert_says(&["80.0 GiB reserved - - 1.00 unknown", "not yet known"]);
    let oom = run("1g.10gb", json!({"outcome": "OutOfMemory"}));
    Cluster::with(&[oom, reserved()]).assert_figures(json!({"possible_work_ratio": null}));
    Cluster::with(&[reserved(), plain("whole")])
        .assert_figures(json!({"used_mib": 6144, "to_save_hours_unslowed": 12.0 / 7.0}));
}

#[test]
fn several_cards_and_a_card_with_no_mig_have_nothing_to_save() {
    let nothing = json!({"to_save_hours_unslowed": 0, "unsized_hours": 0, "used_mib": 6144});
    Cluster::with(&[run("whole", json!({"slice": "gpu0 gpu1"}))])
        .assert_figures(merged(nothing.clone(), json!({"card_hours": 2})));
    Cluster::with(&[run("whole", json!({"capacity": "11Gi"}))])
        .assert_figures(merged(nothing, json!({"card_hours": 1})));
}

#[test]
fn a_campaign_shows_what_all_its_sizes_fit_whichever_ended_last() {
    let of_size = |size, peak| run("whole", json!({"size": size, "peak": peak}));
    let cluster = Cluster::with(&[
        of_size(2048, "30Gi"),
        of_size(256, "5Gi"),
        of_size(1024, "12Gi"),
    ]);
    cluster.assert_figures(json!({"least_fits": "1g.10gb", "fits": "3g.40gb"}));
    cluster.assert_says(&["1g.10gb to 3g.40gb"]);
    let sizes = &cluster.json()["namespaces"][0]["workloads"][0]["sizes"];
    assert_eq!(
        (&sizes[1]["size"], &sizes[1]["fits"]),
        (&json!(1024.0), &json!("2g.20gb"))
    );
}

#[test]
fn a_run_on_an_l40s_fits_a_slice_of_another_card_though_that_has_mig_off() {
    let capacity = catalog::model("l40s").unwrap().memory;
    let mut cluster = Cluster::with(&[run("whole", json!({"node": "b", "capacity": capacity}))]);
    let nodes = vec![node("a", "a100-80gb", false), node("b", "l40s", false)];
    let expected = json!({"fits": "1g.10gb", "to_save_hours": 0});
    cluster.nodes = Some(nodes);
    cluster.assert_figures(expected.clone());

    // A user who may not see the other cards gets the controller's word.
    let sizes = json!([{"advice": {"need": "7Gi", "resource": "nvidia.com/mig-1g.10gb"}}]);
    cluster.workloads[0].status.as_mut().unwrap().sizes = from_value(sizes).unwrap();
    cluster.nodes = None;
    cluster.assert_figures(expected);
}

#[test]
fn a_card_with_mig_off_takes_the_profiles_of_its_kind_and_of_no_other() {
    for (name, memory, fits) in [
        ("NVIDIA A100 80GB PCIe", 81920, "1g.10gb"),
        ("NVIDIA RTX A5000", 24564, "whole"),
    ] {
        let model = Model {
            name: name.into(),
            memory: Mib(memory),
            ..Model::default()
        };
        let mut cluster = Cluster::with(&[run("whole", json!({"capacity": model.memory}))]);
        cluster.nodes = Some(vec![assumed::node("a", &model, 1, false).1]);
        cluster.assert_figures(json!({"fits": fits}));
    }
}

#[test]
fn waits_are_summed_up_over_runs_and_not_over_workloads() {
    let waited = |seconds: u32| {
        run(
            "whole",
            json!({"waitSeconds": seconds, "created": "2029-12-31T22:30:00Z"}),
        )
    };
    let many: Vec<_> = (1..=19).map(waited).collect();
    let mut cluster = Cluster::with(&many);
    let late = workload("lab", "late", json!({}), &[waited(1800), plain("whole")]);
    cluster.workloads.push(late);
    cluster.assert_says(&[
        "Half of the pods got a GPU within 10 s. 95% got one within 19 s, and the longest wait was 30 min.",
        "done within 90 min",
    ]);
}
