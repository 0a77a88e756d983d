//! `migfit report`: memory held against memory used, how much more the cards could do, and what to change.

mod changes;
mod chart;
mod csv;
mod hardware;
mod headline;
mod json;
mod notes;
mod page;
mod period;
mod records;
mod rows;
mod running;
mod savings;
mod summary;
mod tally;
#[cfg(test)]
mod tests;
mod text;
mod trace;
mod words;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::api::ListParams;
use kube::{Api, Client};

use self::period::Period;
use self::records::Records;
use self::summary::Report;
use super::cluster::{self, Connection, Namespaces, if_allowed};

#[derive(clap::Args)]
pub struct Args {
    /// html is one page, with each workload's memory curve; trace is for simulate and replay
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: ReportFormat,
    /// Start of the period: a time ago such as 7d, or a date in UTC such as 2030-01-31 [default: the oldest record]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    since: Option<String>,
    /// End of the period, in the same forms. A date includes that day [default: now]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    until: Option<String>,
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
    Trace,
}

pub fn run(args: &Args) -> Result<()> {
    let period = Period::parse(
        args.since.as_deref(),
        args.until.as_deref(),
        Timestamp::now(),
    )?;
    let records = super::block_on(async {
        let client = args.connection.client().await?;
        read_records(&client, args.namespaces.chosen(&client)).await
    })?;
    let report = || Report::new(&records, period);
    // These formats have no place for a note.
    let warn = |notes: &[String]| notes.iter().for_each(|note| eprintln!("migfit: {note}"));
    super::print(&match args.output {
        ReportFormat::Table => text::report(&report()),
        ReportFormat::Json => serde_json::to_string_pretty(&json::report(&report()))? + "\n",
        ReportFormat::Html => page::report(&report()).into_string() + "\n",
        ReportFormat::Csv => {
            warn(&notes::on_coverage(&records.coverage(period), period));
            csv::report(&report())?
        }
        ReportFormat::Trace => {
            warn(&notes::on_coverage(&records.coverage(period), period));
            let trace = trace::of(&records, period)?;
            warn(&trace.notes);
            trace.csv
        }
    })
}

async fn read_records(client: &Client, namespace: Option<&str>) -> Result<Records> {
    // Pods go first, so that a run which ends meanwhile is in one list or in both.
    let running = ListParams::default().fields("status.phase=Running");
    let pods = cluster::list_matching(cluster::within(client, namespace), &running).await;
    let workloads = cluster::list(cluster::within(client, namespace)).await?;
    let gpu_nodes = if_allowed(cluster::list(Api::all(client.clone())).await)?;
    // Without them, the latest run's decision tells a namespace's mode.
    let all = Api::<Namespace>::all(client.clone());
    let namespaces = match namespace {
        Some(name) => all.get(name).await.into_iter().collect(),
        None => if_allowed(cluster::list(all).await)?.unwrap_or_default(),
    };
    Ok(Records::new(
        namespace,
        workloads,
        if_allowed(pods)?,
        gpu_nodes.as_deref(),
        &namespaces,
    ))
}
