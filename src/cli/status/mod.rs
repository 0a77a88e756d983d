//! `migfit status`: the cards, who holds them, and who waits.

mod cards;
mod draw;
#[cfg(test)]
mod tests;
mod waiting;
mod workloads;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use serde::Serialize;

use self::cards::NodeView;
use self::waiting::{VisiblePods, WaitingPodView};
use self::workloads::WorkloadView;
use super::Format;
use super::cluster::{
    self, ClusterNodes, Connection, Namespaces, if_allowed, if_available, list_nodes,
};
use crate::cluster::inventory::Inventory;
use crate::cluster::kueue::WorkloadSummary;
use crate::cluster::pod_summary::PodSummary;
use crate::cluster::scheduling::NodeConstraints;

#[derive(clap::Args)]
#[command(after_help = "Without -n it shows the pods of every namespace, if you may list them.")]
pub struct Args {
    /// Only these nodes, and the waiting pods that may use them
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,
    /// Print data instead
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    namespaces: Namespaces,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Serialize)]
struct StatusView {
    /// Absent for all.
    namespace: Option<String>,
    /// Absent for a user who may not list them.
    nodes: Option<Vec<NodeView>>,
    waiting: Vec<WaitingPodView>,
    /// Kueue's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    workloads: Vec<WorkloadView>,
}

pub fn run(args: &Args) -> Result<()> {
    let status = super::block_on(async {
        let client = args.connection.client().await?;
        let nodes = if_allowed(list_nodes(&client).await)?;
        let (namespace, unbound) = unbound_pods(&client, &args.namespaces).await?;
        let mut pods = VisiblePods::new(unbound);
        if nodes.is_some()
            && !pods.shown.is_empty()
            && let Some(all) = if_allowed(unfinished_pods(&client).await)?
        {
            pods.all = all;
        }
        let workloads = cluster::list(cluster::within(&client, namespace.as_deref())).await;
        let workloads = if_available(workloads)?.filter(|_| args.nodes.is_empty());
        let now = Timestamp::now();
        let status = StatusView::new(nodes.as_ref(), &args.nodes, namespace, &pods, now)?;
        Ok(status.with_workloads(workloads.unwrap_or_default(), nodes.as_ref()))
    })?;
    super::print(&match args.output {
        None => draw::status(&status),
        Some(format) => format.write(&status)?,
    })
}

/// Cards belong to no namespace, so with no flag it tries them all before the user's own.
async fn unbound_pods(
    client: &Client,
    namespaces: &Namespaces,
) -> Result<(Option<String>, Vec<Pod>)> {
    let unbound = ListParams::default().fields("spec.nodeName=,status.phase=Pending");
    let list = |namespace| cluster::list_matching(cluster::within(client, namespace), &unbound);
    if !namespaces.is_given()
        && let Some(pods) = if_allowed(list(None).await)?
    {
        return Ok((None, pods));
    }
    let namespace = namespaces.chosen(client);
    Ok((namespace.map(String::from), list(namespace).await?))
}

async fn unfinished_pods(client: &Client) -> Result<Vec<PodSummary>> {
    let unfinished = ListParams::default().fields("status.phase!=Succeeded,status.phase!=Failed");
    cluster::list_matching(Api::all(client.clone()), &unfinished).await
}

impl StatusView {
    fn new(
        nodes: Option<&ClusterNodes>,
        named: &[String],
        namespace: Option<String>,
        pods: &VisiblePods,
        now: Timestamp,
    ) -> Result<Self> {
        ensure!(
            nodes.is_some() || named.is_empty(),
            "you may not list nodes and GpuNodes"
        );
        let shown = nodes.iter().flat_map(|nodes| &nodes.with_gpus);
        let shown: Vec<_> = shown
            .filter(|(node, _)| named.is_empty() || named.contains(&node.name_any()))
            .collect();
        for name in named {
            let is_known = shown.iter().any(|(node, _)| node.name_any() == *name);
            ensure!(
                is_known,
                "there is no GpuNode {name:?}: see kubectl get gpunodes"
            );
        }
        let may_use_them = |pod: &&Pod| {
            let constraints = NodeConstraints::of(pod);
            named.is_empty()
                || shown
                    .iter()
                    .any(|(node, _)| constraints.may_run_later(node))
        };
        let waiting = pods.shown.iter().filter(may_use_them).collect();
        let views = shown
            .iter()
            .map(|(node, gpu_node)| NodeView::new(node, gpu_node, namespace.as_deref()));
        Ok(Self {
            nodes: nodes.map(|_| views.collect()),
            waiting: waiting::queue(waiting, &pods.all, nodes, now),
            workloads: Vec::new(),
            namespace,
        })
    }

    fn with_workloads(self, all: Vec<WorkloadSummary>, nodes: Option<&ClusterNodes>) -> Self {
        let inventory = nodes.map(|nodes| Inventory::new(&nodes.with_gpus));
        let workloads = workloads::views(all, &inventory.unwrap_or_default().prices);
        Self { workloads, ..self }
    }
}
