//! Everything that the agent's protocol asks of the API server and the kubelet.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;

use super::device_table::DeviceTable;
use crate::agent::device_id::DeviceId;
use crate::api::gpu_node::GpuNode;
use crate::cluster::pods::Counts;
use crate::device::Resource;

/// The methods that do not wait read watch caches, which lag.
pub trait NodePort: Clone {
    type Plugin: RunningPlugin;

    fn label(&self, name: &str) -> Option<String>;

    fn gpu_node(&self) -> Option<Arc<GpuNode>>;

    /// The Node's allocatable counts that are above zero.
    fn counts(&self) -> Counts;

    /// After an outage of the API server, it binds pods by the counts that it last saw.
    fn may_scheduler_lag(&self) -> bool;

    fn cached_pods(&self) -> Vec<NodePod>;

    /// Leaves the resources that are not named as they are.
    async fn patch_counts(&self, counts: &Counts) -> Result<()>;

    /// Asks the API server, since the cache may not yet show a pod that has just been bound.
    async fn list_pods(&self) -> Result<Vec<NodePod>>;

    /// Asks the kubelet.
    async fn allocatable(&self) -> Result<AllocatableDevices>;

    /// Asks the kubelet.
    async fn allocations(&self) -> Result<Vec<DeviceAllocation>>;

    /// Serves the table's devices of this resource, and registers again whenever the kubelet is back.
    fn start_plugin(&self, resource: Resource, table: Arc<DeviceTable>) -> Self::Plugin;
}

/// Serves until it is dropped.
pub trait RunningPlugin {
    /// For a name that another plugin has taken. A list sent now would replace that plugin's, and
    /// if the stream ended the kubelet would disconnect it.
    fn mute(&self);
}

/// A pod on this node that asks for GPUs and has not finished.
#[derive(Clone, Debug, PartialEq)]
pub struct NodePod {
    pub name: String,
    pub gpus: Counts,
    /// By the kubelet, which has then picked its devices.
    pub is_admitted: bool,
}

pub fn requested(pods: &[NodePod]) -> Counts {
    let mut total = Counts::new();
    for (resource, count) in pods.iter().flat_map(|pod| &pod.gpus) {
        *total.entry(resource.clone()).or_default() += count;
    }
    total
}

/// The GPU devices that the kubelet holds healthy, whether or not a pod has them.
#[derive(Default)]
pub struct AllocatableDevices {
    pub ours: BTreeSet<DeviceId>,
    /// The names of the resources that other plugins serve.
    pub of_other_plugins: BTreeSet<String>,
}

/// One device of one container, as the kubelet lists it.
#[derive(Clone, Debug, PartialEq)]
pub struct DeviceAllocation {
    pub namespace: String,
    pub pod: String,
    pub container: String,
    pub resource: Resource,
    pub id: String,
}
