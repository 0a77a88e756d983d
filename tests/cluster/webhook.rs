//! The webhook behind a real API server, which validates what it returns.

use serde_json::{Value, json};

use crate::harness::*;

fn declared(name: &str) -> Value {
    annotated(
        annotated(pod(name, GPU, ""), "memory", "8Gi"),
        "framework",
        "jax",
    )
}

#[test]
#[ignore = "needs root"]
fn pods_of_every_shape_are_admitted_and_run() {
    let cluster = Cluster::with_one_a100("shapes", "");
    cluster.kubectl("create configmap settings --from-literal=SHARE=0.1");
    let from_config = json!({"name": "XLA_CLIENT_MEM_FRACTION", "valueFrom": {"configMapKeyRef": {"name": "settings", "key": "SHARE"}}});
    let env = json!([from_config, {"name": "CUDA_VISIBLE_DEVICES", "value": "3"}, {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]);
    let spec = json!({
        "initContainers": [container("init", GPU, ""), merged(container("sidecar", GPU, "--seconds=600"), json!({"restartPolicy": "Always"}))],
        "containers": [merged(container("main", GPU, "--seconds=3"), json!({"env": env}))],
    });
    // A copy would rightly gain the probe, once the first run has shown the image's PYTHONPATH.
    let crowded = merged(
        annotated(declared("crowded"), "probe", "false"),
        json!({"spec": spec}),
    );
    let warnings = cluster.warnings(&crowded);
    assert!(
        warnings.contains("container main: replaced its own CUDA_VISIBLE_DEVICES"),
        "{warnings}"
    );
    cluster.create([job(crowded, json!({}))]);
    cluster.until_pods("Succeeded", 1);
    cluster.until_recorded(3);
    let stored = cluster.list(Kind::Pod).remove(0);
    assert_eq!(
        stored["metadata"]["annotations"]["migfit.io/peak"],
        "init=6340Mi, main=6340Mi, sidecar=6340Mi"
    );
    cluster.until_event("VariablesReplaced", "job/crowded");

    let copy = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "copy", "annotations": stored["metadata"]["annotations"]}, "spec": merged(stored["spec"].clone(), json!({"nodeName": null}))});
    let again = cluster.dry_run(&copy);
    assert_eq!(again["spec"], copy["spec"]);
    assert_eq!(
        again["metadata"]["annotations"]["migfit.io/peak"],
        Value::Null
    );

    let typo = annotated(pod("typo", GPU, ""), "memory", "8GB");
    assert_eq!(resource_of(&cluster.dry_run(&typo)), GPU);
    let warnings = cluster.warnings(&typo);
    assert!(
        warnings.contains("migfit.io/memory is \"8GB\""),
        "{warnings}"
    );

    cluster.kubectl("create namespace plain");
    cluster.kubectl("label namespace kube-system migfit-system migfit.io/mode=enforce");
    for namespace in ["plain", "kube-system", "migfit-system"] {
        assert_eq!(
            resource_of(&cluster.dry_run_in(namespace, &declared("p"))),
            GPU,
            "{namespace}"
        );
    }
    cluster.kubectl("label namespace plain migfit.io/mode=enforce");
    cluster.until("the label counts", SMALL, || {
        resource_of(&cluster.dry_run_in("plain", &declared("p"))).to_owned()
    });
    cluster.kubectl("create quota gpus -n plain --hard=requests.nvidia.com/gpu=2");
    cluster.until("the quota has a status", true, || {
        cluster.get_in("plain", Kind::Quota, "gpus")["status"]["used"].is_object()
    });
    cluster.until("the quota counts", GPU, || {
        resource_of(&cluster.dry_run_in("plain", &declared("p"))).to_owned()
    });

    cluster.scale_controller(0);
    assert_eq!(
        resource_of(&cluster.dry_run(&declared("p"))),
        GPU,
        "with the webhook down"
    );
}

#[test]
#[ignore = "needs root"]
fn no_pod_is_missed_while_certificates_rotate_and_the_leader_changes() {
    let values = "--set controller.certificateLifetime=24s";
    let cluster = Cluster::with_a_spare_node("rotate", values);
    let mutates = || assert_eq!(resource_of(&cluster.dry_run(&declared("p"))), SMALL);
    let certificates = std::cell::RefCell::new(std::collections::BTreeSet::new());
    cluster.until("the first certificate has expired", 4, || {
        for _ in 0..3 {
            mutates();
        }
        certificates.borrow_mut().insert(
            cluster.get_in(OWN_NAMESPACE, Kind::Secret, "migfit")["data"]["tls.crt"].to_string(),
        );
        certificates.borrow().len()
    });

    let first = cluster.leader();
    cluster.kubectl(&format!("-n migfit-system delete pod {first} --wait=false"));
    cluster.until("another leads", true, || {
        mutates();
        ![first.as_str(), ""].contains(&cluster.leader().as_str())
    });
    cluster.run(&format!("install --set defaultPolicy=smallest {values}"));
    mutates();
    cluster.create([declared("after")]);
    cluster.until_recorded(1);
}
