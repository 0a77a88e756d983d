//! Modes, copies, and trouble.

use super::*;

#[test]
fn observe_only_annotates_and_measure_also_turns_preallocation_off() {
    let observed = measured(6000).in_mode("observe").admit(&plain());
    assert_eq!(observed.pod["spec"], plain()["spec"]);
    assert!(
        observed
            .annotation("decision")
            .contains(&format!("enforce would choose {SMALL}"))
    );

    let measuring = measured(6000).in_mode("measure").admit(&plain());
    assert_eq!(measuring.resource(), GPU);
    assert_eq!(
        measuring.env(),
        [
            ("XLA_PYTHON_CLIENT_PREALLOCATE", "false"),
            ("TF_FORCE_GPU_ALLOW_GROWTH", "true"),
            ("XLA_CLIENT_MEM_FRACTION", ""),
            ("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
        ]
        .into()
    );
}

#[test]
fn a_pods_label_lowers_the_mode_and_never_raises_it() {
    let labelled = |mode| {
        pod(
            json!({"metadata": {"labels": {"migfit.io/mode": mode}}}),
            json!({}),
        )
    };
    assert_eq!(fresh().admit(&labelled("off")).pod, labelled("off"));
    assert_eq!(fresh().admit(&labelled("measure")).resource(), GPU);
    assert_eq!(
        fresh().in_mode("observe").admit(&labelled("enforce")).pod["spec"],
        plain()["spec"]
    );
    assert_eq!(
        Cluster {
            namespace: json!({}),
            ..fresh()
        }
        .admit(&labelled("enforce"))
        .pod,
        labelled("enforce")
    );
}

#[test]
fn it_stays_out_of_system_namespaces_updates_and_pods_without_gpus() {
    let no_gpu = pod(json!({}), json!({"resources": null}));
    for (operation, namespace, pod) in [
        ("CREATE", "kube-system", plain()),
        ("CREATE", "migfit-system", plain()),
        ("UPDATE", "lab", plain()),
        ("CREATE", "lab", no_gpu),
    ] {
        let admitted = fresh().review(operation, namespace, &pod);
        assert_eq!((admitted.pod, admitted.warnings), (pod, String::new()));
    }
}

#[test]
fn a_bad_annotation_admits_the_pod_unchanged_and_is_named() {
    for (key, value) in [
        ("memory", "8"),
        ("memory", "8GB"),
        ("memory.main", "lots"),
        ("memory.mian", "8Gi"),
        ("memroy", "8Gi"),
        ("size", "0"),
        ("size", "NaN"),
        ("min-compute", "8"),
        ("framework", "caffe"),
        ("probe", "yes"),
        ("workload", " "),
    ] {
        let key = format!("migfit.io/{key}");
        let pod = annotated(json!({&key: value}));
        let admitted = measured(6000).admit(&pod);
        assert_eq!(admitted.pod, pod);
        assert!(admitted.warnings.contains(&key), "{}", admitted.warnings);
    }
}

#[test]
fn other_trouble_admits_the_pod_unchanged_with_a_warning() {
    let mistyped = pod(json!({}), json!({"args": "hunter2"}));
    for (cluster, pod, expected) in [
        (
            Cluster {
                is_warm: false,
                ..fresh()
            },
            plain(),
            "the cache is cold",
        ),
        (
            fresh().in_mode("Enforce"),
            plain(),
            "\"Enforce\", not off, observe, measure or enforce",
        ),
        (
            fresh(),
            mistyped,
            "spec.containers[0].args has the wrong type",
        ),
    ] {
        let admitted = cluster.admit(&pod);
        assert_eq!(admitted.pod, pod);
        assert!(
            admitted.warnings.contains(expected) && !admitted.warnings.contains("hunter2"),
            "{}",
            admitted.warnings
        );
    }
}

#[test]
fn unknown_fields_survive_and_are_named() {
    let variables = json!([{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}, {"name": "A", "value": "1", "later": 3}]);
    let admitted = measured(6000).admit(&pod(
        json!({"spec": {"warp": {"factor": 9}}}),
        json!({"shields": [1], "env": variables}),
    ));
    let spec = &admitted.pod["spec"];
    assert_eq!(admitted.resource(), SMALL);
    assert_eq!(spec["warp"], json!({"factor": 9}));
    assert_eq!(spec["containers"][0]["shields"], json!([1]));
    assert_eq!(spec["containers"][0]["env"][0], variables[1]);
    assert!(
        admitted.warnings.contains("spec.warp"),
        "{}",
        admitted.warnings
    );
}

#[test]
fn a_copy_is_sized_like_its_original_and_loses_its_results() {
    let results =
        json!({"metadata": {"annotations": {"migfit.io/peak": "1Mi", "migfit.io/slice": "gpu0"}}});
    let copy = merged(fresh().admit(&plain()).pod, results);
    let (again, direct) = (
        measured(30000).admit(&copy),
        measured(30000).admit(&plain()),
    );
    assert_eq!(
        (again.resource(), again.env()),
        ("nvidia.com/mig-3g.40gb", direct.env())
    );
    assert_eq!(again.pod["metadata"], direct.pod["metadata"]);
}

#[test]
fn a_copy_whose_request_was_edited_keeps_the_edit() {
    let mut copy = measured(6000).admit(&plain()).pod;
    json_patch::merge(
        &mut copy["spec"]["containers"][0],
        &json!({"resources": null}),
    );
    json_patch::merge(
        &mut copy["spec"]["containers"][0],
        &asking("nvidia.com/mig-4g.40gb", 1),
    );
    let admitted = measured(6000).admit(&copy);
    assert_eq!(admitted.resource(), "nvidia.com/mig-4g.40gb");
    assert_eq!(admitted.env()["XLA_PYTHON_CLIENT_MEM_FRACTION"], "0.97");
}

#[test]
fn a_copy_that_cannot_be_resized_keeps_its_slice() {
    let original = measured(6000).admit(&plain());
    let bound = merged(original.pod.clone(), json!({"spec": {"nodeName": "a"}}));
    for (cluster, copy) in [
        (fresh(), &bound),
        (fresh().in_mode("measure"), &original.pod),
        (fresh().in_mode("observe"), &original.pod),
    ] {
        assert_eq!(cluster.admit(copy).pod["spec"], copy["spec"]);
    }
}
