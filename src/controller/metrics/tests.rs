use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use axum::body::Body;
use axum::routing::post;
use serde_json::{Value, from_value, json};
use tower::ServiceExt;

use super::*;
use crate::admission::assumed;
use crate::device::catalog;

const NOW: &str = "2030-01-01T01:00:00Z";

/// Three cards: one with a slice in each state, one whole and shared, and one that is lost.
fn gauges() -> ClusterGauges {
    let model = catalog::model("a100-80gb").unwrap();
    let (node, mut gpu_node) = assumed::node("a", &model, 0, true);
    let slice = |start: u32, mut rest: Value| {
        json_patch::merge(
            &mut rest,
            &json!({"slice": format!("1g.10gb@{start}"), "memory": "10Gi"}),
        );
        rest
    };
    let slices = [
        slice(
            0,
            json!({"uuid": "u", "busy": true, "holders": [{"pod": "private", "peak": "6Gi"}]}),
        ),
        slice(1, json!({"uuid": "u"})),
        slice(2, json!({"uuid": "u"})),
        slice(3, json!({"uuid": "u", "unhealthy": "XID 94"})),
        slice(4, json!({"uuid": "u"})),
        slice(5, json!({})),
    ];
    let whole = json!({"uuid": "u", "memory": "80Gi", "busy": true, "holders": [{"peak": "50Gi"}, {"peak": "50Gi"}]});
    let cards = json!([
        {"uuid": "sliced", "model": model.name, "devices": slices},
        {"uuid": "whole", "model": model.name, "devices": [whole]},
        {"uuid": "lost", "model": model.name, "unhealthy": "XID 79"},
    ]);
    gpu_node.status.as_mut().unwrap().cards = from_value(cards).unwrap();
    gpu_node.spec =
        from_value(json!({"cards": [{"uuid": "sliced", "slices": [], "draining": ["1g.10gb@4"]}]}))
            .unwrap();
    let pods = [
        ("lab", "mig-3g.40gb", "00:50", None),
        ("lab", "mig-3g.40gb", "00:30", None),
        ("lab", "mig-3g.40gb", "00:00", Some("a")),
        ("lab", "mig-private-1", "00:59", None),
        ("lab", "mig-private-2", "01:01", None),
        ("lab", "gpu", "00:58", None),
        ("unmanaged", "gpu", "00:00", None),
    ];
    let pods = pods.map(|(namespace, resource, created, node)| {
        let metadata = json!({"name": "private", "namespace": namespace, "creationTimestamp": format!("2030-01-01T{created}:00Z")});
        let container = json!({"name": "main", "resources": {"limits": {format!("nvidia.com/{resource}"): "1"}}});
        Arc::new(from_value(json!({"metadata": metadata, "spec": {"nodeName": node, "containers": [container]}})).unwrap())
    });
    let nodes = [(Arc::new(node), Arc::new(gpu_node))];
    ClusterGauges::count(
        &nodes,
        &pods,
        |pod| pod.metadata.namespace.as_deref() == Some("lab"),
        NOW.parse().unwrap(),
    )
}

fn of_leader(metrics: &Metrics) -> String {
    metrics.errors_of("planner");
    metrics
        .expose(ScrapeState {
            certificate_expiry: NOW.parse().ok(),
            leader_gauges: Some(gauges()),
        })
        .unwrap()
}

#[track_caller]
fn assert_has(text: &str, samples: &[&str]) {
    for sample in samples {
        assert!(
            text.contains(&format!("\nmigfit_{sample}\n")),
            "no {sample} in {text}"
        );
    }
}

#[test]
fn devices_and_waits_are_counted_and_no_users_text_becomes_a_label() {
    let text = of_leader(&Metrics::default());
    let gib =
        |name: &str, amount: u64| format!(r#"gpu_memory_{name}{{node="a"}} {}"#, amount << 30);
    assert_has(
        &text,
        &[
            &gib("bytes", 3 * 80),
            &gib("held_bytes", 10 + 80),
            &gib("peak_bytes", 6 + 80),
        ],
    );
    for (state, count) in [
        ("busy", 1),
        ("free", 2),
        ("unhealthy", 1),
        ("draining", 1),
        ("unusable", 1),
    ] {
        assert_has(
            &text,
            &[&format!(
                r#"devices{{node="a",profile="1g.10gb",state="{state}"}} {count}"#
            )],
        );
    }
    assert_has(
        &text,
        &[
            r#"devices{node="a",profile="whole",state="busy"} 1"#,
            r#"unhealthy_devices{node="a"} 2"#,
        ],
    );
    assert_has(
        &text,
        &[r#"nodes{role="serving"} 1"#, r#"nodes{role="measuring"} 0"#],
    );
    for (profile, pods, seconds) in [
        ("3g.40gb", 2, 1800),
        ("unknown", 2, 60),
        ("whole", 1, 120),
        ("7g.80gb", 0, 0),
    ] {
        assert_has(
            &text,
            &[&format!(r#"waiting_pods{{profile="{profile}"}} {pods}"#)],
        );
        assert_has(
            &text,
            &[&format!(
                r#"longest_wait_seconds{{profile="{profile}"}} {seconds}"#
            )],
        );
    }
    assert!(!text.contains("private"), "{text}");
}

#[test]
fn counters_start_at_zero_and_an_oom_counts_against_migfit_only_after_a_shrink() {
    let metrics = Metrics::default();
    let expose = || {
        metrics
            .expose(ScrapeState {
                certificate_expiry: None,
                leader_gauges: None,
            })
            .unwrap()
    };
    let zeroes = [
        "ooms_after_shrink_total 0",
        "cpu_fallbacks_total 0",
        r#"runs_total{outcome="failed"} 0"#,
    ];
    assert_has(&expose(), &zeroes);
    for record in [
        json!({"outcome": "OutOfMemory", "setup": {"isShrunk": true}}),
        json!({"outcome": "OutOfMemory"}),
        json!({"outcome": "Succeeded", "setup": {"isShrunk": true}, "fellBackToCpu": true}),
    ] {
        metrics.count_run(&from_value(record).unwrap());
    }
    let counts = [
        "ooms_after_shrink_total 1",
        "cpu_fallbacks_total 1",
        r#"runs_total{outcome="out_of_memory"} 2"#,
    ];
    assert_has(&expose(), &counts);
}

#[test]
fn each_ended_run_counts_its_wait_and_each_successful_job_its_turnaround() {
    let metrics = Metrics::default();
    let timed = |outcome| json!({"outcome": outcome, "created": "2030-01-01T00:00:00Z", "waitSeconds": 40, "ended": NOW});
    let untimed = json!({"outcome": "Succeeded", "ended": NOW});
    for record in [
        timed("Succeeded"),
        timed("Failed"),
        timed("Steady"),
        untimed,
    ] {
        metrics.count_run(&from_value(record).unwrap());
    }
    let samples = [
        "run_wait_seconds_count 2",
        "run_wait_seconds_sum 80.0",
        "run_turnaround_seconds_count 1",
        "run_turnaround_seconds_sum 3600.0",
    ];
    assert_has(&of_leader(&metrics), &samples);
}

#[tokio::test]
async fn a_call_that_gets_no_outcome_is_an_error_and_one_of_another_path_is_no_admission() {
    let metrics = Metrics::default();
    let webhook = axum::Router::new()
        .route(
            "/kept",
            post(async || axum::Extension(AdmissionOutcome::Kept)),
        )
        .route("/unread", post(async || ()));
    let webhook = metrics.count_admissions(webhook);
    for path in ["/kept", "/kept", "/unread", "/other"] {
        webhook
            .clone()
            .oneshot(Request::post(path).body(Body::empty()).unwrap())
            .await
            .unwrap();
    }
    let (kept, error) = (
        r#"admissions_total{outcome="kept"} 2"#,
        r#"admissions_total{outcome="error"} 1"#,
    );
    assert_has(
        &of_leader(&metrics),
        &[kept, error, "admission_duration_seconds_count 3"],
    );
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(|word| word.starts_with(char::is_alphabetic))
}

/// Each series' name, with the words of its labels and their values.
fn exposed() -> BTreeMap<String, BTreeSet<String>> {
    let mut series = BTreeMap::<_, BTreeSet<_>>::new();
    for line in of_leader(&Metrics::default())
        .lines()
        .filter(|line| !line.starts_with('#'))
    {
        let mut words = words(line).map(String::from);
        series
            .entry(words.next().unwrap())
            .or_default()
            .extend(words);
    }
    series
}

/// The words of a query that are neither PromQL's, nor a metric, nor a label or a value of its metrics.
fn unknown_in(query: &str) -> Vec<&str> {
    const PROMQL: &str = "absent by histogram_quantile increase max min rate sum time";
    let exposed = exposed();
    let labels: BTreeSet<_> = words(query)
        .filter_map(|word| exposed.get(word))
        .flatten()
        .collect();
    let is_known = |word: &&str| {
        exposed.contains_key(*word)
            || labels.contains(&(*word).to_owned())
            || words(PROMQL).any(|it| it == *word)
    };
    words(query).filter(|word| !is_known(word)).collect()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

#[test]
fn the_dashboard_and_the_alerts_name_only_metrics_and_labels_that_exist() {
    assert_eq!(
        unknown_in(r#"sum by (node) (migfit_runs_total{outcome="oom"}) / migfit_run"#),
        ["node", "oom", "migfit_run"]
    );

    let dashboard: Value =
        serde_json::from_str(include_str!("../../../charts/migfit/files/dashboard.json")).unwrap();
    let rules: Value =
        serde_saphyr::from_str(include_str!("../../../charts/migfit/files/alerts.yaml")).unwrap();
    let targets = items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"]));
    let queries: Vec<_> = targets.chain(items(&rules["groups"][0]["rules"])).collect();
    assert!(queries.len() > 20);
    for query in queries {
        let expression = query["expr"].as_str().unwrap();
        assert_eq!(unknown_in(expression), [""; 0], "{expression}");
        // A legend or a message can show only labels that the outermost aggregation keeps.
        let kept = expression
            .split_once(" by (")
            .and_then(|(_, rest)| rest.split_once(')'))
            .unwrap_or_default()
            .0;
        let texts =
            format!("{} {}", query["legendFormat"], query["annotations"]).replace("$labels.", "");
        let shown = texts
            .split("{{")
            .skip(1)
            .map(|rest| rest.trim_start())
            .filter(|rest| !rest.starts_with("$value"));
        for label in shown.filter_map(|rest| words(rest).next()) {
            assert!(words(kept).any(|word| word == label), "{label} in {query}");
        }
    }
}

#[test]
fn the_manual_lists_every_metric_with_its_labels_and_no_other() {
    let (manual, exposed) = (include_str!("../../../docs/metrics.md"), exposed());
    let family = |name: &str| {
        ["_bucket", "_sum", "_count"]
            .iter()
            .fold(name, |name, end| name.trim_end_matches(end))
            .to_owned()
    };
    let named: BTreeSet<_> = words(manual)
        .filter(|word| word.starts_with("migfit_"))
        .map(family)
        .collect();
    assert_eq!(named, exposed.keys().map(|name| family(name)).collect());

    let text = of_leader(&Metrics::default());
    for name in named {
        let row = manual
            .lines()
            .find(|line| line.starts_with(&format!("| `{name}` |")))
            .expect(&name);
        let sample = text.lines().find(|line| line.starts_with(&name)).unwrap();
        let labels = sample
            .split(['{', ','])
            .filter_map(|pair| Some(pair.split_once('=')?.0));
        assert_eq!(
            words(row.split('|').nth(2).unwrap()).collect::<Vec<_>>(),
            labels.collect::<Vec<_>>(),
            "{name}"
        );
    }
}
