//! Which pods share a history.

use super::*;
use crate::api::names::is_object_name;

fn workload_in(cluster: &Cluster, pod: &Value) -> String {
    let record: Value = serde_json::from_str(cluster.admit(pod).annotation("admitted")).unwrap();
    record.as_object().unwrap().values().next().unwrap()["workload"]
        .as_str()
        .unwrap()
        .to_owned()
}

fn workload(for_container: Value) -> String {
    workload_in(&fresh(), &pod(json!({}), for_container))
}

#[test]
fn names_stay_the_same_between_releases() {
    let container = merged(
        json!({"command": ["python", "fit.py"], "workingDir": "/w"}),
        env(&[("B", "2"), ("A", "1")]),
    );
    assert_eq!(workload(container), "tool-5957103322");
    let task = pod(
        json!({"metadata": {"labels": {"nextflow.io/processName": "FOLD"}}}),
        json!({"args": ["/scratch/7c/run"]}),
    );
    assert_eq!(workload_in(&fresh(), &task), "tool-fold-da7a1d6659");
}

#[test]
fn noise_is_ignored_and_anything_else_is_other_work() {
    let base = workload(json!({"args": ["train --batch=8"]}));
    let with = |args: &str, pairs| workload(merged(json!({"args": [args]}), env(pairs)));
    assert_eq!(
        with(
            "train --exp-name=a --batch=8",
            &[("ARGO_NODE_ID", "n"), ("HF_TOKEN", "t")]
        ),
        base
    );
    assert_eq!(
        with(
            "train --batch=8 --exp-name b",
            &[("CUDA_VISIBLE_DEVICES", "3")]
        ),
        base
    );
    assert_ne!(with("train --batch=16", &[]), base);
    assert_ne!(with("train --batch=8", &[("MAX_TOKEN", "9")]), base);
    assert_ne!(
        workload(json!({"args": ["train --batch=8"], "image": "lab/tool:1.1"})),
        base
    );
}

#[test]
fn an_edited_config_map_is_other_work() {
    let volume = json!({"spec": {"volumes": [{"name": "v", "configMap": {"name": "c"}}]}});
    for pod in [
        pod(
            volume,
            json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]}),
        ),
        pod(
            json!({}),
            json!({"envFrom": [{"configMapRef": {"name": "c"}}]}),
        ),
        pod(
            json!({}),
            json!({"env": [{"name": "B", "valueFrom": {"configMapKeyRef": {"name": "c", "key": "BATCH"}}}]}),
        ),
    ] {
        let with = |batch| {
            workload_in(
                &Cluster {
                    config_maps: json!({"c": {"data": {"BATCH": batch}}}),
                    ..fresh()
                },
                &pod,
            )
        };
        assert_eq!(with("8"), with("8"));
        assert_ne!(with("8"), with("16"), "{pod}");
    }
}

#[test]
fn any_given_name_makes_a_valid_and_distinct_object_name() {
    let given = ["fold", "Fold", "fold/2", "折叠", "-", &"x".repeat(300)];
    let names: std::collections::BTreeSet<_> = given
        .iter()
        .map(|name| workload_in(&fresh(), &annotated(json!({"migfit.io/workload": name}))))
        .collect();
    assert_eq!(names.len(), given.len());
    assert!(
        names.contains("fold") && names.iter().all(|name| is_object_name(name)),
        "{names:?}"
    );
}

#[test]
fn other_data_under_the_same_command_is_other_work() {
    let with = |claim, sub_path, fetch| {
        let mounts = json!([{"name": "v", "mountPath": "/v", "subPath": sub_path}]);
        let spec = json!({
            "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": claim}}],
            "initContainers": [{"name": "fetch", "args": [fetch], "volumeMounts": mounts}],
        });
        workload_in(
            &fresh(),
            &pod(json!({"spec": spec}), json!({"volumeMounts": mounts})),
        )
    };
    let names = std::collections::BTreeSet::from([
        with("a", "x", "1"),
        with("b", "x", "1"),
        with("a", "y", "1"),
        with("a", "x", "2"),
    ]);
    assert_eq!(names.len(), 4);
}

#[test]
fn another_bucket_or_another_fetch_is_other_work() {
    let with = |bucket, url| {
        let mounts = json!([{"name": "v", "mountPath": "/v"}]);
        let spec = json!({
            "volumes": [{"name": "v", "csi": {"driver": "fuse", "volumeAttributes": {"bucket": bucket}}}],
            "initContainers": [merged(json!({"name": "fetch", "volumeMounts": mounts}), env(&[("URL", url)]))],
        });
        workload_in(
            &fresh(),
            &pod(json!({"spec": spec}), json!({"volumeMounts": mounts})),
        )
    };
    assert!(with("a", "1") != with("b", "1") && with("a", "1") != with("a", "2"));
}

#[test]
fn argo_steps_are_told_apart_by_a_template_on_the_init_container_and_by_their_scripts() {
    let step = |name, script, key| {
        let template =
            json!({"name": name, "inputs": {"artifacts": [{"s3": {"key": key}}]}}).to_string();
        let init = merged(
            json!({"name": "init"}),
            env(&[("ARGO_TEMPLATE", &template)]),
        );
        pod(
            json!({"spec": {"initContainers": [init]}}),
            json!({"args": ["python", script]}),
        )
    };
    let of = |name, script, key| workload_in(&fresh(), &step(name, script, key));
    assert_eq!(of("fit", "a.py", "1"), of("fit", "a.py", "2"));
    assert!(
        of("fit", "a.py", "1") != of("score", "a.py", "1")
            && of("fit", "a.py", "1") != of("fit", "b.py", "1")
    );
    assert_eq!(
        measured(6000).admit(&step("fit", "a.py", "1")).resource(),
        FULL
    );
}
