use k8s_openapi::api::batch::v1::Job;
use kube::CustomResourceExt;
use serde_json::{Value, from_value, json};

use super::gather::Installation;
use super::*;
use crate::api::gpu_node::GpuNode;
use crate::cluster::readable::Readable;
use crate::device::catalog;

fn webhook(path: &str, bundle: &str) -> Value {
    let service = json!({"name": "migfit", "namespace": "own", "path": path});
    json!({"webhooks": [{"clientConfig": {"caBundle": bundle, "service": service}}]})
}

/// A cluster on which all is well.
fn cluster() -> Value {
    let agent = json!({"nodeName": "a", "hostPID": true, "containers": [{"name": "agent", "env": [{"name": "PROXY", "value": "secret"}], "securityContext": {"privileged": true}}]});
    let pod = |component, spec: &Value| {
        let status = json!({"containerStatuses": [{"ready": true}]});
        json!({"metadata": {"labels": {"app.kubernetes.io/component": component}}, "spec": spec, "status": status})
    };
    let models = [catalog::model("a100-80gb")];
    json!({
        "crd": GpuNode::crd(),
        "version": "v1.30.3",
        "webhook": webhook("/mutate/secret", "YQ=="),
        "policy": {"spec": {"ingress": [{"ports": [{"port": 8080}]}, {"ports": [{"port": 8443}]}]}},
        "agents": {"spec": {"template": {"spec": agent}}},
        "agent": pod("agent", &agent),
        "controller": pod("controller", &Value::Null),
        "node": {"metadata": {"name": "a", "labels": {"migfit.io/mig": "keep"}}},
        "statuses": {"a": {"role": "Serving", "cards": [{"migEnabled": true}], "models": models}},
        "own": {"metadata": {"name": "own"}},
        "lab": {"metadata": {"name": "lab", "labels": {"migfit.io/mode": "enforce"}}},
        "quotas": [],
        "jobs": [{"metadata": {"name": "j"}}],
        "trial": ["lab", {"Ok": true}],
    })
}

fn findings(change: Value) -> Vec<Finding> {
    let mut all = cluster();
    json_patch::merge(&mut all, &change);
    let installed = Installation {
        version: from_value(all["version"].take()).unwrap(),
        api_servers: from_value(json!(["10.0.0.1", "fd00::1"])).unwrap(),
        network_policy: from_value(all["policy"].take()).unwrap(),
        definitions: vec![(GpuNode::crd(), from_value(all["crd"].take()).unwrap())],
        webhook: from_value(all["webhook"].take()).unwrap(),
        own_namespace: "own".into(),
        kueue: None,
        agents: from_value(all["agents"].take()).unwrap(),
        missing_runtime_class: from_value(all["missingClass"].take()).unwrap(),
        own_pods: ["agent", "controller"]
            .iter()
            .filter_map(|name| from_value(all[name].take()).unwrap())
            .collect(),
        nodes: vec![
            from_value(all["node"].take()).unwrap();
            all["nodes"].as_u64().unwrap_or(1) as usize
        ],
        statuses: from_value(all["statuses"].take()).unwrap(),
        namespaces: from_value(json!([all["own"], all["lab"]])).unwrap(),
        quotas: from_value(all["quotas"].take()).unwrap(),
        unreadable: from_value::<Vec<Readable<Job>>>(all["jobs"].take())
            .unwrap()
            .into_iter()
            .filter_map(|job| job.0.err())
            .collect(),
        waiting: Default::default(),
        trial: from_value(all["trial"].take()).unwrap(),
    };
    let findings = check_cluster(&installed);
    assert!(!json!(findings).to_string().contains("secret"));
    findings
}

fn complaints(change: Value) -> String {
    let findings = findings(change);
    let bad: Vec<_> = findings
        .iter()
        .filter(|finding| finding.level != Level::Ok)
        .collect();
    assert!(bad.len() <= 1, "one fault gives one finding: {bad:?}");
    bad.into_iter().map(Finding::to_string).collect()
}

#[test]
fn listed_callers_need_no_token_and_a_later_kubernetes_may_have_many_nodes() {
    let listed = json!({"ports": [{"port": 8443}], "from": [{"ipBlock": {"cidr": "10.0.0.1/32"}}]});
    let policy = json!({"spec": {"ingress": [{"ports": [{"port": 8080}]}, listed]}});
    for change in [
        json!({"webhook": webhook("/mutate", "YQ=="), "policy": policy}),
        json!({"nodes": 100, "version": "v1.31.0"}),
    ] {
        assert_eq!(complaints(change), "");
    }
}

#[test]
fn each_fault_is_named_with_its_remedy() {
    assert_eq!(complaints(json!({})), "");
    let labelled =
        |object: &str, key: &str, value| json!({object: {"metadata": {"labels": {key: value}}}});
    let card = |card| json!({"statuses": {"a": {"cards": [card]}}});
    let quota = json!({"metadata": {"name": "q", "namespace": "lab"}, "spec": {"hard": {"requests.nvidia.com/gpu": "2"}}});
    let some_slices = json!({"metadata": {"name": "r", "namespace": "lab"}, "spec": {"hard": {"requests.nvidia.com/mig-1g.10gb": "2"}}});
    let mut older = json!(GpuNode::crd());
    let status = "/spec/versions/0/schema/openAPIV3Schema/properties/status";
    let fields = older
        .pointer_mut(&format!("{status}/properties/cards/items/properties"))
        .unwrap();
    fields.as_object_mut().unwrap().remove("found");
    for (change, cause, remedy) in [
        (
            json!({"webhook": null}),
            "no webhook configuration",
            "Install the chart",
        ),
        (
            json!({"crd": null}),
            "gpunodes.migfit.io is missing",
            "migfit crds",
        ),
        (json!({"crd": older}), "lacks fields", "Upgrade the chart"),
        (
            labelled("own", "pod-security.kubernetes.io/enforce", "baseline"),
            "baseline level",
            "enforce=privileged",
        ),
        (
            json!({"agent": {"spec": {"hostPID": false}}}),
            "hostPID",
            "Exempt",
        ),
        (
            json!({"agents": {"spec": {"template": {"spec": {"runtimeClassName": "nvidia"}}}}}),
            "runtime class nvidia",
            "=cdi",
        ),
        (
            json!({"webhook": webhook("/mutate/secret", "")}),
            "no caBundle",
            "Argo CD",
        ),
        (
            json!({"controller": {"status": null}}),
            "no controller is ready",
            "-n own logs",
        ),
        (
            json!({"trial": ["lab", {"Ok": false}]}),
            "came back unsized",
            "8443",
        ),
        (
            json!({"trial": ["lab", {"Err": "over\nquota"}]}),
            "refused: over quota",
            "--dry-run",
        ),
        (
            labelled("lab", "migfit.io/mode", "enforcing"),
            "mode=enforcing",
            "observe, measure",
        ),
        (
            json!({"quotas": [quota]}),
            "PROBLEM  quotas      ResourceQuota lab/q limits nvidia.com/gpu but no slice",
            "\n    requests.nvidia.com/mig-1g.10gb: \"14\"\n",
        ),
        (
            json!({"quotas": [quota], "node": {"status": {"allocatable": {"nvidia.com/gpu": "1"}}}}),
            "WARNING  quotas",
            "name: q-slices",
        ),
        (
            json!({"quotas": [quota, some_slices]}),
            "but not every slice",
            "requests.nvidia.com/mig-7g.80gb",
        ),
        (
            json!({"webhook": webhook("/mutate", "YQ==")}),
            "any pod can call",
            r#"webhookFrom=[{"ipBlock":{"cidr":"10.0.0.1/32"}},{"ipBlock":{"cidr":"fd00::1/128"}}]"#,
        ),
        (
            json!({"webhook": webhook("/mutate", "YQ=="), "policy": null}),
            "any pod can call",
            "webhook.token",
        ),
        (
            json!({"jobs": [{"metadata": {"namespace": "lab", "name": "j"}, "spec": {"parallelism": "secret"}}]}),
            "Job lab/j cannot be read: spec.parallelism",
            "delete the object",
        ),
        (json!({"nodes": 100}), "on v1.30.3", "1.31 or later"),
        (
            json!({"agent": {"status": null}}),
            "no agent runs on a",
            "agent.tolerations",
        ),
        (
            json!({"statuses": {"a": null}}),
            "finds no driver",
            "agent.runtimeClassName",
        ),
        (
            labelled("node", "migfit.io/mig", "true"),
            "mig=true",
            "keep, enable or auto",
        ),
        (
            card(json!({"migEnabled": false})),
            "whole cards only",
            "mig=enable",
        ),
        (
            json!({"statuses": {"a": {"role": "Measuring"}}}),
            "only measured",
            "device-plugin=false",
        ),
        (
            labelled("node", "nvidia.com/gpu.deploy.mig-manager", "true"),
            "MIG manager",
            "mig-manager=false",
        ),
        (
            card(json!({"migEnabled": true, "problem": "it is in use"})),
            "a gpu0: it is in use",
            "DCGM",
        ),
        (
            card(json!({"migEnabled": true, "unhealthy": "XID 79"})),
            "after XID 79",
            "reset",
        ),
    ] {
        let said = complaints(change);
        assert!(
            said.contains(cause) && said.contains(remedy),
            "{cause}: {said}"
        );
    }
}

fn status(status: Value) -> Value {
    json!({"statuses": {"a": status}})
}

fn assert_says(change: Value, parts: [&str; 2]) {
    let said = complaints(change);
    assert!(
        parts.iter().all(|part| said.contains(part)),
        "{parts:?}: {said}"
    );
}

#[test]
fn a_node_whose_agent_lacks_a_working_driver_is_named_once_and_is_not_served() {
    let problem =
        |problem| status(json!({"role": "Measuring", "problem": problem, "message": "why"}));
    let mut restarting = problem("NoLibrary");
    restarting["agent"] = json!({"status": null});
    let mut rebooted = status(json!({"agent": {"bootId": "before"}}));
    rebooted["node"] = json!({"status": {"nodeInfo": {"bootID": "now"}}});
    let lost = json!({"problem": "NoCard", "cards": [{"problem": "x", "problemCause": "Lost"}]});
    for (change, parts) in [
        (
            problem("NoDriver"),
            ["in the kernel: why", "Install NVIDIA's driver"],
        ),
        (restarting, ["cannot load the library", "agent.driverRoot"]),
        (problem("NoCard"), ["no card: why", "kernel's log"]),
        (status(lost), ["no card", "seating"]),
        (rebooted, ["since the node rebooted", "agent's log"]),
    ] {
        assert!(
            json!(findings(change.clone()))
                .to_string()
                .contains("serves 0 nodes")
        );
        assert_says(change, parts);
    }
}

#[test]
fn a_cards_remedy_goes_by_its_cause_whatever_the_text_says() {
    for (cause, remedy) in [
        ("Lost", "seating"),
        ("ResetRequired", "reboot it, which resets"),
        ("BadMemory", "ROW_REMAPPER"),
        ("Hung", "if the driver answers"),
        ("NoProfiles", "mig=enable"),
        ("NoCdiSpec", "--mode=management"),
        ("NoPermission", "CAP_SYS_ADMIN"),
        ("OfALaterRelease", "kernel's log"),
    ] {
        let refusing = json!({"problem": "in use", "problemCause": cause});
        let sick = json!({"unhealthy": "in use", "unhealthyCause": cause});
        let [mut both, mut slice] = [sick.clone(), sick.clone()];
        json_patch::merge(&mut both, &refusing);
        slice["slice"] = "1g.10gb@0".into();
        for mut card in [refusing, sick, both, json!({"devices": [slice]})] {
            card["migEnabled"] = true.into();
            assert_says(status(json!({"cards": [card]})), ["in use", remedy]);
        }
    }
}

#[test]
fn what_a_platform_lacks_is_named_with_the_value_to_set() {
    let driver = |version| status(json!({"agent": {"driverVersion": version}}));
    let management = status(json!({"agent": {"hasManagementSpec": true}}));
    let paused = json!({"nvidia.com/gpu.deploy.client": "paused-for-mig-change"});
    let refusal = "failed calling https://migfit.own.svc/mutate/secret?timeout=5s";
    for (change, parts) in [
        (
            driver("535.54.03"),
            ["a has driver 535.54.03", "535.104 or later"],
        ),
        (
            management.clone(),
            ["management CDI spec", "deviceStrategy=cdi"],
        ),
        (
            json!({"missingClass": "nvidia"}),
            ["no RuntimeClass nvidia", "nri-values"],
        ),
        (
            json!({"agent": null, "node": {"metadata": {"labels": paused}}}),
            ["stepped aside for a MIG change", "gpu.deploy.client"],
        ),
        (
            json!({"trial": ["lab", {"Err": refusal}]}),
            ["/mutate/TOKEN?", "--dry-run"],
        ),
    ] {
        assert_says(change, parts);
    }
    let mut under_cdi = management;
    let mut agent = cluster()["agent"]["spec"].take();
    agent["containers"][0]["args"] = json!(["--device-strategy=cdi"]);
    under_cdi["agents"] = json!({"spec": {"template": {"spec": agent}}});
    for change in [
        under_cdi,
        driver("535.104.05"),
        driver("1000.1"),
        driver(""),
    ] {
        assert_eq!(complaints(change), "");
    }
}

#[test]
fn a_quota_for_the_priority_class_is_advised_only_if_there_is_neither_one_nor_an_agent() {
    let class = "system-node-critical";
    let term = json!({"scopeName": "PriorityClass", "operator": "In", "values": [class]});
    let quota = json!({"metadata": {"namespace": "own"}, "spec": {"scopeSelector": {"matchExpressions": [term]}}});
    let agents = json!({"spec": {"template": {"spec": {"priorityClassName": class}}}, "status": {"desiredNumberScheduled": 1}});
    for (mut change, expected) in [
        (json!({"agent": null}), (true, true)),
        (json!({"agent": null, "quotas": [quota]}), (true, false)),
        (json!({}), (false, false)),
    ] {
        change["agents"] = agents.clone();
        let said = json!(findings(change)).to_string();
        let says = |part| said.contains(part);
        assert_eq!(
            (says("no pod of the agent"), says("priorityClassQuota=true")),
            expected
        );
    }
}

#[test]
fn the_report_has_versions_and_cards_and_nothing_of_the_tenants() {
    let device =
        json!({"slice": "3g.40gb@4", "holders": [{"pod": "secret", "decision": "secret"}]});
    let agent = json!({"version": "0.1.0", "driverVersion": "580.65.06"});
    let mut change = status(
        json!({"agent": agent, "cards": [{"model": "A100", "migEnabled": true, "devices": [device]}]}),
    );
    change["node"] = json!({"metadata": {"annotations": {"a": "secret"}}, "status": {"nodeInfo": {"kubeletVersion": "v1.30.1"}}});
    let report = json!(findings(change).pop());
    assert_eq!(report["versions"]["kubernetes"], "v1.30.3");
    let node = &report["nodes"][0];
    assert_eq!(
        [&node["driver"], &node["kubelet"]],
        ["580.65.06", "v1.30.1"]
    );
    let card = json!({"index": 0, "name": "A100", "mig": true, "slices": ["3g.40gb@4"]});
    assert_eq!(node["cards"], json!([card]));
}
