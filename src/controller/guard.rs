//! Zeroes the device counts of a node whose agent has crashed.
//!
//! The kubelet takes up to ten seconds to do so, and until then fails every pod that is bound for a device.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};

use super::caches::Caches;
use super::{Reconciler, first_error};
use crate::api::pods;

/// Acts on changes only: a node that has had no agent for long may now be another plugin's.
#[derive(Default)]
pub struct Guard {
    last: Option<Seen>,
}

struct Seen {
    with_agent: BTreeSet<String>,
    /// Node and pod UID.
    rejections: BTreeSet<(String, String)>,
}

pub fn nodes_with_agent(pods: &[Arc<Pod>], own_namespace: &str) -> BTreeSet<String> {
    let is_agent = |pod: &&Arc<Pod>| {
        pod.metadata.namespace.as_deref() == Some(own_namespace)
            && pod.labels().get("app.kubernetes.io/component").is_some_and(|component| component == "agent")
            && pods::container_statuses(pod)
                .any(|status| status.state.as_ref().is_some_and(|state| state.running.is_some()))
    };
    pods.iter().filter(is_agent).filter_map(|pod| pods::node_name(pod).map(String::from)).collect()
}

fn rejections(pods: &[Arc<Pod>]) -> BTreeSet<(String, String)> {
    let was_rejected = |pod: &&Arc<Pod>| {
        pod.status.as_ref().and_then(|status| status.reason.as_deref()) == Some("UnexpectedAdmissionError")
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
        let pods = caches.pods.state();
        let now = Seen {
            with_agent: nodes_with_agent(&pods, &caches.own_namespace),
            rejections: rejections(&pods),
        };
        let mut troubled = BTreeSet::new();
        if let Some(last) = &self.last {
            troubled.extend(last.with_agent.difference(&now.with_agent).cloned());
            troubled.extend(now.rejections.difference(&last.rejections).map(|(node, _)| node.clone()));
        }
        self.last = Some(now);
        let mut results = Vec::new();
        for (node, gpu_node) in
            caches.gpu_nodes_with_nodes().into_iter().filter(|(node, _)| troubled.contains(&node.name_any()))
        {
            let zeroes: pods::Counts =
                pods::node_gpus(&node).into_keys().map(|resource| (resource, 0)).collect();
            if zeroes.is_empty() || !gpu_node.status.as_ref().is_some_and(|status| status.is_served(&node)) {
                continue;
            }
            tracing::warn!(
                node = node.name_any(),
                "the agent is gone or a pod was rejected; zeroing the device counts"
            );
            let (nodes, patch) =
                (Api::<Node>::all(caches.client.clone()), Patch::Merge(pods::counts_patch(&zeroes)));
            results.push(
                nodes
                    .patch_status(&node.name_any(), &PatchParams::default(), &patch)
                    .await
                    .map(drop)
                    .context("cannot zero a node's counts"),
            );
        }
        first_error(results)
    }
}
