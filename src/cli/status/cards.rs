//! A node's cards as they are shown: what its agent reports, beside what the planner wants.

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde::Serialize;

use crate::api::gpu_node::{CardStatus, DeviceStatus, GpuNode, Holder, WantedCard};
use crate::device::{Model, Slice};

/// For a card that has no MIG, which is drawn as one piece.
const USUAL_SLOTS: u32 = 8;

#[derive(Serialize)]
pub struct NodeView {
    pub name: String,
    pub served: bool,
    pub message: String,
    pub cordoned: bool,
    pub ready: bool,
    pub cards: Vec<CardView>,
}

#[derive(Serialize)]
pub struct CardView {
    pub index: u32,
    pub uuid: String,
    pub model: String,
    pub mig_enabled: bool,
    pub slots: u32,
    pub unhealthy: Option<String>,
    pub problem: Option<String>,
    /// Slices that are planned, and do not exist yet.
    #[serde(rename = "carving")]
    pub creating: Vec<Slice>,
    pub turning_mig_off: bool,
    /// From left to right.
    pub devices: Vec<DeviceView>,
}

#[derive(Serialize)]
pub struct DeviceView {
    /// Absent for a card with MIG off.
    pub profile: Option<String>,
    pub start: u32,
    pub slots: u32,
    pub memory_mib: u64,
    pub busy: bool,
    pub draining: bool,
    pub unhealthy: Option<String>,
    /// The sum over its holders, those of namespaces that are not shown included.
    pub peak_mib: Option<u64>,
    pub holders: Vec<HolderView>,
}

#[derive(Serialize)]
pub struct HolderView {
    pub namespace: String,
    pub pod: String,
    pub container: String,
    pub peak_mib: Option<u64>,
    pub decision: Option<String>,
}

impl NodeView {
    pub fn new(node: &Node, gpu_node: &GpuNode, namespace: Option<&str>) -> Self {
        let status = gpu_node.status.as_ref();
        let served = status.is_some_and(|status| status.is_served(node));
        let cards = status.iter().flat_map(|status| {
            status.cards.iter().map(|card| {
                let model = status.models.iter().find(|model| model.name == card.model);
                // A plan outlives the label that handed the node over.
                let wanted = gpu_node
                    .spec
                    .cards
                    .iter()
                    .find(|wanted| served && wanted.uuid == card.uuid);
                CardView::new(card, model, wanted, namespace)
            })
        });
        let mut conditions = node
            .status
            .iter()
            .flat_map(|status| status.conditions.iter().flatten());
        Self {
            name: node.name_any(),
            served,
            message: status
                .map_or("its agent has not reported yet", |status| &status.message)
                .into(),
            cordoned: node
                .spec
                .iter()
                .any(|spec| spec.unschedulable == Some(true)),
            ready: !conditions
                .any(|condition| condition.type_ == "Ready" && condition.status != "True"),
            cards: cards.collect(),
        }
    }
}

impl CardView {
    fn new(
        card: &CardStatus,
        model: Option<&Model>,
        wanted: Option<&WantedCard>,
        namespace: Option<&str>,
    ) -> Self {
        let slots = model
            .and_then(Model::full_profile)
            .map_or(USUAL_SLOTS, |full| full.slots);
        let view = |device: &DeviceStatus| {
            let slice = device.slice.as_ref();
            let shown = device
                .holders
                .iter()
                .filter(|holder| namespace.is_none_or(|name| name == holder.namespace));
            let peaks = device.holders.iter().filter_map(|holder| holder.peak);
            let covered = |slice: &Slice| Some(model?.profile(&slice.profile)?.slots);
            DeviceView {
                profile: slice.map(|slice| slice.profile.clone()),
                start: slice.map_or(0, |slice| slice.start),
                slots: slice.map_or(slots, |slice| covered(slice).unwrap_or(1)),
                memory_mib: device.memory.0,
                busy: device.busy,
                draining: wanted
                    .zip(slice)
                    .is_some_and(|(wanted, slice)| wanted.draining.contains(slice)),
                unhealthy: device.unhealthy.clone().or(card.unhealthy.clone()),
                peak_mib: peaks.reduce(|a, b| a.plus(b)).map(|peak| peak.0),
                holders: shown.map(HolderView::new).collect(),
            }
        };
        let mut devices: Vec<_> = card.devices.iter().map(view).collect();
        devices.sort_by_key(|device| device.start);
        let is_missing = |slice: &&Slice| {
            card.devices
                .iter()
                .all(|device| device.slice.as_ref() != Some(slice))
        };
        Self {
            index: card.index,
            uuid: card.uuid.clone(),
            model: card.model.clone(),
            mig_enabled: card.mig_enabled,
            slots,
            unhealthy: card.unhealthy.clone(),
            problem: card.problem.clone(),
            creating: wanted
                .iter()
                .flat_map(|wanted| &wanted.slices)
                .filter(is_missing)
                .cloned()
                .collect(),
            turning_mig_off: card.mig_enabled && wanted.is_some_and(|wanted| wanted.whole),
            devices,
        }
    }
}

impl HolderView {
    fn new(holder: &Holder) -> Self {
        let Holder {
            namespace,
            pod,
            container,
            peak,
            decision,
            ..
        } = holder.clone();
        Self {
            namespace,
            pod,
            container,
            peak_mib: peak.map(|peak| peak.0),
            decision,
        }
    }
}
