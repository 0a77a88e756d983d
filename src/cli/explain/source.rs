//! The cluster that `explain` decides for: the current one, or an assumed one.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use kube::api::ListParams;
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use super::in_file::{FileObjects, Workloads};
use crate::admission::{ClusterSnapshot, assumed};
use crate::api::gpu_node::GpuNode;
use crate::api::gpu_workload::GpuWorkload;
use crate::cli::cluster::{self, Connection, if_allowed, plain};
use crate::cluster::history::History;
use crate::cluster::inventory::Inventory;
use crate::cluster::limit_range::LimitRanges;
use crate::cluster::owner::Owner;
use crate::cluster::pod_summary::PodSummary;
use crate::cluster::related::RelatedWork;
use crate::cluster::volumes::BoundVolumes;
use crate::cluster::{config_maps, pods, quota, volumes};
use crate::device::Model;
use crate::policy::Policy;
use crate::sizing::{AGREEING_RUNS, Outcome, Run};
use crate::units::Mib;

const CONTROLLER_LABELS: &str =
    "app.kubernetes.io/name=migfit,app.kubernetes.io/component=controller";
const OR_ASSUME: &str = "--gpu KEY needs no cluster";

pub enum ClusterSource<'a> {
    /// With the share of the cards that is held or asked for.
    Assumed(&'a Model, Option<f64>),
    Live(LiveCluster),
}

pub struct LiveCluster {
    client: Client,
    inventory: Arc<Inventory>,
    default_policy: Policy,
}

impl ClusterSource<'_> {
    pub async fn connect(connection: &Connection, load: Option<f64>) -> Result<Self> {
        let client = connection
            .client()
            .await
            .map_err(|error| anyhow!("{error:#} ({OR_ASSUME})"))?;
        let inventory = read_inventory(&client, load)
            .await
            .with_context(cannot_ask)?;
        Ok(Self::Live(LiveCluster {
            default_policy: read_default_policy(&client)
                .await
                .with_context(cannot_ask)?,
            inventory: Arc::new(inventory),
            client,
        }))
    }

    /// The kubeconfig's.
    pub fn default_namespace(&self) -> Option<&str> {
        match self {
            Self::Assumed(..) => None,
            Self::Live(cluster) => Some(cluster.client.default_namespace()),
        }
    }

    /// As it would be once the file's other objects were applied.
    pub async fn snapshot(
        &self,
        namespace: &str,
        pod: &Pod,
        file: &FileObjects,
    ) -> Result<ClusterSnapshot> {
        let (mut snapshot, mut workloads) = match self {
            Self::Assumed(model, load) => (assumed::snapshot(model, pod, *load), Workloads::new()),
            Self::Live(cluster) => {
                let new_namespace = file.namespace(namespace)?;
                read(cluster, namespace, new_namespace, pod)
                    .await
                    .with_context(cannot_ask)?
            }
        };
        file.apply_to_namespace(namespace, Arc::make_mut(&mut snapshot.namespace))?;
        file.apply_config_maps(namespace, pod, &mut snapshot)?;
        file.apply_workloads(namespace, &mut workloads)?;
        if let Self::Live(cluster) = self {
            let claim = volumes::read_jax_cache(&cluster.client, &snapshot.namespace).await;
            snapshot.jax_cache = claim.with_context(cannot_ask)?;
        }
        let without_workloads = snapshot.histories;
        snapshot.histories = Box::new(move |key| {
            let own = workloads.get(key.workload).map(Arc::as_ref);
            History {
                is_unreadable: own.is_none() && without_workloads(key).is_unreadable,
                ..History::of(own, key.origin, key.size, || {
                    workloads.values().cloned().collect()
                })
            }
        });
        Ok(snapshot)
    }
}

fn cannot_ask() -> String {
    format!("cannot ask the cluster ({OR_ASSUME})")
}

/// Puts successful runs of the pod's own size in the place of each workload's runs.
pub fn assuming_peak(cluster: ClusterSnapshot, peak: Mib, count: usize) -> ClusterSnapshot {
    let recorded = cluster.histories;
    ClusterSnapshot {
        histories: Box::new(move |key| {
            let run = Run {
                outcome: Outcome::Succeeded,
                peak: Some(peak),
                capacity: Some(Mib::UNLIMITED),
                size: key.size,
                ..Run::default()
            };
            let runs = vec![run; count];
            let is_enough = key.origin.relation.is_some() && count >= AGREEING_RUNS;
            History {
                related: RelatedWork {
                    runs: if is_enough { runs.clone() } else { Vec::new() },
                    has_other_workloads: false,
                },
                unexplained: Default::default(),
                runs,
                ..recorded(key)
            }
        }),
        ..cluster
    }
}

async fn list<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned>(
    api: Api<K>,
) -> Result<BTreeMap<String, Arc<K>>> {
    Ok(by_name(cluster::list(api).await?))
}

fn by_name<K: Resource>(objects: Vec<K>) -> BTreeMap<String, Arc<K>> {
    let named = |object: K| (object.name_any(), Arc::new(object));
    objects.into_iter().map(named).collect()
}

async fn read_inventory(client: &Client, load: Option<f64>) -> Result<Inventory> {
    let mut nodes = list(Api::<Node>::all(client.clone())).await?;
    let gpu_nodes = list(Api::<GpuNode>::all(client.clone())).await?;
    let with_node = |(name, gpu_node)| Some((nodes.remove(&name)?, gpu_node));
    let nodes: Vec<_> = gpu_nodes.into_iter().filter_map(with_node).collect();
    let volumes = if_allowed(cluster::list(Api::all(client.clone())).await)?;
    let volumes = BoundVolumes::new(volumes.iter().flatten());
    if load.is_none() {
        let unfinished =
            ListParams::default().fields("status.phase!=Succeeded,status.phase!=Failed");
        let pods =
            cluster::list_matching(Api::<PodSummary>::all(client.clone()), &unfinished).await;
        if let Some(pods) = if_allowed(pods)? {
            let pods = pods.into_iter().map(Arc::new).collect();
            return Ok(Inventory::with_pods(&nodes, pods, volumes, |_| true).with_preemption(true));
        }
        eprintln!(
            "You may not list all pods, so the load is unknown and the least device is shown. --load assumes one."
        );
    }
    let mut inventory = Inventory::new(&nodes).assuming_load(load);
    inventory.volumes = volumes;
    Ok(inventory)
}

/// From the controller's flag, for a user who may read that.
async fn read_default_policy(client: &Client) -> Result<Policy> {
    let controllers = ListParams::default().labels(CONTROLLER_LABELS);
    let pods = cluster::list_matching(Api::<Pod>::all(client.clone()), &controllers).await;
    let pods = if_allowed(pods)?.unwrap_or_default();
    let containers = pods.iter().flat_map(pods::containers);
    let mut arguments = containers.flat_map(|container| container.args.iter().flatten());
    let policy =
        arguments.find_map(|argument| argument.strip_prefix("--default-policy=")?.parse().ok());
    Ok(policy.unwrap_or_default())
}

/// Without the cache's claim and the histories, which the file bears on. `new_namespace` stands in
/// for one that does not exist.
async fn read(
    cluster: &LiveCluster,
    namespace: &str,
    new_namespace: Option<Namespace>,
    pod: &Pod,
) -> Result<(ClusterSnapshot, Workloads)> {
    let client = &cluster.client;
    let found = match (
        Api::<Namespace>::all(client.clone()).get(namespace).await,
        new_namespace,
    ) {
        (Err(kube::Error::Api(status)), Some(new)) if status.is_not_found() => new,
        (found, _) => found.map_err(plain)?,
    };
    let workloads = Api::<GpuWorkload>::namespaced(client.clone(), namespace);
    let workloads = cluster::list_readable(workloads, &ListParams::default()).await?;
    let unreadable = workloads.unreadable;
    let quotas = cluster::list(Api::namespaced(client.clone(), namespace)).await?;
    let ranges = if_allowed(cluster::list(Api::namespaced(client.clone(), namespace)).await)?;
    let snapshot = ClusterSnapshot {
        jax_cache: None,
        namespace: Arc::new(found),
        inventory: cluster.inventory.clone(),
        default_policy: cluster.default_policy,
        quotas: quota::for_pod(&quotas, pod),
        limit_ranges: LimitRanges::read(ranges.iter().flatten()),
        is_replaceable: false,
        config_maps: config_maps::read(client, namespace, pod).await?,
        owner: Owner::default(),
        kueue: Default::default(),
        histories: Box::new(move |key| History {
            is_unreadable: unreadable
                .iter()
                .any(|object| object.metadata.name.as_deref() == Some(key.workload)),
            ..History::default()
        }),
    };
    Ok((snapshot, by_name(workloads.objects)))
}
