//! Related work, and the full card that catches a wrong guess.

use serde_json::{Value, json};

use crate::harness::*;

/// It has no annotation, and the ordinary retries.
fn member(number: u32, args: &str) -> Value {
    let mut pod = pod(&format!("sweep-{number}"), GPU, args);
    pod["spec"]["containers"][0]["env"] = json!([
        {"name": "LEARNING_RATE", "value": format!("0.00{number}")},
        {"name": "SEED", "value": number.to_string()},
    ]);
    job(pod, json!({}))
}

#[test]
#[ignore = "needs root"]
fn a_sweep_shrinks_and_a_failure_with_no_text_gets_a_full_card() {
    let cluster = SharedCluster::namespace("sweep");
    cluster.create((1..=3).map(|number| member(number, "")));
    cluster.until("the first three have their pods", 3, || {
        cluster.list(Kind::Pod).len()
    });
    // The fourth starts the moment that the third ends, and runs while the others are replaced.
    cluster.create((4..=12).map(|number| member(number, "--seconds 10")));
    cluster.until_pods("Succeeded", 12);
    cluster.until_recorded(12);
    let pods = cluster.pods_in_phase("Succeeded");
    let on_slices = pods.iter().filter(|pod| resource_of(pod) == SMALL).count();
    assert!(on_slices >= 8, "{on_slices} of 12 ran on slices");

    let report = format!(
        "on control {} report -n sweep -o json",
        env!("CARGO_BIN_EXE_migfit")
    );
    let report: Value = serde_json::from_str(&cluster.run(&report)).unwrap();
    assert_eq!(
        report["namespaces"][0]["workloads"]
            .as_array()
            .unwrap()
            .len(),
        1,
        "{report}"
    );

    cluster.create([member(13, "--activations-mib 20000 --on-oom fail-silently")]);
    cluster.until("its retry succeeds", 13, || cluster.count_pods("Succeeded"));
    let mut tries = cluster.pods_labelled("job-name=sweep-13");
    tries.sort_by_key(|pod| text(&pod["metadata"]["creationTimestamp"]).to_owned());
    let tries: Vec<_> = tries
        .iter()
        .map(|pod| (resource_of(pod), text(&pod["status"]["phase"])))
        .collect();
    assert_eq!(tries, [(SMALL, "Failed"), (FULL, "Succeeded")]);
}
