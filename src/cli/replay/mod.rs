//! `migfit replay`: the product's sizing over a trace, beside simpler rules.

mod report;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use self::report::ReplayReport;
use crate::device::Model;
use crate::simulation::card::MigCard;
use crate::simulation::replay::rules::{Floor, LargestSeen, Migfit, Vpa, WholeCard};
use crate::simulation::replay::score::Schedule;
use crate::simulation::trace;

#[derive(clap::Args)]
pub struct Args {
    /// CSV with the columns workload, peak_mib and seconds, and optionally size and start_s; - is standard input
    #[arg(value_name = "TRACE.csv")]
    trace: PathBuf,
    /// The card to replay on, such as a100-80gb
    #[arg(long, value_name = "KEY", value_parser = super::explain::known_model)]
    gpu: Model,
    /// JSON also has the profiles that each run tried
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: TableFormat,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum TableFormat {
    Table,
    Json,
}

pub fn run(args: &Args) -> Result<()> {
    let card = MigCard::new(&args.gpu)?;
    let trace = read_trace(&args.trace)?;
    let schedule = Schedule::new(&trace);
    let report = ReplayReport {
        card: &card,
        trace: &trace,
        whole_card: schedule.replay::<WholeCard>(&card),
        vpa: schedule.replay::<Vpa>(&card),
        largest_seen: schedule.replay::<LargestSeen>(&card),
        migfit: schedule.replay::<Migfit>(&card),
        floor: schedule.replay::<Floor>(&card),
    };
    super::print(&match args.output {
        TableFormat::Table => report.table(),
        TableFormat::Json => report.json()?,
    })
}

pub(super) fn read_trace(path: &Path) -> Result<trace::Trace> {
    let read = || trace::parse(&super::read_input(path)?);
    let trace = read().with_context(|| path.display().to_string())?;
    for note in &trace.notes {
        eprintln!("migfit: {}: {note}", path.display());
    }
    Ok(trace)
}
