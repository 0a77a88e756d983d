//! What the agent and the controller share: logs, a client, a supervisor, and a signal to stop.

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use crate::cluster::supervisor::Supervisor;

#[derive(clap::Args)]
pub struct Logs {
    /// RUST_LOG sets the level
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum LogFormat {
    Text,
    /// One object a line
    Json,
}

pub fn run(
    logs: &Logs,
    work: impl AsyncFnOnce(kube::Client, &mut Supervisor) -> Result<()>,
) -> Result<()> {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("info"));
    let lines = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_ansi(false)
        .with_writer(std::io::stderr);
    if logs.log_format == LogFormat::Text {
        lines.init();
        return until_stopped(work);
    }
    lines.json().flatten_event(true).init();
    // The last line is the one that a collector most needs to parse.
    std::panic::set_hook(Box::new(
        |panic| tracing::error!(error = %panic, "an internal error"),
    ));
    until_stopped(work).inspect_err(|error| {
        tracing::error!(error = format!("{error:#}"), "cannot go on");
        std::process::exit(1)
    })
}

fn until_stopped(
    work: impl AsyncFnOnce(kube::Client, &mut Supervisor) -> Result<()>,
) -> Result<()> {
    super::block_on(async {
        let mut supervisor = Supervisor::default();
        stop_on_signal(&mut supervisor)?;
        let outcome = work(client().await?, &mut supervisor).await;
        supervisor.stop_token().cancel();
        // A task's failure comes first, as it is the likely cause of any other.
        supervisor.shutdown().await.and(outcome)
    })
}

fn stop_on_signal(supervisor: &mut Supervisor) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate()).context("cannot listen for SIGTERM")?;
    let mut interrupt = signal(SignalKind::interrupt()).context("cannot listen for SIGINT")?;
    let stop = supervisor.stop_token();
    supervisor.spawn("signals", async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping");
        stop.cancel();
        Ok(())
    });
    Ok(())
}

async fn client() -> Result<kube::Client> {
    let mut config = kube::Config::infer()
        .await
        .context("cannot find a cluster")?;
    // Every loop tries again by itself, with fresh facts. The client would sit on a refused eviction for minutes.
    config.default_retry = false;
    config
        .try_into()
        .context("cannot use the cluster's settings")
}
