//! `make bench`: how long the webhook takes on a large cluster, from the request's bytes to the answer's.

use axum::body::{Body, to_bytes};
use axum::http::Request;
use kube::runtime::reflector;
use kube::runtime::watcher::Event;
use serde_json::{Value, from_value, json};
use tower::ServiceExt;

use super::*;
use crate::admission::assumed;
use crate::device::catalog;

const NODES: usize = 5000;
const WORKLOADS: usize = 10_000;
const NAMESPACES: usize = 100;
const PODS: usize = 5000;

fn store<K: Resource<DynamicType = ()> + Clone>(objects: impl IntoIterator<Item = K>) -> Store<K> {
    let (store, mut writer) = reflector::store();
    let events = objects.into_iter().map(Event::InitApply);
    [Event::Init]
        .into_iter()
        .chain(events)
        .chain([Event::InitDone])
        .for_each(|event| writer.apply_watcher_event(&event));
    store
}

fn caches() -> Caches {
    let models =
        ["a100-80gb", "h100-80gb", "a100-40gb", "l4"].map(|key| catalog::model(key).unwrap());
    let nodes = (0..NODES).map(|number| {
        let model = &models[number % models.len()];
        let (mut node, gpu_node) = assumed::node(
            &format!("node-{number}"),
            model,
            8,
            !model.profiles.is_empty(),
        );
        node.labels_mut().extend([
            ("nvidia.com/gpu.product".into(), model.name.clone()),
            ("zone".into(), (number % 3).to_string()),
        ]);
        (node, gpu_node)
    });
    let (nodes, gpu_nodes): (Vec<_>, Vec<_>) = nodes.unzip();
    let run = |number: usize| {
        json!({"outcome": "Succeeded", "size": number + 1, "peak": format!("{}Mi", 3000 + 700 * number), "capacity": "79Gi", "framework": "jax",
            "setup": {"image": names::short_hash("lab/tool:1.0")}, "pythonPath": ""})
    };
    let workloads = (0..WORKLOADS).map(|number| {
        let metadata = json!({"name": format!("w{number}"), "namespace": format!("n{}", number % NAMESPACES)});
        from_value(json!({"metadata": metadata, "spec": {}, "status": {"history": (0..20).map(run).collect::<Value>()}})).unwrap()
    });
    let namespace = |number| {
        from_value(
            json!({"metadata": {"name": format!("n{number}"), "labels": {MODE_LABEL: "enforce"}}}),
        )
        .unwrap()
    };
    let caches = Caches {
        // Nothing listens there, so a pod that needed the API server would come back unchanged.
        client: kube::Config::new("http://127.0.0.1:1".parse().unwrap())
            .try_into()
            .unwrap(),
        own_namespace: "migfit-system".into(),
        trigger: Trigger::default(),
        pods: store([]),
        nodes: store(nodes),
        gpu_nodes: store(gpu_nodes),
        workloads: store(workloads),
        workload_index: NamespaceIndex::default(),
        namespaces: store((0..NAMESPACES).map(namespace)),
        quotas: store([]),
        jobs: store([]),
        fleet: watch::Sender::default(),
    };
    caches
        .workload_index
        .note(&Event::InitDone, &caches.workloads);
    caches.update_fleet();
    caches
}

/// One in ten is new work, and one in three selects a zone.
fn review(number: usize) -> String {
    let workload = if number.is_multiple_of(10) {
        format!("new{number}")
    } else {
        format!("w{number}")
    };
    let annotations =
        json!({names::WORKLOAD: workload, names::SIZE: (number % 20 + 1).to_string()});
    let container = json!({"name": "main", "image": "lab/tool:1.0", "command": ["sh", "-c", "cd /work && python train.py --batch 8"],
        "resources": {"limits": {"nvidia.com/gpu": "1"}}});
    let spec = json!({"restartPolicy": "Never", "containers": [container], "nodeSelector": number.is_multiple_of(3).then(|| json!({"zone": "1"}))});
    let pod = json!({"metadata": {"annotations": annotations}, "spec": spec});
    json!({"request": {"uid": "u", "operation": "CREATE", "namespace": format!("n{}", number % NAMESPACES), "object": pod}}).to_string()
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn bench_a_webhook_decision() {
    let router = crate::controller::webhook::server::router(Arc::new(caches()));
    let mut times = Vec::new();
    for number in 0..PODS {
        let request = Request::post("/mutate")
            .header("content-type", "application/json")
            .body(Body::from(review(number)));
        let started = Instant::now();
        let response = router.clone().oneshot(request.unwrap()).await.unwrap();
        let body = to_bytes(response.into_body(), usize::MAX).await.unwrap();
        times.push(started.elapsed());
        assert!(
            String::from_utf8_lossy(&body).contains("JSONPatch"),
            "{body:?}"
        );
    }
    times.sort();
    let [median, p99, most] = [PODS / 2, PODS * 99 / 100, PODS - 1].map(|index| times[index]);
    println!(
        "a decision with {NODES} nodes and {WORKLOADS} workloads: median {median:.2?}, p99 {p99:.2?}, most {most:.2?}"
    );
}
