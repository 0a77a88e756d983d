//! A cluster that is only assumed, for deciding without one.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use kube::ResourceExt;

use super::snapshot::ClusterSnapshot;
use crate::api::gpu_node::{CardStatus, GpuNode, GpuNodeStatus, Role};
use crate::api::names::{MIG_LABEL, MODE_LABEL, Mode};
use crate::cluster::inventory::Inventory;
use crate::cluster::scheduling::NodeConstraints;
use crate::device::Model;

/// A node that migfit serves.
pub fn node(name: &str, model: &Model, cards: u32, mig_enabled: bool) -> (Node, GpuNode) {
    let mut node = Node::default();
    node.metadata.name = Some(name.into());
    node.labels_mut().extend([
        (MIG_LABEL.into(), "keep".into()),
        ("kubernetes.io/hostname".into(), name.into()),
    ]);
    let card = |index| CardStatus {
        index,
        model: model.name.clone(),
        mig_enabled,
        ..CardStatus::default()
    };
    let mut gpu_node = GpuNode::new(name, Default::default());
    gpu_node.status = Some(GpuNodeStatus {
        role: Role::Serving,
        cards: (0..cards).map(card).collect(),
        models: vec![model.clone()],
        ..GpuNodeStatus::default()
    });
    (node, gpu_node)
}

/// Enforce mode, no history, and one node of eight such cards, with MIG on, that the pod's selectors choose.
pub fn snapshot(model: &Model, pod: &Pod, load: Option<f64>) -> ClusterSnapshot {
    let (mut node, gpu_node) = node("assumed", model, 8, !model.profiles.is_empty());
    NodeConstraints::of(pod).satisfy(&mut node);
    let mut namespace = Namespace::default();
    namespace
        .labels_mut()
        .insert(MODE_LABEL.into(), Mode::Enforce.to_string());
    ClusterSnapshot {
        namespace: Arc::new(namespace),
        inventory: Arc::new(
            Inventory::new(&[(Arc::new(node), Arc::new(gpu_node))]).assuming_load(load),
        ),
        default_policy: Default::default(),
        quotas: Vec::new(),
        limit_ranges: Default::default(),
        is_replaceable: false,
        config_maps: Default::default(),
        jax_cache: None,
        owner: Default::default(),
        kueue: Default::default(),
        histories: Box::new(|_| Default::default()),
    }
}
