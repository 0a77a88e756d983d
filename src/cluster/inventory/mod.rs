//! The cluster's GPU nodes, and the devices that a pod could be given on them.

mod node_gpus;
mod usable;

use std::collections::HashMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Node;

use self::node_gpus::NodeGpus;
pub use self::usable::UsableNodes;
use super::scheduling::NodeConstraints;
use crate::api::gpu_node::GpuNode;
use crate::policy::Candidates;

/// Nodes with equal GPUs are grouped, so that a pod is sized once for each kind of node.
#[derive(Default)]
pub struct Inventory {
    groups: HashMap<NodeGpus, Vec<Arc<Node>>>,
}

impl Inventory {
    pub fn new(nodes: &[(Arc<Node>, Arc<GpuNode>)]) -> Self {
        let mut groups = HashMap::<_, Vec<_>>::new();
        for (node, gpu_node) in nodes {
            if let Some(status) = &gpu_node.status {
                groups
                    .entry(NodeGpus::read(node, status))
                    .or_default()
                    .push(node.clone());
            }
        }
        Self { groups }
    }

    /// The nodes that the pod may use, those that are cordoned or down included.
    pub fn usable_by(&self, constraints: &NodeConstraints) -> UsableNodes<'_> {
        self.nodes_where(|node| constraints.may_run_later(node))
    }

    /// For a pod that may use any node.
    pub fn candidates(&self) -> Candidates {
        self.nodes_where(|_| true).candidates()
    }

    fn nodes_where(&self, is_usable: impl Fn(&Node) -> bool) -> UsableNodes<'_> {
        let mut usable = UsableNodes::default();
        for (gpus, nodes) in &self.groups {
            let nodes = nodes.iter().map(Arc::as_ref).filter(|node| is_usable(node));
            usable.add(gpus, nodes.collect());
        }
        usable
    }
}
