//! The cluster's GPU nodes, the devices that a pod could be given on them, and how busy they are.

mod access;
mod load;
mod node_gpus;
mod usable;

use std::collections::HashMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Node, Pod};

use self::access::{Access, NodeAccess};
use self::load::LoadSource;
use self::node_gpus::NodeGpus;
pub use self::usable::UsableNodes;
use super::scheduling::NodeConstraints;
use super::volumes::{self, BoundVolumes};
use crate::api::gpu_node::GpuNode;
use crate::device::{Prices, Shares};

/// Nodes with equal GPUs are grouped, so that a pod is sized once for each kind of node.
#[derive(Default)]
pub struct Inventory {
    /// Each node has the index by which the load knows it.
    groups: HashMap<NodeGpus, Vec<(usize, Arc<Node>)>>,
    access: NodeAccess,
    pub volumes: BoundVolumes,
    pub prices: Arc<Prices>,
    load: LoadSource,
}

impl Inventory {
    /// It knows of no volume and no load.
    pub fn new(nodes: &[(Arc<Node>, Arc<GpuNode>)]) -> Self {
        let mut groups = HashMap::<_, Vec<_>>::new();
        for (index, (node, gpu_node)) in nodes.iter().enumerate() {
            if let Some(status) = &gpu_node.status {
                groups
                    .entry(NodeGpus::read(node, status))
                    .or_default()
                    .push((index, node.clone()));
            }
        }
        Self {
            prices: Prices::new(groups.keys().flat_map(NodeGpus::models)).into(),
            groups,
            access: NodeAccess::new(nodes.iter().map(|(node, _)| node.clone()).collect()),
            ..Self::default()
        }
    }

    /// Of all its cards.
    pub fn shares(&self) -> Shares {
        let groups = self.groups.iter();
        let cards = groups.map(|(gpus, nodes)| gpus.card_count() * nodes.len());
        Shares::CARD.times(cards.sum::<usize>() as u32)
    }

    /// The pod's own, and those of its bound volumes.
    pub fn constraints_of(&self, namespace: &str, pod: &Pod) -> NodeConstraints {
        let mut constraints = NodeConstraints::of(pod);
        constraints.volume_terms = self.volumes.terms(namespace, &volumes::claims(pod));
        constraints
    }

    /// The nodes that the pod may use, those that are cordoned or down included.
    pub fn usable_by(&self, constraints: &NodeConstraints) -> UsableNodes<'_> {
        let access = self.access.of(constraints);
        let mut usable = UsableNodes::new(access.clone());
        for (gpus, nodes) in &self.groups {
            let nodes = nodes.iter().map(|(index, node)| (*index, node.as_ref()));
            let nodes = nodes.filter(|(index, _)| access[*index] != Access::Never);
            usable.add(gpus, nodes.collect());
        }
        usable
    }
}
