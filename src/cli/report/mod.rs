//! `migfit report`: memory held against memory used, and card-hours saved or still to save.

mod chart;
mod csv;
mod hardware;
mod page;
mod savings;
mod tally;
#[cfg(test)]
mod tests;
mod text;

use std::collections::BTreeMap;

use anyhow::Result;
use kube::{Api, ResourceExt};
use serde::Serialize;

use self::hardware::Hardware;
use self::tally::Tally;
use super::cluster::{self, Connection, Namespaces};
use crate::api::gpu_node::GpuNode;
use crate::api::gpu_workload::{GpuWorkload, RunRecord};
use crate::device::Profile;
use crate::frameworks::Framework;

#[derive(clap::Args)]
pub struct Args {
    /// html is one page, with each workload's memory curve
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: ReportFormat,
    #[command(flatten)]
    namespaces: Namespaces,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ReportFormat {
    Table,
    Json,
    Csv,
    Html,
}

#[derive(Serialize)]
struct Report {
    /// Absent for all.
    namespace: Option<String>,
    /// If not, each run's card was looked up in the built-in table.
    cards_from_cluster: bool,
    total: Tally,
    namespaces: Vec<Namespace>,
}

#[derive(Serialize)]
struct Namespace {
    namespace: String,
    total: Tally,
    workloads: Vec<Workload>,
}

#[derive(Default, Serialize)]
struct Workload {
    workload: String,
    framework: Option<Framework>,
    /// The profile for an input like the latest run's, on the card that it had.
    fits: Option<String>,
    #[serde(flatten)]
    tally: Tally,
    decision: Option<String>,
    #[serde(skip)]
    history: Vec<RunRecord>,
    /// Of the latest run's card.
    #[serde(skip)]
    profiles: Vec<Profile>,
}

pub fn run(args: &Args) -> Result<()> {
    let report = super::block_on(async {
        let client = args.connection.client().await?;
        let namespace = args.namespaces.chosen(&client);
        let workloads = cluster::list(cluster::within(&client, namespace)).await?;
        let gpu_nodes = cluster::if_allowed(cluster::list(Api::all(client.clone())).await)?;
        Ok(Report::new(namespace, &workloads, gpu_nodes.as_deref()))
    })?;
    super::print(&match args.output {
        ReportFormat::Table => text::report(&report),
        ReportFormat::Json => serde_json::to_string_pretty(&report)? + "\n",
        ReportFormat::Csv => csv::report(&report)?,
        ReportFormat::Html => page::report(&report).into_string() + "\n",
    })
}

impl Report {
    fn new(
        namespace: Option<&str>,
        workloads: &[GpuWorkload],
        gpu_nodes: Option<&[GpuNode]>,
    ) -> Self {
        let hardware = Hardware::new(gpu_nodes.unwrap_or_default());
        let mut by_namespace = BTreeMap::<_, Vec<_>>::new();
        for workload in workloads {
            let namespace = workload.namespace().unwrap_or_default();
            by_namespace
                .entry(namespace)
                .or_default()
                .extend(Workload::new(workload, &hardware));
        }
        by_namespace.retain(|_, workloads| !workloads.is_empty());
        let namespaces = by_namespace.into_iter().map(|(namespace, mut workloads)| {
            workloads.sort_by(|a, b| b.tally.card_hours.total_cmp(&a.tally.card_hours));
            Namespace {
                namespace,
                total: workloads.iter().map(|workload| workload.tally).sum(),
                workloads,
            }
        });
        let namespaces: Vec<_> = namespaces.collect();
        Self {
            namespace: namespace.map(String::from),
            cards_from_cluster: gpu_nodes.is_some(),
            total: namespaces.iter().map(|namespace| namespace.total).sum(),
            namespaces,
        }
    }
}

impl Workload {
    /// Absent if it has not run yet.
    fn new(workload: &GpuWorkload, hardware: &Hardware) -> Option<Self> {
        let status = workload
            .status
            .as_ref()
            .filter(|status| !status.history.is_empty())?;
        let account = savings::Account::new(&workload.spec, status, hardware);
        let latest = account.runs.last();
        Some(Self {
            workload: workload.name_any(),
            framework: status.framework,
            fits: latest
                .and_then(|run| account.fitting(run))
                .map(|profile| profile.name.clone()),
            tally: account.tally(),
            decision: status
                .history
                .iter()
                .rev()
                .find_map(|record| record.decision.clone()),
            history: status.history.clone(),
            profiles: latest
                .iter()
                .flat_map(|run| run.model.plain_profiles())
                .cloned()
                .collect(),
        })
    }
}
