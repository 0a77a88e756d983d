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

/// An init container copies from its own volume into one that it shares.
fn copying(source: Value, for_init: Value) -> Value {
    let shared = json!({"name": "shared", "mountPath": "/shared"});
    let init =
        json!({"name": "copy", "volumeMounts": [shared, {"name": "own", "mountPath": "/own"}]});
    let spec = json!({
        "volumes": [{"name": "shared", "emptyDir": {}}, merged(json!({"name": "own"}), source)],
        "initContainers": [merged(init, for_init)],
    });
    pod(json!({"spec": spec}), json!({"volumeMounts": [shared]}))
}

#[test]
fn what_only_an_init_container_reads_is_part_of_the_work() {
    let cluster = Cluster {
        config_maps: json!({"small": {"data": {"N": "8"}}, "huge": {"data": {"N": "512"}}}),
        ..fresh()
    };
    let scratch = || json!({"emptyDir": {}});
    let pods = |name: &str| {
        let mut relayed = copying(scratch(), json!({}));
        let first = json!({"name": "fetch", "args": [name], "volumeMounts": [{"name": "own", "mountPath": "/own"}]});
        relayed["spec"]["initContainers"]
            .as_array_mut()
            .unwrap()
            .insert(0, first);
        [
            copying(
                json!({"persistentVolumeClaim": {"claimName": name}}),
                json!({}),
            ),
            copying(json!({"gcePersistentDisk": {"pdName": name}}), json!({})),
            copying(json!({"configMap": {"name": name}}), json!({})),
            copying(
                scratch(),
                json!({"envFrom": [{"configMapRef": {"name": name}}]}),
            ),
            copying(
                scratch(),
                json!({"envFrom": [{"secretRef": {"name": name}}]}),
            ),
            relayed,
        ]
    };
    for (small, huge) in pods("small").iter().zip(&pods("huge")) {
        assert_ne!(
            workload_in(&cluster, small),
            workload_in(&cluster, huge),
            "{small}"
        );
    }
    let reading = &pods("small")[3];
    let used = crate::cluster::config_maps::used_by_pod(&from_json(reading));
    assert_eq!(used, ["small".to_owned()].into());
}

#[test]
fn another_key_of_one_config_map_is_other_work() {
    let cluster = Cluster {
        config_maps: json!({"c": {"data": {"small": "8", "huge": "512"}}}),
        ..fresh()
    };
    let mounting = |items: Value, sub_path: Value| {
        let volumes = json!([{"name": "v", "configMap": {"name": "c", "items": items}}]);
        let mounts = json!([{"name": "v", "mountPath": "/v", "subPath": sub_path}]);
        workload_in(
            &cluster,
            &pod(
                json!({"spec": {"volumes": volumes}}),
                json!({"volumeMounts": mounts}),
            ),
        )
    };
    let by_item = |key| mounting(json!([{"key": key, "path": "batch"}]), Value::Null);
    let by_sub_path = |key| mounting(Value::Null, json!(key));
    assert_ne!(by_item("small"), by_item("huge"));
    assert_ne!(by_sub_path("small"), by_sub_path("huge"));
}

#[test]
fn a_config_map_that_is_not_found_is_a_doubt_unless_it_is_optional() {
    let using = |name, optional| {
        let reference = json!({"name": name, "optional": optional});
        pod(json!({}), json!({"envFrom": [{"configMapRef": reference}]}))
    };
    let cluster = measured(6000);
    let admitted = cluster.admit(&using("a", false));
    assert_eq!(admitted.resource(), FULL);
    assert!(admitted.annotation("decision").contains("was not found"));
    assert!(admitted.warnings.contains("the ConfigMap \"a\""));
    assert_eq!(cluster.admit(&using("a", true)).resource(), SMALL);
    let of = |pod| workload_in(&cluster, &pod);
    assert_ne!(of(using("a", false)), of(using("b", false)));
    assert_ne!(of(using("a", false)), of(plain()));
    assert_eq!(of(using("a", true)), of(plain()));
}
