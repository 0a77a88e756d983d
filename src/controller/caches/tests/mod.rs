//! Pods go through the webhook, which decides by caches with fixed contents.

mod evidence;
mod kueue;
mod load;
mod priority;

use axum::body::{Body, to_bytes};
use axum::http::Request;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Pod;
use serde::de::DeserializeOwned;
use serde_json::{Value, from_value, json};
use tower::ServiceExt;

use super::fixed::store;
use super::*;
use crate::admission::{self, assumed};
use crate::api::names;
use crate::controller::testing::offline_client;
use crate::controller::webhook::server::{Source, router};
use crate::device::catalog;

const GPU: &str = "nvidia.com/gpu";
const FULL: &str = "nvidia.com/mig-7g.80gb";
const SMALL: &str = "nvidia.com/mig-1g.10gb";

#[derive(Clone, Default)]
struct Cluster {
    nodes: Vec<(Node, GpuNode)>,
    pods: Vec<Value>,
    annotations: Value,
    quotas: Vec<Value>,
    volumes: Vec<Value>,
    workloads: Vec<Value>,
    jobs: Vec<Value>,
    default_policy: Policy,
}

fn parsed<T: DeserializeOwned>(values: &[Value]) -> Vec<T> {
    from_value(json!(values)).unwrap()
}

fn merged(mut base: Value, extra: Value) -> Value {
    json_patch::merge(&mut base, &extra);
    base
}

fn a100s(cards: u32) -> Cluster {
    Cluster::default().with_node("a", "a100-80gb", cards)
}

impl Cluster {
    fn with_node(mut self, name: &str, key: &str, cards: u32) -> Self {
        let model = catalog::model(key).unwrap();
        self.nodes.push(assumed::node(
            name,
            &model,
            cards,
            !model.profiles.is_empty(),
        ));
        self.pods.push(json!({
            "metadata": {"name": name, "namespace": "migfit-system", "labels": {names::COMPONENT_LABEL: "agent"}},
            "spec": {"nodeName": name, "containers": []},
            "status": {"containerStatuses": [{"name": "agent", "state": {"running": {}}}]},
        }));
        self
    }

    /// Gives each a name, a UID and an age, as the API server would.
    fn with_pods(mut self, pods: impl IntoIterator<Item = Value>) -> Self {
        for pod in pods {
            self.pods.push(stored(pod, self.pods.len()));
        }
        self
    }

    fn caches(&self) -> Arc<Caches> {
        let metadata = json!({"name": "lab", "labels": {MODE_LABEL: "enforce"}, "annotations": self.annotations});
        let (nodes, gpu_nodes): (Vec<_>, Vec<_>) = self.nodes.iter().cloned().unzip();
        let caches = Caches {
            nodes: store(nodes),
            gpu_nodes: store(gpu_nodes),
            pods: store(parsed(&self.pods)),
            namespaces: store(parsed(&[json!({"metadata": metadata})])),
            quotas: store(parsed(&self.quotas)),
            volumes: store(parsed(&self.volumes)),
            workloads: store(parsed(&self.workloads)),
            jobs: store(parsed(&self.jobs)),
            default_policy: self.default_policy,
            ..Caches::empty(offline_client())
        };
        caches.index_afresh();
        Arc::new(caches)
    }

    async fn gives(&self, pod: &Value) -> String {
        resource(&admit(&self.caches(), pod).await)
    }

    /// Of its last pod.
    async fn would_replace(&self) -> bool {
        let pod: Pod = from_value(self.pods.last().unwrap().clone()).unwrap();
        let snapshot = self.caches().snapshot("lab", &pod).await.unwrap();
        admission::decide(&pod, &snapshot).unwrap().changes(&pod)
    }
}

fn stored(mut pod: Value, number: usize) -> Value {
    let name = format!("p{number:03}");
    if pod["metadata"]["annotations"][names::REPLACING].is_string() {
        pod["metadata"]["annotations"][names::REPLACING] = name.clone().into();
    }
    let created = jiff::Timestamp::from_second(number as i64).unwrap();
    merged(
        pod,
        json!({"metadata": {"name": name, "uid": name, "namespace": "lab", "creationTimestamp": created}}),
    )
}

fn asking(resource: &str) -> Value {
    let container =
        json!({"name": "main", "image": "lab/tool:1.0", "resources": {"limits": {resource: "1"}}});
    json!({"metadata": {}, "spec": {"restartPolicy": "Never", "containers": [container]}})
}

/// It fits the smallest slice.
fn small_job() -> Value {
    merged(
        asking(GPU),
        json!({"metadata": {"annotations": {names::MEMORY: "6Gi", names::WORKLOAD: "w"}}}),
    )
}

fn resource(pod: &Value) -> String {
    let limits = pod["spec"]["containers"][0]["resources"]["limits"]
        .as_object()
        .unwrap();
    limits.keys().next().unwrap().clone()
}

fn decision(pod: &Value) -> &str {
    pod["metadata"]["annotations"][names::DECISION]
        .as_str()
        .unwrap()
}

async fn review(caches: &Arc<Caches>, pod: &Value, dry_run: bool) -> (Value, Value) {
    let request = json!({"uid": "u", "operation": "CREATE", "namespace": "lab", "object": pod, "dryRun": dry_run});
    let request = Request::post("/mutate")
        .header("content-type", "application/json")
        .body(Body::from(json!({"request": request}).to_string()));
    let response = router(caches.clone())
        .oneshot(request.unwrap())
        .await
        .unwrap();
    let body = to_bytes(response.into_body(), usize::MAX).await.unwrap();
    let response = serde_json::from_slice::<Value>(&body).unwrap()["response"].take();
    let mut pod = pod.clone();
    if let Some(patch) = from_value::<Option<ByteString>>(response["patch"].clone()).unwrap() {
        json_patch::patch(
            &mut pod,
            &serde_json::from_slice::<json_patch::Patch>(&patch.0).unwrap(),
        )
        .unwrap();
    }
    (pod, response["warnings"].clone())
}

async fn admit(caches: &Arc<Caches>, pod: &Value) -> Value {
    review(caches, pod, false).await.0
}
