//! Why each GPU pod that has no node is waiting.
//!
//! The planner's reasons are not stored, so they are read back from the cards and their plans.

use std::cmp::Reverse;
use std::collections::HashMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use serde::Serialize;

use super::Machines;
use super::cards::{CardView, DeviceView, NodeView};
use crate::api::gpu_node::GpuNode;
use crate::cluster::inventory::Inventory;
use crate::cluster::pods::{self, Counts};
use crate::cluster::scheduling::NodeConstraints;
use crate::controller::why_never;
use crate::device::Resource;
use crate::planner::{Card, Host, Usage};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Reason {
    Gated,
    NoSuchGpu,
    Carving,
    DriverRefused,
    Draining,
    Unhealthy,
    Busy,
    Scheduler,
}

#[derive(Serialize)]
pub struct Waiting {
    pub namespace: String,
    pub pod: String,
    pub requests: Counts,
    pub seconds: i64,
    pub reason: Reason,
    pub message: String,
    pub scheduler_message: Option<String>,
}

/// A node whose cards could serve some pods, once they are free.
struct Site<'a> {
    node: &'a Node,
    gpu_node: &'a GpuNode,
    view: NodeView,
}

/// What holds for all pods with the same requests and constraints.
struct Outlook {
    /// Devices on their way. Each explains one pod's wait.
    coming: Vec<(Reason, String)>,
    otherwise: (Reason, String),
}

/// In the order in which the planner serves them.
pub fn queue<'a>(
    pods: impl Iterator<Item = &'a Pod>,
    machines: Option<&Machines>,
    now: Timestamp,
) -> Vec<Waiting> {
    let is_queued =
        |pod: &&Pod| pod.metadata.deletion_timestamp.is_none() && !pods::pod_gpus(pod).is_empty();
    let mut pods: Vec<_> = pods.filter(is_queued).collect();
    pods.sort_by_key(|pod| {
        (
            Reverse(
                pod.spec
                    .as_ref()
                    .and_then(|spec| spec.priority)
                    .unwrap_or(0),
            ),
            pod.creation_timestamp(),
        )
    });
    // An outlook takes a look at every node, and a backlog's pods are mostly alike.
    let mut outlooks = HashMap::new();
    let waiting = |pod: &Pod| {
        let requests = pods::pod_gpus(pod);
        let (reason, message) = gated(pod).unwrap_or_else(|| {
            let Some(machines) = machines else {
                return (Reason::Scheduler, String::new());
            };
            let question = (NodeConstraints::of(pod).key(), requests.clone());
            let outlook = outlooks
                .entry(question)
                .or_insert_with(|| outlook(pod, machines));
            outlook
                .coming
                .pop()
                .unwrap_or_else(|| outlook.otherwise.clone())
        });
        Waiting {
            namespace: pod.namespace().unwrap_or_default(),
            pod: pod.name_any(),
            requests,
            seconds: pod
                .creation_timestamp()
                .map_or(0, |time| now.duration_since(time.0).as_secs().max(0)),
            reason,
            message,
            scheduler_message: scheduler_message(pod),
        }
    };
    pods.into_iter().map(waiting).collect()
}

fn gated(pod: &Pod) -> Option<(Reason, String)> {
    let gates = pod
        .spec
        .iter()
        .flat_map(|spec| spec.scheduling_gates.iter().flatten());
    let names: Vec<_> = gates.map(|gate| gate.name.as_str()).collect();
    (!names.is_empty()).then(|| {
        (
            Reason::Gated,
            format!("Held by the scheduling gate {}.", names.join(", ")),
        )
    })
}

fn scheduler_message(pod: &Pod) -> Option<String> {
    let mut conditions = pod
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    conditions
        .find(|condition| condition.type_ == "PodScheduled")?
        .message
        .clone()
}

fn outlook(pod: &Pod, machines: &Machines) -> Outlook {
    let asked = pods::pod_gpus(pod);
    let constraints = NodeConstraints::of(pod);
    if let Some(advice) = why_never(&constraints, &asked, &machines.with_gpus, &machines.all) {
        return Outlook {
            coming: Vec::new(),
            otherwise: (Reason::NoSuchGpu, advice),
        };
    }
    let suitable = machines.with_gpus.iter().filter(|pair| {
        constraints.may_run_now(&pair.0)
            && Inventory::new(std::slice::from_ref(pair))
                .usable_by(&crate::cluster::scheduling::NodeConstraints::of(pod))
                .can_hold(&asked)
    });
    let sites: Vec<_> = suitable
        .map(|(node, gpu_node)| Site {
            node,
            gpu_node,
            view: NodeView::new(node, gpu_node, None),
        })
        .collect();
    Outlook {
        coming: sites.iter().flat_map(|site| site.coming(&asked)).collect(),
        otherwise: hindrance(&sites, &asked),
    }
}

fn hindrance(sites: &[Site], asked: &Counts) -> (Reason, String) {
    if sites.is_empty() {
        return (
            Reason::Scheduler,
            "No node that migfit watches can take it now.".into(),
        );
    }
    // Room that is already being carved is for the pods ahead.
    if let Some(site) = sites
        .iter()
        .find(|site| site.has_room(asked, is_taken) && site.coming(asked).is_empty())
    {
        return (
            Reason::Scheduler,
            format!("The cards of {} have room for it.", site.view.name),
        );
    }
    let cards = || {
        sites
            .iter()
            .flat_map(|site| site.view.cards.iter().map(move |card| (site, card)))
    };
    if let Some((site, card)) =
        cards().find(|(_, card)| card.devices.iter().any(|device| device.draining))
    {
        let busy = card
            .devices
            .iter()
            .filter(|device| device.draining && device.busy)
            .count();
        let message = format!(
            "{} is being drained for a pod that has waited long, with {} still to finish.",
            site.name_of(card),
            crate::cli::table::count(busy, "pod")
        );
        return (Reason::Draining, message);
    }
    let fault = cards().find_map(|(site, card)| {
        let fault = card
            .devices
            .iter()
            .find_map(|device| device.unhealthy.as_ref())
            .or(card.unhealthy.as_ref())?;
        Some(format!(
            "What it could use is out of service: {} had {fault}.",
            site.name_of(card)
        ))
    });
    let has_sound_room = sites
        .iter()
        .any(|site| site.has_room(asked, |device| device.unhealthy.is_some()));
    match fault.filter(|_| !has_sound_room) {
        Some(message) => (Reason::Unhealthy, message),
        None => (
            Reason::Busy,
            "Other pods leave no room on any card that it may use.".into(),
        ),
    }
}

fn is_taken(device: &DeviceView) -> bool {
    device.busy || device.draining || device.unhealthy.is_some()
}

impl Site<'_> {
    fn name_of(&self, card: &CardView) -> String {
        format!("gpu{} on {}", card.index, self.view.name)
    }

    fn coming(&self, asked: &Counts) -> Vec<(Reason, String)> {
        let on_card = |card: &CardView| {
            let slices = card
                .carving
                .iter()
                .map(|slice| Resource::Slice(slice.profile.clone()));
            let devices = slices.chain(card.turning_mig_off.then_some(Resource::Card));
            let name = self.name_of(card);
            let why = match &card.problem {
                Some(problem) => (
                    Reason::DriverRefused,
                    format!("{name} is to serve it, but: {problem}"),
                ),
                None if card.turning_mig_off => (
                    Reason::Carving,
                    format!("MIG is being turned off for {name}."),
                ),
                None => (
                    Reason::Carving,
                    format!("A slice is being carved from {name}."),
                ),
            };
            vec![
                why;
                devices
                    .filter(|resource| asked.contains_key(resource))
                    .count()
            ]
        };
        self.view.cards.iter().flat_map(on_card).collect()
    }

    /// Among the devices that are not `taken`, or where migfit serves the node, in the slots that they leave.
    fn has_room(&self, asked: &Counts, taken: impl Fn(&DeviceView) -> bool) -> bool {
        let free = |resource: &Resource| {
            let alike = || {
                let devices = self.view.cards.iter().flat_map(|card| &card.devices);
                devices.filter(|device| device.profile.as_deref() == resource.profile())
            };
            alike().filter(|device| !taken(device)).count() as u32
        };
        let Some(status) = self
            .gpu_node
            .status
            .as_ref()
            .filter(|status| status.is_served(self.node))
        else {
            return asked
                .iter()
                .all(|(resource, count)| free(resource) >= *count);
        };
        let cards = status.cards_with_models().filter_map(|(card, model)| {
            let view = self
                .view
                .cards
                .iter()
                .find(|view| view.index == card.index)?;
            let held = view.devices.iter().filter(|device| taken(device));
            let held: Vec<_> = held
                .filter_map(|device| {
                    Some(model.profile(device.profile.as_ref()?)?.at(device.start))
                })
                .collect();
            (card.mig_enabled && card.unhealthy.is_none())
                .then(|| Card::new(model, held.iter().map(|slice| (slice, Usage::Busy))))
        });
        let host = Host {
            cards: cards.collect(),
            ..Host::default()
        };
        // The scheduler counts a pod on a draining slice against the slices of that name which are still offered.
        let devices = self.view.cards.iter().flat_map(|card| &card.devices);
        let hiding = devices.filter(|device| device.draining && device.busy && taken(device));
        let mut profiles = pods::profiles(asked);
        let hidden: Vec<_> = hiding
            .filter_map(|device| device.profile.clone())
            .filter(|name| profiles.contains(name))
            .collect();
        profiles.extend(hidden);
        free(&Resource::Card) >= asked.get(&Resource::Card).copied().unwrap_or(0)
            && host.can_hold(&profiles)
    }
}
