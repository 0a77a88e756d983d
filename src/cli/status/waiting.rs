//! Why each GPU pod that has no node is waiting, as the planner sees it.

use std::collections::HashMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::Serialize;

use super::ClusterNodes;
use crate::cli::table::count;
use crate::cluster::inventory::Inventory;
use crate::cluster::no_such_gpu::NoSuchGpuCheck;
use crate::cluster::planner_input;
use crate::cluster::pod_summary::PodSummary;
use crate::cluster::pods::{self, Counts};
use crate::cluster::scheduling::NodeConstraints;
use crate::planner::{self, WaitReason};

/// The `reason` that is printed. Several of the planner's reasons share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum WaitCategory {
    Gated,
    NoSuchGpu,
    #[serde(rename = "Carving")]
    Partitioning,
    DriverRefused,
    Draining,
    Preempting,
    Unhealthy,
    Busy,
    Scheduler,
}

impl WaitCategory {
    pub fn name(self) -> &'static str {
        match self {
            Self::Gated => "Gated",
            Self::NoSuchGpu => "NoSuchGpu",
            Self::Partitioning => "Carving",
            Self::DriverRefused => "DriverRefused",
            Self::Draining => "Draining",
            Self::Preempting => "Preempting",
            Self::Unhealthy => "Unhealthy",
            Self::Busy => "Busy",
            Self::Scheduler => "Scheduler",
        }
    }
}

#[derive(Serialize)]
pub struct WaitingPodView {
    pub namespace: String,
    pub pod: String,
    pub requests: Counts,
    pub seconds: i64,
    pub reason: WaitCategory,
    pub message: String,
    pub scheduler_message: Option<String>,
}

type Explanation = (WaitCategory, String);

pub struct VisiblePods {
    /// The GPU pods that have no node. Gated pods too, which the planner leaves aside.
    pub shown: Vec<Pod>,
    /// For the planner, which also counts bound pods and those of other namespaces. For a user who
    /// may not list them, only those that are shown.
    pub all: Vec<PodSummary>,
}

impl VisiblePods {
    pub fn new(mut unbound: Vec<Pod>) -> Self {
        unbound.retain(|pod| {
            pod.metadata.deletion_timestamp.is_none() && !pods::pod_gpus(pod).is_empty()
        });
        Self {
            all: unbound.iter().map(PodSummary::from).collect(),
            shown: unbound,
        }
    }
}

/// The `shown` pods, in the order in which the planner serves them.
pub fn queue(
    mut shown: Vec<&Pod>,
    all_pods: &[PodSummary],
    nodes: Option<&ClusterNodes>,
    now: Timestamp,
) -> Vec<WaitingPodView> {
    shown.sort_by_cached_key(|pod| planner_input::rank(&PodSummary::from(*pod)));
    let mut planned = nodes
        .map(|nodes| ask_the_planner(nodes, all_pods))
        .unwrap_or_default();
    let inventory = nodes
        .map(|nodes| Inventory::new(&nodes.with_gpus))
        .unwrap_or_default();
    let mut check = nodes.map(|nodes| NoSuchGpuCheck::new(&inventory, &nodes.all));
    let mut views = Vec::new();
    for pod in shown {
        let requests = pods::pod_gpus(pod);
        let (reason, message) = if let Some(gated) = gated(pod) {
            gated
        } else if let Some(check) = &mut check
            && let Some(advice) = check.advice(&NodeConstraints::of(pod), &requests)
        {
            (WaitCategory::NoSuchGpu, advice)
        } else if let Some(explanation) = pod.uid().and_then(|uid| planned.remove(&uid)) {
            explanation
        } else {
            (WaitCategory::Scheduler, String::new())
        };
        let since = pods::waiting_since(pod);
        views.push(WaitingPodView {
            namespace: pod.namespace().unwrap_or_default(),
            pod: pod.name_any(),
            requests,
            seconds: since.map_or(0, |time| now.duration_since(time).as_secs().max(0)),
            reason,
            message,
            scheduler_message: scheduler_message(pod),
        });
    }
    views
}

/// By pod UID.
fn ask_the_planner(nodes: &ClusterNodes, pods: &[PodSummary]) -> HashMap<String, Explanation> {
    // A node that migfit only measures counts too, if another plugin advertises its GPUs.
    let usable: Vec<_> = nodes
        .with_gpus
        .iter()
        .filter(|(node, gpu_node)| {
            gpu_node.is_served(node) || !pods::node_gpu_capacity(node).is_empty()
        })
        .collect();
    let input = planner_input::read(&usable, pods);
    let uids = input.pending.iter().map(|pod| pod.uid.to_owned());
    uids.zip(planner::explain(&input).into_iter().map(describe))
        .collect()
}

fn describe(reason: WaitReason) -> Explanation {
    match reason {
        // A device that the controller has not planned yet is not being made.
        WaitReason::NewlyPlanned(planner::CardName { node, .. })
        | WaitReason::DevicesReady { node }
        | WaitReason::NoCpuOrMemory { node }
        | WaitReason::BackedOff { node }
        | WaitReason::NextPass { node } => (
            WaitCategory::Scheduler,
            format!("The cards of {node} have room for it."),
        ),
        WaitReason::NoNode => (
            WaitCategory::Scheduler,
            "No node that migfit watches can take it now.".into(),
        ),
        WaitReason::CreatingSlice(card) => (
            WaitCategory::Partitioning,
            format!("A slice is being carved from {card}."),
        ),
        WaitReason::DisablingMig(card) => (
            WaitCategory::Partitioning,
            format!("MIG is being turned off for {card}."),
        ),
        WaitReason::TooSoonToSwitch { node } => (
            WaitCategory::Partitioning,
            format!("An idle card of {node} has to switch its MIG mode first."),
        ),
        WaitReason::DriverRefused { card, refusal } => (
            WaitCategory::DriverRefused,
            format!("{card} is to serve it, but: {refusal}"),
        ),
        WaitReason::Draining { card, pods_left } => (
            WaitCategory::Draining,
            format!(
                "{card} is being drained for a pod early in the queue, with {} still to finish.",
                count(pods_left, "pod")
            ),
        ),
        WaitReason::Preempting { node, pods_left } => (
            WaitCategory::Preempting,
            format!(
                "Pods of lower priority on {node} have been preempted for it, with {} still to exit.",
                count(pods_left, "pod")
            ),
        ),
        WaitReason::SchedulerPreempts { node } => (
            WaitCategory::Preempting,
            format!("The scheduler can make room on {node} by preempting pods of lower priority."),
        ),
        WaitReason::Unhealthy { card, fault } => (
            WaitCategory::Unhealthy,
            format!("What it could use is out of service: {card} had {fault}."),
        ),
        WaitReason::CardClosed(card) => (
            WaitCategory::Unhealthy,
            format!("What it could use is out of service: {card} takes no new slice."),
        ),
        WaitReason::Busy => (
            WaitCategory::Busy,
            "Other pods leave no room on any card that it may use.".into(),
        ),
    }
}

fn gated(pod: &Pod) -> Option<Explanation> {
    let gates = pod.spec.as_ref()?.scheduling_gates.as_ref()?;
    if gates.is_empty() {
        return None;
    }
    let names: Vec<_> = gates.iter().map(|gate| gate.name.as_str()).collect();
    let message = format!("Held by the scheduling gate {}.", names.join(", "));
    Some((WaitCategory::Gated, message))
}

fn scheduler_message(pod: &Pod) -> Option<String> {
    let scheduled = pods::conditions(pod).find(|condition| condition.type_ == "PodScheduled")?;
    scheduled.message.clone()
}
