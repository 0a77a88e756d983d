//! `migfit explain`, run as users run it.

#[expect(dead_code, reason = "nothing is written here")]
#[path = "support/api_server.rs"]
mod api_server;
mod support;

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

const JOB: &str = include_str!("../examples/jax-job.yaml");
const MEASURED: &str = "--gpu a100-80gb --peak 6Gi";

/// Standard output on success, or else standard error.
fn explain(input: impl AsRef<[u8]>, args: &str) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_migfit"));
    command
        .args(["explain", "-f", "-"])
        .args(args.split_whitespace());
    command
        .env("KUBECONFIG", "/nonexistent")
        .env_remove("KUBERNETES_SERVICE_HOST");
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    // It does not read its input when it refuses its arguments.
    let _ = child.stdin.take().unwrap().write_all(input.as_ref());
    let output = child.wait_with_output().unwrap();
    support::outcome(output)
}

fn mutated(input: impl AsRef<[u8]>, args: &str) -> Value {
    serde_json::from_str(&explain(input, &format!("{args} -o json")).unwrap()).unwrap()
}

fn template() -> Value {
    json!({
        "metadata": {"annotations": {"migfit.io/workload": "w"}},
        "spec": {"containers": [{"name": "main", "image": "jax:1", "resources": {"limits": {"nvidia.com/gpu": 1}}}]},
    })
}

#[test]
fn shows_the_decision() {
    let expected = r#"Job fit-
  Mode: enforce
  Container train
    Request:   nvidia.com/gpu -> nvidia.com/mig-1g.10gb
    Decision:  Chose nvidia.com/mig-1g.10gb (9.5 GiB) for a need of 7.0 GiB: 1 earlier run peaked at 6.0 GiB.
    Workload:  stand-in-11bf8e01c4
    Framework: not yet known
    Sets:      XLA_PYTHON_CLIENT_PREALLOCATE="false"
    Sets:      TF_FORCE_GPU_ALLOW_GROWTH="true"
    Sets:      CUDA_VISIBLE_DEVICES="0"
"#;
    assert_eq!(explain(JOB, MEASURED).unwrap(), expected);
    assert!(
        explain(JOB, "--gpu h200-141gb")
            .unwrap()
            .contains("-> nvidia.com/mig-7g.141gb")
    );
    assert!(
        explain(JOB, "--gpu t4 --peak 6Gi")
            .unwrap()
            .contains("nvidia.com/gpu (unchanged)")
    );
}

#[test]
fn a_load_chooses_between_a_full_card_and_the_least_slice() {
    let at = |more: &str| explain(JOB, &format!("{MEASURED} {more}"));
    let idle = "Chose a full card, nvidia.com/mig-7g.80gb: 6 of 8 cards are free; it fits 1g.10gb when pods wait";
    assert!(at("--load 0.25").unwrap().contains(idle));
    assert_eq!(at("--load 25%"), at("--load .25"));
    for (more, profile) in [
        ("--load 0", "7g.80gb"),
        ("--load 0.9", "3g.40gb"),
        ("--load 3", "1g.10gb"),
        ("--load 1000", "1g.10gb"),
        ("--load 0 --policy Smallest", "1g.10gb"),
    ] {
        let text = at(more).unwrap();
        assert!(
            text.contains(&format!("-> nvidia.com/mig-{profile}")),
            "{more}: {text}"
        );
    }
    for bad in ["-1", "NaN", "inf", "1e9", "high", "%"] {
        let error = at(&format!("--load {bad}")).unwrap_err();
        assert!(error.contains("a load is a share of the cards"), "{error}");
    }
    assert!(
        at("--policy fastest")
            .unwrap_err()
            .contains("balanced or smallest")
    );
}

#[test]
fn a_moving_tag_takes_three_agreeing_runs_and_a_retry() {
    let job = |retries: u32| {
        let container = json!({"name": "main", "image": "jax:latest", "resources": {"limits": {"nvidia.com/gpu": 1}}});
        let template = json!({"spec": {"restartPolicy": "Never", "containers": [container]}});
        json!({"apiVersion": "batch/v1", "kind": "Job", "spec": {"backoffLimit": retries, "template": template}}).to_string()
    };
    for (retries, runs, profile) in [(6, 2, "7g.80gb"), (6, 3, "1g.10gb"), (0, 9, "7g.80gb")] {
        let text = explain(job(retries), &format!("{MEASURED} --runs {runs}")).unwrap();
        assert!(
            text.contains(&format!("-> nvidia.com/mig-{profile}")),
            "{text}"
        );
    }
    for args in ["--gpu t4 --runs 3", "--gpu t4 --peak 1Gi --runs 0"] {
        assert!(explain(job(6), args).unwrap_err().contains("--runs"));
    }
}

#[test]
fn mutates_the_pod_in_every_built_in_kind() {
    let in_spec = json!({"spec": {"template": template()}});
    let workloads = ["Deployment", "StatefulSet", "DaemonSet", "ReplicaSet"]
        .map(|kind| ("apps/v1", kind, in_spec.clone(), "/spec/template"));
    for (version, kind, mut object, pointer) in workloads.into_iter().chain([
        ("v1", "Pod", template(), ""),
        (
            "v1",
            "PodTemplate",
            json!({"template": template()}),
            "/template",
        ),
        (
            "v1",
            "ReplicationController",
            in_spec.clone(),
            "/spec/template",
        ),
        ("batch/v1", "Job", in_spec.clone(), "/spec/template"),
        (
            "batch/v1",
            "CronJob",
            json!({"spec": {"jobTemplate": in_spec}}),
            "/spec/jobTemplate/spec/template",
        ),
    ]) {
        (object["apiVersion"], object["kind"]) = (version.into(), kind.into());
        let output = mutated(object.to_string(), MEASURED);
        let resources = &output.pointer(pointer).unwrap()["spec"]["containers"][0]["resources"];
        assert_eq!(
            *resources,
            json!({"limits": {"nvidia.com/mig-1g.10gb": 1}}),
            "{kind}"
        );
    }
}

#[test]
fn its_yaml_reads_back_as_the_same_object() {
    let mut pod = template();
    pod["kind"] = "Pod".into();
    pod["spec"]["containers"][0]["args"] = json!([
        "no",
        "on",
        "y",
        "null",
        "0644",
        "1e3",
        "1_000",
        "0x1f",
        "a: b",
        " x\n\n",
        "~",
        "",
        "2030-01-01"
    ]);
    let yaml = explain(pod.to_string(), &format!("{MEASURED} -o yaml")).unwrap();
    assert_eq!(mutated(yaml, MEASURED), mutated(pod.to_string(), MEASURED));
}

#[test]
fn manifests_read_the_same_however_they_were_saved() {
    let expected = mutated(JOB, MEASURED);
    let utf16 = [0xff, 0xfe]
        .into_iter()
        .chain(JOB.encode_utf16().flat_map(u16::to_le_bytes));
    let list = json!({"kind": "List", "items": [expected]}).to_string();
    for input in [
        JOB.replace('\n', "\r\n").into(),
        format!("\u{feff}{JOB}").into(),
        format!("---\n{JOB}---\n").into(),
        list.into(),
        utf16.collect::<Vec<u8>>(),
    ] {
        assert_eq!(
            mutated(&input, MEASURED),
            expected,
            "{}",
            String::from_utf8_lossy(&input)
        );
    }
}

#[test]
fn other_objects_pass_through_and_octal_modes_keep_their_value() {
    let output = mutated(format!("kind: Thing\nmode: 0644\n---\n{JOB}"), MEASURED);
    assert_eq!(output["items"][0], json!({"kind": "Thing", "mode": 420}));
    assert_eq!(output["items"][1], mutated(JOB, MEASURED));
}

#[test]
fn an_indexed_jobs_input_is_hidden_and_its_selectors_are_assumed_to_match() {
    let job = JOB.replace(
        "spec:\n  template:\n    spec:",
        "spec:\n  completionMode: Indexed\n  template:\n    spec:\n      nodeSelector: {pool: a}",
    );
    let output = mutated(job, MEASURED).to_string();
    assert!(
        output.contains("mig-7g.80gb")
            && output.contains("its input is hidden")
            && !output.contains("completion-index"),
        "{output}"
    );
}

#[test]
fn bad_input_fails_and_names_the_cause() {
    for (input, args, expected) in [
        (JOB, "--gpu a100", "the known cards are a30, a100-40gb"),
        (JOB, "--gpu a30 --peak 6", "such as 8Gi"),
        (JOB, "", "no usable kubeconfig (--gpu KEY needs no cluster)"),
        ("", MEASURED, "there is no Pod, Job"),
        ("kind: job", MEASURED, "or PodTemplate in it, only job"),
        (
            &JOB.replace("gpu: 1", "gpu: 0.5"),
            MEASURED,
            "which is no whole number",
        ),
        ("just words", MEASURED, "has no kind"),
        ("kind: Pod\n spec: [", MEASURED, "line 2"),
        (
            "kind: Job\nspec: {}",
            MEASURED,
            "it has no spec.template.spec.containers",
        ),
        (
            "kind: Pod\nspec: {containers: [{env: [{value: 1}]}]}",
            MEASURED,
            "spec.containers[0].env[0].value has the wrong type",
        ),
    ] {
        let error = explain(input, args).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn the_examples_are_admitted_without_a_warning() {
    for (example, profile) in [
        (include_str!("../examples/sized-inputs.yaml"), "1g.10gb"),
        (include_str!("../examples/declared-memory.yaml"), "2g.20gb"),
    ] {
        let report = explain(example, MEASURED).unwrap();
        assert!(
            report.contains(&format!("-> nvidia.com/mig-{profile}")) && !report.contains("Warning"),
            "{report}"
        );
    }
}

/// A pod of the workload `w` that takes its variables from the ConfigMap `settings`, after these objects.
fn beside(objects: &[Value]) -> String {
    let mut pod = template();
    pod["kind"] = "Pod".into();
    pod["spec"]["containers"][0]["envFrom"] = json!([{"configMapRef": {"name": "settings"}}]);
    let documents = objects.iter().chain([&pod]);
    documents.map(|object| format!("{object}\n")).collect()
}

fn settings(metadata: Value, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
}

fn limited(spec: Value) -> Value {
    json!({"apiVersion": "migfit.io/v1alpha1", "kind": "GpuWorkload", "metadata": {"name": "w"}, "spec": spec})
}

#[test]
fn reads_the_objects_that_stand_in_the_same_file() {
    let namespace = |labels| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "lab", "labels": labels}});
    let spilling = || json!({"TF_FORCE_UNIFIED_MEMORY": "true"});
    for (objects, expected) in [
        (
            vec![settings(json!({"name": "settings"}), spilling())],
            "it asks for unified memory",
        ),
        (
            vec![settings(
                json!({"name": "settings", "namespace": "other"}),
                spilling(),
            )],
            "the ConfigMap \"settings\", or a key of it, was not found",
        ),
        (
            vec![namespace(json!({"migfit.io/mode": "measure"}))],
            "Mode: measure",
        ),
        (vec![namespace(json!({}))], "Mode: enforce"),
        (
            vec![limited(
                json!({"minMemory": "30Gi", "marginPercent": 0.07 * 100.0}),
            )],
            "-> nvidia.com/mig-3g.40gb",
        ),
    ] {
        let text = explain(beside(&objects), MEASURED).unwrap();
        assert!(text.contains(expected), "{text}");
    }
    for (object, expected) in [
        (
            limited(json!({"minMemory": "30GB"})),
            "GpuWorkload w: spec.minMemory",
        ),
        (
            settings(json!({"name": "settings"}), json!({"N": 8})),
            "ConfigMap settings: data.N has the wrong type",
        ),
    ] {
        let error = explain(beside(&[object]), MEASURED).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn the_files_objects_outrank_the_clusters() {
    let stored: Value =
        serde_json::from_str(include_str!("stored/resources-v1alpha1.json")).unwrap();
    let mut measured = limited(json!({"marginPercent": 0.07 * 100.0}));
    measured["metadata"]["namespace"] = "lab".into();
    measured["status"] =
        json!({"history": [{"outcome": "Succeeded", "peak": "6Gi", "capacity": "80896Mi"}]});
    let cluster = api_server::ApiServer::with(vec![
        stored["gpuNode"].clone(),
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-1", "labels": {"migfit.io/mig": "keep"}}}),
        measured,
    ]);
    let file = beside(&[
        json!({"kind": "Namespace", "metadata": {"name": "lab", "labels": {"migfit.io/mode": "enforce"}}}),
        limited(json!({"minMemory": "12Gi"})),
    ]);
    let args = format!(
        "-n lab --policy smallest --kubeconfig {}",
        cluster.kubeconfig().display()
    );
    let text = explain(file, &args).unwrap();
    assert!(
        text.contains("peaked at 6.0 GiB, but its GpuWorkload sets minMemory"),
        "{text}"
    );
}

#[test]
fn shows_every_kind_of_device_that_a_container_asks_for() {
    let mut pod = template();
    pod["kind"] = "Pod".into();
    pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/mig-1g.10gb"] = 2.into();
    let text = explain(pod.to_string(), MEASURED).unwrap();
    assert!(
        text.contains("nvidia.com/gpu: 1, nvidia.com/mig-1g.10gb: 2 (unchanged)"),
        "{text}"
    );
}
