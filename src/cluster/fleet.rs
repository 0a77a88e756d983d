//! The GPU nodes, grouped so that a decision looks at one node of each kind.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, PoisonError};

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::offers::PRODUCT_LABEL;
use super::{pods, scheduling::NodeConstraints};
use crate::api::gpu_node::GpuNode;

/// Pods choose the labels, so what is remembered for them is limited.
const MOST_GROUPINGS: usize = 64;

/// One node's index, and how many nodes it stands for.
type Groups = Arc<[(usize, usize)]>;

#[derive(Default)]
pub struct Fleet {
    nodes: Vec<(Arc<Node>, Arc<GpuNode>)>,
    /// Of each node.
    kinds: Vec<u64>,
    /// By the labels that a pod selects on.
    groupings: Mutex<HashMap<BTreeSet<String>, Groups>>,
}

/// All that a decision reads of a node, but for its name and labels. Busy slices and peaks are not among it.
fn kind(node: &Node, gpu_node: &GpuNode) -> u64 {
    let mut hasher = DefaultHasher::new();
    let constraints = node.spec.as_ref();
    let taints: Vec<_> = constraints
        .iter()
        .flat_map(|constraints| constraints.taints.iter().flatten())
        .map(|t| (&t.key, &t.value, &t.effect))
        .collect();
    (
        taints,
        constraints.and_then(|constraints| constraints.unschedulable),
    )
        .hash(&mut hasher);
    if let Some(status) = &gpu_node.status {
        let mut cards: Vec<_> = status
            .cards
            .iter()
            .map(|card| (&card.model, card.mig_enabled, card.switchable))
            .collect();
        cards.sort_unstable();
        (cards, &status.models, status.is_served(node)).hash(&mut hasher);
        if !status.is_served(node) {
            let slices: Vec<_> = status
                .cards
                .iter()
                .flat_map(|card| &card.devices)
                .map(|device| &device.slice)
                .collect();
            (slices, pods::node_gpu_capacity(node)).hash(&mut hasher);
        }
    }
    hasher.finish()
}

impl Fleet {
    pub fn new(nodes: Vec<(Arc<Node>, Arc<GpuNode>)>) -> Self {
        let kinds = nodes
            .iter()
            .map(|(node, gpu_node)| kind(node, gpu_node))
            .collect();
        Self {
            nodes,
            kinds,
            groupings: Mutex::default(),
        }
    }

    pub fn nodes(&self) -> &[(Arc<Node>, Arc<GpuNode>)] {
        &self.nodes
    }

    pub fn decides_like(&self, other: &Self) -> bool {
        let mut pairs = self
            .nodes
            .iter()
            .zip(&other.nodes)
            .map(|((a, _), (b, _))| (&a.metadata, &b.metadata));
        self.kinds == other.kinds && pairs.all(|(a, b)| a.name == b.name && a.labels == b.labels)
    }

    /// A node of each kind that this pod can tell apart, with the number of its like.
    pub fn kinds_for(&self, constraints: &NodeConstraints) -> Vec<(&Node, &GpuNode, usize)> {
        let groups = match constraints.labels_selected_on() {
            Some(keys) => self.grouped_by(keys),
            None => (0..self.nodes.len()).map(|index| (index, 1)).collect(),
        };
        groups
            .iter()
            .map(|(index, count)| (&*self.nodes[*index].0, &*self.nodes[*index].1, *count))
            .collect()
    }

    fn grouped_by(&self, keys: BTreeSet<String>) -> Groups {
        let groupings = || {
            self.groupings
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
        };
        if let Some(groups) = groupings().get(&keys) {
            return groups.clone();
        }
        let mut groups = BTreeMap::new();
        for (index, ((node, _), kind)) in self.nodes.iter().zip(&self.kinds).enumerate() {
            let values: Vec<_> = keys
                .iter()
                .map(String::as_str)
                .chain([PRODUCT_LABEL])
                .map(|key| node.labels().get(key))
                .collect();
            groups.entry((kind, values)).or_insert((index, 0)).1 += 1;
        }
        let groups: Groups = groups.into_values().collect();
        let mut known = groupings();
        if known.len() >= MOST_GROUPINGS {
            known.clear();
        }
        known.insert(keys, groups.clone());
        groups
    }
}
