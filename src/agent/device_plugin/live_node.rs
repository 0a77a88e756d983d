//! The real API server and kubelet behind [`NodePort`].

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use tokio::time::timeout;

use super::device_table::DeviceTable;
use super::kubelet::Kubelet;
use super::node_port::{AllocatableDevices, DeviceAllocation, NodePod, NodePort};
use super::server::{PluginServer, PluginServers};
use super::service::ContainerSetup;
use crate::agent::caches::{NodeCaches, pods_on};
use crate::agent::settings::AgentSettings;
use crate::api::gpu_node::GpuNode;
use crate::cluster::pods::{self, Counts};
use crate::cluster::readable;
use crate::cluster::supervisor::Supervisor;
use crate::device::Resource;

const API_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct LiveNode {
    client: Client,
    caches: NodeCaches,
    kubelet: Kubelet,
    servers: PluginServers,
}

impl LiveNode {
    pub fn new(
        supervisor: &mut Supervisor,
        client: Client,
        caches: NodeCaches,
        settings: &AgentSettings,
        setup: ContainerSetup,
    ) -> Result<Self> {
        let kubelet = Kubelet::new(&settings.device_plugin_dir, &settings.pod_resources_socket)?;
        let servers =
            PluginServers::new(supervisor, kubelet.clone(), setup, caches.trigger.clone());
        Ok(Self {
            client,
            caches,
            kubelet,
            servers,
        })
    }
}

fn bound_pod(pod: &Pod) -> Option<NodePod> {
    let gpus = pods::pod_gpus(pod);
    if gpus.is_empty() || pods::is_finished(pod) {
        return None;
    }
    let is_admitted = pod
        .status
        .as_ref()
        .is_some_and(|status| status.start_time.is_some());
    Some(NodePod {
        name: pod.name_any(),
        gpus,
        is_admitted,
    })
}

impl NodePort for LiveNode {
    type Plugin = PluginServer;

    fn label(&self, name: &str) -> Option<String> {
        self.caches.node()?.labels().get(name).cloned()
    }

    fn gpu_node(&self) -> Option<Arc<GpuNode>> {
        self.caches.gpu_node()
    }

    fn counts(&self) -> Counts {
        self.caches
            .node()
            .map(|node| pods::node_gpus(&node))
            .unwrap_or_default()
    }

    fn may_scheduler_lag(&self) -> bool {
        let now = Timestamp::now();
        self.caches.relists.may_be_unseen(now, now)
    }

    fn cached_pods(&self) -> Vec<NodePod> {
        self.caches
            .pods()
            .iter()
            .filter_map(|pod| bound_pod(pod))
            .collect()
    }

    async fn patch_counts(&self, counts: &Counts) -> Result<()> {
        let nodes = Api::<Node>::all(self.client.clone());
        let patch = Patch::Merge(pods::counts_patch(counts));
        let params = PatchParams::default();
        timeout(
            API_TIMEOUT,
            nodes.patch_status(&self.caches.node_name, &params, &patch),
        )
        .await
        .context("the API server did not answer")?
        .context("cannot set the Node's device counts")?;
        Ok(())
    }

    async fn list_pods(&self) -> Result<Vec<NodePod>> {
        let pods = Api::<Pod>::all(self.client.clone());
        // Finished pods can be any number and size. A slow list lets the kubelet restore the count each time.
        let node = pods_on(&self.caches.node_name);
        let unfinished = format!("{node},status.phase!=Succeeded,status.phase!=Failed");
        let on_this_node = ListParams::default().fields(&unfinished);
        let listed = timeout(API_TIMEOUT, readable::list(pods, &on_this_node))
            .await
            .context("the API server did not answer")?
            .context("cannot list this node's pods")?;
        Ok(listed.objects.iter().filter_map(bound_pod).collect())
    }

    async fn allocatable(&self) -> Result<AllocatableDevices> {
        self.kubelet.allocatable().await
    }

    async fn allocations(&self) -> Result<Vec<DeviceAllocation>> {
        let mut allocations = self.kubelet.allocations().await?;
        // The kubelet of Kubernetes 1.30 lists the last pod that it admitted even once that has
        // finished, though it would give the pod's devices to the next.
        for pod in self
            .caches
            .pods()
            .iter()
            .filter(|pod| pods::is_finished(pod))
        {
            let (namespace, name) = (pod.namespace().unwrap_or_default(), pod.name_any());
            allocations.retain(|held| held.namespace != namespace || held.pod != name);
        }
        Ok(allocations)
    }

    fn start_plugin(&self, resource: Resource, table: Arc<DeviceTable>) -> PluginServer {
        self.servers.start(resource, table)
    }
}
