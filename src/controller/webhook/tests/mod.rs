//! AdmissionReviews go into the router, and the patches that come out are applied as the API server would.

mod alphafold3;
mod environment;
mod kinds;
mod launchers;
mod learning;
mod probe;
mod protocol;
mod quotas;
mod sizing;
mod workloads;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use axum::body::{Body, to_bytes};
use axum::http::Request;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{Node, Pod};
use serde_json::{Value, json};
use tower::ServiceExt;

use super::server::{Source, router};
use crate::admission::ClusterSnapshot;
use crate::admission::assumed;
use crate::api::gpu_node::GpuNode;
use crate::cluster::history::History;
use crate::cluster::inventory::Inventory;
use crate::cluster::limit_range::LimitRanges;
use crate::cluster::owner::Owner;
use crate::cluster::quota;
use crate::device::catalog;
use crate::frameworks::{DetectedFramework, Framework, Learned};
use crate::sizing::{Outcome, Run};
use crate::units::Mib;

const GPU: &str = "nvidia.com/gpu";
const FULL: &str = "nvidia.com/mig-7g.80gb";
const SMALL: &str = "nvidia.com/mig-1g.10gb";

#[derive(Clone)]
struct Cluster {
    is_warm: bool,
    namespace: Value,
    nodes: Vec<(Node, GpuNode)>,
    quotas: Value,
    limit_ranges: Value,
    is_replaceable: bool,
    config_maps: Value,
    jax_cache: Value,
    owner: Owner,
    /// Of every workload.
    history: History,
}

fn node(name: &str, key: &str, cards: u32, mig_enabled: bool) -> (Node, GpuNode) {
    assumed::node(name, &catalog::model(key).unwrap(), cards, mig_enabled)
}

/// Enforce mode, two A100s in MIG mode, and no history.
fn fresh() -> Cluster {
    Cluster {
        is_warm: true,
        namespace: json!({"metadata": {"name": "lab", "labels": {"migfit.io/mode": "enforce"}}}),
        nodes: vec![node("a", "a100-80gb", 2, true)],
        quotas: json!([]),
        limit_ranges: json!([]),
        is_replaceable: false,
        config_maps: json!({}),
        jax_cache: Value::Null,
        owner: Owner::default(),
        history: History::default(),
    }
}

/// After a JAX run of 100 seconds on a full card.
fn measured(peak_mib: u64) -> Cluster {
    let run = Run {
        outcome: Outcome::Succeeded,
        peak: Some(Mib(peak_mib)),
        capacity: Some(Mib(80896)),
        seconds: Some(100),
        sm_count: Some(98),
        ..Run::default()
    };
    let seen = DetectedFramework {
        framework: Some(Framework::Jax),
        ..DetectedFramework::default()
    };
    Cluster {
        history: History {
            runs: vec![run],
            learned: Learned {
                seen,
                ..Learned::default()
            },
            ..History::default()
        },
        ..fresh()
    }
}

fn from_json<T: serde::de::DeserializeOwned>(value: &Value) -> T {
    serde_json::from_value(value.clone()).unwrap()
}

impl Source for Cluster {
    fn own_namespace(&self) -> &str {
        "migfit-system"
    }

    async fn snapshot(&self, _: &str, pod: &Pod) -> Result<ClusterSnapshot> {
        ensure!(self.is_warm, "the cache is cold");
        let history = self.history.clone();
        Ok(ClusterSnapshot {
            namespace: from_json(&self.namespace),
            inventory: Arc::new(Inventory::new(
                &self
                    .nodes
                    .iter()
                    .cloned()
                    .map(|(node, gpu_node)| (node.into(), gpu_node.into()))
                    .collect::<Vec<_>>(),
            )),
            default_policy: Default::default(),
            quotas: quota::for_pod(&from_json::<Vec<_>>(&self.quotas), pod),
            limit_ranges: LimitRanges::read(&from_json::<Vec<_>>(&self.limit_ranges)),
            is_replaceable: self.is_replaceable,
            config_maps: from_json(&self.config_maps),
            jax_cache: from_json(&self.jax_cache),
            owner: self.owner,
            kueue: Default::default(),
            histories: Box::new(move |_| history.clone()),
        })
    }
}

struct Reviewed {
    pod: Value,
    warnings: String,
}

impl Cluster {
    fn in_mode(mut self, mode: &str) -> Self {
        self.namespace["metadata"]["labels"]["migfit.io/mode"] = mode.into();
        self
    }

    fn review(&self, operation: &str, namespace: &str, pod: &Value) -> Reviewed {
        let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview",
            "request": {"uid": "u", "operation": operation, "namespace": namespace, "object": pod, "aLaterField": 1}});
        let request = Request::post("/mutate")
            .header("content-type", "application/json")
            .body(Body::from(review.to_string()));
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .build()
            .unwrap();
        let body = runtime.block_on(async {
            let response = router(Arc::new(self.clone()))
                .oneshot(request.unwrap())
                .await
                .unwrap();
            to_bytes(response.into_body(), usize::MAX).await.unwrap()
        });
        let response = &serde_json::from_slice::<Value>(&body).unwrap()["response"];
        assert_eq!(
            (&response["uid"], &response["allowed"]),
            (&json!("u"), &json!(true))
        );
        let mut pod = pod.clone();
        if let Some(patch) = from_json::<Option<ByteString>>(&response["patch"]) {
            json_patch::patch(
                &mut pod,
                &serde_json::from_slice::<json_patch::Patch>(&patch.0).unwrap(),
            )
            .unwrap();
        }
        Reviewed {
            pod,
            warnings: from_json::<Vec<String>>(&response["warnings"]).join("\n"),
        }
    }

    /// Every admission is also checked to be idempotent.
    fn admit(&self, pod: &Value) -> Reviewed {
        let admitted = self.review("CREATE", "lab", pod);
        assert_eq!(
            self.review("CREATE", "lab", &admitted.pod).pod,
            admitted.pod,
            "a second admission changed it"
        );
        admitted
    }
}

impl Reviewed {
    fn annotation(&self, name: &str) -> &str {
        self.pod["metadata"]["annotations"][format!("migfit.io/{name}")]
            .as_str()
            .unwrap_or_default()
    }

    /// Of the container at a path under the spec. Requests and limits must agree.
    fn resource_of(&self, path: &str) -> &str {
        let resources = &self.pod["spec"].pointer(path).unwrap()["resources"];
        assert_eq!(resources["requests"], resources["limits"]);
        let names: Vec<_> = resources["limits"].as_object().unwrap().keys().collect();
        assert_eq!(names.len(), 1, "{names:?}");
        names[0]
    }

    fn resource(&self) -> &str {
        self.resource_of("/containers/0")
    }

    /// No name may stand twice, nor `value` beside `valueFrom`.
    fn env(&self) -> BTreeMap<&str, &str> {
        let list = self.pod["spec"]["containers"][0]["env"]
            .as_array()
            .map_or(&[][..], Vec::as_slice);
        assert!(
            list.iter()
                .all(|variable| variable["value"].is_null() || variable["valueFrom"].is_null())
        );
        let env: BTreeMap<_, _> = list
            .iter()
            .map(|v| {
                (
                    v["name"].as_str().unwrap(),
                    v["value"].as_str().unwrap_or_default(),
                )
            })
            .collect();
        assert_eq!(env.len(), list.len());
        env
    }
}

fn merged(mut base: Value, extra: Value) -> Value {
    json_patch::merge(&mut base, &extra);
    base
}

fn asking(resource: &str, count: u32) -> Value {
    let list = json!({resource: count.to_string()});
    json!({"resources": {"requests": list, "limits": list}})
}

fn container(name: &str, extra: Value) -> Value {
    let one = json!({GPU: "1"});
    merged(
        json!({"name": name, "image": "lab/tool:1.0", "resources": {"requests": one, "limits": one}}),
        extra,
    )
}

/// A pod with one GPU container, with merge patches for the pod and for the container.
fn pod(for_pod: Value, for_container: Value) -> Value {
    let base = json!({"metadata": {"name": "p"}, "spec": {"restartPolicy": "Never", "containers": [container("main", for_container)]}});
    merged(base, for_pod)
}

fn plain() -> Value {
    pod(json!({}), json!({}))
}

fn annotated(annotations: Value) -> Value {
    pod(json!({"metadata": {"annotations": annotations}}), json!({}))
}

fn env(pairs: &[(&str, &str)]) -> Value {
    json!({"env": pairs.iter().map(|(name, value)| json!({"name": name, "value": value})).collect::<Vec<_>>()})
}
