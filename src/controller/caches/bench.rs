//! `make bench`: how long the webhook takes on a large cluster, from the request's bytes to the
//! answer's. A pod that refers to ConfigMaps waits for the API server besides.

use axum::body::{Body, to_bytes};
use axum::http::Request;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, from_value, json};
use tower::ServiceExt;

use super::fixed::store;
use super::*;
use crate::admission::{self, assumed};
use crate::api::{kueue, names};
use crate::controller::testing::offline_client;
use crate::device::catalog;

const NODES: usize = 5000;
const WORKLOADS: usize = 10_000;
const NAMESPACES: usize = 100;
const CACHED_PODS: usize = 150_000;
const JOBS: usize = 10_000;
const QUEUED: usize = 10_000;
const REVIEWS: usize = 5000;
/// A new inventory remembers nothing of earlier pods.
const REVIEWS_PER_INVENTORY: usize = 100;

fn namespace_of(number: usize) -> String {
    format!("n{}", number % NAMESPACES)
}

/// One Job in seven has had a pod run out of memory.
fn has_failed(job: usize) -> bool {
    job.is_multiple_of(7)
}

fn job(number: usize) -> Job {
    let name = format!("j{number}");
    from_value(json!({
        "metadata": {"name": name, "uid": name, "namespace": namespace_of(number)},
        "spec": {"backoffLimit": 6},
        "status": {"failed": u8::from(has_failed(number))},
    }))
    .unwrap()
}

fn owned_by(job: usize) -> Value {
    let name = format!("j{job}");
    json!([{"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": name, "controller": true}])
}

fn cached_pod(number: usize) -> PodSummary {
    let job = number % JOBS;
    let record = json!({"main": {"workload": format!("w{job}"), "setup": {"device": "9728Mi"}}});
    let limits = json!({"nvidia.com/mig-1g.10gb": "1"});
    let state = if number < JOBS && has_failed(job) {
        json!({"terminated": {"exitCode": 1, "message": "CUDA out of memory"}})
    } else {
        json!({"running": {}})
    };
    from_value(json!({
        "metadata": {
            "name": format!("p{number}"),
            "namespace": namespace_of(job),
            "ownerReferences": owned_by(job),
            "annotations": {names::ADMITTED: record.to_string()},
        },
        "spec": {
            "nodeName": format!("node-{}", number % NODES),
            "containers": [{"name": "main", "resources": {"limits": limits}}],
        },
        "status": {"containerStatuses": [{"name": "main", "state": state}]},
    }))
    .unwrap()
}

fn agent(node: usize) -> PodSummary {
    let name = format!("node-{node}");
    from_value(json!({
        "metadata": {"name": name, "namespace": "migfit-system", "labels": {names::COMPONENT_LABEL: "agent"}},
        "spec": {"nodeName": name, "containers": []},
        "status": {"containerStatuses": [{"name": "agent", "state": {"running": {}}}]},
    }))
    .unwrap()
}

/// What the runs of all sweeps have in common.
fn shared_by_sweeps() -> String {
    let pod: Pod = from_value(pod(0)).unwrap();
    let cluster = assumed::snapshot(&catalog::model("l4").unwrap(), &pod, None);
    let decided = admission::decide(&pod, &cluster)
        .unwrap()
        .containers
        .remove(0);
    decided.admitted.setup.relation.unwrap().shared
}

fn quota(number: usize) -> ResourceQuota {
    let hard = json!({"requests.nvidia.com/gpu": "64", "requests.nvidia.com/mig-1g.10gb": "500", "requests.nvidia.com/mig-3g.40gb": "64"});
    from_value(json!({
        "metadata": {"name": "gpus", "namespace": namespace_of(number)},
        "spec": {"hard": hard},
        "status": {"hard": hard},
    }))
    .unwrap()
}

fn caches() -> Caches {
    let models =
        ["a100-80gb", "h100-80gb", "a100-40gb", "l4"].map(|key| catalog::model(key).unwrap());
    let nodes = (0..NODES).map(|number| {
        let model = &models[number % models.len()];
        let (mut node, mut gpu_node) = assumed::node(
            &format!("node-{number}"),
            model,
            8,
            !model.profiles.is_empty(),
        );
        node.labels_mut().extend([
            ("nvidia.com/gpu.product".into(), model.name.clone()),
            ("zone".into(), (number % 3).to_string()),
        ]);
        if let Some(smallest) = model.plain_profiles().min_by_key(|profile| profile.memory) {
            for card in &mut gpu_node.status.as_mut().unwrap().cards {
                let busy = |start| json!({"slice": smallest.at(start), "busy": true});
                card.devices = from_value((0..card.index).map(busy).collect()).unwrap();
            }
        }
        (node, gpu_node)
    });
    let (nodes, gpu_nodes): (Vec<_>, Vec<_>) = nodes.unzip();
    let run = |number: usize| {
        json!({"outcome": "Succeeded", "size": number + 1, "peak": format!("{}Mi", 3000 + 700 * number), "capacity": "79Gi", "framework": "jax",
            "setup": {"image": names::short_hash("lab/tool:1.0")}, "pythonPath": ""})
    };
    let shared = shared_by_sweeps();
    // Their peaks disagree, which is the most work.
    let related_run = |number: usize| {
        let settings: Vec<_> = (0..16)
            .map(|name| format!("{name}={}", number % (name + 1)))
            .collect();
        let relation = json!({"shared": shared, "settings": settings.join(" ")});
        json!({"outcome": "Succeeded", "peak": format!("{}Gi", 4 + number % 2 * 20), "capacity": "79Gi", "setup": {"relation": relation}})
    };
    let workloads = (0..WORKLOADS).map(|number| {
        let history: Value = if is_of_a_sweep(number) {
            (0..20).map(related_run).collect()
        } else {
            (0..20).map(run).collect()
        };
        let metadata = json!({"name": format!("w{number}"), "namespace": namespace_of(number)});
        from_value(json!({"metadata": metadata, "spec": {}, "status": {"history": history}}))
            .unwrap()
    });
    let namespace = |number| {
        from_value(
            json!({"metadata": {"name": format!("n{number}"), "labels": {MODE_LABEL: "enforce"}}}),
        )
        .unwrap()
    };
    let caches = Caches {
        pods: store(
            (0..CACHED_PODS)
                .map(cached_pod)
                .chain((0..NODES).map(agent)),
        ),
        nodes: store(nodes),
        gpu_nodes: store(gpu_nodes),
        workloads: store(workloads),
        namespaces: store((0..NAMESPACES).map(namespace)),
        quotas: store((0..NAMESPACES).map(quota)),
        jobs: store((0..JOBS).map(job)),
        // A pod that needed the API server would come back unchanged.
        ..Caches::empty(offline_client())
    };
    caches.index_afresh();
    assert_eq!(caches.failures_of(Some(&job(7)), &Pod::default()).len(), 1);
    caches
}

fn is_of_a_sweep(number: usize) -> bool {
    number.is_multiple_of(10)
}

/// Each is a Job's pod. One in ten is of a sweep, and one in three selects a zone.
fn pod(number: usize) -> Value {
    let named =
        json!({names::WORKLOAD: format!("w{number}"), names::SIZE: (number % 20 + 1).to_string()});
    let annotations = (!is_of_a_sweep(number)).then_some(named);
    let container = json!({"name": "main", "image": "lab/tool:1.0", "command": ["sh", "-c", "cd /work && python train.py --batch 8"],
        "resources": {"limits": {"nvidia.com/gpu": "1"}}});
    let spec = json!({"restartPolicy": "Never", "containers": [container], "nodeSelector": number.is_multiple_of(3).then(|| json!({"zone": "1"}))});
    json!({"metadata": {"annotations": annotations, "ownerReferences": owned_by(number)}, "spec": spec})
}

/// Kueue's Workload for that pod's Job.
fn queued(number: usize) -> Value {
    let mut template = pod(number);
    let owners = template["metadata"]["ownerReferences"].take();
    let metadata = json!({"name": format!("q{number}"), "namespace": namespace_of(number), "ownerReferences": owners});
    let spec =
        json!({"queueName": "q", "podSets": [{"name": "main", "count": 1, "template": template}]});
    json!({"apiVersion": kueue::API_VERSION, "kind": "Workload", "metadata": metadata, "spec": spec})
}

/// Each namespace has its own ClusterQueue, all in one cohort.
fn kueue_caches() -> KueueCaches {
    let local = |number| {
        let name = namespace_of(number);
        json!({"metadata": {"name": "q", "namespace": name}, "spec": {"clusterQueue": name}})
    };
    let cluster = |number| {
        let flavor =
            json!({"name": "f", "resources": [{"name": names::GPU_SHARES, "nominalQuota": 280}]});
        let group = json!({"coveredResources": [names::GPU_SHARES], "flavors": [flavor]});
        json!({"metadata": {"name": namespace_of(number)}, "spec": {"cohortName": "c", "resourceGroups": [group]}})
    };
    KueueCaches {
        workloads: store((0..QUEUED).map(|number| from_value(queued(number)).unwrap())),
        local_queues: store((0..NAMESPACES).map(|number| from_value(local(number)).unwrap())),
        cluster_queues: store((0..NAMESPACES).map(|number| from_value(cluster(number)).unwrap())),
        flavors: store([from_value(json!({"metadata": {"name": "f"}})).unwrap()]),
    }
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn bench_a_webhook_decision() {
    let times = time_reviews(caches(), pod).await;
    println!(
        "a decision with {NODES} nodes, {WORKLOADS} workloads, {JOBS} Jobs and {CACHED_PODS} pods: {times}"
    );
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn bench_a_price_for_kueue() {
    let caches = Caches {
        kueue: Some(kueue_caches()),
        ..caches()
    };
    let times = time_reviews(caches, queued).await;
    println!("a price on that cluster, with {QUEUED} Workloads in {NAMESPACES} queues: {times}");
}

async fn time_reviews(caches: Caches, object: fn(usize) -> Value) -> String {
    let caches = Arc::new(caches);
    let started = Instant::now();
    caches.update_inventory();
    println!(
        "working out the load ahead of time: {:.2?}",
        started.elapsed()
    );
    let router = crate::controller::webhook::server::router(caches.clone());
    let mut times = Vec::new();
    for number in 0..REVIEWS {
        if number.is_multiple_of(REVIEWS_PER_INVENTORY) {
            caches.update_inventory();
        }
        let review = json!({"request": {"uid": "u", "operation": "CREATE", "namespace": namespace_of(number), "object": object(number)}});
        let request = Request::post("/mutate")
            .header("content-type", "application/json")
            .body(Body::from(review.to_string()));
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
    let [median, p99, most] =
        [REVIEWS / 2, REVIEWS * 99 / 100, REVIEWS - 1].map(|index| times[index]);
    format!("median {median:.2?}, p99 {p99:.2?}, most {most:.2?}")
}
