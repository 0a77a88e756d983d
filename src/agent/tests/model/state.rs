//! What the model knows, and what must always hold of it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use tokio::time::Instant;

use crate::agent::device_id::{DeviceId, count_by_resource};
use crate::agent::device_plugin::device_list::{DeviceList, on_offer};
use crate::agent::device_plugin::device_table::DeviceTable;
use crate::agent::device_plugin::node_port::NodePod;
use crate::api::gpu_node::{GpuNode, GpuNodeSpec};
use crate::cluster::pods::Counts;
use crate::device::{Resource, Slice};
use crate::nvml::Fault;

pub const SMALL: &str = "1g.10gb";
pub const CARD_UUID: &str = "GPU-a";

pub type Millis = RangeInclusive<u64>;

/// Each delay is drawn anew from its range.
///
/// The protocol rests on two things, which the defaults respect. A binding and a status post each
/// take less than the agent's waits of 700 ms. And a pod takes longer to reach the kubelet than
/// [`Self::repair`].
#[derive(Clone)]
pub struct Delays {
    /// One way, of a call that the agent makes.
    pub call: Millis,
    /// From the API server to the agent's caches.
    pub watch: Millis,
    /// From ListAndWatch to the kubelet.
    pub list: Millis,
    /// From when the scheduler reads the counts to its binding.
    pub bind: Millis,
    /// From a binding to the kubelet's admission.
    pub admit: Millis,
    /// From when the kubelet computes its status to when that is stored.
    pub post: Millis,
}

impl Default for Delays {
    fn default() -> Self {
        Self {
            call: 1..=5,
            watch: 1..=15,
            list: 1..=30,
            bind: 50..=400,
            admit: 100..=250,
            post: 1..=550,
        }
    }
}

impl Delays {
    /// The longest that the agent takes to see a count and have the kubelet list a device again. A
    /// watch and a list may each be busy with an earlier message, and the agent with three calls.
    fn repair(&self) -> Duration {
        Duration::from_millis(2 * self.watch.end() + 2 * self.list.end() + 6 * self.call.end())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Violation {
    CountExceedsList(Resource),
    PodRefused(String),
    HeldDeviceDestroyed(DeviceId),
}

/// It asks for one device.
#[derive(Clone, Debug)]
pub struct ModelPod {
    pub name: String,
    pub resource: Resource,
    pub stage: PodStage,
    /// The kubelet does not list its device.
    pub is_init_only: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PodStage {
    Pending,
    Bound,
    Admitted(DeviceId),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KubeletStage {
    Down,
    /// It takes registrations and answers calls, but has not found its pods.
    Starting,
    Admitting,
}

/// What the agent can watch.
#[derive(Clone)]
pub struct ApiObjects {
    pub counts: Counts,
    pub label: &'static str,
    pub gpu_node: Arc<GpuNode>,
    pub pods: Vec<NodePod>,
}

impl PartialEq for ApiObjects {
    fn eq(&self, other: &Self) -> bool {
        self.counts == other.counts
            && self.label == other.label
            && self.pods == other.pods
            && self.gpu_node.spec == other.gpu_node.spec
            && self.gpu_node.reported_cards() == other.gpu_node.reported_cards()
    }
}

pub struct ModelRegistration {
    pub table: Arc<DeviceTable>,
    pub list: DeviceList,
}

pub struct ModelState {
    pub rng: StdRng,
    pub delays: Delays,
    /// The chance that a call fails on its way out, and again on its way back.
    pub failure_rate: f64,

    /// The Node's, without zeroes.
    pub counts: Counts,
    pub label: &'static str,
    pub gpu_node: Arc<GpuNode>,
    /// Those that have not ended.
    pub pods: Vec<ModelPod>,
    pub cached: ApiObjects,
    /// The counts that the scheduler goes by while its watch is down.
    pub stale_counts: Option<Counts>,

    pub kubelet: KubeletStage,
    pub kubelet_stops: u32,
    pub registrations: BTreeMap<Resource, ModelRegistration>,
    pub other_plugin_serves: Option<Resource>,
    /// When a status post of the kubelet's last raised a count.
    pub restored_at: Option<Instant>,

    pub slices: BTreeSet<Slice>,
    /// A process is on them, which the driver does not show, as a monitor's is not.
    pub in_use: BTreeSet<Slice>,
    pub faults: Vec<Fault>,
    pub driver_panics: bool,

    pub pods_made: u32,
    pub lists_sent: u32,
    pub destroy_calls: Vec<Instant>,
    pub violations: Vec<Violation>,
}

pub fn id_of(slice: &Slice) -> DeviceId {
    DeviceId {
        card_uuid: CARD_UUID.into(),
        slice: Some(slice.clone()),
    }
}

impl ModelState {
    pub fn new(seed: u64, slices: BTreeSet<Slice>) -> Self {
        let cached = ApiObjects {
            counts: Counts::new(),
            label: "keep",
            gpu_node: Arc::new(GpuNode::new("node", GpuNodeSpec::default())),
            pods: Vec::new(),
        };
        Self {
            rng: StdRng::seed_from_u64(seed),
            delays: Delays::default(),
            failure_rate: 0.0,
            counts: Counts::new(),
            label: cached.label,
            gpu_node: cached.gpu_node.clone(),
            pods: Vec::new(),
            cached,
            stale_counts: None,
            kubelet: KubeletStage::Admitting,
            kubelet_stops: 0,
            registrations: BTreeMap::new(),
            other_plugin_serves: None,
            restored_at: None,
            slices,
            in_use: BTreeSet::new(),
            faults: Vec::new(),
            driver_panics: false,
            pods_made: 0,
            lists_sent: 0,
            destroy_calls: Vec::new(),
            violations: Vec::new(),
        }
    }

    pub fn draw(&mut self, range: Millis) -> Duration {
        Duration::from_millis(self.rng.random_range(range))
    }

    /// The invariant: while the kubelet admits pods, no count exceeds its list of healthy devices.
    ///
    /// There is one exception, which no plugin can prevent. The kubelet may post a count that it
    /// computed before a device was unlisted. The device must then be back within [`Delays::repair`].
    pub fn check_counts(&mut self) {
        let is_repairing = self
            .restored_at
            .is_some_and(|at| at.elapsed() <= self.delays.repair());
        if self.kubelet != KubeletStage::Admitting || is_repairing {
            return;
        }
        let listed = self.kubelet_counts();
        for (resource, count) in self.counts.clone() {
            if count > *listed.get(&resource).unwrap_or(&0) {
                self.note(Violation::CountExceedsList(resource));
            }
        }
    }

    pub fn note(&mut self, violation: Violation) {
        if !self.violations.contains(&violation) {
            self.violations.push(violation);
        }
    }

    pub fn objects(&self) -> ApiObjects {
        ApiObjects {
            counts: self.counts.clone(),
            label: self.label,
            gpu_node: self.gpu_node.clone(),
            pods: self.bound_pods(),
        }
    }

    pub fn bound_pods(&self) -> Vec<NodePod> {
        let bound = self
            .pods
            .iter()
            .filter(|pod| pod.stage != PodStage::Pending);
        bound
            .map(|pod| NodePod {
                name: pod.name.clone(),
                gpus: [(pod.resource.clone(), 1)].into(),
                is_admitted: pod.stage != PodStage::Bound,
            })
            .collect()
    }

    pub fn healthy(&self) -> impl Iterator<Item = &DeviceId> {
        self.registrations
            .values()
            .flat_map(|registration| on_offer(&registration.list))
    }

    pub fn kubelet_counts(&self) -> Counts {
        count_by_resource(self.healthy())
    }

    pub fn is_held(&self, id: &DeviceId) -> bool {
        self.pods
            .iter()
            .any(|pod| matches!(&pod.stage, PodStage::Admitted(held) if held == id))
    }

    pub fn post_status(&mut self, counts: Counts) {
        let raises = |(resource, count)| count > self.counts.get(resource).unwrap_or(&0);
        if counts.iter().any(raises) {
            self.restored_at = Some(Instant::now());
        }
        self.counts = counts;
    }

    /// The scheduler goes by the count alone.
    pub fn pods_that_fit(&self) -> Vec<String> {
        let mut free = self.stale_counts.as_ref().unwrap_or(&self.counts).clone();
        for pod in self
            .pods
            .iter()
            .filter(|pod| pod.stage != PodStage::Pending)
        {
            let free = free.entry(pod.resource.clone()).or_default();
            *free = free.saturating_sub(1);
        }
        let mut names = Vec::new();
        for pod in self
            .pods
            .iter()
            .filter(|pod| pod.stage == PodStage::Pending)
        {
            if let Some(free @ 1..) = free.get_mut(&pod.resource) {
                *free -= 1;
                names.push(pod.name.clone());
            }
        }
        names
    }

    pub fn names_at(&self, stage: &PodStage) -> Vec<String> {
        let at_stage = self.pods.iter().filter(|pod| pod.stage == *stage);
        at_stage.map(|pod| pod.name.clone()).collect()
    }

    pub fn pod(&mut self, name: &str) -> Option<&mut ModelPod> {
        self.pods.iter_mut().find(|pod| pod.name == name)
    }

    pub fn end_pod(&mut self, name: &str) {
        self.pods.retain(|pod| pod.name != name);
    }

    fn refuse(&mut self, name: &str) {
        self.end_pod(name);
        self.note(Violation::PodRefused(name.to_owned()));
    }

    pub fn admit(&mut self, name: &str) {
        let Some(resource) = self.pod(name).map(|pod| pod.resource.clone()) else {
            return;
        };
        match self.allocate(&resource) {
            Some(id) => self.pod(name).unwrap().stage = PodStage::Admitted(id),
            None => self.refuse(name),
        }
    }

    /// GetPreferredAllocation, then Allocate.
    fn allocate(&mut self, resource: &Resource) -> Option<DeviceId> {
        let ModelRegistration { table, list } = self.registrations.get(resource)?;
        let free = on_offer(list).filter(|id| !self.is_held(id));
        let mut free: Vec<_> = free.map(DeviceId::to_string).collect();
        free.shuffle(&mut self.rng);
        let id = DeviceId::parse(table.prefer(free, Vec::new(), 1).first()?)?;
        table.hand_out(&id).map(|_uuid| id)
    }

    /// A kubelet that has restarted spares running containers. This one is stricter, and takes every
    /// pod for one that is not running yet.
    pub fn readmit(&mut self) {
        self.kubelet = KubeletStage::Admitting;
        for pod in self.pods.clone() {
            if let PodStage::Admitted(id) = &pod.stage
                && !self.healthy().any(|healthy| healthy == id)
            {
                self.refuse(&pod.name);
            }
        }
    }
}
