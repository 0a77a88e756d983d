//! Runs are recorded once, as what they were, and the next pod learns from them.

use serde_json::{Value, json};

use crate::harness::*;

fn run_of(cluster: &Cluster, pod: &str) -> Value {
    let runs: Vec<_> = cluster
        .history()
        .into_iter()
        .filter(|run| text(&run["pod"]).starts_with(pod))
        .collect();
    assert_eq!(runs.len(), 1, "{runs:?}");
    runs[0].clone()
}

#[test]
#[ignore = "needs root"]
fn a_run_is_recorded_once_though_its_pod_is_gone_and_the_controller_was_down() {
    let cluster = Cluster::with_one_a100("once", "");
    cluster.run("gpu node-1 hold");
    let polite = "--exit-code-on-sigterm=0";
    cluster.create([job(
        pod("brief", SMALL, ""),
        json!({"ttlSecondsAfterFinished": 0}),
    )]);
    cluster.create([
        pod("stays", SMALL, ""),
        pod("stopped", SMALL, polite),
        pod("forced", SMALL, polite),
    ]);
    cluster.until_pods("Running", 4);

    cluster.scale_controller(0);
    cluster.kubectl("delete pod stopped");
    cluster.kubectl("delete pod forced --force");
    cluster.run("gpu node-1 release");
    cluster.until("only one pod is left", 1, || cluster.list(Kind::Pod).len());
    cluster.until("all runs are reported", Some(4), || {
        cluster.gpu_node("node-1")["finishedRuns"]
            .as_array()
            .map(Vec::len)
    });
    let reported = cluster.gpu_node("node-1")["finishedRuns"].clone();
    // The new agent can know of them only from its disk.
    cluster.kubectl("delete gpunode node-1");
    cluster.restart_agents();
    cluster.scale_controller(2);
    cluster.until_recorded(4);
    for (pod, outcome) in [
        ("brief", "Succeeded"),
        ("stays", "Succeeded"),
        ("stopped", "CutShort"),
        ("forced", "CutShort"),
    ] {
        let run = run_of(&cluster, pod);
        assert_eq!(
            (
                text(&run["outcome"]),
                text(&run["peak"]),
                &run["partlyWatched"]
            ),
            (outcome, "6340Mi", &Value::Null),
            "{pod}"
        );
    }

    // As if a leader had died between recording the runs and acknowledging them.
    cluster.run("install --set agent.nodeSelector.absent=label,defaultPolicy=smallest");
    cluster.until("the agents are gone", 0, || cluster.own_pods("agent").len());
    let patch = json!({"status": {"finishedRuns": reported}}).to_string();
    cluster.run_with(
        "kubectl patch gpunode node-1 --subresource=status --type=merge --patch-file=/dev/stdin",
        &patch,
    );
    cluster.until("they are acknowledged", Some(4), || {
        cluster.get(Kind::GpuNode, "node-1")["spec"]["recordedRuns"]
            .as_array()
            .map(Vec::len)
    });
    cluster.run("install --set defaultPolicy=smallest");
    cluster.until_recorded(4);
}

#[test]
#[ignore = "needs root"]
fn the_next_pod_learns_the_images_fraction_name_and_recovers_from_too_small_a_slice() {
    let cluster = SharedCluster::namespace("learn");
    let baked = |name, args| {
        let mut pod = annotated(pod(name, GPU, args), "workload", "fold");
        pod["spec"]["containers"][0]["image"] = "stand-in-baked:1.0".into();
        pod
    };
    cluster.create([baked("first", "")]);
    cluster.until_recorded(1);
    cluster.create([baked("second", "")]);
    cluster.until_recorded(2);
    let logs = cluster.kubectl("logs second");
    assert!(
        logs.contains("GPU of 9728 MiB with Options { preallocate: false, fraction: 0.89 }"),
        "{logs}"
    );

    let explain = format!("on control {} explain -f -", env!("CARGO_BIN_EXE_migfit"));
    let report = cluster
        .run_with(&explain, &baked("third", "").to_string())
        .stdout;
    let admitted = cluster.dry_run(&baked("third", ""));
    assert!(
        report.contains(text(
            &admitted["metadata"]["annotations"]["migfit.io/decision"]
        )),
        "{report}"
    );
    assert!(report.contains("2 earlier runs"), "{report}");

    cluster.create([job(
        baked("larger", "--activations-mib=12000"),
        json!({"backoffLimit": 2}),
    )]);
    cluster.until_recorded(4);
    let tries: Vec<_> = cluster.history()[2..]
        .iter()
        .map(|run| format!("{} {}", text(&run["outcome"]), text(&run["capacity"])))
        .collect();
    assert_eq!(tries, ["OutOfMemory 9728Mi", "Succeeded 40192Mi"]);
    cluster.until_event("OutOfGpuMemory", "job/larger");
    assert_eq!(
        resource_of(&cluster.dry_run(&baked("last", ""))),
        "nvidia.com/mig-3g.40gb"
    );
}

#[test]
#[ignore = "needs root"]
fn a_reservation_or_a_gap_in_sampling_shrinks_nothing() {
    let cluster = SharedCluster::namespace("weak");
    let observed = json!({"metadata": {"labels": {"migfit.io/mode": "observe"}}});
    cluster.create([merged(pod("observed", FULL, "--seconds=1"), observed)]);
    cluster.until_recorded(1);
    let run = run_of(&cluster, "observed");
    assert_eq!(
        (&run["reserved"], text(&run["peak"])),
        (&json!(true), "61120Mi")
    );

    cluster.run("gpu node-1 hold");
    cluster.create([pod("blind", GPU, "")]);
    cluster.until("it is measured", "6592Mi", || {
        cluster.get(Kind::Pod, "blind")["metadata"]["annotations"]["migfit.io/peak"].clone()
    });
    cluster.run("gpu node-1 fault nvmlDeviceGetMemoryInfo_v2 --code 999 --times 50");
    cluster.until("the fault is over", 0, || {
        cluster.driver("node-1")["faults"]["nvmlDeviceGetMemoryInfo_v2"]["times"].clone()
    });
    cluster.run("gpu node-1 release");
    cluster.until_recorded(2);
    assert_eq!(run_of(&cluster, "blind")["partlyWatched"], true);
    for args in ["--seconds=1", ""] {
        assert_eq!(resource_of(&cluster.dry_run(&pod("next", GPU, args))), FULL);
    }
}

#[test]
#[ignore = "needs root"]
fn an_oom_before_an_exit_code_of_zero_is_no_success() {
    let cluster = SharedCluster::namespace("swallow");
    let named = |name, args: &str| annotated(pod(name, GPU, args), "workload", "predict");
    cluster.create([named("small", "")]);
    cluster.until_recorded(1);
    cluster.create([named("large", "--activations-mib=12000 --on-oom=carry-on")]);
    cluster.until_recorded(2);
    cluster.until_pods("Succeeded", 2);
    let run = run_of(&cluster, "large");
    assert_eq!(
        json!([
            run["outcome"],
            run["carriedOn"],
            run["capacity"],
            run["failedAllocation"]
        ]),
        json!(["OutOfMemory", true, "9728Mi", "12000Mi"])
    );
    cluster.until_event("OutOfGpuMemory", "large carried on");
    assert_eq!(resource_of(&cluster.dry_run(&named("next", ""))), FULL);
}
