//! `migfit simulate`: the product's planner over a trace, beside simpler ways to share cards.

mod report;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use self::report::SimulationReport;
use super::replay::{TableFormat, read_trace};
use crate::device::Model;
use crate::simulation::card::MigCard;
use crate::simulation::queues::{Scenario, SimulatedJob, compare};
use crate::simulation::trace::Trace;

/// A century, which leaves sums of times far from overflow.
const LONGEST_SECONDS: f64 = 100.0 * 365.0 * 86400.0;

#[derive(clap::Args)]
pub struct Args {
    /// CSV with the columns workload, peak_mib and seconds, and optionally start_s; - is standard input
    #[arg(value_name = "TRACE.csv")]
    trace: PathBuf,
    /// The model of every card, such as a100-80gb
    #[arg(long, value_name = "KEY", value_parser = super::explain::known_model)]
    gpu: Model,
    /// How many nodes
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=5000))]
    nodes: u16,
    /// How many cards each node has
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=16))]
    cards: u16,
    /// Submit every run at the start, in the file's order, as for a trace without start_s
    #[arg(long)]
    at_once: bool,
    /// How to print the figures
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: TableFormat,
}

pub fn run(args: &Args) -> Result<()> {
    let card = MigCard::new(&args.gpu)?;
    let trace = read_trace(&args.trace)?;
    let jobs =
        jobs(&trace, &card, args.at_once).with_context(|| args.trace.display().to_string())?;
    let scenario = |is_slowed| Scenario {
        model: card.model,
        whole: card.whole,
        nodes: args.nodes.into(),
        cards_per_node: args.cards.into(),
        jobs: &jobs,
        is_slowed,
    };
    let report = SimulationReport {
        scenario: scenario(false),
        does_not_fit: trace.rows.len() - jobs.len(),
        no_slowdown: compare(scenario(false))?,
        sm_slowdown: compare(scenario(true))?,
    };
    super::print(&match args.output {
        TableFormat::Table => report.table(),
        TableFormat::Json => report.json()?,
    })
}

/// Each run that fits the card, in order of arrival, on the slice that its peak needs.
fn jobs<'a>(trace: &Trace, card: &MigCard<'a>, at_once: bool) -> Result<Vec<SimulatedJob<'a>>> {
    let rows = || {
        trace
            .rows
            .iter()
            .filter(|row| row.peak <= card.whole.memory)
    };
    let first = rows()
        .filter_map(|row| row.start)
        .reduce(f64::min)
        .unwrap_or(0.0);
    let mut jobs = Vec::new();
    for row in rows() {
        let arrival = match row.start {
            Some(start) if !at_once => start - first,
            _ => 0.0,
        };
        ensure!(
            arrival.max(row.seconds) <= LONGEST_SECONDS,
            "it spans over a century: give times in seconds"
        );
        jobs.push(SimulatedJob {
            profile: card.slice_for(row.peak),
            arrival: Duration::from_secs_f64(arrival),
            length: Duration::from_secs_f64(row.seconds),
        });
    }
    ensure!(
        !jobs.is_empty(),
        "none of its runs fits {}",
        card.model.name
    );
    jobs.sort_by_key(|job| job.arrival);
    Ok(jobs)
}
