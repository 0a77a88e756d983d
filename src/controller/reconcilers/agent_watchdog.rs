//! Zeroes the device counts of a node whose agent has crashed.
//!
//! The kubelet takes up to ten seconds to do so, and until then fails every pod that is bound for a device.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::runtime::reflector::ObjectRef;
use kube::{Api, ResourceExt};

use crate::api::gpu_node::Role;
use crate::cluster::pod_summary::PodSummary;
use crate::cluster::pods::{self, Counts};
use crate::controller::caches::Caches;
use crate::controller::reconcile::{ReconcileContext, Reconciler};

const KUBELET_CATCHES_UP: Duration = Duration::from_secs(15);

/// Acts on changes only: a node that has had no agent for long may now be another plugin's.
#[derive(Default)]
pub struct AgentWatchdog {
    last: Option<AgentsAndRejections>,
    /// Nodes whose counts are yet to be zeroed, and when their trouble was seen.
    to_zero: BTreeMap<String, Instant>,
}

struct AgentsAndRejections {
    with_agent: BTreeSet<String>,
    /// Node and pod UID.
    rejections: BTreeSet<(String, String)>,
}

impl AgentsAndRejections {
    fn in_pods(pods: &[Arc<PodSummary>], own_namespace: &str) -> Self {
        let rejected = pods.iter().filter(|pod| pod.was_rejected);
        Self {
            with_agent: nodes_with_agent(pods, own_namespace),
            rejections: rejected
                .filter_map(|pod| pod.node_name.clone().zip(pod.uid()))
                .collect(),
        }
    }

    fn troubled_since<'a>(&'a self, last: &'a Self) -> impl Iterator<Item = &'a String> {
        let new_rejections = self.rejections.difference(&last.rejections);
        let lost_agent = last.with_agent.difference(&self.with_agent);
        lost_agent.chain(new_rejections.map(|(node, _)| node))
    }
}

pub fn nodes_with_agent(pods: &[Arc<PodSummary>], own_namespace: &str) -> BTreeSet<String> {
    pods.iter()
        .filter(|pod| pod.is_running_agent)
        .filter(|pod| pod.metadata.namespace.as_deref() == Some(own_namespace))
        .filter_map(|pod| pod.node_name.clone())
        .collect()
}

impl Reconciler for AgentWatchdog {
    const NAME: &str = "guard";

    async fn pass(&mut self, context: &ReconcileContext) -> Vec<anyhow::Error> {
        let caches = &context.caches;
        let now = AgentsAndRejections::in_pods(&caches.pods.state(), &caches.own_namespace);
        self.to_zero
            .retain(|_, since| since.elapsed() < KUBELET_CATCHES_UP);
        if let Some(last) = &self.last {
            for node in now.troubled_since(last) {
                self.to_zero.insert(node.clone(), Instant::now());
            }
        }
        self.last = Some(now);
        let mut errors = Vec::new();
        for name in self.to_zero.keys().cloned().collect::<Vec<_>>() {
            let node = caches.nodes.get(&ObjectRef::new(&name));
            let gpu_node = caches.gpu_nodes.get(&ObjectRef::new(&name));
            let (Some(node), Some(gpu_node)) = (node, gpu_node) else {
                continue;
            };
            let status = gpu_node.status.as_ref();
            // Even after a reboot, the counts are this agent's.
            if status
                .is_some_and(|status| status.role == Role::Serving && !status.is_handed_back(&node))
                && let Err(error) = zero_counts(caches, &node).await
            {
                errors.push(error);
            } else {
                self.to_zero.remove(&name);
            }
        }
        errors
    }
}

async fn zero_counts(caches: &Caches, node: &Node) -> Result<()> {
    let resources = pods::node_gpus(node).into_keys();
    let zeroes: Counts = resources.map(|resource| (resource, 0)).collect();
    if zeroes.is_empty() {
        return Ok(());
    }
    let name = node.name_any();
    tracing::warn!(
        node = name,
        "the agent is gone or a pod was rejected; zeroing the device counts"
    );
    let patch = Patch::Merge(pods::counts_patch(&zeroes));
    Api::<Node>::all(caches.client.clone())
        .patch_status(&name, &PatchParams::default(), &patch)
        .await
        .with_context(|| format!("cannot zero the counts of {name}"))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::admission::assumed;
    use crate::controller::caches::fixed::store;
    use crate::controller::testing::{client_answering, context};
    use crate::device::catalog;

    #[tokio::test]
    async fn a_lost_agents_counts_are_zeroed_once_and_a_failed_patch_is_tried_again() {
        let (mut node, gpu_node) =
            assumed::node("a", &catalog::model("a100-80gb").unwrap(), 1, true);
        let counts = json!({"nvidia.com/mig-1g.10gb": "7"});
        node.status = serde_json::from_value(json!({"allocatable": counts})).unwrap();
        let mut watchdog = AgentWatchdog {
            last: Some(seen("running")),
            ..AgentWatchdog::default()
        };
        for (code, patches, errors) in [(500, 1, 1), (200, 1, 0), (200, 0, 0)] {
            let (client, calls) = client_answering(code, "");
            let mut caches = Caches::empty(client);
            caches.nodes = store([node.clone()]);
            caches.gpu_nodes = store([gpu_node.clone()]);
            assert_eq!(watchdog.pass(&context(caches)).await.len(), errors);
            let calls = calls.lock().unwrap();
            assert_eq!(calls.len(), patches);
            for (path, body) in calls.iter() {
                assert_eq!(path, "/api/v1/nodes/a/status");
                assert_eq!(
                    body["status"]["allocatable"],
                    json!({"nvidia.com/mig-1g.10gb": "0"})
                );
            }
        }
    }

    fn seen(state: &str) -> AgentsAndRejections {
        let agent = json!({
            "metadata": {"namespace": "own", "labels": {"app.kubernetes.io/component": "agent"}},
            "spec": {"nodeName": "a", "containers": []},
            "status": {"containerStatuses": [{"state": {state: {}}}]},
        });
        AgentsAndRejections::in_pods(&[Arc::new(serde_json::from_value(agent).unwrap())], "own")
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
