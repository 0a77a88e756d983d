//! The cluster, as the planner is told of it on each pass.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use super::plan::CardPlan;
use super::resources::{Demand, Resources};
use crate::device::{MigMode, Model, Slice};

/// Indices into [`PlannerInput::nodes`].
pub type NodeSet = BTreeSet<usize>;

pub struct PlannerInput<'a> {
    pub nodes: Vec<NodeInput<'a>>,
    /// Pods with the same scheduling constraints share one.
    pub node_sets: Vec<NodeSet>,
    /// Of two pods of one rank, the earlier here goes first.
    pub pending: Vec<PendingPod<'a>>,
}

pub struct NodeInput<'a> {
    pub name: &'a str,
    /// Otherwise its cards stay as they are, and offer only the devices that they have.
    pub is_served: bool,
    /// Only its CPU and memory are read.
    pub allocatable: Resources,
    pub cards: Vec<CardInput<'a>>,
    pub pods: Vec<BoundPod<'a>>,
}

pub struct CardInput<'a> {
    pub uuid: &'a str,
    /// NVML's.
    pub index: u32,
    pub model: &'a Model,
    pub mode: MigMode,
    /// The planner may change its mode while it is idle.
    pub is_switchable: bool,
    /// The fault for which the whole card takes no new pod.
    pub fault: Option<&'a str>,
    /// What the driver last refused.
    pub refusal: Option<&'a str>,
    /// The slices, or with MIG off the card itself.
    pub devices: Vec<DeviceInput<'a>>,
    /// What it was last told to become.
    pub last_plan: Option<CardPlan>,
}

pub struct DeviceInput<'a> {
    pub slice: Option<&'a Slice>,
    pub is_busy: bool,
    /// Names what keeps it busy, if that is known: a pod's UID, or some other lasting name.
    pub occupant: Option<&'a str>,
    pub fault: Option<&'a str>,
}

/// A pod that has a node, and has not finished.
pub struct BoundPod<'a> {
    pub uid: &'a str,
    pub rank: Rank,
    pub demand: Demand,
    /// It is started again whenever it ends, so no drain waits for it.
    pub never_ends: bool,
}

/// A pod that waits for the scheduler to find it GPUs.
pub struct PendingPod<'a> {
    pub uid: &'a str,
    pub rank: Rank,
    pub demand: Demand,
    /// Which of [`PlannerInput::node_sets`] holds the nodes on which the scheduler could put it.
    pub node_set: usize,
    /// When it began to wait. If absent, that is the first pass that sees it.
    pub since: Option<Duration>,
}

/// A pod's place in the queue. The lesser goes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub priority: Reverse<i32>,
    pub created_second: i64,
}

impl NodeInput<'_> {
    /// The hindmost rank of the pods that hold its GPUs.
    pub(super) fn last_bound(&self) -> Option<Rank> {
        let holders = self.pods.iter().filter(|pod| pod.demand.has_gpus());
        holders.map(|pod| pod.rank).max()
    }
}

impl<'a> CardInput<'a> {
    pub(super) fn slices(&self) -> impl Iterator<Item = (&'a Slice, &DeviceInput<'a>)> {
        self.devices
            .iter()
            .filter_map(|device| Some((device.slice?, device)))
    }

    pub(super) fn device(&self, slice: &Slice) -> Option<&DeviceInput<'a>> {
        self.devices
            .iter()
            .find(|device| device.slice == Some(slice))
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.devices.iter().any(DeviceInput::must_stay)
    }

    /// A device's, or else the card's own.
    pub(super) fn any_fault(&self) -> Option<&'a str> {
        let of_a_device = self.devices.iter().find_map(|device| device.fault);
        of_a_device.or(self.fault)
    }
}

impl DeviceInput<'_> {
    pub(super) fn must_stay(&self) -> bool {
        self.is_busy || self.fault.is_some()
    }
}
