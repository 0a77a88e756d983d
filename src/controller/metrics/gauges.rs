//! GaugeFamily of devices and waiting pods, counted afresh from the caches for each scrape.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::api::gpu_node::{CardStatus, DeviceStatus, GpuNode, GpuNodeStatus};
use crate::cluster::pod_summary::PodSummary;
use crate::device::Resource;
use crate::units::Mib;

/// A card with MIG off.
const WHOLE: &str = "whole";
/// Stands for every profile that no card has, since a pod can ask for any name.
const UNKNOWN: &str = "unknown";

type GaugeFamily = Family<Vec<(&'static str, String)>, Gauge<u64, AtomicU64>>;

#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
enum StateLabel {
    Unhealthy,
    Busy,
    Draining,
    Unusable,
    Free,
}

#[derive(Default)]
pub struct ClusterGauges {
    nodes: GaugeFamily,
    devices: GaugeFamily,
    unhealthy: GaugeFamily,
    memory: GaugeFamily,
    held: GaugeFamily,
    peak: GaugeFamily,
    waiting: GaugeFamily,
    longest_wait: GaugeFamily,
}

fn add(gauges: &GaugeFamily, labels: &[(&'static str, &str)], amount: u64) {
    let labels = labels
        .iter()
        .map(|(name, value)| (*name, (*value).to_owned()))
        .collect();
    gauges.get_or_create(&labels).inc_by(amount);
}

impl ClusterGauges {
    pub fn count(
        nodes: &[(Arc<Node>, Arc<GpuNode>)],
        pods: &[Arc<PodSummary>],
        is_managed: impl Fn(&PodSummary) -> bool,
        now: Timestamp,
    ) -> Self {
        let gauges = Self::default();
        for role in ["serving", "measuring"] {
            add(&gauges.nodes, &[("role", role)], 0);
        }
        let mut profiles = BTreeSet::from([WHOLE, UNKNOWN]);
        for (node, gpu_node) in nodes {
            let Some(status) = &gpu_node.status else {
                continue;
            };
            let role = if status.is_served(node) {
                "serving"
            } else {
                "measuring"
            };
            add(&gauges.nodes, &[("role", role)], 1);
            gauges.count_cards(gpu_node, status);
            profiles.extend(
                status
                    .models
                    .iter()
                    .flat_map(|model| &model.profiles)
                    .map(|it| it.name.as_str()),
            );
        }
        gauges.count_waits(profiles, pods, is_managed, now);
        gauges
    }

    fn count_cards(&self, gpu_node: &GpuNode, status: &GpuNodeStatus) {
        let name = gpu_node.name_any();
        let node = ("node", name.as_str());
        let mut unhealthy = 0;
        let mut held = Mib(0);
        let mut peak = Mib(0);
        for card in &status.cards {
            // A card that has fallen off the bus may list no device.
            unhealthy += u64::from(card.unhealthy.is_some() && card.devices.is_empty());
            for device in &card.devices {
                let profile = device.slice.as_ref().map_or(WHOLE, |slice| &slice.profile);
                let state = state(gpu_node, card, device);
                add(
                    &self.devices,
                    &[node, ("profile", profile), ("state", state.into())],
                    1,
                );
                unhealthy += u64::from(state == StateLabel::Unhealthy);
                if !device.holders.is_empty() {
                    let peaks = device.holders.iter().filter_map(|holder| holder.peak);
                    held = held.plus(device.memory);
                    peak = peak.plus(peaks.fold(Mib(0), Mib::plus).min(device.memory));
                }
            }
        }
        add(&self.unhealthy, &[node], unhealthy);
        let memory = status
            .cards_with_models()
            .map(|(_, model)| model.memory)
            .fold(Mib(0), Mib::plus);
        for (gauges, amount) in [
            (&self.memory, memory),
            (&self.held, held),
            (&self.peak, peak),
        ] {
            add(gauges, &[node], amount.bytes());
        }
    }

    fn count_waits(
        &self,
        profiles: BTreeSet<&str>,
        pods: &[Arc<PodSummary>],
        is_managed: impl Fn(&PodSummary) -> bool,
        now: Timestamp,
    ) {
        let mut waits: BTreeMap<_, Vec<u64>> = profiles
            .iter()
            .map(|profile| (*profile, Vec::new()))
            .collect();
        for pod in pods.iter().filter(|pod| pod.is_waiting()) {
            let seconds = pod
                .waiting_since()
                .map_or(0, |since| now.duration_since(since).as_secs());
            let label = |resource: &Resource| match resource.profile() {
                Some(profile) => Some(profiles.get(profile).copied().unwrap_or(UNKNOWN)),
                None => is_managed(pod).then_some(WHOLE),
            };
            for profile in pod
                .requests
                .gpus
                .keys()
                .filter_map(label)
                .collect::<BTreeSet<_>>()
            {
                waits
                    .entry(profile)
                    .or_default()
                    .push(seconds.try_into().unwrap_or(0));
            }
        }
        for (profile, seconds) in waits {
            add(&self.waiting, &[("profile", profile)], seconds.len() as u64);
            add(
                &self.longest_wait,
                &[("profile", profile)],
                seconds.into_iter().max().unwrap_or(0),
            );
        }
    }

    pub(super) fn register(self, registry: &mut Registry) {
        for (name, help, gauges) in [
            ("nodes", "Nodes with a GPU", self.nodes),
            ("devices", "Slices, and cards with MIG off", self.devices),
            (
                "unhealthy_devices",
                "Devices that take no new pod after a fault",
                self.unhealthy,
            ),
            ("gpu_memory_bytes", "The memory of all cards", self.memory),
            (
                "gpu_memory_held_bytes",
                "The memory of the devices that pods hold",
                self.held,
            ),
            (
                "gpu_memory_peak_bytes",
                "The sum of those pods' peaks so far",
                self.peak,
            ),
            (
                "waiting_pods",
                "GPU pods that have no node yet",
                self.waiting,
            ),
            (
                "longest_wait_seconds",
                "The age of the oldest of those pods",
                self.longest_wait,
            ),
        ] {
            registry.register(name, help, gauges);
        }
    }
}

fn state(gpu_node: &GpuNode, card: &CardStatus, device: &DeviceStatus) -> StateLabel {
    let wanted = gpu_node
        .spec
        .cards
        .iter()
        .filter(|wanted| wanted.uuid == card.uuid);
    if card.unhealthy.is_some() || device.unhealthy.is_some() {
        StateLabel::Unhealthy
    } else if device.busy {
        StateLabel::Busy
    } else if wanted
        .flat_map(|wanted| &wanted.draining)
        .any(|slice| Some(slice) == device.slice.as_ref())
    {
        StateLabel::Draining
    } else if device.uuid.is_none() {
        StateLabel::Unusable
    } else {
        StateLabel::Free
    }
}
