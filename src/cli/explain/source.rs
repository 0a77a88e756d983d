//! The cluster that `explain` decides for: the current one, or an assumed one.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use kube::api::ListParams;
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use crate::admission::{ClusterSnapshot, assumed};
use crate::api::gpu_node::GpuNode;
use crate::api::gpu_workload::GpuWorkload;
use crate::cli::cluster::{self, Connection, if_allowed, plain};
use crate::cluster::history::History;
use crate::cluster::inventory::Inventory;
use crate::cluster::owner::Owner;
use crate::cluster::pod_summary::PodSummary;
use crate::cluster::volumes::BoundVolumes;
use crate::cluster::{config_maps, pods, quota, volumes};
use crate::device::Model;
use crate::policy::Policy;
use crate::sizing::{Outcome, Run};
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

    /// With no namespace, of the kubeconfig's.
    pub async fn snapshot(&self, namespace: Option<&str>, pod: &Pod) -> Result<ClusterSnapshot> {
        match self {
            Self::Assumed(model, load) => Ok(assumed::snapshot(model, pod, *load)),
            Self::Live(cluster) => {
                let namespace = namespace.unwrap_or(cluster.client.default_namespace());
                read(cluster, namespace, pod).await.with_context(cannot_ask)
            }
        }
    }
}

fn cannot_ask() -> String {
    format!("cannot ask the cluster ({OR_ASSUME})")
}

/// Puts one successful run of the pod's own size in the place of each workload's runs.
pub fn assuming_peak(cluster: ClusterSnapshot, peak: Mib) -> ClusterSnapshot {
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
            History {
                runs: vec![run],
                ..recorded(key)
            }
        }),
        ..cluster
    }
}

async fn list<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned>(
    api: Api<K>,
) -> Result<BTreeMap<String, Arc<K>>> {
    let listed = cluster::list(api).await?;
    Ok(listed
        .into_iter()
        .map(|object| (object.name_any(), Arc::new(object)))
        .collect())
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
            return Ok(Inventory::with_pods(&nodes, pods, volumes, |_| true));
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

async fn read(cluster: &LiveCluster, namespace: &str, pod: &Pod) -> Result<ClusterSnapshot> {
    let client = &cluster.client;
    let found = Api::<Namespace>::all(client.clone())
        .get(namespace)
        .await
        .map_err(plain)?;
    let workloads = list(Api::<GpuWorkload>::namespaced(client.clone(), namespace)).await?;
    let quotas = cluster::list(Api::namespaced(client.clone(), namespace)).await?;
    Ok(ClusterSnapshot {
        jax_cache: volumes::read_jax_cache(client, &found).await?,
        namespace: Arc::new(found),
        inventory: cluster.inventory.clone(),
        default_policy: cluster.default_policy,
        quotas: quotas.iter().map(quota::read).collect(),
        config_maps: config_maps::read(client, namespace, pod).await?,
        owner: Owner::default(),
        histories: Box::new(move |key| {
            let own = workloads.get(key.workload).map(Arc::as_ref);
            History::of(own, key.origin, || workloads.values().cloned().collect())
        }),
    })
}
