//! Puts Kueue on a test cluster: the real one from the folder that `MIGFIT_KUEUE` names, or else the stand-in.

use std::fs;
use std::path::Path;

use k8s_openapi::ByteString;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::stand_in;
use crate::harness::*;

/// On the control plane's host, for which the API server's own certificate is good.
pub const WEBHOOK_ADDRESS: &str = "10.77.0.1:9443";
pub const VERSION: &str = "kueue.x-k8s.io/v1beta2";

/// API version and kind of what Kueue queues.
pub const QUEUED_KINDS: [(&str, &str); 4] = [
    ("v1", "Pod"),
    ("batch/v1", "Job"),
    ("jobset.x-k8s.io/v1alpha2", "JobSet"),
    ("ray.io/v1", "RayJob"),
];

/// The stand-in runs until this is dropped, and the real one until the cluster is.
pub struct Kueue(#[expect(dead_code, reason = "it is only kept")] Option<Runtime>);

/// With the transformations that migfit prints.
pub fn install(cluster: &Cluster) -> Kueue {
    let printed = super::migfit(cluster, "kueue transformations");
    let configuration = merged(settings(cluster), serde_saphyr::from_str(&printed).unwrap());
    let file = serde_saphyr::to_string(&configuration).unwrap();
    cluster.kubectl("create namespace kueue-system");
    cluster.create([json!({"apiVersion": "v1", "kind": "ConfigMap",
        "metadata": {"name": "kueue-manager-config", "namespace": "kueue-system"},
        "data": {"controller_manager_config.yaml": file}})]);
    // They have no operators, so they make no pods.
    let others = QUEUED_KINDS[2..]
        .iter()
        .chain(&[("ray.io/v1", "RayCluster")]);
    cluster.create(others.map(|(version, kind)| schemaless(version, kind, "Namespaced")));

    let folder = std::env::var("MIGFIT_KUEUE").unwrap_or_default();
    let stand_in = if folder.is_empty() {
        cluster.create([
            schemaless(VERSION, "Workload", "Namespaced"),
            schemaless(VERSION, "LocalQueue", "Namespaced"),
            schemaless(VERSION, "ClusterQueue", "Cluster"),
            schemaless(VERSION, "ResourceFlavor", "Cluster"),
            schemaless(VERSION, "Topology", "Cluster"),
        ]);
        cluster.kubectl("wait --for=condition=Established crd --all --timeout=100s");
        Some(stand_in::start(cluster.state(), &configuration))
    } else {
        start_real(cluster, Path::new(&folder), &file);
        None
    };
    let ca = ByteString(fs::read(cluster.state().join("ca.crt")).unwrap());
    cluster.create([webhooks("Mutating", &ca), webhooks("Validating", &ca)]);
    let probe = super::queued(job(pod("probe", GPU, ""), json!({})), "none").to_string();
    let dry_run = ["kubectl", "create", "--dry-run=server", "-ojson", "-f-"];
    cluster.until("Kueue's webhook answers", true, || {
        let stored = cluster.try_run(&dry_run, &probe).stdout;
        stored.contains("\"suspend\": true")
    });
    Kueue(stand_in)
}

fn settings(cluster: &Cluster) -> Value {
    let frameworks = [
        "batch/job",
        "pod",
        "jobset.x-k8s.io/jobset",
        "ray.io/rayjob",
    ];
    json!({
        "apiVersion": "config.kueue.x-k8s.io/v1beta2",
        "kind": "Configuration",
        "health": {"healthProbeBindAddress": "127.0.0.1:8081"},
        "metrics": {"bindAddress": "0"},
        "webhook": {"port": 9443, "certDir": cluster.state().join("kueue-certificate")},
        "internalCertManagement": {"enable": false},
        "leaderElection": {"leaderElect": false},
        "featureGates": {"VisibilityOnDemand": false},
        "integrations": {"frameworks": frameworks},
    })
}

fn start_real(cluster: &Cluster, folder: &Path, configuration: &str) {
    let folder = folder.to_str().unwrap();
    let crds = ["kubectl", "apply", "--server-side", "-R", "-f", folder];
    let applied = cluster.try_run(&crds, "");
    assert!(applied.succeeded, "{}", applied.stderr);
    cluster.kubectl("wait --for=condition=Established crd --all --timeout=100s");
    fs::write(cluster.state().join("kueue.yaml"), configuration).unwrap();
    let started = cluster.try_run(&["start-kueue", folder], "");
    assert!(started.succeeded, "{}", started.stderr);
}

fn schemaless(api_version: &str, kind: &str, scope: &str) -> Value {
    let (group, version) = api_version.split_once('/').unwrap();
    let plural = plural(kind);
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version = json!({"name": version, "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
    json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [version]}})
}

/// Under Kueue's own names and paths. The mutating ones therefore run before migfit's.
fn webhooks(type_: &str, ca: &ByteString) -> Value {
    let (verb, operations) = match type_ {
        "Mutating" => ("mutate", json!(["CREATE"])),
        _ => ("validate", json!(["CREATE", "UPDATE"])),
    };
    let kinds = QUEUED_KINDS.into_iter().chain([(VERSION, "Workload")]);
    let webhooks = kinds.map(|(api_version, kind)| {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let name = kind.to_lowercase();
        let path = format!("{verb}-{}-{version}-{name}", group.replace('.', "-"));
        json!({
            "name": format!("{name}.kueue.x-k8s.io"),
            "clientConfig": {"url": format!("https://{WEBHOOK_ADDRESS}/{path}"), "caBundle": ca},
            "rules": [{"apiGroups": [group], "apiVersions": [version], "resources": [plural(kind)], "operations": operations}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "default"}},
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
        })
    });
    json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": format!("{type_}WebhookConfiguration"),
        "metadata": {"name": format!("kueue-{}-webhook-configuration", type_.to_lowercase())},
        "webhooks": webhooks.collect::<Vec<_>>()})
}
