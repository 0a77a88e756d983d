//! What the agent and the controller share: logs, a client, and a signal to stop.

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tracing_subscriber::EnvFilter;

#[derive(clap::Args)]
pub struct Logs {
    /// RUST_LOG sets the level
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: Format,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    /// One object a line
    Json,
}

pub fn run(
    logs: &Logs,
    work: impl AsyncFnOnce(kube::Client, watch::Receiver<bool>) -> Result<()>,
) -> Result<()> {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("info"));
    let lines = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_ansi(false)
        .with_writer(std::io::stderr);
    if logs.log_format == Format::Text {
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
    work: impl AsyncFnOnce(kube::Client, watch::Receiver<bool>) -> Result<()>,
) -> Result<()> {
    super::block_on(async {
        let (mut terminate, mut interrupt) = (
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        );
        let (tell, stop) = watch::channel(false);
        tokio::spawn(async move {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            tracing::info!("stopping");
            tell.send_replace(true);
        });
        let mut config = kube::Config::infer()
            .await
            .context("cannot find a cluster")?;
        // Every loop tries again by itself, with fresh facts. The client would sit on a refused eviction for minutes.
        config.default_retry = false;
        work(
            config
                .try_into()
                .context("cannot use the cluster's settings")?,
            stop,
        )
        .await
    })
}
