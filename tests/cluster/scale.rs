//! Figures that need a fast client beside the API server, for `make bench`. None of them is asserted.

use std::collections::HashMap;
use std::future::ready;
use std::time::{Duration, Instant};

use axum::Json;
use futures::{StreamExt, stream};
use k8s_openapi::ByteString;
use kube::Client;
use kube::api::{Patch, PatchParams, PostParams};
use kube::core::Request;
use serde_json::{Value, json};

use crate::bench::Process;
use crate::harness::*;

/// Does the work on threads of its own, in the control plane's network.
fn beside_the_api_server(cluster: &Cluster, work: impl AsyncFnOnce(&Cluster, Client) + Send) {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            enter_control_network(cluster.state());
            let runtime = tokio::runtime::Runtime::new().unwrap();
            runtime.block_on(async { work(cluster, client(cluster.state()).await).await });
        });
    });
}

async fn post(client: &Client, path: &str, object: &Value) -> Value {
    let request =
        Request::new(path).create(&PostParams::default(), object.to_string().into_bytes());
    client.request(request.unwrap()).await.unwrap()
}

async fn post_with_status(client: &Client, path: &str, object: Value) -> Value {
    let created = post(client, path, &object).await;
    let (name, patch) = (
        text(&created["metadata"]["name"]),
        Patch::Merge(json!({"status": object["status"]})),
    );
    let request =
        Request::new(path).patch_subresource("status", name, &PatchParams::default(), &patch);
    client.request(request.unwrap()).await.unwrap()
}

/// Registered as migfit's is. It answers the pods of each namespace with a fixed patch, or with none.
async fn start_an_idle_webhook(cluster: &Cluster, patches: [(&'static str, Option<Value>); 3]) {
    let namespaces = patches.each_ref().map(|(namespace, _)| *namespace);
    let patches = HashMap::from(patches.map(|(namespace, patch)| {
        (namespace, patch.map(|patch| json!({"patchType": "JSONPatch", "patch": ByteString(patch.to_string().into_bytes())})))
    }));
    let allow = move |Json(review): Json<Value>| {
        let mut response = json!({"uid": review["request"]["uid"], "allowed": true});
        if let Some(patch) = &patches[text(&review["request"]["namespace"])] {
            json_patch::merge(&mut response, patch);
        }
        ready(Json(
            json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}),
        ))
    };
    let [certificate, key, authority] =
        ["api.crt", "api.key", "ca.crt"].map(|name| cluster.state().join(name));
    let tls = axum_server::tls_rustls::RustlsConfig::from_pem_file(certificate, key)
        .await
        .unwrap();
    let server = axum_server::bind_rustls(
        "10.77.0.1:9443".parse::<std::net::SocketAddr>().unwrap(),
        tls,
    );
    let server = server.map(|tls| tls.acceptor(axum_server::accept::NoDelayAcceptor::new()));
    tokio::spawn(server.serve(axum::Router::new().fallback(allow).into_make_service()));
    let mut configuration = cluster.kubectl_get("mutatingwebhookconfiguration migfit");
    configuration["metadata"] = json!({"name": "idle"});
    let (webhook, bundle) = (
        &mut configuration["webhooks"][0],
        ByteString(std::fs::read(authority).unwrap()),
    );
    webhook["clientConfig"] = json!({"url": "https://10.77.0.1:9443/", "caBundle": bundle});
    webhook["namespaceSelector"] = json!({"matchLabels": {"bench": "idle"}});
    webhook["failurePolicy"] = "Fail".into();
    cluster.create([configuration]);
    for namespace in namespaces {
        cluster.kubectl(&format!("create namespace {namespace}"));
        cluster.kubectl(&format!("label namespace {namespace} bench=idle"));
    }
    tokio::time::sleep(Duration::from_secs(3)).await;
}

fn gated_pod(name: &str) -> Value {
    let pod = annotated(
        annotated(pod(name, GPU, ""), "memory", "8Gi"),
        "framework",
        "jax",
    );
    merged(
        pod,
        json!({"spec": {"schedulingGates": [{"name": "bench"}]}}),
    )
}

/// What migfit changes in a pod, from how it differs from one that no webhook has seen.
async fn migfits_patch(client: &Client) -> Value {
    let mut seen = Vec::new();
    for namespace in ["kube-public", "default"] {
        let pod = post(
            client,
            &format!("/api/v1/namespaces/{namespace}/pods"),
            &gated_pod("sample"),
        )
        .await;
        let container = merged(
            pod["spec"]["containers"][0].clone(),
            json!({"volumeMounts": null}),
        );
        seen.push(json!({"metadata": {"annotations": pod["metadata"]["annotations"]}, "spec": {"containers": [container]}}));
    }
    json!(json_patch::diff(&seen[0], &seen[1]))
}

#[test]
#[ignore = "a benchmark"]
fn bench_creating_a_pod() {
    const PODS: usize = 300;
    beside_the_api_server(
        &Cluster::with_one_a100("create", ""),
        async |cluster, client| {
            let least = json!([{"op": "add", "path": "/metadata/annotations/a", "value": "b"}]);
            let patches = [
                ("plain", None),
                ("marked", Some(least)),
                ("replayed", Some(migfits_patch(&client).await)),
            ];
            start_an_idle_webhook(cluster, patches).await;
            let turns = [
                ("default", SMALL),
                ("plain", GPU),
                ("marked", GPU),
                ("replayed", SMALL),
            ];
            let mut times = turns.map(|_| Vec::new());
            for number in 0..PODS {
                let pod = gated_pod(&format!("p{number}"));
                for (times, (namespace, resource)) in times.iter_mut().zip(turns) {
                    let started = Instant::now();
                    let created = post(
                        &client,
                        &format!("/api/v1/namespaces/{namespace}/pods"),
                        &pod,
                    )
                    .await;
                    times.push(started.elapsed());
                    assert_eq!(resource_of(&created), resource);
                    // So that what one pod sets off is not charged to the next.
                    tokio::time::sleep(Duration::from_millis(80)).await;
                }
            }
            let [sized, plain, marked, replayed] = times.map(|mut times| {
                times.sort();
                times[PODS / 2]
            });
            let [ratio, least, same] =
                [sized, marked, replayed].map(|time| time.div_duration_f64(plain));
            println!(
                "creating a pod: {sized:.2?}, {ratio:.2} x the {plain:.2?} with a webhook that does nothing"
            );
            println!("with a webhook that adds one annotation: {least:.2} x");
            println!("with a webhook that sends migfit's patch and decides nothing: {same:.2} x");
        },
    );
}

/// A copy of the real node, its agent and its running pod, with ten such pods on eight cards.
async fn add_node(client: &Client, name: String, [node, gpu_node, agent, running]: &[Value; 4]) {
    let copy = |object: &Value, name: &str| {
        let metadata = json!({"name": name, "uid": null, "resourceVersion": null, "managedFields": null, "ownerReferences": null});
        merged(object.clone(), json!({"metadata": metadata}))
    };
    let bound = |pod: &Value, pod_name: &str| {
        merged(copy(pod, pod_name), json!({"spec": {"nodeName": name}}))
    };
    post(client, "/api/v1/nodes", &copy(node, &name)).await;
    let mut devices = Vec::new();
    for number in 0..10 {
        let pod = post_with_status(
            client,
            "/api/v1/namespaces/default/pods",
            bound(running, &format!("{name}-{number}")),
        )
        .await;
        let mut device = gpu_node["status"]["cards"][0]["devices"][0].clone();
        device["slice"] = format!("1g.10gb@{}", number % 7).into();
        json_patch::merge(
            &mut device["holders"][0],
            &json!({"pod": pod["metadata"]["name"], "podUid": pod["metadata"]["uid"]}),
        );
        devices.push(device);
    }
    let mut gpu_node = merged(copy(gpu_node, &name), json!({"spec": {"cards": null}}));
    let cards = gpu_node["status"]["cards"].as_array_mut().unwrap();
    for card in cards.iter_mut() {
        card["uuid"] = format!("{}-{name}", text(&card["uuid"])).into();
    }
    for (card, devices) in cards.iter_mut().zip(devices.chunks(7)) {
        card["devices"] = devices.into();
    }
    post_with_status(client, "/apis/migfit.io/v1alpha1/gpunodes", gpu_node).await;
    post_with_status(
        client,
        "/api/v1/namespaces/migfit-system/pods",
        bound(agent, &name),
    )
    .await;
}

/// By anyone, but for the renewal of Leases and the API server's own housekeeping.
fn writes(cluster: &Cluster) -> f64 {
    let has_any = |line: &str, key: &str, values: &str| {
        values
            .split(' ')
            .any(|value| line.contains(&format!("{key}=\"{value}\"")))
    };
    let metrics = cluster.kubectl("get --raw /metrics");
    let counters = metrics.lines().filter(|line| {
        line.starts_with("apiserver_request_total")
            && has_any(line, "verb", "POST PUT PATCH APPLY DELETE")
            && has_any(
                line,
                "resource",
                "pods jobs events gpunodes gpuworkloads secrets mutatingwebhookconfigurations",
            )
    });
    counters
        .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
        .sum()
}

#[test]
#[ignore = "a benchmark"]
fn bench_a_controller_with_1000_nodes_and_10000_pods() {
    beside_the_api_server(
        &Cluster::start("large", &["a100-80gb:mig"; 8].join(","), ""),
        async |cluster, client| {
            cluster.kubectl("label node node-1 migfit.io/mig=keep");
            cluster.until("the cards are offered", 8, || cluster.count("node-1", FULL));
            let job = annotated(
                annotated(pod("real", GPU, "--seconds=9000"), "memory", "8Gi"),
                "framework",
                "jax",
            );
            cluster.create([job]);
            cluster.until("the pod is measured", true, || {
                cluster
                    .get(Kind::Pod, "real")
                    .to_string()
                    .contains("migfit.io/peak")
            });
            let mut gpu_node = cluster.get(Kind::GpuNode, "node-1");
            gpu_node["status"]["cards"]
                .as_array_mut()
                .unwrap()
                .sort_by_key(|card| card["devices"][0]["busy"] != true);
            let agent = cluster.own_pods("agent").remove(0);
            let originals = [
                cluster.get(Kind::Node, "node-1"),
                gpu_node,
                agent,
                cluster.get(Kind::Pod, "real"),
            ];
            // It would find the copies' nodes dead, and evict their pods.
            let manager = std::fs::read_to_string(
                cluster.state().join("control/kube-controller-manager.pid"),
            )
            .unwrap();
            cluster.run(&format!("on control kill -STOP {manager}"));
            let nodes = stream::iter(0..1000)
                .map(|number| add_node(&client, format!("copy-{number}"), &originals));
            nodes.buffer_unordered(8).collect::<()>().await;

            let writes_in = |seconds| {
                let before = writes(cluster);
                std::thread::sleep(Duration::from_secs(seconds));
                writes(cluster) - before
            };
            (0..60).find(|_| writes_in(10) == 0.0);
            let at_rest = writes_in(60);
            let replicas = cluster.own_pods("controller");
            for pod in &replicas {
                println!(
                    "a controller with 1000 nodes and 10000 pods: {}",
                    Process::of(cluster, pod).memory()
                );
            }
            println!("writes in a minute in which nothing changes: {at_rest}");
        },
    );
}
