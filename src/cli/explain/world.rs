//! The cluster that `explain` decides for: the current one, or an assumed one.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use super::Args;
use crate::admission::assumed;
use crate::admission::facts::{self, Facts};
use crate::api::gpu_node::GpuNode;
use crate::api::gpu_workload::GpuWorkload;
use crate::cli::cluster::{self, plain};
use crate::cli::manifest::Template;
use crate::cluster::fleet::Fleet;
use crate::cluster::history::History;
use crate::cluster::owner::Owner;
use crate::device::Model;
use crate::sizing::{Outcome, Run};
use crate::units::Mib;

pub struct World<'a> {
    args: &'a Args,
    source: Source<'a>,
}

enum Source<'a> {
    Assumed(&'a Model),
    Cluster(Client),
}

const OR_ASSUME: &str = "--gpu KEY needs no cluster";

impl<'a> World<'a> {
    pub async fn new(args: &'a Args) -> Result<Self> {
        let source = match &args.gpu {
            Some(model) => Source::Assumed(model),
            None => {
                let client = args.connection.client().await;
                Source::Cluster(client.map_err(|error| anyhow!("{error:#} ({OR_ASSUME})"))?)
            }
        };
        Ok(Self { args, source })
    }

    pub async fn facts(&self, template: &Template, pod: &Pod) -> Result<Facts> {
        let mut facts = match &self.source {
            Source::Assumed(model) => assumed::facts(model, pod),
            Source::Cluster(client) => {
                let namespace = template.namespace.as_ref().or(self.args.namespace.as_ref());
                let facts = read(
                    client,
                    namespace.map_or(client.default_namespace(), String::as_str),
                    pod,
                )
                .await;
                facts.with_context(|| format!("cannot ask the cluster ({OR_ASSUME})"))?
            }
        };
        facts.owner = template.owner(pod);
        if let Some(peak) = self.args.peak {
            let recorded = facts.histories;
            facts.histories = Box::new(move |lookup| History {
                runs: vec![peaked_at(peak, lookup.size)],
                ..recorded(lookup)
            });
        }
        Ok(facts)
    }
}

fn peaked_at(peak: Mib, size: Option<f64>) -> Run {
    Run {
        outcome: Outcome::Succeeded,
        peak: Some(peak),
        capacity: Some(Mib(u64::MAX)),
        size,
        ..Run::default()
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

async fn read(client: &Client, namespace: &str, pod: &Pod) -> Result<Facts> {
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
    Ok(Facts {
        jax_cache: facts::read_jax_cache(client, &found).await?,
        namespace: Arc::new(found),
        fleet: Arc::new(Fleet::new(with_nodes.collect())),
        quotas: list(Api::namespaced(client.clone(), namespace))
            .await?
            .into_values()
            .collect(),
        config_maps: facts::read_config_maps(client, namespace, pod).await?,
        owner: Owner::default(),
        histories: Box::new(move |lookup| {
            let own = workloads.get(lookup.workload).map(Arc::as_ref);
            History::of(own, lookup.origin, || workloads.values().cloned().collect())
        }),
    })
}
