//! The controller's copy of the cluster.

#[cfg(test)]
mod bench;
#[cfg(test)]
pub mod fixed;
mod index;
mod kueue;
mod live_inventory;
mod snapshot;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{LimitRange, Namespace, Node, PersistentVolume, ResourceQuota};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};

use self::index::NamespaceIndex;
use self::kueue::KueueCaches;
use self::live_inventory::LiveInventory;
use super::reconcilers::agent_watchdog::nodes_with_agent;
use super::settings::ControllerSettings;
use super::successors::Successors;
use crate::api::gpu_node::GpuNode;
use crate::api::gpu_workload::GpuWorkload;
use crate::api::names::{MODE_LABEL, Mode};
use crate::cluster::inventory::Inventory;
use crate::cluster::namespace::NamespaceDefaults;
use crate::cluster::owner;
use crate::cluster::pod_summary::PodSummary;
use crate::cluster::readable::Kind;
use crate::cluster::relists::Relists;
use crate::cluster::supervisor::Supervisor;
use crate::cluster::trim;
use crate::cluster::unreadable::UnreadableObjects;
use crate::cluster::volumes::BoundVolumes;
use crate::cluster::watch::{Reflector, Trigger, is_warm};
use crate::policy::Policy;

pub struct Caches {
    pub client: Client,
    pub own_namespace: String,
    default_policy: Policy,
    pub preemption: bool,
    pub trigger: Trigger,
    pub pods: Store<PodSummary>,
    /// The pods in which a GPU container has failed.
    failure_index: NamespaceIndex<PodSummary>,
    pub nodes: Store<Node>,
    pub gpu_nodes: Store<GpuNode>,
    pub workloads: Store<GpuWorkload>,
    workload_index: NamespaceIndex<GpuWorkload>,
    namespaces: Store<Namespace>,
    quotas: Store<ResourceQuota>,
    quota_index: NamespaceIndex<ResourceQuota>,
    limit_ranges: Store<LimitRange>,
    limit_range_index: NamespaceIndex<LimitRange>,
    pub jobs: Store<Job>,
    pub disruption_budgets: Store<PodDisruptionBudget>,
    volumes: Store<PersistentVolume>,
    /// Absent unless it is turned on.
    pub kueue: Option<KueueCaches>,
    inventory: Arc<LiveInventory>,
    pub successors: Arc<Successors>,
    /// Of the pods.
    pub relists: Arc<Relists>,
    /// These are in no store.
    pub unreadable: UnreadableObjects,
}

/// Starts watches of the whole cluster.
struct Watches<'a> {
    supervisor: &'a mut Supervisor,
    client: &'a Client,
    unreadable: UnreadableObjects,
}

impl Watches<'_> {
    fn start<K: Kind + Send + Sync + 'static>(
        &mut self,
        trim: fn(&mut K),
        on_event: impl FnMut(&watcher::Event<K>, &Store<K>) + Send + 'static,
    ) -> Store<K> {
        let api = Api::all(self.client.clone());
        let reflector = Reflector::new(trim, self.unreadable.clone());
        reflector.start(self.supervisor, api, Default::default(), on_event)
    }

    fn all<K: Kind + Send + Sync + 'static>(
        &mut self,
        trim: fn(&mut K),
        trigger: &Trigger,
    ) -> Store<K> {
        self.start(trim, trigger.on_any_event())
    }

    fn indexed<K: Kind + Send + Sync + 'static>(
        &mut self,
        trim: fn(&mut K),
        index: &NamespaceIndex<K>,
        trigger: &Trigger,
        on_change: impl Fn(&watcher::Event<K>) + Send + 'static,
    ) -> Store<K> {
        let (index, trigger) = (index.clone(), trigger.clone());
        self.start(trim, move |event, store| {
            index.update(event, store);
            on_change(event);
            trigger.notify();
        })
    }
}

fn has_failures(pod: &PodSummary) -> bool {
    !pod.failures.is_empty()
}

impl Caches {
    pub fn start(
        supervisor: &mut Supervisor,
        client: Client,
        settings: &ControllerSettings,
    ) -> Self {
        let trigger = Trigger::default();
        // For the kinds whose changes call for no pass.
        let unheard = Trigger::default();
        let failure_index = NamespaceIndex::of(has_failures);
        let workload_index = NamespaceIndex::of_all();
        let quota_index = NamespaceIndex::of_all();
        let limit_range_index = NamespaceIndex::of_all();
        let inventory = Arc::new(LiveInventory::default());
        let live = inventory.clone();
        let successors = Arc::new(Successors::default());
        let matching = successors.clone();
        let relists = Arc::new(Relists::default());
        let of_pods = relists.clone();
        let note_pod = move |event: &watcher::Event<_>| {
            if let watcher::Event::Apply(pod) = event {
                live.note_watched(pod, Instant::now());
            }
            matching.update(event);
            of_pods.update(event, Timestamp::now());
        };
        let mut watches = Watches {
            supervisor,
            client: &client,
            unreadable: UnreadableObjects::default(),
        };
        Self {
            pods: watches.indexed(trim::summary, &failure_index, &trigger, note_pod),
            nodes: watches.all(trim::node, &trigger),
            gpu_nodes: watches.all(|_| {}, &trigger),
            workloads: watches.indexed(trim::workload, &workload_index, &trigger, |_| {}),
            jobs: watches.all(trim::job, &trigger),
            volumes: watches.all(trim::volume, &trigger),
            namespaces: watches.all(|_| {}, &unheard),
            quotas: watches.indexed(|_| {}, &quota_index, &unheard, |_| {}),
            limit_ranges: watches.indexed(|_| {}, &limit_range_index, &unheard, |_| {}),
            disruption_budgets: watches.all(trim::disruption_budget, &unheard),
            kueue: (settings.kueue).then(|| KueueCaches::start(&mut watches, &trigger)),
            unreadable: watches.unreadable,
            failure_index,
            workload_index,
            quota_index,
            limit_range_index,
            inventory,
            successors,
            relists,
            client,
            own_namespace: settings.namespace.clone(),
            default_policy: settings.default_policy,
            preemption: settings.preemption,
            trigger,
        }
    }

    pub fn is_warm(&self) -> bool {
        self.inventory.get().is_some()
            && is_warm(&self.workloads)
            && is_warm(&self.namespaces)
            && is_warm(&self.quotas)
            && is_warm(&self.limit_ranges)
            && is_warm(&self.jobs)
            && is_warm(&self.disruption_budgets)
    }

    /// Groups the nodes and works out the load ahead of time, so that no pod waits for that.
    pub async fn keep_inventory(self: Arc<Self>) -> Result<()> {
        let mut changes = self.trigger.subscribe();
        loop {
            let started = Instant::now();
            if is_warm(&self.nodes) && is_warm(&self.gpu_nodes) && is_warm(&self.pods) {
                // On a large cluster it takes long, and the runtime's workers answer the webhook.
                let caches = self.clone();
                tokio::task::spawn_blocking(move || caches.update_inventory()).await?;
            }
            tokio::time::sleep((started.elapsed() * 5).max(Duration::from_millis(50))).await;
            changes.wait(Duration::from_secs(5)).await;
        }
    }

    fn update_inventory(&self) {
        let read_at = Instant::now();
        let pods = self.pods.state();
        let with_agent = nodes_with_agent(&pods, &self.own_namespace);
        let volumes = BoundVolumes::new(self.volumes.state().iter().map(Arc::as_ref));
        let nodes = self.gpu_nodes_with_nodes();
        let inventory =
            Inventory::with_pods(&nodes, pods, volumes, |node| with_agent.contains(node))
                .with_preemption(self.preemption);
        self.inventory.replace(inventory, read_at);
    }

    /// The one that the webhook decides by. It follows the cluster with a short delay.
    pub fn inventory(&self) -> Arc<Inventory> {
        self.inventory.get().unwrap_or_default()
    }

    pub fn namespace_defaults(&self, name: &str) -> NamespaceDefaults {
        let namespace = self.namespaces.get(&ObjectRef::new(name));
        namespace
            .map(|namespace| NamespaceDefaults::of(&namespace))
            .unwrap_or_default()
    }

    pub fn workloads_in(&self, namespace: &str) -> Vec<Arc<GpuWorkload>> {
        self.workload_index.within(namespace, &self.workloads)
    }

    pub fn limit_ranges_of(&self, namespace: &str) -> Vec<Arc<LimitRange>> {
        self.limit_range_index.within(namespace, &self.limit_ranges)
    }

    /// In order of name, so that equal choices fall the same way each time.
    pub fn gpu_nodes_with_nodes(&self) -> Vec<(Arc<Node>, Arc<GpuNode>)> {
        let mut gpu_nodes = self.gpu_nodes.state();
        gpu_nodes.sort_by(|a, b| a.metadata.name.cmp(&b.metadata.name));
        let with_node = |gpu_node: Arc<GpuNode>| {
            Some((
                self.nodes.get(&ObjectRef::new(&gpu_node.name_any()))?,
                gpu_node,
            ))
        };
        gpu_nodes.into_iter().filter_map(with_node).collect()
    }

    pub fn pod(&self, namespace: &str, name: &str, uid: &str) -> Option<Arc<PodSummary>> {
        self.pods
            .get(&ObjectRef::new(name).within(namespace))
            .filter(|pod| pod.metadata.uid.as_deref() == Some(uid))
    }

    pub fn is_managed(&self, pod: &PodSummary) -> bool {
        let namespace = pod
            .namespace()
            .and_then(|name| self.namespaces.get(&ObjectRef::new(&name)));
        namespace.is_some_and(|namespace| namespace.labels().contains_key(MODE_LABEL))
    }

    pub fn mode_of(&self, namespace: &str) -> Mode {
        let namespace = self.namespaces.get(&ObjectRef::new(namespace));
        namespace
            .and_then(|namespace| Mode::from_label(namespace.labels().get(MODE_LABEL)?))
            .unwrap_or(Mode::Off)
    }

    /// Anywhere else, migfit's annotations on a pod are its author's own work.
    pub fn has_opted_in(&self, namespace: &str) -> bool {
        self.mode_of(namespace) != Mode::Off
    }

    pub fn cached_job(&self, namespace: &str, pod: &impl ResourceExt) -> Option<Arc<Job>> {
        let owner = owner::controller(pod, &["Job"])?;
        self.jobs
            .get(&ObjectRef::new(&owner.name).within(namespace))
            .filter(|job| job.metadata.uid.as_ref() == Some(&owner.uid))
    }
}
