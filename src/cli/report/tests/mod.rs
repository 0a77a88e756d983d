mod changes;
mod figures;
mod formats;
mod runs;

use serde_json::{Value, from_value, json};

use super::*;
use crate::admission::assumed;
use crate::api::gpu_node::GpuNode;
use crate::api::gpu_workload::GpuWorkload;
use crate::device::catalog;

const NOW: &str = "2030-01-02T00:00:00Z";

fn merged(mut value: Value, change: Value) -> Value {
    json_patch::merge(&mut value, &change);
    value
}

/// A successful hour on an A100 80GB that peaks at 6 GiB, but for `change`.
fn run(profile: &str, change: Value) -> Value {
    let model = catalog::model("a100-80gb").unwrap();
    let (label, memory, sm_count) = match model.profile(profile) {
        Some(profile) => (
            format!("gpu0/{}@0", profile.name),
            profile.memory,
            Some(profile.sm_count),
        ),
        None => ("gpu0".into(), model.memory, None),
    };
    let run = json!({
        "node": "a", "slice": label, "capacity": memory, "smCount": sm_count, "owner": "Job/train",
        "outcome": "Succeeded", "peak": "6Gi", "seconds": 3600, "ended": "2030-01-01T00:00:00Z",
    });
    merged(run, change)
}

fn plain(profile: &str) -> Value {
    run(profile, json!({}))
}

fn workload(namespace: &str, name: &str, spec: Value, history: &[Value]) -> GpuWorkload {
    let status = json!({"totalRuns": history.len(), "history": history});
    let metadata = json!({"namespace": namespace, "name": name});
    from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap()
}

fn node(name: &str, model: &str, mig_enabled: bool) -> GpuNode {
    assumed::node(name, &catalog::model(model).unwrap(), 1, mig_enabled).1
}

/// What a report is made from. By default its user may list neither GpuNodes nor namespaces.
#[derive(Default)]
struct Cluster {
    workloads: Vec<GpuWorkload>,
    pods: Vec<Value>,
    nodes: Option<Vec<GpuNode>>,
    /// Of the namespace `lab`.
    mode: Option<&'static str>,
    since: Option<&'static str>,
    until: Option<&'static str>,
}

impl Cluster {
    fn with(history: &[Value]) -> Self {
        Self {
            workloads: vec![workload("lab", "fit", json!({}), history)],
            ..Self::default()
        }
    }

    fn period(&self) -> Period {
        Period::parse(self.since, self.until, NOW.parse().unwrap()).unwrap()
    }

    fn records(&self) -> Records {
        let namespace = |mode| {
            from_value(json!({"metadata": {"name": "lab", "labels": {"migfit.io/mode": mode}}}))
        };
        Records::new(
            None,
            self.workloads.clone(),
            Some(from_value(json!(self.pods)).unwrap()),
            self.nodes.as_deref(),
            self.mode.map(|mode| namespace(mode).unwrap()).as_slice(),
        )
    }

    fn report(&self) -> Report {
        Report::new(&self.records(), self.period())
    }

    fn json(&self) -> Value {
        json::report(&self.report())
    }

    /// On one line.
    fn words(&self) -> String {
        let text = text::report(&self.report());
        text.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    /// Of the first workload.
    #[track_caller]
    fn assert_figures(&self, expected: Value) {
        let found = &self.json()["namespaces"][0]["workloads"][0];
        for (field, value) in expected.as_object().unwrap() {
            match value.as_f64().zip(found[field].as_f64()) {
                Some((a, b)) => assert!((a - b).abs() < 0.002, "{field} in {found}"),
                None => assert_eq!(&found[field], value, "{field} in {found}"),
            }
        }
    }

    #[track_caller]
    fn assert_says(&self, parts: &[&str]) {
        let words = self.words();
        for part in parts {
            assert!(words.contains(part), "{part:?} is not in {words}");
        }
    }
}

/// A replica of `Deployment/serve` that has held a whole card for ten hours.
fn server(number: u32, change: Value) -> Value {
    let admitted = json!({"main": {"workload": "serve", "setup": {"isServer": true}}});
    let decision = "Chose a full card, nvidia.com/gpu: it is a server (restartPolicy Always), whose peak follows its traffic.";
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "serve-5d", "uid": "u", "controller": true});
    let pod = json!({
        "metadata": {
            "namespace": "lab", "name": format!("serve-5d-{number}"), "ownerReferences": [owner],
            "creationTimestamp": "2030-01-01T13:59:00Z", "labels": {"pod-template-hash": "5d"},
            "annotations": {
                "migfit.io/admitted": admitted.to_string(), "migfit.io/decision": decision,
                "migfit.io/slice": "gpu0", "migfit.io/peak": "6Gi",
            },
        },
        "spec": {"nodeName": "a", "containers": [{"name": "main"}]},
        "status": {
            "startTime": "2030-01-01T13:59:30Z",
            "containerStatuses": [{
                "name": "main", "containerID": format!("containerd://{}", number.to_string().repeat(64)),
                "state": {"running": {"startedAt": "2030-01-01T14:00:00Z"}},
            }],
        },
    });
    merged(pod, change)
}
