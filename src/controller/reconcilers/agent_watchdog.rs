//! Zeroes the device counts of a node whose agent has crashed.
//!
//! The kubelet takes up to ten seconds to do so, and until then fails every pod that is bound for a device.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};

use crate::cluster::pods;
use crate::controller::caches::Caches;
use crate::controller::{Reconciler, first_error};

const KUBELET_CATCHES_UP: Duration = Duration::from_secs(15);

/// Acts on changes only: a node that has had no agent for long may now be another plugin's.
#[derive(Default)]
pub struct Guard {
    last: Option<Seen>,
    /// Nodes whose counts could not be zeroed, and when their trouble was seen.
    owed: BTreeMap<String, Instant>,
}

struct Seen {
    with_agent: BTreeSet<String>,
    /// Node and pod UID.
    rejections: BTreeSet<(String, String)>,
}

impl Seen {
    fn in_pods(pods: &[Arc<Pod>], own_namespace: &str) -> Self {
        Self {
            with_agent: nodes_with_agent(pods, own_namespace),
            rejections: rejections(pods),
        }
    }

    fn troubled_since<'a>(&'a self, last: &'a Self) -> impl Iterator<Item = &'a String> {
        let rejected_on = self
            .rejections
            .difference(&last.rejections)
            .map(|(node, _)| node);
        last.with_agent
            .difference(&self.with_agent)
            .chain(rejected_on)
    }
}

pub fn nodes_with_agent(pods: &[Arc<Pod>], own_namespace: &str) -> BTreeSet<String> {
    let is_agent = |pod: &&Arc<Pod>| {
        pod.metadata.namespace.as_deref() == Some(own_namespace)
            && pods::is_agent(pod)
            && pods::container_statuses(pod).any(|status| {
                status
                    .state
                    .as_ref()
                    .is_some_and(|state| state.running.is_some())
            })
    };
    pods.iter()
        .filter(is_agent)
        .filter_map(|pod| pods::node_name(pod).map(String::from))
        .collect()
}

fn rejections(pods: &[Arc<Pod>]) -> BTreeSet<(String, String)> {
    let was_rejected = |pod: &&Arc<Pod>| {
        pod.status
            .as_ref()
            .and_then(|status| status.reason.as_deref())
            == Some("UnexpectedAdmissionError")
            && !pods::pod_gpus(pod).is_empty()
    };
    pods.iter()
        .filter(was_rejected)
        .filter_map(|pod| Some((pods::node_name(pod)?.to_owned(), pod.uid()?)))
        .collect()
}

impl Reconciler for Guard {
    const NAME: &'static str = "guard";

    async fn pass(&mut self, caches: &Caches) -> Result<()> {
        let now = Seen::in_pods(&caches.pods.state(), &caches.own_namespace);
        self.owed
            .retain(|_, since| since.elapsed() < KUBELET_CATCHES_UP);
        if let Some(last) = &self.last {
            self.owed.extend(
                now.troubled_since(last)
                    .map(|node| (node.clone(), Instant::now())),
            );
        }
        self.last = Some(now);
        let mut results = Vec::new();
        for (node, gpu_node) in caches.gpu_nodes_with_nodes() {
            let Some(since) = self.owed.remove(&node.name_any()) else {
                continue;
            };
            if gpu_node
                .status
                .as_ref()
                .is_some_and(|status| status.is_served(&node))
            {
                results.push(zero_counts(caches, &node).await.inspect_err(|_| {
                    self.owed.insert(node.name_any(), since);
                }));
            }
        }
        first_error(results)
    }
}

async fn zero_counts(caches: &Caches, node: &Node) -> Result<()> {
    let zeroes: pods::Counts = pods::node_gpus(node)
        .into_keys()
        .map(|resource| (resource, 0))
        .collect();
    if !zeroes.is_empty() {
        tracing::warn!(
            node = node.name_any(),
            "the agent is gone or a pod was rejected; zeroing the device counts"
        );
        let (nodes, patch) = (
            Api::<Node>::all(caches.client.clone()),
            Patch::Merge(pods::counts_patch(&zeroes)),
        );
        nodes
            .patch_status(&node.name_any(), &PatchParams::default(), &patch)
            .await
            .context("cannot zero a node's counts")?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn seen(state: &str) -> Seen {
        let agent = json!({
            "metadata": {"namespace": "own", "labels": {"app.kubernetes.io/component": "agent"}},
            "spec": {"nodeName": "a", "containers": []},
            "status": {"containerStatuses": [{"state": {state: {}}}]},
        });
        Seen::in_pods(&[Arc::new(serde_json::from_value(agent).unwrap())], "own")
    }

    #[test]
    fn a_node_is_troubled_when_its_agent_stops_and_not_for_ever_after() {
        let troubled = |last, now| {
            seen(now)
                .troubled_since(&seen(last))
                .cloned()
                .collect::<Vec<_>>()
        };
        assert_eq!(troubled("running", "terminated"), ["a"]);
        assert!(troubled("terminated", "waiting").is_empty());
        assert!(troubled("running", "running").is_empty());
    }
}
