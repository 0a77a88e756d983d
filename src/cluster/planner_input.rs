//! Reads nodes, GpuNodes and pods into the planner's input.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;

use super::node_sets::NodeSets;
use super::pod_summary::PodSummary;
use super::pods;
use crate::api::gpu_node::{CardStatus, DeviceStatus, GpuNode, WantedCard};
use crate::device::{MigMode, Model};
use crate::planner::{
    BoundPod, CardInput, CardPlan, DeviceInput, NodeInput, PendingPod, PlannerInput, Rank,
};

/// The input's nodes are these nodes, in this order. It lets the planner evict no pod.
pub fn read<'a>(
    nodes: &[&'a (Arc<Node>, Arc<GpuNode>)],
    pods: impl IntoIterator<Item = &'a PodSummary>,
) -> PlannerInput<'a> {
    let mut inputs: Vec<_> = nodes
        .iter()
        .map(|(node, gpu_node)| node_input(node, gpu_node))
        .collect();
    let indices: HashMap<&str, usize> = inputs.iter().map(|node| node.name).zip(0..).collect();
    let mut node_sets = NodeSets::new(nodes.iter().map(|(node, _)| node.as_ref()).collect());
    let mut pending = Vec::new();
    for pod in pods {
        let uid = pod.metadata.uid.as_deref();
        let Some(uid) = uid.filter(|_| !pod.waits_for_quota) else {
            continue;
        };
        if let Some(constraints) = &pod.constraints {
            pending.push(PendingPod {
                uid,
                rank: rank(pod),
                demand: pod.requests.demand(),
                node_set: node_sets.index_for(constraints),
                may_preempt: pod.may_preempt,
                nominated_node: pod.nominated_node.as_deref(),
                ..PendingPod::default()
            });
        } else if !pod.is_finished
            && let Some(index) = pod.node_name.as_deref().and_then(|name| indices.get(name))
        {
            inputs[*index].pods.push(BoundPod {
                uid,
                rank: rank(pod),
                demand: pod.requests.demand(),
                never_ends: pod.restarts_always,
                // One that has not started loses the least.
                started_second: pod.started.map_or(i64::MAX, |time| time.as_second()),
                is_terminating: pod.metadata.deletion_timestamp.is_some(),
                grace_period: grace_period(pod),
                preempted_for: pod.preempted_for.as_deref(),
                budgets: Vec::new(),
            });
        }
    }
    // A cache has no order, and pods of one second must fall the same way each time.
    pending.sort_unstable_by_key(|pod| pod.uid);
    PlannerInput {
        nodes: inputs,
        node_sets: node_sets.sets,
        pending,
        ..PlannerInput::default()
    }
}

pub fn rank(pod: &PodSummary) -> Rank {
    Rank {
        priority: Reverse(pod.priority),
        created_second: pod.waiting_since().map_or(0, |time| time.as_second()),
    }
}

fn grace_period(pod: &PodSummary) -> Duration {
    let seconds = pod.metadata.deletion_grace_period_seconds;
    Duration::from_secs(seconds.map_or(0, i64::unsigned_abs))
}

fn node_input<'a>(node: &'a Node, gpu_node: &'a GpuNode) -> NodeInput<'a> {
    let is_served = gpu_node.is_served(node);
    let mut cards = Vec::new();
    if let Some(status) = &gpu_node.status {
        for (card, model) in status.cards_with_models() {
            // A plan outlives the label that handed the node over.
            let mut plans = gpu_node.spec.cards.iter();
            let wanted = plans.find(|wanted| is_served && wanted.uuid == card.uuid);
            cards.push(card_input(card, model, wanted));
        }
    }
    NodeInput {
        name: node.metadata.name.as_deref().unwrap_or_default(),
        is_served,
        allocatable: pods::node_resources(node),
        cards,
        pods: Vec::new(),
    }
}

fn card_input<'a>(
    card: &'a CardStatus,
    model: &'a Model,
    wanted: Option<&WantedCard>,
) -> CardInput<'a> {
    CardInput {
        uuid: &card.uuid,
        index: card.index,
        model,
        mode: if card.mig_enabled {
            MigMode::Enabled
        } else {
            MigMode::Disabled
        },
        is_switchable: card.switchable,
        fault: card.unhealthy.as_deref(),
        refusal: card.problem.as_deref(),
        devices: card.devices.iter().map(device_input).collect(),
        last_plan: wanted.cloned().map(CardPlan::from),
    }
}

fn device_input(device: &DeviceStatus) -> DeviceInput<'_> {
    let occupant = match device.holders.first() {
        Some(holder) => Some(holder.pod_uid.as_str()),
        // A process outside any pod is known by the device that it uses.
        None => device.uuid.as_deref(),
    };
    DeviceInput {
        slice: device.slice.as_ref(),
        is_busy: device.busy,
        occupant: occupant.filter(|_| device.busy),
        is_held_by_pod: !device.holders.is_empty(),
        fault: device.unhealthy.as_deref(),
    }
}

impl From<WantedCard> for CardPlan {
    fn from(wanted: WantedCard) -> Self {
        Self {
            uuid: wanted.uuid,
            mode: if wanted.whole {
                MigMode::Disabled
            } else {
                MigMode::Enabled
            },
            slices: wanted.slices,
            draining: wanted.draining,
        }
    }
}

impl From<CardPlan> for WantedCard {
    fn from(plan: CardPlan) -> Self {
        Self {
            uuid: plan.uuid,
            slices: plan.slices,
            draining: plan.draining,
            whole: plan.mode == MigMode::Disabled,
        }
    }
}
