//! `migfit simulate`: the product's policy and planner over a trace, beside other ways to share cards.

mod json;
mod table;

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::replay::{TableFormat, read_trace};
use crate::device::Model;
use crate::policy::{Limits, Policy, parse_max_slowdown};
use crate::simulation::card::MigCard;
use crate::simulation::queues::{self, Baselines, QueueScore, Scenario, Schedule, Slowdown};
use crate::simulation::trace::Trace;

#[derive(clap::Args)]
pub struct Args {
    /// CSV with the columns workload, peak_mib and seconds, and optionally size, start_s and speed_1g to speed_4g; - is standard input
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
    /// balanced chooses by speed and load; smallest takes the least that fits
    #[arg(long, value_name = "POLICY", default_value_t = Policy::Balanced, value_parser = super::known_policy)]
    policy: Policy,
    /// Give no slice on which a run is expected to take more than this many times as long as on a full card
    #[arg(long, value_name = "X", value_parser = slowdown, allow_negative_numbers = true)]
    max_slowdown: Option<f64>,
    /// JSON also has each run's slices and times
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: TableFormat,
}

/// What came of the trace, at its own speeds.
struct SimulationReport<'a> {
    trace: &'a Trace,
    scenario: Scenario<'a>,
    limits: &'a Limits,
    baselines: Baselines,
    schedule: Schedule<'a>,
}

fn slowdown(text: &str) -> Result<f64> {
    parse_max_slowdown(text).context("give a number of at least 1, such as 2 for twice as long")
}

pub fn run(args: &Args) -> Result<()> {
    let card = MigCard::new(&args.gpu)?;
    let trace = read_trace(&args.trace)?;
    let jobs = queues::jobs(&trace, &card, args.at_once)
        .with_context(|| args.trace.display().to_string())?;
    let scenario = Scenario {
        model: card.model,
        whole: card.whole,
        nodes: args.nodes.into(),
        cards_per_node: args.cards.into(),
        jobs: &jobs,
        slowdown: Slowdown::Measured,
    };
    let limits = Limits {
        policy: args.policy,
        max_slowdown: args.max_slowdown,
        ..Limits::default()
    };
    let report = SimulationReport {
        trace: &trace,
        scenario,
        limits: &limits,
        baselines: queues::baselines(scenario)?,
        schedule: queues::schedule(scenario, &card, &limits)?,
    };
    super::print(&match args.output {
        TableFormat::Table => report.table(),
        TableFormat::Json => report.json()?,
    })
}

impl SimulationReport<'_> {
    fn scores(&self) -> [(&'static str, QueueScore); 3] {
        [
            ("whole_cards", self.baselines.whole_cards),
            ("best_static", self.baselines.best_static),
            ("migfit", self.schedule.score),
        ]
    }

    fn turnaround_ratio(&self, score: QueueScore) -> f64 {
        let whole_cards = self.baselines.whole_cards;
        queues::ratio(score.mean_turnaround, whole_cards.mean_turnaround)
    }

    /// Every policy does the same work, so the rate at which it does so goes by its time.
    fn work_done(&self, score: QueueScore) -> f64 {
        queues::ratio(self.baselines.whole_cards.completion, score.completion)
    }

    fn does_not_fit(&self) -> usize {
        self.trace.rows.len() - self.scenario.jobs.len()
    }

    fn oom_runs(&self) -> usize {
        let tries = self.schedule.tries.iter();
        tries.filter(|tries| tries.len() > 1).count()
    }

    fn runs_without_speeds(&self) -> usize {
        let jobs = self.scenario.jobs.iter();
        jobs.filter(|job| job.row.speeds.is_empty()).count()
    }
}
