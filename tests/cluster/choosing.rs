//! The default policy, which chooses by speed and load, on an A100 beside an L40S.

use serde_json::{Value, json};

use crate::harness::*;

/// It fits the smallest slice.
fn small(name: &str) -> Value {
    let pod = annotated(pod(name, GPU, ""), "memory", "7Gi");
    annotated(pod, "workload", "small")
}

fn decision(pod: &Value) -> &str {
    text(&pod["metadata"]["annotations"]["migfit.io/decision"])
}

#[test]
#[ignore = "needs root"]
fn jobs_get_full_cards_of_any_model_until_pods_wait() {
    let cluster = Cluster::start(
        "choosing",
        "a100-80gb:mig l40s",
        "--set defaultPolicy=balanced",
    );
    cluster.kubectl("label node node-1 node-2 migfit.io/mig=keep");
    cluster.until("both cards are offered", (1, 1), || {
        (cluster.count("node-1", FULL), cluster.count("node-2", GPU))
    });
    cluster.until("both cards count as free", true, || {
        decision(&cluster.dry_run(&small("alone"))).contains("2 of 2 cards are free")
    });

    what_narrows_the_choice(&cluster);
    the_free_cards_go_first(&cluster);
    a_queue_shares_the_a100(&cluster);
}

fn what_narrows_the_choice(cluster: &Cluster) {
    let gives = |what, pod: &Value, expected: &str| {
        cluster.until(what, expected, || {
            resource_of(&cluster.dry_run(pod)).to_owned()
        });
    };
    let server = merged(
        small("server"),
        json!({"spec": {"restartPolicy": "Always"}}),
    );
    gives("a server takes the least", &server, SMALL);

    let storage = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": ""});
    let on_node_2 =
        json!({"key": "kubernetes.io/hostname", "operator": "In", "values": ["node-2"]});
    let volume = json!({
        "capacity": {"storage": "1Gi"},
        "local": {"path": "/var/lib"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node_2]}]}},
    });
    let claim = json!({"resources": {"requests": {"storage": "1Gi"}}});
    cluster.create([
        json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "data"}, "spec": merged(storage.clone(), volume)}),
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": merged(storage, claim)}),
    ]);
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
    let mounting = merged(small("mounting"), json!({"spec": {"volumes": volumes}}));
    gives("a bound volume holds it to the L40S", &mounting, GPU);

    cluster.kubectl(&format!(
        "create quota gpus --hard=requests.{FULL}=0,requests.{SMALL}=7"
    ));
    cluster.kubectl("wait --for=jsonpath={.status.used} quota/gpus --timeout=100s");
    cluster.until("the quota has room only for slices", true, || {
        let pod = small("limited").to_string();
        let output = cluster.try_run(
            &[
                "kubectl",
                "create",
                "--dry-run=server",
                "-o",
                "json",
                "-f",
                "-",
            ],
            &pod,
        );
        output.stdout.contains("quota has room for") && output.stdout.contains(SMALL)
    });
    cluster.kubectl("delete quota gpus");

    cluster.kubectl("annotate namespace default migfit.io/policy=smallest");
    gives("the namespace chooses", &small("p"), SMALL);
    cluster.kubectl("annotate --overwrite namespace default migfit.io/policy=fastest");
    gives("a bad name leaves the default", &small("p"), FULL);
    assert!(
        cluster
            .warnings(&small("p"))
            .contains("not balanced or smallest")
    );
    cluster.kubectl("annotate namespace default migfit.io/policy-");
}

fn the_free_cards_go_first(cluster: &Cluster) {
    cluster.run("gpu node-1 hold");
    cluster.run("gpu node-2 hold");
    cluster.create([small("first")]);
    cluster.until_pods("Running", 1);
    let explain = format!("on control {} explain -f -", env!("CARGO_BIN_EXE_migfit"));
    let explained = cluster
        .run_with(&explain, &small("second").to_string())
        .stdout;
    cluster.create([small("second")]);
    cluster.until_pods("Running", 2);

    let [first, second] = ["first", "second"].map(|name| cluster.get(Kind::Pod, name));
    assert_eq!([resource_of(&first), resource_of(&second)], [FULL, GPU]);
    assert_eq!(second["spec"]["nodeName"], "node-2");
    assert!(explained.contains(decision(&second)), "{explained}");
}

fn a_queue_shares_the_a100(cluster: &Cluster) {
    let spec = json!({"completions": 24, "parallelism": 24, "backoffLimit": 0});
    let on_the_a100 = json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": "node-1"}}});
    cluster.create([job(merged(small("sweep"), on_the_a100), spec)]);
    cluster.until(
        "most of the burst asks for the smallest slice",
        true,
        || {
            let waiting = cluster.pods_in_phase("Pending");
            waiting
                .iter()
                .filter(|pod| resource_of(pod) == SMALL)
                .count()
                >= 14
        },
    );
    cluster.run("gpu node-1 release");
    cluster.run("gpu node-2 release");
    cluster.until_pods("Succeeded", 26);
    cluster.until_recorded(26);

    let speed = cluster.get(Kind::GpuWorkload, "small")["status"]["speed"].take();
    let timed = speed
        .as_array()
        .unwrap()
        .iter()
        .filter(|device| device["timedRuns"] != 0);
    let timed: Vec<_> = timed.map(|device| text(&device["device"])).collect();
    for device in ["1g.10gb", "7g.80gb", "whole 45.0 GiB"] {
        assert!(timed.contains(&device), "{speed}");
    }
}
