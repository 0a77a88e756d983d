//! `migfit kueue`: the settings with which Kueue counts this cluster's cards in shares.

use std::sync::Arc;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Node;
use serde_json::{Value, json};

use super::cluster::{Connection, list_nodes};
use super::table::count;
use crate::api::gpu_node::GpuNode;
use crate::api::kueue::API_VERSION;
use crate::api::names::{GPU_SHARES, REBATE};
use crate::cluster::inventory::Inventory;
use crate::cluster::pods;
use crate::device::{Prices, Resource, Shares};
use crate::units::Mib;

const NAME: &str = "gpus";

#[derive(clap::Args)]
pub struct Args {
    /// Print only this part
    part: Option<Part>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// For Kueue's configuration file
    Transformations,
    /// A ResourceFlavor and a ClusterQueue, for kubectl apply
    Queue,
}

pub fn run(args: &Args) -> Result<()> {
    let nodes = super::block_on(async { list_nodes(&args.connection.client().await?).await })?;
    super::print(&settings(&nodes.with_gpus, args.part)?)
}

/// Each resource that Kueue must replace, with the shares that one of it stands for.
pub fn transformations(prices: &Prices) -> Vec<(String, i64)> {
    let card = [(&Resource::Card, Shares::CARD)];
    let devices = card.into_iter().chain(prices.slices());
    let devices = devices.map(|(resource, shares)| (resource.to_string(), shares.0 as i64));
    devices.chain([(REBATE.into(), -1)]).collect()
}

fn settings(nodes: &[(Arc<Node>, Arc<GpuNode>)], only: Option<Part>) -> Result<String> {
    let inventory = Inventory::new(nodes);
    let shares = inventory.shares();
    ensure!(
        shares > Shares(0),
        "no agent has found a GPU: see kubectl migfit doctor"
    );
    let mut parts = Vec::new();
    if only != Some(Part::Queue) {
        let mut text =
            "# Add this to Kueue's configuration, and restart Kueue.\nresources:\n  transformations:\n"
                .to_owned();
        for (input, shares) in transformations(&inventory.prices) {
            let (input, outputs) = (json!(input), format!("{{{GPU_SHARES}: {shares}}}"));
            text += &format!("    - {{input: {input}, strategy: Replace, outputs: {outputs}}}\n");
        }
        parts.push(text);
    }
    if only != Some(Part::Transformations) {
        let cards = count((shares.0 / Shares::CARD.0) as usize, "card");
        let objects = super::to_yaml(&queue(nodes, shares))?;
        parts.push(format!(
            "# For {cards} of {} each, and their nodes' CPU and memory. Apply it, or copy its quota into your own queues.\n{objects}",
            Shares::CARD
        ));
    }
    Ok(parts.join("---\n"))
}

/// Kueue admits no Workload that asks for a resource which its queue does not cover.
fn queue(nodes: &[(Arc<Node>, Arc<GpuNode>)], shares: Shares) -> [Value; 2] {
    let resources = nodes.iter().map(|(node, _)| pods::node_resources(node));
    let millicores = (resources.clone()).fold(0, |sum, it| it.millicores.saturating_add(sum));
    let memory = resources.fold(Mib(0), |sum, it| it.memory.plus(sum));
    let quotas = json!([
        {"name": GPU_SHARES, "nominalQuota": shares},
        {"name": "cpu", "nominalQuota": format!("{millicores}m")},
        {"name": "memory", "nominalQuota": memory},
    ]);
    let group = json!({
        "coveredResources": [GPU_SHARES, "cpu", "memory"],
        "flavors": [{"name": NAME, "resources": quotas}],
    });
    let spec = json!({"namespaceSelector": {}, "resourceGroups": [group]});
    [
        json!({"apiVersion": API_VERSION, "kind": "ResourceFlavor", "metadata": {"name": NAME}}),
        json!({"apiVersion": API_VERSION, "kind": "ClusterQueue", "metadata": {"name": NAME}, "spec": spec}),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::assumed;
    use crate::device::catalog;

    #[test]
    fn it_prices_every_profile_and_counts_every_card() {
        let nodes = [("a100-80gb", 2), ("t4", 1)].map(|(key, cards)| {
            let (mut node, gpu_node) =
                assumed::node(key, &catalog::model(key).unwrap(), cards, true);
            let status = json!({"allocatable": {"cpu": "7500m", "memory": "30Gi"}});
            node.status = serde_json::from_value(status).unwrap();
            (Arc::new(node), Arc::new(gpu_node))
        });
        let documents = |only| -> Vec<Value> {
            serde_saphyr::from_multiple(&settings(&nodes, only).unwrap()).unwrap()
        };
        let all = documents(None);
        let [configuration, _flavor, queue] = &all[..] else {
            panic!("{all:?}")
        };
        let transformations = configuration["resources"]["transformations"].as_array();
        for (input, shares) in [
            ("nvidia.com/gpu", 28),
            ("nvidia.com/mig-1g.10gb", 4),
            ("nvidia.com/mig-1g.10gb.me", 4),
            ("nvidia.com/mig-7g.80gb", 28),
            (REBATE, -1),
        ] {
            let expected =
                json!({"input": input, "strategy": "Replace", "outputs": {GPU_SHARES: shares}});
            assert!(transformations.unwrap().contains(&expected), "{expected}");
        }
        assert_eq!(
            queue["spec"]["resourceGroups"][0]["flavors"][0]["resources"],
            json!([
                {"name": GPU_SHARES, "nominalQuota": 84},
                {"name": "cpu", "nominalQuota": "15000m"},
                {"name": "memory", "nominalQuota": "61440Mi"},
            ])
        );
        assert_eq!(documents(Some(Part::Transformations)), all[..1]);
        assert_eq!(documents(Some(Part::Queue)), all[1..]);
        assert!(settings(&[], None).is_err());
    }
}
