//! Which runs count, and for how long.

use super::*;

fn with_servers(pods: Vec<Value>, history: &[Value]) -> Cluster {
    Cluster {
        workloads: vec![workload("lab", "serve", json!({}), history)],
        pods,
        nodes: Some(vec![node("a", "a100-80gb", false)]),
        ..Cluster::default()
    }
}

fn steady(id: &str, change: Value) -> Value {
    let steady =
        json!({"id": id, "outcome": "Steady", "seconds": null, "setup": {"isServer": true}});
    run("whole", merged(steady, change))
}

#[test]
fn running_servers_count_before_they_have_a_gpu_workload() {
    let mut cluster = with_servers(vec![server(1, json!({})), server(2, json!({}))], &[]);
    cluster.workloads.clear();
    cluster.assert_figures(json!({
        "owner": "Deployment/serve", "owners": 1, "runs": 2, "running_runs": 2, "card_hours": 20,
        "used_percent": 7.5, "fits": "1g.10gb", "possible_work_ratio": 7, "median_wait_seconds": 30,
    }));
    cluster.assert_says(&[
        "2 runs (2 still running)",
        "That rests on servers and notebooks",
    ]);

    let job = run("whole", json!({"seconds": 20 * 3600}));
    cluster
        .workloads
        .push(workload("lab", "fit", json!({}), &[job]));
    cluster.assert_says(&[
        "The gain rests 35% on an assumed speed, for slices that were not timed; 65% on servers",
    ]);
}

#[test]
fn a_server_counts_once_whatever_was_recorded_of_it() {
    let id = "1".repeat(16);
    let peaks = [5000, 6144].map(|peak| steady(&format!("{id}-{peak}"), json!({})));
    with_servers(vec![], &peaks).assert_figures(json!({"runs": 1, "untimed_runs": 1}));
    with_servers(vec![server(1, json!({}))], &peaks)
        .assert_figures(json!({"runs": 1, "running_runs": 1, "card_hours": 10}));
    let end = run("whole", json!({"id": id, "outcome": "CutShort"}));
    with_servers(vec![server(1, json!({}))], &[&peaks[..], &[end]].concat())
        .assert_figures(json!({"runs": 1, "running_runs": 0, "card_hours": 1}));
}

#[test]
fn a_running_pod_that_preallocates_shows_no_use_and_a_running_job_proves_no_need() {
    let figures = |setup: Value, env: Value, expected| {
        let admitted = json!({"main": {"workload": "serve", "setup": setup}}).to_string();
        let change = json!({
            "metadata": {"annotations": {"migfit.io/admitted": admitted, "migfit.io/decision": null}},
            "spec": {"containers": [{"name": "main", "env": env}]},
        });
        with_servers(vec![server(1, change)], &[]).assert_figures(expected);
    };
    let jax = json!({"framework": "jax", "isServer": true});
    let grows = json!([{"name": "XLA_PYTHON_CLIENT_PREALLOCATE", "value": "false"}]);
    figures(
        jax.clone(),
        json!([]),
        json!({"reserved_runs": 1, "used_mib": null}),
    );
    figures(jax, grows, json!({"used_mib": 6144, "fits": "1g.10gb"}));
    figures(
        json!({}),
        json!([]),
        json!({"used_mib": 6144, "fits": null, "unsized_hours": 10}),
    );
}

#[test]
fn each_of_several_running_containers_has_its_own_device_and_peak() {
    let admitted = json!({"main": {"workload": "serve"}, "side": {"workload": "side"}});
    let annotations = json!({
        "migfit.io/admitted": admitted.to_string(),
        "migfit.io/slice": "main=gpu0/2g.20gb@0, side=gpu0/1g.10gb@6",
        "migfit.io/peak": "main=15Gi, side=1Gi",
    });
    let pod = server(1, json!({"metadata": {"annotations": annotations}}));
    let mut cluster = with_servers(vec![pod], &[]);
    cluster.nodes = None;
    cluster.assert_figures(json!({"held_mib": 19968, "used_mib": 15360, "card_hours": 20.0 / 7.0}));
}

#[test]
fn a_card_that_only_the_cluster_knows_is_counted_with_it_and_left_out_without() {
    let mut model = catalog::model("a100-80gb").unwrap();
    for profile in &mut model.profiles {
        profile.sm_count *= 3;
    }
    let mut cluster = Cluster::with(&[run("1g.10gb", json!({"smCount": 42}))]);
    cluster.assert_says(&["0 runs", "for want of a known GPU or a known end: 1 run"]);
    cluster.nodes = Some(vec![assumed::node("a", &model, 1, true).1]);
    cluster.assert_figures(json!({"runs": 1}));
}

#[test]
fn a_slice_that_another_tool_made_with_fewer_sms_is_counted() {
    let on_an_h100 = json!({"capacity": "20096Mi", "smCount": 16});
    Cluster::with(&[run("1g.20gb", on_an_h100)]).assert_figures(json!({"runs": 1}));
}

#[test]
fn a_period_counts_the_hours_within_it_so_that_adjoining_ones_add_up() {
    let long = run(
        "whole",
        json!({"seconds": 4 * 3600, "ended": "2030-01-01T01:00:00Z"}),
    );
    let mut cluster = with_servers(vec![server(1, json!({}))], &[long, plain("whole")]);
    cluster.until = Some("2029-12-31");
    cluster.assert_figures(json!({"runs": 2, "running_runs": 0, "card_hours": 4}));
    (cluster.since, cluster.until) = (Some("2030-01-01"), None);
    cluster.assert_figures(json!({"runs": 2, "running_runs": 1, "card_hours": 11}));
    (cluster.since, cluster.until) = (Some("20h"), Some("12h"));
    cluster.assert_says(&[
        "No run is recorded in all namespaces from 2030-01-01 04:00 to 2030-01-01 12:00 UTC. Without --since",
    ]);
}

#[test]
fn it_says_when_the_records_do_not_cover_the_period() {
    let mut cluster = Cluster::with(&[run("whole", json!({"seconds": 72 * 3600}))]);
    cluster.since = Some("30d");
    cluster.assert_says(&["do not cover the whole period: the oldest is from 2029-12-29 00:00"]);

    let status = cluster.workloads[0].status.as_mut().unwrap();
    status.total_runs = 100;
    status.dropped_until = "2029-12-31T00:00:00Z".parse().ok();
    for since in [None, Some("3d")] {
        cluster.since = since;
        cluster.assert_says(&[
            "older runs of 1 workload are no longer kept. No run that ended after 2029-12-31 00:00 UTC is missing",
        ]);
    }
    cluster.since = Some("36h");
    assert_eq!(cluster.json()["warnings"], json!([]));
}

#[test]
fn one_row_stands_for_a_sweep() {
    let member = |name: &str, shared: &str, spec: Value| {
        let change = json!({"id": name, "owner": format!("Job/{name}"), "setup": {"relation": {"shared": shared}}});
        workload("lab", name, spec, &[run("7g.80gb", change)])
    };
    let cluster = Cluster {
        workloads: vec![
            member("a", "sweep", json!({})),
            member("b", "other", json!({})),
            member("c", "sweep", json!({})),
            member("d", "sweep", json!({"minMemory": "20Gi"})),
            member("e", "sweep", json!({})),
        ],
        ..Cluster::default()
    };
    let report = cluster.report();
    let rows = &report.namespaces[0].workloads;
    assert_eq!((rows.len(), report.total.runs), (3, 5));
    assert_eq!(
        (&*rows[0].name, rows[0].tally.runs, rows[0].owners),
        ("a", 3, 3)
    );
    assert_eq!(rows[0].related, ["c", "e"]);
}
