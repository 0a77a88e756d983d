//! The probe, and what is learnt of a program's allocator.

use serde_json::{Value, json};

use crate::harness::*;

fn with(mut pod: Value, container: Value) -> Value {
    json_patch::merge(&mut pod["spec"]["containers"][0], &container);
    pod
}

#[test]
#[ignore = "needs root"]
fn the_probe_finds_the_live_peak_inside_a_pool_that_has_doubled() {
    let cluster = SharedCluster::namespace("probe");
    cluster.run("load-python");
    let confined = json!({"runAsUser": 1000, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}});
    for number in 1..=4 {
        let pod = pod(&format!("p{number}"), GPU, "");
        cluster.create([with(
            pod,
            json!({"image": "stand-in-python:1.0", "securityContext": confined}),
        )]);
        cluster.until_recorded(number);
    }
    let runs: Vec<_> = cluster
        .history()
        .iter()
        .map(|run| {
            let profile = text(&run["slice"]).split(['/', '@']).nth(1).unwrap();
            format!(
                "{} {profile} {} {}",
                text(&run["outcome"]),
                run["probed"]["livePeak"],
                run["reserved"]
            )
        })
        .collect();
    let on_the_smallest = r#"Succeeded 1g.10gb "5530Mi" true"#;
    assert_eq!(
        runs,
        [
            "Succeeded 7g.80gb null null",
            r#"Succeeded 2g.20gb "5530Mi" null"#,
            on_the_smallest,
            on_the_smallest
        ]
    );
    assert_eq!(
        cluster.kubectl("logs p3"),
        "running on a GPU of 9728 MiB with Options { preallocate: true, fraction: 0.89 }\ndone\n"
    );
    cluster.until_event(
        "Measured",
        "its pool of 10.0 GiB held 5.4 GiB of live data, and 4.6 GiB was fragmentation",
    );
}

#[test]
#[ignore = "needs root"]
fn a_scripts_fraction_is_allowed_for_and_a_fall_to_the_cpu_is_not_repeated() {
    let cluster = SharedCluster::namespace("script");
    // The shell builds the variable's name, so that the webhook cannot see it in the command.
    let script = json!({"command": ["sh", "-c", "env XLA_CLIENT_MEM_FRAC${none}TION=0.5 train"], "args": null});
    for number in 1..=3 {
        cluster.create([with(
            annotated(pod(&format!("p{number}"), GPU, ""), "framework", "jax"),
            script.clone(),
        )]);
        cluster.until_recorded(number);
    }
    assert!(cluster.kubectl("logs p1").contains("running on the CPU"));
    cluster.until_event("CpuFallback", "pod/p1");
    assert!(
        cluster
            .kubectl("logs p2")
            .contains("running on a GPU of 80896 MiB")
    );
    assert!(
        cluster
            .kubectl("logs p3")
            .contains("GPU of 19968 MiB with Options { preallocate: false, fraction: 0.5 }")
    );
}

#[test]
#[ignore = "needs root"]
fn alphafold3_is_counted_kept_off_old_cards_and_given_a_cache() {
    let cluster = Cluster::start("fold", "a100-80gb:mig v100-32gb", "");
    cluster.kubectl("label nodes --all migfit.io/mig=keep");
    cluster.until("the cards are offered", (1, 1), || {
        (cluster.count("node-1", FULL), cluster.count("node-2", GPU))
    });
    cluster.kubectl("create configmap input --from-file=in.json=examples/alphafold3-input.json");
    cluster.add_jax_cache();
    let fold = |name, flag| {
        let script = "echo $NVIDIA_VISIBLE_DEVICES >${JAX_COMPILATION_CACHE_DIR:-/dev}/null; echo sees $NVIDIA_VISIBLE_DEVICES";
        let container = json!({
            "command": ["sh", "-c", script], "args": ["run_alphafold.py", flag, "--json_path=/in/in.json"],
            "volumeMounts": [{"name": "in", "mountPath": "/in"}],
        });
        merged(
            with(pod(name, GPU, ""), container),
            json!({"spec": {"volumes": [{"name": "in", "configMap": {"name": "input"}}]}}),
        )
    };
    let on_the_v100 = merged(
        fold("old", "--norun_data_pipeline"),
        json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": "node-2"}}}),
    );
    cluster.until("the cache is mounted", true, || {
        cluster
            .dry_run(&on_the_v100)
            .to_string()
            .contains("jax-cache-default")
    });
    let admitted = cluster.dry_run(&on_the_v100);
    let warnings = cluster.warnings(&on_the_v100);
    assert!(
        admitted
            .to_string()
            .contains("custom-kernel-fusion-rewriter")
            && warnings.contains("=xla"),
        "{warnings}"
    );

    cluster.create([
        job(fold("infer", "--norun_data_pipeline"), json!({})),
        fold("search", "--norun_inference"),
    ]);
    cluster.until_pods("Succeeded", 2);
    assert_eq!(cluster.kubectl("logs search"), "sees void\n");
    // A copy of it asks for no GPU, and must reach the webhook all the same.
    let mut copy = cluster.dry_run(&fold("copy", "--norun_inference"));
    copy["metadata"] = json!({"name": "copy", "annotations": copy["metadata"]["annotations"]});
    let copy = copy
        .to_string()
        .replace("--norun_inference", "--norun_data_pipeline");
    let copy = cluster.dry_run(&serde_json::from_str(&copy).unwrap());
    assert!(resource_of(&copy).starts_with("nvidia.com/"), "{copy}");
    let inferred = cluster.pods_labelled("job-name=infer").remove(0);
    assert!(
        inferred["spec"]["containers"][0]["resources"]["limits"][SMALL].is_string(),
        "{inferred}"
    );
    assert!(
        cluster
            .run("on node-1 cat /var/lib/cache/jax-cache-default/null")
            .starts_with("MIG-")
    );

    let campaign = format!(
        "on control {} fold examples --template examples/alphafold3-template.yaml",
        env!("CARGO_BIN_EXE_migfit")
    );
    let created = cluster
        .run_with(
            "kubectl create --dry-run=server -f -",
            &cluster.run(&campaign),
        )
        .stdout;
    assert!(
        created.contains("screen-search") && created.contains("screen-inference-256"),
        "{created}"
    );
}
