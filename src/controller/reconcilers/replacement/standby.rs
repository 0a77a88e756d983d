//! What every replica does, so that the death of the leader costs no pod its place and no Job a success.
//!
//! Neither write rests on a decision, and each can be repeated.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::writes;
use crate::controller::caches::Caches;

const INTERVAL: Duration = Duration::from_secs(1);
/// A leader that is well has placed a new pod by then.
const PLACE_AFTER: Duration = Duration::from_secs(2);

pub async fn stand_by(caches: Arc<Caches>) -> Result<()> {
    loop {
        tokio::time::sleep(INTERVAL).await;
        for error in catch_up(&caches, Instant::now()).await {
            tracing::warn!(error = format!("{error:#}"), "trying again");
        }
    }
}

async fn catch_up(caches: &Caches, now: Instant) -> Vec<anyhow::Error> {
    let mut errors = Vec::new();
    for pod in caches.successors.bound_while_marked() {
        errors.extend(writes::finish(&caches.client, &pod).await.err());
    }
    for successor in caches.successors.all() {
        if !successor.is_placed && now >= successor.seen + PLACE_AFTER {
            errors.extend(writes::keep_place(caches, &successor).await.err());
        }
    }
    errors
}

#[cfg(test)]
mod tests {
    use kube::runtime::watcher::Event;
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::api::names::REPLACING;
    use crate::controller::caches::fixed::store;
    use crate::controller::testing::client_answering;

    #[tokio::test]
    async fn a_bound_pod_is_seen_to_at_once_and_a_new_one_if_the_leader_is_late() {
        let pod = |name: &str, mark: Value, node: Value| {
            let owner =
                json!({"apiVersion": "batch/v1", "kind": "Job", "uid": "j", "controller": true});
            let metadata = json!({"namespace": "lab", "name": name, "uid": name, "ownerReferences": [owner], "annotations": mark});
            from_value(json!({"metadata": metadata, "spec": {"nodeName": node}})).unwrap()
        };
        let marked = |name: &str, node| pod(name, json!({REPLACING: name}), node);
        let (client, calls) = client_answering(404, "NotFound");
        let mut caches = Caches::empty(client);
        caches.pods = store([pod("new", Value::Null, Value::Null)]);
        for event in [
            Event::Apply(marked("bound", json!("a"))),
            Event::Apply(marked("waiting", Value::Null)),
            Event::Apply(marked("unmarked", json!("a"))),
            Event::Apply(pod("unmarked", Value::Null, json!("a"))),
            Event::Delete(marked("old", Value::Null)),
            Event::Apply(pod("new", Value::Null, Value::Null)),
        ] {
            caches.successors.update(&event);
        }
        let seen = caches.successors.all()[0].seen;
        for now in [seen, seen + PLACE_AFTER] {
            assert!(catch_up(&caches, now).await.is_empty());
        }
        let calls = calls.lock().unwrap();
        let paths = calls
            .iter()
            .filter_map(|(path, _)| path.split("pods/").nth(1));
        assert_eq!(paths.collect::<Vec<_>>(), ["bound", "bound", "new/status"]);
    }
}
