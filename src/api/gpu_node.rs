//! GpuNode: the controller writes its spec, and the node's agent its status.

use k8s_openapi::api::core::v1::Node;
use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::card_problem::CardProblem;
use super::device_label::DeviceLabel;
use super::gpu_workload::RunRecord;
use super::names::{self, MigPolicy};
use crate::device::{Model, Resource, Slice};
use crate::units::Mib;

/// The layout that the controller wants, and its receipts for finished runs.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "migfit.io",
    version = "v1alpha1",
    kind = "GpuNode",
    doc = "One node's GPUs: their slices, who holds them, and their peaks.",
    status = "GpuNodeStatus",
    category = "migfit",
    printcolumn = r#"{"name": "Role", "type": "string", "jsonPath": ".status.role"}"#,
    printcolumn = r#"{"name": "Cards", "type": "string", "jsonPath": ".status.summary.cards"}"#,
    printcolumn = r#"{"name": "Layout", "type": "string", "jsonPath": ".status.summary.layout"}"#,
    printcolumn = r#"{"name": "Busy", "type": "string", "jsonPath": ".status.summary.busy"}"#,
    printcolumn = r#"{"name": "Message", "type": "string", "jsonPath": ".status.message", "priority": 1}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase", default)]
pub struct GpuNodeSpec {
    /// A card that is not named here is left as it is.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cards: Vec<WantedCard>,
    /// IDs of finished runs that are now in their GpuWorkloads, so that the agent can forget them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub recorded_runs: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WantedCard {
    pub uuid: String,
    /// Each is a profile and the memory slot at which it starts.
    pub slices: Vec<Slice>,
    /// These take no new pod, so that their room comes free for a larger one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub draining: Vec<Slice>,
    /// MIG is to be off, and there are no slices.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub whole: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct GpuNodeStatus {
    /// Serving: migfit carves and advertises the devices. Measuring: it only watches them.
    pub role: Role,
    /// Why the agent has that role.
    pub message: String,
    /// Why the agent can do nothing here. The cards are then as it last saw them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<NodeProblem>,
    /// The agent that last read the cards.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<AgentInfo>,
    pub summary: Summary,
    pub cards: Vec<CardStatus>,
    /// What each model of card can be carved into, as the driver reports it.
    pub models: Vec<Model>,
    /// Runs that wait to be recorded.
    pub finished_runs: Vec<FinishedRun>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Role {
    #[default]
    Measuring,
    Serving,
}

/// NoDriver: the kernel has none. NoLibrary: it has, but the agent cannot load NVML. NoCard: NVML shows none that can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[expect(clippy::enum_variant_names, reason = "users read these names")]
pub enum NodeProblem {
    NoDriver,
    NoLibrary,
    NoCard,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct AgentInfo {
    pub version: String,
    pub driver_version: String,
    /// The Node's, at the time. A status of an earlier boot does not count as served.
    pub boot_id: String,
    /// NVIDIA's toolkit has written a CDI spec of the kind management.nvidia.com/gpu.
    pub has_management_spec: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Summary {
    pub cards: String,
    pub layout: String,
    pub busy: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct CardStatus {
    pub index: u32,
    pub uuid: String,
    pub model: String,
    pub mig_enabled: bool,
    /// The planner may turn MIG on or off while the card is idle.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub switchable: bool,
    /// The fault for which the whole card takes no new pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unhealthy: Option<String>,
    /// The kind of that fault.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unhealthy_cause: Option<CardProblem>,
    /// What the driver last refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// The kind of that problem, if it is a known one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem_cause: Option<CardProblem>,
    /// How it was before migfit served it, until `migfit restore` has put that back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub found: Option<OriginalLayout>,
    /// The slices, or with MIG off the card itself.
    pub devices: Vec<DeviceStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct OriginalLayout {
    pub mig_enabled: bool,
    pub slices: Vec<Slice>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct DeviceStatus {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slice: Option<Slice>,
    /// Absent on a slice that has no single compute instance of its own size, which is never offered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uuid: Option<String>,
    pub memory: Mib,
    /// Allocated to a pod, or used by some process.
    pub busy: bool,
    /// The fault for which it takes no new pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unhealthy: Option<String>,
    /// The kind of that fault.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unhealthy_cause: Option<CardProblem>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub holders: Vec<Holder>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Holder {
    pub namespace: String,
    pub pod: String,
    pub pod_uid: String,
    pub container: String,
    /// The largest sample so far.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak: Option<Mib>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decision: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct FinishedRun {
    pub namespace: String,
    pub workload: String,
    pub pod_uid: String,
    pub record: RunRecord,
}

pub fn device_label(card_index: u32, slice: Option<&Slice>) -> String {
    let slice = slice.cloned();
    DeviceLabel { card_index, slice }.to_string()
}

pub fn resource_of(slice: Option<&Slice>) -> Resource {
    slice.map_or(Resource::Card, |slice| {
        Resource::Slice(slice.profile.clone())
    })
}

impl GpuNode {
    pub fn reported_cards(&self) -> &[CardStatus] {
        match &self.status {
            Some(status) => &status.cards,
            None => &[],
        }
    }
}

impl CardStatus {
    /// Each with the slice that it names, if any. The card's own shows on its slices too, and comes once.
    pub fn faults(&self) -> impl Iterator<Item = (Option<&Slice>, &String)> {
        let slices = self
            .devices
            .iter()
            .filter(|device| device.unhealthy != self.unhealthy);
        let of_slices =
            slices.filter_map(|device| Some((device.slice.as_ref(), device.unhealthy.as_ref()?)));
        of_slices.chain(self.unhealthy.iter().map(|fault| (None, fault)))
    }
}

impl GpuNode {
    pub fn is_served(&self, node: &Node) -> bool {
        self.status
            .as_ref()
            .is_some_and(|status| status.is_served(node))
    }
}

impl GpuNodeStatus {
    /// Each card whose model is described.
    pub fn cards_with_models(&self) -> impl Iterator<Item = (&CardStatus, &Model)> {
        let model = |card: &CardStatus| self.models.iter().find(|model| model.name == card.model);
        self.cards
            .iter()
            .filter_map(move |card| Some((card, model(card)?)))
    }

    /// Each holder, with the label of what it holds.
    pub fn holders(&self) -> impl Iterator<Item = (String, &Holder)> {
        self.cards.iter().flat_map(|card| {
            card.devices.iter().flat_map(|device| {
                device
                    .holders
                    .iter()
                    .map(|holder| (device_label(card.index, device.slice.as_ref()), holder))
            })
        })
    }

    /// The label counts too: a status outlives an agent that was taken off its node.
    pub fn is_served(&self, node: &Node) -> bool {
        self.role == Role::Serving && is_labelled(node) && !self.is_stale(node)
    }

    /// Unlike a node that only lacks its driver or has just rebooted, it will not be served again by itself.
    pub fn is_handed_back(&self, node: &Node) -> bool {
        !is_labelled(node) || self.role == Role::Measuring && self.problem.is_none()
    }

    /// Whether the cards may no longer be as it says.
    pub fn is_stale(&self, node: &Node) -> bool {
        self.problem.is_some() || self.is_of_earlier_boot(node)
    }

    /// A status or a Node that names no boot is taken as current.
    pub fn is_of_earlier_boot(&self, node: &Node) -> bool {
        let (then, now) = (self.agent.as_ref(), boot_id(node));
        then.is_some_and(|then| !then.boot_id.is_empty() && !now.is_empty() && then.boot_id != now)
    }
}

fn is_labelled(node: &Node) -> bool {
    let label = node.labels().get(names::MIG_LABEL);
    label.is_some_and(|value| MigPolicy::from_label(value).is_some())
}

/// Empty if the kubelet has not said.
pub fn boot_id(node: &Node) -> &str {
    let status = node.status.as_ref();
    let info = status.and_then(|status| status.node_info.as_ref());
    info.map_or("", |info| &info.boot_id)
}
