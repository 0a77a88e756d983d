//! `migfit measure`: one command's need, on a machine with a GPU and no Kubernetes.

mod report;
mod trace;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, ExitStatus};
use std::time::Instant;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};
use tokio::signal::unix::{self, SignalKind, signal};

use self::trace::TraceFile;
use crate::agent::metering::standalone::CommandMeter;
use crate::api::names::PYTHONPATH;
use crate::frameworks;
use crate::sizing::{Outcome, parse_size};

#[derive(clap::Args)]
pub struct Args {
    /// The input's size, such as tokens or batch
    #[arg(long, value_name = "N", value_parser = positive)]
    size: Option<f64>,
    /// Add a successful run to this trace, for `migfit replay`
    #[arg(long, value_name = "FILE")]
    append: Option<PathBuf>,
    /// The run's name in the trace [default: the command's script or program]
    #[arg(long, value_name = "NAME", requires = "append")]
    workload: Option<String>,
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn positive(text: &str) -> Result<f64, &'static str> {
    parse_size(text).ok_or("expected a positive number")
}

/// The command has standard output to itself, so everything of migfit's goes to standard error.
pub fn run(args: &Args) -> Result<ExitCode> {
    let session = CommandMeter::open()
        .context("there is no usable NVIDIA driver here, so the command was not run")?;
    for card in &session.skipped {
        eprintln!("migfit: skipping {card}");
    }
    let workload = args
        .workload
        .clone()
        .unwrap_or_else(|| trace::name_of(&args.command));
    let trace = args
        .append
        .as_deref()
        .map(|path| TraceFile::open(path, workload))
        .transpose()?;
    let probe = tempfile::tempdir().context("cannot make a folder for the probe")?;
    let (program, arguments) = args.command.split_first().context("there is no command")?;
    let started_at = jiff::Timestamp::now();
    let started = Instant::now();
    let status = super::block_on(async {
        if let Err(error) = session.serve_probe(probe.path()) {
            eprintln!("migfit: measuring through NVML alone: {error:#}");
        }
        let mut command = Command::new(program);
        command
            .args(arguments)
            .envs(frameworks::GROWTH)
            .env(PYTHONPATH, python_path(probe.path()));
        // A terminal sends Ctrl-C to the command too, so that is only outlived.
        let _interrupts = signal(SignalKind::interrupt())?;
        let terminations = signal(SignalKind::terminate())?;
        match command.spawn() {
            Ok(child) => wait(child, terminations).await.map(Ok),
            Err(error) => Ok(Err(error)),
        }
    })?;
    let status = match status {
        Ok(status) => status,
        Err(error) => {
            eprintln!("migfit: cannot run {program:?}: {error}");
            // As a shell has it.
            return Ok(if error.kind() == ErrorKind::NotFound {
                127
            } else {
                126
            }
            .into());
        }
    };
    let measurement = session.measurement(if status.success() {
        Outcome::Succeeded
    } else {
        Outcome::Failed
    });
    eprint!("{}", report::describe(measurement.as_ref(), args.size));
    if let Some(trace) = trace {
        let added = report::proved_peak(measurement.as_ref())
            .context("the run proved no peak")
            .and_then(|peak| trace.append(args.size, peak, started.elapsed(), started_at));
        added
            .unwrap_or_else(|error| eprintln!("migfit: nothing was added to the trace: {error:#}"));
    }
    Ok((status
        .code()
        .or(status.signal().map(|number| 128 + number))
        .unwrap_or(1) as u8)
        .into())
}

fn python_path(probe: &Path) -> OsString {
    let mut path = OsString::from(probe);
    if let Some(own) = std::env::var_os(PYTHONPATH).filter(|own| !own.is_empty()) {
        path.extend([":".into(), own]);
    }
    path
}

/// A request to stop is passed on.
async fn wait(mut child: Child, mut terminations: unix::Signal) -> Result<ExitStatus> {
    loop {
        tokio::select! {
            status = child.wait() => return Ok(status?),
            _ = terminations.recv() => {}
        }
        if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            kill_process(pid, Signal::TERM).context("cannot stop the command")?;
        }
    }
}
