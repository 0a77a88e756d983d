//! The controller's copy of the cluster.

#[cfg(test)]
mod bench;
#[cfg(test)]
pub mod fixed;
mod index;
mod live_inventory;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Namespace, Node, PersistentVolume, Pod, ResourceQuota};
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher;
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use self::index::NamespaceIndex;
use self::live_inventory::LiveInventory;
use super::reconcilers::agent_watchdog::nodes_with_agent;
use super::settings::ControllerSettings;
use super::successors::Successors;
use super::webhook::server::Source;
use crate::admission::{self, ClusterSnapshot, Decision};
use crate::api::gpu_node::GpuNode;
use crate::api::gpu_workload::GpuWorkload;
use crate::api::names::{MODE_LABEL, Mode};
use crate::cluster::failures::Failure;
use crate::cluster::history::History;
use crate::cluster::inventory::Inventory;
use crate::cluster::namespace::NamespaceDefaults;
use crate::cluster::owner::{self, Owner};
use crate::cluster::pod_summary::PodSummary;
use crate::cluster::supervisor::Supervisor;
use crate::cluster::volumes::BoundVolumes;
use crate::cluster::watch::{Trigger, is_warm, reflect};
use crate::cluster::{config_maps, quota, trim, volumes};
use crate::policy::{Policy, Quota};

pub struct Caches {
    pub client: Client,
    pub own_namespace: String,
    default_policy: Policy,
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
    pub jobs: Store<Job>,
    volumes: Store<PersistentVolume>,
    inventory: Arc<LiveInventory>,
    pub successors: Arc<Successors>,
}

fn reflect_all<K>(
    supervisor: &mut Supervisor,
    client: &Client,
    trim: fn(&mut K),
    trigger: Trigger,
) -> Store<K>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    reflect(
        supervisor,
        Api::all(client.clone()),
        watcher::Config::default(),
        trim,
        trigger.on_any_event(),
    )
}

fn reflect_indexed<K>(
    supervisor: &mut Supervisor,
    client: &Client,
    index: NamespaceIndex<K>,
    trigger: Trigger,
    on_change: impl Fn(&watcher::Event<K>) + Send + 'static,
) -> Store<K>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    let on_event = move |event: &watcher::Event<K>, store: &_| {
        index.update(event, store);
        on_change(event);
        trigger.notify();
    };
    let api = Api::all(client.clone());
    reflect(supervisor, api, Default::default(), |_| {}, on_event)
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
        // Only the webhook reads the last two, so their changes wake no one.
        let unheard = Trigger::default;
        let failure_index = NamespaceIndex::of(has_failures);
        let workload_index = NamespaceIndex::of_all();
        let quota_index = NamespaceIndex::of_all();
        let inventory = Arc::new(LiveInventory::default());
        let live = inventory.clone();
        let successors = Arc::new(Successors::default());
        let matching = successors.clone();
        let note_pod = move |event: &watcher::Event<_>| {
            if let watcher::Event::Apply(pod) = event {
                live.note_watched(pod, Instant::now());
            }
            matching.update(event);
        };
        Self {
            pods: reflect_indexed(
                supervisor,
                &client,
                failure_index.clone(),
                trigger.clone(),
                note_pod,
            ),
            nodes: reflect_all(supervisor, &client, trim::node, trigger.clone()),
            gpu_nodes: reflect_all(supervisor, &client, |_| {}, trigger.clone()),
            workloads: reflect_indexed(
                supervisor,
                &client,
                workload_index.clone(),
                trigger.clone(),
                |_| {},
            ),
            jobs: reflect_all(supervisor, &client, trim::job, trigger.clone()),
            volumes: reflect_all(supervisor, &client, trim::volume, trigger.clone()),
            namespaces: reflect_all(supervisor, &client, |_| {}, unheard()),
            quotas: reflect_indexed(supervisor, &client, quota_index.clone(), unheard(), |_| {}),
            failure_index,
            workload_index,
            quota_index,
            inventory,
            successors,
            client,
            own_namespace: settings.namespace.clone(),
            default_policy: settings.default_policy,
            trigger,
        }
    }

    pub fn is_warm(&self) -> bool {
        self.inventory.get().is_some()
            && is_warm(&self.workloads)
            && is_warm(&self.namespaces)
            && is_warm(&self.quotas)
            && is_warm(&self.jobs)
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
            Inventory::with_pods(&nodes, pods, volumes, |node| with_agent.contains(node));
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

    fn quotas_of(&self, namespace: &str) -> Vec<Quota> {
        let found = self.quota_index.within(namespace, &self.quotas);
        let mut quotas: Vec<_> = found.iter().map(|found| quota::read(found)).collect();
        for quota in &mut quotas {
            for (resource, count) in self.inventory.just_admitted(namespace) {
                quota.add_used(&resource, count.into());
            }
        }
        quotas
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

    pub fn cached_job(&self, namespace: &str, pod: &impl ResourceExt) -> Option<Arc<Job>> {
        let owner = owner::controller(pod, &["Job"])?;
        self.jobs
            .get(&ObjectRef::new(&owner.name).within(namespace))
            .filter(|job| job.metadata.uid.as_ref() == Some(&owner.uid))
    }

    /// The API server calls only for namespaces with the label, so a copy without it is behind.
    async fn namespace(&self, name: &str) -> Result<Arc<Namespace>> {
        match self.namespaces.get(&ObjectRef::new(name)) {
            Some(namespace) if namespace.labels().contains_key(MODE_LABEL) => Ok(namespace),
            _ => Ok(Arc::new(
                Api::all(self.client.clone())
                    .get(name)
                    .await
                    .context("cannot read the namespace")?,
            )),
        }
    }

    /// A Job's first pod can arrive before the Job does.
    async fn job_of(&self, namespace: &str, pod: &Pod) -> Result<Option<Arc<Job>>> {
        let Some(owner) = owner::controller(pod, &["Job"]) else {
            return Ok(None);
        };
        let is_owner = |job: &Arc<Job>| job.metadata.uid.as_ref() == Some(&owner.uid);
        if let Some(job) = self.cached_job(namespace, pod) {
            return Ok(Some(job));
        }
        let job = Api::<Job>::namespaced(self.client.clone(), namespace)
            .get_opt(&owner.name)
            .await;
        Ok(job
            .context("cannot read the pod's Job")?
            .map(Arc::new)
            .filter(is_owner))
    }

    /// Oldest first, each with whether it did the work that this pod will do. A retry can come before the
    /// agent has reported the failure, which the failed pod itself shows.
    fn failures_of(&self, job: Option<&Job>, pod: &Pod) -> Vec<(Failure, bool)> {
        let Some(job) = job.filter(|job| owner::has_failed_pods(job)) else {
            return Vec::new();
        };
        let namespace = job.namespace().unwrap_or_default();
        let mut failed = self.failure_index.within(&namespace, &self.pods);
        failed.retain(|failed| {
            let owner = owner::controller(&**failed, &["Job"]);
            owner.is_some_and(|owner| job.metadata.uid.as_ref() == Some(&owner.uid))
        });
        failed.sort_by_key(|failed| failed.creation_timestamp());
        let index = pod.annotations().get(owner::COMPLETION_INDEX);
        let mut failures = Vec::new();
        for failed in failed {
            let is_same_work = owner::is_retry_of(
                job,
                index,
                failed.annotations().get(owner::COMPLETION_INDEX),
            );
            failures.extend(
                failed
                    .failures
                    .iter()
                    .map(|failure| (failure.clone(), is_same_work)),
            );
        }
        failures
    }

    /// What the webhook would make of this pod now, were it not yet bound. Absent if it is gone or has bad input.
    pub async fn decide_again(
        &self,
        cached: &PodSummary,
    ) -> Result<Option<(Pod, Owner, Decision)>> {
        let namespace = cached.namespace().unwrap_or_default();
        let api = Api::<Pod>::namespaced(self.client.clone(), &namespace);
        let pod = api
            .get_opt(&cached.name_any())
            .await
            .with_context(|| format!("cannot read the pod {namespace}/{}", cached.name_any()))?;
        let Some(pod) = pod.filter(|pod| pod.metadata.uid == cached.metadata.uid) else {
            return Ok(None);
        };
        let mut unbound = pod.clone();
        if let Some(spec) = &mut unbound.spec {
            spec.node_name = None;
        }
        let cluster = self.snapshot(&namespace, &unbound).await?;
        Ok(admission::decide(&unbound, &cluster)
            .ok()
            .map(|decision| (pod, cluster.owner, decision)))
    }
}

impl Source for Caches {
    fn own_namespace(&self) -> &str {
        &self.own_namespace
    }

    fn note_admitted(&self, pod: &Pod) {
        self.inventory.note_admitted(pod.into(), Instant::now());
    }

    fn inherited_annotations(&self, pod: &Pod) -> BTreeMap<String, String> {
        self.successors.failure_counts(pod)
    }

    async fn snapshot(&self, namespace: &str, pod: &Pod) -> Result<ClusterSnapshot> {
        ensure!(self.is_warm(), "migfit is still reading the cluster");
        let found = self.namespace(namespace).await?;
        let job = self.job_of(namespace, pod).await?;
        let failures = self.failures_of(job.as_deref(), pod);
        let workloads = self.workloads.clone();
        let index = self.workload_index.clone();
        let within = namespace.to_owned();
        Ok(ClusterSnapshot {
            jax_cache: volumes::read_jax_cache(&self.client, &found).await?,
            namespace: found,
            config_maps: config_maps::read(&self.client, namespace, pod).await?,
            owner: Owner::of(pod, job.as_deref(), jiff::Timestamp::now()),
            inventory: self.inventory(),
            default_policy: self.default_policy,
            quotas: self.quotas_of(namespace),
            histories: Box::new(move |key| {
                let own = workloads.get(&ObjectRef::new(key.workload).within(&within));
                let mut history = History::of(own.as_deref(), key.origin, key.size, || {
                    index.within(&within, &workloads)
                });
                for (failure, is_same_work) in &failures {
                    if failure.workload == key.workload {
                        history.add_failure(failure, *is_same_work);
                    }
                }
                history
            }),
        })
    }
}
