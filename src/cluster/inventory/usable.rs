//! The nodes that one pod may use, narrowed as its containers are sized.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Node, NodeSelectorRequirement};
use kube::ResourceExt;

use super::access::Access;
use super::node_gpus::NodeGpus;
use crate::cluster::pods::Counts;
use crate::device::Resource;
use crate::policy::{Candidate, Candidates, DeviceRequest};

/// The labels by which a pod is kept off nodes, the better one first.
const AFFINITY_LABELS: [&str; 2] = ["nvidia.com/gpu.product", "kubernetes.io/hostname"];

#[derive(Clone)]
pub struct UsableNodes<'a> {
    groups: Vec<NodeGroup<'a>>,
    /// To each node of the inventory, by index.
    access: Arc<[Access]>,
}

/// Nodes with equal GPUs.
#[derive(Clone)]
struct NodeGroup<'a> {
    gpus: &'a NodeGpus,
    /// With their indices in the inventory.
    nodes: Vec<(usize, &'a Node)>,
    /// Of one of the nodes.
    candidates: BTreeMap<Resource, Candidate>,
    /// Resources that these nodes have, and that this pod is not to be given here.
    avoided: BTreeSet<Resource>,
}

impl NodeGroup<'_> {
    fn offers(&self, resource: &Resource) -> bool {
        self.candidates.contains_key(resource) || self.avoided.contains(resource)
    }

    fn can_supply(&self, device: &DeviceRequest) -> bool {
        let candidate = self.candidates.get(&device.resource);
        candidate.is_some_and(|candidate| candidate.memory >= device.memory)
    }
}

impl<'a> UsableNodes<'a> {
    pub(super) fn new(access: Arc<[Access]>) -> Self {
        Self {
            groups: Vec::new(),
            access,
        }
    }

    pub(super) fn add(&mut self, gpus: &'a NodeGpus, nodes: Vec<(usize, &'a Node)>) {
        if nodes.is_empty() {
            return;
        }
        let candidates = gpus.candidates();
        if !candidates.is_empty() {
            self.groups.push(NodeGroup {
                gpus,
                nodes,
                candidates,
                avoided: BTreeSet::new(),
            });
        }
    }

    pub fn candidates(&self) -> Candidates {
        let mut all = Vec::new();
        for group in &self.groups {
            all.extend(group.candidates.values().map(|candidate| Candidate {
                full_cards: candidate.full_cards * group.nodes.len(),
                ..candidate.clone()
            }));
        }
        all.into_iter().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        let nodes = self.groups.iter().flat_map(|group| &group.nodes);
        nodes.map(|(_, node)| *node)
    }

    pub(super) fn indices(&self) -> Vec<usize> {
        let nodes = self.groups.iter().flat_map(|group| &group.nodes);
        nodes.map(|(index, _)| *index).collect()
    }

    pub(super) fn card_count(&self) -> usize {
        let groups = self.groups.iter();
        groups
            .map(|group| group.gpus.card_count() * group.nodes.len())
            .sum()
    }

    pub fn resources(&self) -> BTreeSet<Resource> {
        let names = self.groups.iter().flat_map(|group| group.candidates.keys());
        names.cloned().collect()
    }

    pub fn offers(&self, resource: &Resource) -> bool {
        self.groups.iter().any(|group| group.offers(resource))
    }

    /// Whether one node could supply all these devices at once, were it empty.
    pub fn can_hold(&self, counts: &Counts) -> bool {
        self.groups.iter().any(|group| group.gpus.can_hold(counts))
    }

    /// On one node, whatever their MIG mode.
    pub fn most_cards(&self) -> usize {
        let counts = self.groups.iter().map(|group| group.gpus.card_count());
        counts.max().unwrap_or(0)
    }

    /// Only migfit's own device plugin mounts the probe.
    pub fn any_is_served(&self) -> bool {
        self.groups.iter().any(|group| group.gpus.is_served())
    }

    /// Another plugin may give one card to several pods.
    pub fn all_are_served(&self) -> bool {
        self.groups.iter().all(|group| group.gpus.is_served())
    }

    pub fn may_be_capability_7(&self, device: &DeviceRequest) -> bool {
        let mut suppliers = self.groups.iter().filter(|group| group.can_supply(device));
        device.resource == Resource::Card && suppliers.any(|group| group.gpus.has_capability_7())
    }

    /// Unless no full card would be left, the pod is not sized for such cards, and
    /// [`Self::affinity`] keeps it off their nodes.
    pub fn avoid_capability_7(&mut self) {
        let mut without = self.clone();
        for group in &mut without.groups {
            if group.gpus.has_capability_7() && group.candidates.remove(&Resource::Card).is_some() {
                group.avoided.insert(Resource::Card);
            }
        }
        if without.candidates().full_card_memory().is_some() {
            *self = without;
        }
    }

    pub(super) fn ready(&self) -> Self {
        let mut ready = self.clone();
        for group in &mut ready.groups {
            group
                .nodes
                .retain(|(index, _)| self.access[*index] == Access::Now);
        }
        ready
            .groups
            .retain(|group| !group.nodes.is_empty() && !group.candidates.is_empty());
        ready
    }

    /// A pod's request is for good, so where every node is cordoned or down, it is sized for their
    /// return.
    pub fn preferring_ready(&self) -> Self {
        let ready = self.ready();
        if ready.is_empty() {
            self.clone()
        } else {
            ready
        }
    }

    pub fn narrow_to_resource(&mut self, resource: &Resource) {
        self.narrow(|group| group.offers(resource));
    }

    pub fn narrow_to_device(&mut self, device: &DeviceRequest) {
        self.narrow(|group| group.can_supply(device));
    }

    /// Leaves all nodes where none would be left.
    fn narrow(&mut self, keep: impl Fn(&NodeGroup) -> bool) {
        if self.groups.iter().any(&keep) {
            self.groups.retain(keep);
        }
    }

    /// A rule that keeps the pod off nodes where a chosen name stands for a lesser device. It names
    /// the nodes to avoid, not those to use, so that nodes which join later qualify.
    pub fn affinity(&self, devices: &[&DeviceRequest]) -> Option<NodeSelectorRequirement> {
        let mut avoid = Vec::<&Node>::new();
        let mut keep = Vec::<&Node>::new();
        for group in &self.groups {
            let falls_short = |device: &&DeviceRequest| {
                group.offers(&device.resource) && !group.can_supply(device)
            };
            let nodes = group.nodes.iter().map(|(_, node)| *node);
            if devices.iter().any(falls_short) {
                avoid.extend(nodes);
            } else {
                keep.extend(nodes);
            }
        }
        if avoid.is_empty() {
            return None;
        }
        AFFINITY_LABELS
            .into_iter()
            .find_map(|key| not_in(key, &avoid, &keep))
    }
}

/// Absent where this label does not tell the two sets of nodes apart.
fn not_in(key: &str, avoid: &[&Node], keep: &[&Node]) -> Option<NodeSelectorRequirement> {
    let values: BTreeSet<_> = avoid
        .iter()
        .map(|node| node.labels().get(key))
        .collect::<Option<_>>()?;
    let mut kept_values = keep.iter().filter_map(|node| node.labels().get(key));
    if kept_values.any(|value| values.contains(value)) {
        return None;
    }
    Some(NodeSelectorRequirement {
        key: key.into(),
        operator: "NotIn".into(),
        values: Some(values.into_iter().cloned().collect()),
    })
}
