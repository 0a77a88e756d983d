//! `kubectl migfit`, as an administrator and as a user who may only view one namespace.

use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use crate::harness::*;

/// The real kubectl, with the binary on its PATH as a plugin.
fn kubectl(cluster: &Cluster, args: &str) -> Output {
    let script = format!(
        "PATH={}:$PATH exec kubectl {args}",
        cluster.state().join("plugins").display()
    );
    cluster.try_run(&["on", "control", "sh", "-c", &script], "")
}

fn migfit(cluster: &Cluster, args: &str) -> String {
    let output = kubectl(cluster, &format!("migfit {args}"));
    assert!(output.succeeded, "kubectl migfit {args}: {}", output.stderr);
    output.stdout
}

fn document(cluster: &Cluster, args: &str) -> Value {
    serde_json::from_str(&migfit(cluster, &format!("{args} -o json"))).unwrap()
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in parts {
        assert!(words.contains(part), "{part:?} is not in\n{text}");
    }
}

#[test]
#[ignore = "needs root"]
fn status_and_report_show_an_administrator_all_and_a_viewer_her_own() {
    let cluster = Cluster::start("viewing", "a100-80gb:mig,a100-80gb", "");
    std::fs::create_dir(cluster.state().join("plugins")).unwrap();
    for name in ["kubectl-migfit", "kubectl_complete-migfit"] {
        symlink(
            env!("CARGO_BIN_EXE_migfit"),
            cluster.state().join("plugins").join(name),
        )
        .unwrap();
    }
    assert_says(
        &migfit(&cluster, "status --help"),
        &["Usage: kubectl migfit status"],
    );
    assert_says(
        &kubectl(&cluster, "__complete migfit report -o h").stdout,
        &["html :4"],
    );
    assert_says(
        &migfit(&cluster, "report"),
        &["No run is recorded in namespace default"],
    );

    cluster.kubectl("label node node-1 migfit.io/mig=keep");
    cluster.kubectl("create namespace trial");
    cluster.kubectl("label namespace trial migfit.io/mode=observe");
    cluster.kubectl(
        "-n trial create rolebinding viewer --clusterrole=view --serviceaccount=trial:default",
    );
    cluster.until("the cards are offered", (1, 1), || {
        (cluster.count("node-1", FULL), cluster.count("node-1", GPU))
    });
    cluster.run("gpu node-1 hold");
    let named = |name, resource| annotated(pod(name, resource, "--seconds=1"), "workload", "fit");
    let on_trial = |name| {
        merged(
            named(name, GPU),
            json!({"metadata": {"namespace": "trial"}}),
        )
    };
    // Far slower than the run on a full card. Were it only a little, the report would advise a slice that was never timed.
    let small = annotated(pod("small", GPU, "--seconds=25"), "workload", "fit");
    cluster.create([annotated(small, "memory", "8Gi"), on_trial("first")]);
    cluster.until_pods("Running", 1);
    let gated = merged(
        pod("gated", SMALL, ""),
        json!({"spec": {"schedulingGates": [{"name": "example.org/queue"}]}}),
    );
    cluster.create([
        named("large", FULL),
        on_trial("second"),
        gated,
        pod("never", "nvidia.com/mig-9g.90gb", ""),
    ]);
    cluster.until("the peaks are in", true, || {
        let status = migfit(&cluster, "status");
        status.contains("6.2 GiB of 9.5 GiB") && status.contains(" GiB of 80.0 GiB")
    });
    assert_says(
        &migfit(&cluster, "status node-1"),
        &[
            "node-1 (serving)",
            "│1g.10gb │",
            "6.2 GiB of 9.5 GiB default/small",
            "of 80.0 GiB trial/first",
            "Waiting: 4 pods",
            "Gated: Held by the scheduling gate example.org/queue",
            "NoSuchGpu: No node that this pod may use can supply 1 x nvidia.com/mig-9g.90gb",
        ],
    );
    cluster.until("running pods are reported", true, || {
        let report = migfit(&cluster, "report -A");
        report.contains("(2 still running)") && report.contains("6.2 GiB (65%)")
    });
    let waiting = document(&cluster, "-n default status")["waiting"].take();
    let large = waiting
        .as_array()
        .unwrap()
        .iter()
        .find(|pod| pod["pod"] == "large")
        .unwrap();
    assert_eq!(
        (text(&large["reason"]), waiting.as_array().unwrap().len()),
        ("Busy", 3)
    );
    assert_says(
        &kubectl(&cluster, "migfit status node-9").stderr,
        &["there is no GpuNode \"node-9\""],
    );

    let token = cluster.kubectl("-n trial create token default");
    cluster.kubectl(&format!("config set-credentials viewer --token={token}"));
    cluster.kubectl("config set-context viewer --cluster=test --user=viewer --namespace=trial");
    assert_says(
        &migfit(&cluster, "--context viewer status"),
        &[
            "you may not list nodes",
            "in namespace trial: 1 pod trial/second",
            "Insufficient nvidia.com/gpu",
        ],
    );

    cluster.run("gpu node-1 release");
    let ended = |args| {
        let total = document(&cluster, args)["total"].take();
        (total["runs"].as_u64(), total["running_runs"].as_u64())
    };
    cluster.until("four runs have ended", (Some(4), Some(0)), || {
        ended("report -A")
    });
    let report = document(&cluster, "report -A");
    let [enforced, observed] = [0, 1].map(|index| &report["namespaces"][index]["workloads"][0]);
    assert_eq!(
        (text(&enforced["slowdown"]), text(&enforced["fits"])),
        ("measured", "1g.10gb"),
        "{enforced}"
    );
    assert_eq!(
        (&observed["reserved_runs"], &observed["used_mib"]),
        (&json!(2), &Value::Null),
        "{observed}"
    );

    cluster.kubectl("label --overwrite namespace trial migfit.io/mode=measure");
    cluster.until("the webhook has seen the label", true, || {
        cluster
            .dry_run_in("trial", &on_trial("third"))
            .to_string()
            .contains("PREALLOCATE")
    });
    cluster.create([on_trial("third")]);
    cluster.until(
        "the viewer sees the measured run",
        (Some(3), Some(0)),
        || ended("report --context viewer"),
    );
    let own = document(&cluster, "report --context viewer");
    assert_eq!(
        (&own["cards_from_cluster"], &own["total"]["used_mib"]),
        (&json!(false), &json!(6586))
    );
    assert!(
        own["total"]["to_save_hours_unslowed"].as_f64() > Some(0.0),
        "{own}"
    );
    assert_eq!(own["total"], document(&cluster, "report -n trial")["total"]);
    assert_says(
        &migfit(&cluster, "report --context viewer"),
        &[
            "fit Pod/third +2 3 80.0 GiB 6.4 GiB (8%) 1g.10gb",
            "Put namespace trial in enforce mode",
        ],
    );
    assert_says(
        &cluster.kubectl("-n trial get gpuworkloads"),
        &["nvidia.com/mig-1g.10gb"],
    );
    assert_says(
        &migfit(&cluster, "report --context viewer -o csv"),
        &["trial,fit,jax,1g.10gb,3,3,"],
    );
    assert_says(
        &migfit(&cluster, "report --context viewer -o html"),
        &["<title>third: peak, 6.4 GiB on gpu1"],
    );
    let refused = kubectl(&cluster, "migfit report --context viewer -A");
    assert!(
        !refused.succeeded && refused.stderr.contains("cannot list gpuworkloads"),
        "{}",
        refused.stderr
    );
}
