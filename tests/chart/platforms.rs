//! The values for each platform.

use super::*;

fn platform(name: &str) -> BTreeMap<String, Value> {
    objects(&[&format!("--values=examples/{name}-values.yaml")])
}

#[test]
fn each_platforms_values_give_the_runtime_and_the_strategy_that_work_there() {
    for (name, runtime, cdi) in [
        ("gpu-operator", Some("nvidia"), true),
        ("gpu-operator-nri", None, true),
        ("gke", None, false),
        ("eks", None, false),
        ("k3s", Some("nvidia"), false),
        ("openshift", Some("nvidia"), true),
    ] {
        let objects = platform(name);
        let spec = &agent_pod(&objects)["spec"];
        assert_eq!(
            (spec["runtimeClassName"].as_str(), uses_cdi(&objects)),
            (runtime, cdi),
            "{name}"
        );
        // Elsewhere the agent could not start, and `helm install --wait` would never end.
        let keeps_to_gpu_nodes = spec["nodeSelector"]["nvidia.com/gpu.present"] == "true";
        assert!(keeps_to_gpu_nodes || runtime.is_none(), "{name}");
        assert!(read("docs/platforms.md").contains(&format!("examples/{name}-values.yaml")));
    }
}

#[test]
fn on_gke_a_quota_covers_both_priority_classes_and_the_agent_mounts_the_driver() {
    let quota = "ResourceQuota/migfit-critical-pods";
    let plain = objects(&[]);
    assert!(!plain.contains_key(quota) && mounted(&plain, "/driver-root").is_none());

    let objects = platform("gke");
    let classes = ["DaemonSet/migfit-agent", "Deployment/migfit-controller"]
        .map(|name| &objects[name]["spec"]["template"]["spec"]["priorityClassName"]);
    assert_eq!(
        objects[quota]["spec"]["scopeSelector"]["matchExpressions"],
        json!([{"scopeName": "PriorityClass", "operator": "In", "values": classes}])
    );
    let root = items(&agent_pod(&objects)["spec"]["containers"][0]["env"])
        .find(|variable| variable["name"] == "MIGFIT_DRIVER_ROOT");
    assert_eq!(
        mounted(&objects, root.unwrap()["value"].as_str().unwrap()),
        Some(("/home/kubernetes/bin/nvidia", false))
    );
    assert_eq!(mounted(&objects, "/dev"), Some(("/dev", true)));
}

#[test]
fn on_openshift_only_the_agent_may_be_privileged_and_the_controller_takes_any_uid() {
    assert!(!template(&[]).unwrap().contains("openshift"));
    let objects = platform("openshift");
    assert_eq!(
        objects["Role/migfit-agent"]["rules"],
        json!([{"apiGroups": ["security.openshift.io"], "resources": ["securitycontextconstraints"],
            "resourceNames": ["privileged"], "verbs": ["use"]}])
    );
    let account = &agent_pod(&objects)["spec"]["serviceAccountName"];
    assert_eq!(
        objects["RoleBinding/migfit-agent"]["subjects"],
        json!([{"kind": "ServiceAccount", "name": account, "namespace": "gpu"}])
    );
    let controller = objects["Deployment/migfit-controller"].to_string();
    assert!(!controller.contains("runAsUser") && !controller.contains("fsGroup"));
}

#[test]
fn the_operators_nri_plugin_is_asked_for_the_agents_container() {
    let objects = platform("gpu-operator-nri");
    let pod = agent_pod(&objects);
    let container = pod["spec"]["containers"][0]["name"].as_str().unwrap();
    assert_eq!(
        pod["metadata"]["annotations"][format!("nvidia.cdi.k8s.io/container.{container}")],
        "management.nvidia.com/gpu=all"
    );
}
