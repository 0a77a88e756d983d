//! `migfit report` against an API server, and its trace in the commands that read one.

#[expect(dead_code, reason = "nothing is written here")]
#[path = "support/api_server.rs"]
mod api_server;
mod support;

use std::process::Command;

use serde_json::{Value, json};

use self::api_server::ApiServer;

/// A workload whose first run measured it, and whose second had a slice and took twice as long.
fn cluster() -> ApiServer {
    let history = json!([
        {
            "id": "1", "outcome": "Succeeded", "peak": "6Gi", "size": 1.024, "seconds": 600,
            "slice": "gpu0/7g.80gb@0", "capacity": "80896Mi", "smCount": 98,
            "created": "2020-01-01T00:00:00Z", "ended": "2020-01-01T00:10:00Z",
        },
        {
            "id": "2", "outcome": "Succeeded", "peak": "6Gi", "size": 1.024, "seconds": 1200,
            "slice": "gpu0/1g.10gb@6", "capacity": "9728Mi", "smCount": 14,
            "created": "2020-01-02T00:00:00Z", "ended": "2020-01-02T00:20:00Z",
        },
    ]);
    ApiServer::with(vec![json!({
        "apiVersion": "migfit.io/v1alpha1", "kind": "GpuWorkload",
        "metadata": {"namespace": "lab", "name": "total"},
        "spec": {}, "status": {"totalRuns": 2, "history": history},
    })])
}

fn migfit(cluster: &ApiServer, args: &str, input: &str) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, input).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_migfit"));
    command
        .args(args.split(' '))
        .env("KUBECONFIG", cluster.kubeconfig())
        .stdin(file.reopen().unwrap());
    support::outcome(command.output().unwrap())
}

fn document(cluster: &ApiServer, args: &str, input: &str) -> Value {
    let text = migfit(cluster, &format!("{args} -o json"), input).unwrap();
    serde_json::from_str(&text).unwrap()
}

#[test]
fn replay_and_simulate_read_the_trace_unchanged() {
    let cluster = cluster();
    let trace = migfit(&cluster, "report -o trace", "").unwrap();
    let replayed = document(&cluster, "replay - --gpu a100-80gb", &trace);
    assert_eq!(
        replayed["runs"][1],
        json!({"workload": "lab/total", "size": 1.024, "peak_mib": 6144, "tried": ["1g.10gb"]})
    );
    let simulated = document(&cluster, "simulate - --gpu a100-80gb --nodes 1", &trace);
    assert_eq!(simulated["runs"], 2);
}

#[test]
fn the_reports_csv_is_refused_as_a_trace_with_the_way_to_get_one() {
    let cluster = cluster();
    let csv = migfit(&cluster, "report -o csv", "").unwrap();
    for command in ["replay -", "simulate - --nodes 1"] {
        let error = migfit(&cluster, &format!("{command} --gpu a100-80gb"), &csv).unwrap_err();
        assert!(error.contains("`migfit report -o trace`"), "{error}");
    }
}

#[test]
fn a_period_narrows_the_report_and_the_trace() {
    let cluster = cluster();
    let report = document(&cluster, "report --until 2020-01-01", "");
    assert_eq!(report["total"]["runs"], 1);
    assert_eq!(report["until"], "2020-01-02T00:00:00Z");
    let trace = migfit(&cluster, "report -o trace --since 2020-01-02", "").unwrap();
    assert_eq!(trace.lines().count(), 2, "{trace}");
    assert_eq!(
        document(&cluster, "report --since -7d", "")["total"]["runs"],
        0
    );
    let error = migfit(&cluster, "report --since 7", "").unwrap_err();
    assert!(
        error.starts_with("migfit: --since \"7\": expected"),
        "{error}"
    );
}
