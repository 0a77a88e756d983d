//! Whole passes over a long queue, against an API server that only counts.

use jiff::Timestamp;
use kube::runtime::watcher;
use serde_json::{Value, from_value, json};

use super::*;
use crate::admission::assumed;
use crate::api::names;
use crate::controller::caches::fixed::store;
use crate::controller::testing::{ApiCalls, client_with, context};
use crate::device::catalog;

const GPU: &str = "nvidia.com/gpu";

/// The webhook has missed it. The higher its number, the older it is.
fn pod(number: i64, resource: &str, owner: &str) -> Value {
    let owner =
        json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "uid": owner, "controller": true});
    let message = format!("Insufficient {resource}");
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {
            "namespace": "lab", "name": number.to_string(), "uid": number.to_string(),
            "creationTimestamp": Timestamp::from_second(-number).unwrap(),
            "ownerReferences": [owner], "annotations": {names::MEMORY: "30Gi"},
        },
        "spec": {"containers": [{"name": "main", "resources": {"limits": {resource: "1"}}}]},
        "status": {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": message}]},
    })
}

struct Queue {
    replacer: Replacer,
    context: ReconcileContext,
    calls: ApiCalls,
}

impl Queue {
    /// Beside two empty cards with MIG on.
    fn new(length: i64, pod: fn(i64) -> Value, is_webhook_up: bool) -> Self {
        let (client, calls) = client_with(move |_, path| {
            let Ok(number) = path.rsplit('/').next().unwrap().parse() else {
                let annotations = is_webhook_up.then(|| json!({names::DECISION: ""}));
                return (
                    201,
                    json!({"metadata": {"annotations": annotations}, "spec": {}}),
                );
            };
            let mut pod = pod(number);
            pod["metadata"]["annotations"][names::REPLACING] = number.to_string().into();
            (200, pod)
        });
        let (node, gpu_node) = assumed::node("a", &catalog::model("a100-80gb").unwrap(), 2, true);
        let agent = json!({
            "metadata": {"name": "agent", "namespace": "migfit-system", "labels": {names::COMPONENT_LABEL: "agent"}},
            "spec": {"nodeName": "a"},
            "status": {"containerStatuses": [{"state": {"running": {}}}]},
        });
        let mut caches = Caches::empty(client).enforcing("lab");
        caches.nodes = store([node]);
        caches.gpu_nodes = store([gpu_node]);
        let pods = (0..length).map(pod).chain([agent]);
        caches.pods = store(pods.map(|pod| from_value(pod).unwrap()));
        caches.index_afresh();
        Self {
            replacer: Replacer::default(),
            context: context(caches),
            calls,
        }
    }

    /// The number of calls, and the pods that were deleted.
    async fn pass(&mut self) -> (usize, Vec<String>) {
        let errors = self.replacer.pass(&self.context).await;
        assert!(errors.is_empty(), "{errors:?}");
        let calls = std::mem::take(&mut *self.calls.lock().unwrap());
        let uids = calls.iter().map(|(_, body)| &body["preconditions"]["uid"]);
        let deleted = uids.filter_map(|uid| Some(uid.as_str()?.to_owned()));
        (calls.len(), deleted.collect())
    }
}

#[tokio::test]
async fn of_a_long_queue_the_oldest_are_replaced_for_the_room_and_no_more_until_they_are_back() {
    let mut queue = Queue::new(10_000, |number| pod(number, GPU, "set"), true);
    let (calls, deleted) = queue.pass().await;
    assert_eq!(deleted, ["9999", "9998", "9997", "9996"]);
    assert_eq!(calls, 2 + 3 * 4);
    assert_eq!(queue.context.metrics.replacements.get(), 4);
    assert_eq!(queue.pass().await, (1, vec![]));
}

#[tokio::test]
async fn no_pod_is_replaced_while_the_webhook_is_out_of_reach() {
    let mut queue = Queue::new(20, |number| pod(number, GPU, "set"), false);
    assert_eq!(queue.pass().await, (2, vec![]));
}

#[tokio::test]
async fn after_an_outage_of_the_api_server_only_older_pods_are_replaced() {
    let first_is_new = |number| {
        let mut pod = pod(number, GPU, "set");
        if number == 0 {
            pod["metadata"]["creationTimestamp"] = json!(Timestamp::now());
        }
        pod
    };
    for (lists, expected) in [(1, &["2", "1", "0"][..]), (2, &["2", "1"])] {
        let mut queue = Queue::new(3, first_is_new, true);
        for _ in 0..lists {
            let relists = &queue.context.caches.relists;
            relists.update(&watcher::Event::<()>::InitDone, Timestamp::now());
        }
        assert_eq!(queue.pass().await.1, expected);
    }
}

#[tokio::test]
async fn alike_pods_take_one_read_and_others_no_more_than_the_limit() {
    const SLICE: &str = "nvidia.com/mig-3g.40gb";
    let mut alike = Queue::new(500, |number| pod(number, SLICE, "set"), true);
    // Those that the planner has room for are a group of their own.
    assert_eq!(alike.pass().await, (2, vec![]));
    let mut unlike = Queue::new(500, |number| pod(number, SLICE, &number.to_string()), true);
    assert_eq!(unlike.pass().await, (100, vec![]));
}

#[tokio::test]
async fn a_pod_whose_line_has_been_tried_twice_stops_its_group() {
    let mut queue = Queue::new(20, |number| pod(number, GPU, "set"), true);
    let mut deleted = Vec::new();
    for _ in 0..3 {
        deleted.push(queue.pass().await.1);
        // Each comes back as it was.
        let replacer = &mut queue.replacer;
        for uid in replacer.dealt_with.drain() {
            replacer.tries.pass_on(&uid, &uid, Instant::now());
        }
    }
    assert_eq!(deleted, [&["19", "18", "17", "16"][..], &["19"], &[]]);
}
