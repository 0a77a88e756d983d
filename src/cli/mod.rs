//! The command line.

mod agent;
mod cluster;
mod completions;
mod controller;
mod crds;
mod daemon;
mod doctor;
mod explain;
mod fold;
mod kueue;
pub mod manifest;
mod measure;
mod plugin;
mod replay;
mod report;
mod restore;
mod simulate;
mod status;
mod stranded;
mod table;
mod tokens;

use std::io::{ErrorKind, Read, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};

/// Gives each GPU pod the smallest MIG slice that its measured memory need fits
#[derive(Parser)]
#[command(name = "migfit", version)]
enum Subcommand {
    /// Draw each card's slices with their pods and peaks, and say what is waiting and why
    Status(status::Args),
    /// Show how much held memory was used, how much more the cards could do, and what to change
    Report(report::Args),
    /// Show what the webhook would do with a Pod or a workload
    Explain(explain::Args),
    /// Check the installation or this machine, and say how to mend what is wrong
    Doctor(doctor::Args),
    /// Print the configuration and the quota with which Kueue charges Jobs for their slices
    Kueue(kueue::Args),
    /// Hand nodes back with their cards as migfit found them
    Restore(restore::Args),
    /// Size the runs of a trace, and compare the cost with that of simpler rules
    Replay(replay::Args),
    /// Queue the runs of a trace on some nodes, and compare the planner with simpler ways to share cards
    Simulate(simulate::Args),
    /// Count the tokens of AlphaFold 3 inputs, for migfit.io/size
    Tokens(tokens::Args),
    /// Print the Jobs of an AlphaFold 3 campaign: a search on CPUs, and inference by bucket
    Fold(fold::Args),
    /// Run a command on this machine's GPU, and say which slice it needs
    Measure(measure::Args),
    /// Run a node's agent: device plugin, carving and sampling
    Agent(agent::Args),
    /// Run the controller and the webhook
    Controller(controller::Args),
    /// Print the CustomResourceDefinitions
    Crds,
    /// Print a shell's completions for migfit
    Completions(completions::Args),
}

pub fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().collect();
    if plugin::is_completing(&words) {
        return exit_code(print(&completions::for_kubectl(
            Subcommand::command(),
            &words[1..],
        )));
    }
    let result = match Subcommand::parse_from(plugin::arguments(words)) {
        Subcommand::Status(args) => status::run(&args),
        Subcommand::Report(args) => report::run(&args),
        Subcommand::Explain(args) => explain::run(&args),
        Subcommand::Doctor(args) => doctor::run(&args),
        Subcommand::Kueue(args) => kueue::run(&args),
        Subcommand::Restore(args) => restore::run(&args),
        Subcommand::Replay(args) => replay::run(&args),
        Subcommand::Simulate(args) => simulate::run(&args),
        Subcommand::Tokens(args) => tokens::run(&args),
        Subcommand::Fold(args) => fold::run(&args),
        Subcommand::Measure(args) => match measure::run(&args) {
            Ok(code) => return code,
            Err(error) => Err(error),
        },
        Subcommand::Agent(args) => agent::run(args),
        Subcommand::Controller(args) => controller::run(args),
        Subcommand::Crds => crds::run(),
        Subcommand::Completions(args) => completions::run(&args, Subcommand::command()),
    };
    exit_code(result)
}

fn exit_code(result: Result<()>) -> ExitCode {
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("migfit: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    // A GPU node has a hundred cores or more, and a thread for each would only cost memory.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build();
    runtime.context("cannot start")?.block_on(work)
}

/// `-` is standard input.
fn read_input(path: &Path) -> std::io::Result<Vec<u8>> {
    if path != Path::new("-") {
        return std::fs::read(path);
    }
    let mut bytes = Vec::new();
    std::io::stdin().read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// A reader that stops early, such as `head`, is no error.
fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(error).context("cannot write the output")
        }
        _ => Ok(()),
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Json,
    Yaml,
}

impl Format {
    fn write(self, document: &impl serde::Serialize) -> Result<String> {
        match self {
            Self::Json => Ok(serde_json::to_string_pretty(document)? + "\n"),
            Self::Yaml => to_yaml(&[document]),
        }
    }
}

fn to_yaml(documents: &[impl serde::Serialize]) -> Result<String> {
    let texts = documents
        .iter()
        .map(serde_saphyr::to_string)
        .collect::<Result<Vec<_>, _>>();
    Ok(texts.context("cannot write YAML")?.join("---\n"))
}

fn known_policy(text: &str) -> Result<crate::policy::Policy, String> {
    let names = crate::policy::Policy::NAMES;
    text.trim()
        .parse()
        .map_err(|_| format!("a policy is {names}"))
}

fn positive_duration(text: &str) -> Result<jiff::SignedDuration, String> {
    let duration = text.parse().ok().filter(jiff::SignedDuration::is_positive);
    duration.ok_or_else(|| "expected a duration such as 30s, 2m or 720h".into())
}
