//! The cluster that `explain` decides for: the current one, or an assumed one.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use crate::admission::{ClusterSnapshot, assumed};
use crate::api::gpu_node::GpuNode;
use crate::api::gpu_workload::GpuWorkload;
use crate::cli::cluster::{self, Connection, plain};
use crate::cluster::history::History;
use crate::cluster::inventory::Inventory;
use crate::cluster::owner::Owner;
use crate::cluster::{config_maps, quota, volumes};
use crate::device::Model;
use crate::sizing::{Outcome, Run};
use crate::units::Mib;

const OR_ASSUME: &str = "--gpu KEY needs no cluster";

pub enum ClusterSource<'a> {
    Assumed(&'a Model),
    Live(Client),
}

impl ClusterSource<'_> {
    pub async fn connect(connection: &Connection) -> Result<Self> {
        match connection.client().await {
            Ok(client) => Ok(Self::Live(client)),
            Err(error) => Err(anyhow!("{error:#} ({OR_ASSUME})")),
        }
    }

    /// With no namespace, of the kubeconfig's.
    pub async fn snapshot(&self, namespace: Option<&str>, pod: &Pod) -> Result<ClusterSnapshot> {
        match self {
            Self::Assumed(model) => Ok(assumed::snapshot(model, pod)),
            Self::Live(client) => {
                read(client, namespace.unwrap_or(client.default_namespace()), pod)
                    .await
                    .with_context(|| format!("cannot ask the cluster ({OR_ASSUME})"))
            }
        }
    }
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

async fn read(client: &Client, namespace: &str, pod: &Pod) -> Result<ClusterSnapshot> {
    let found = Api::<Namespace>::all(client.clone())
        .get(namespace)
        .await
        .map_err(plain)?;
    let mut nodes = list(Api::<Node>::all(client.clone())).await?;
    let gpu_nodes = list(Api::<GpuNode>::all(client.clone())).await?;
    let workloads = list(Api::<GpuWorkload>::namespaced(client.clone(), namespace)).await?;
    let with_nodes = gpu_nodes
        .into_iter()
        .filter_map(|(name, gpu_node)| Some((nodes.remove(&name)?, gpu_node)));
    let quotas = cluster::list(Api::namespaced(client.clone(), namespace)).await?;
    Ok(ClusterSnapshot {
        jax_cache: volumes::read_jax_cache(client, &found).await?,
        namespace: Arc::new(found),
        inventory: Arc::new(Inventory::new(&with_nodes.collect::<Vec<_>>())),
        quotas: quotas.iter().map(quota::read).collect(),
        config_maps: config_maps::read(client, namespace, pod).await?,
        owner: Owner::default(),
        histories: Box::new(move |key| {
            let own = workloads.get(key.workload).map(Arc::as_ref);
            History::of(own, key.origin, || workloads.values().cloned().collect())
        }),
    })
}
