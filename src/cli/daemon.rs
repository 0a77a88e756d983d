//! What the agent and the controller share: logs, a client, and a signal to stop.

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tracing_subscriber::EnvFilter;

pub fn run(work: impl AsyncFnOnce(kube::Client, watch::Receiver<bool>) -> Result<()>) -> Result<()> {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("info"));
    tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false).with_writer(std::io::stderr).init();
    super::block_on(async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let (tell, stop) = watch::channel(false);
        tokio::spawn(async move {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            tracing::info!("stopping");
            tell.send_replace(true);
        });
        let mut config = kube::Config::infer().await.context("cannot find a cluster")?;
        // Every loop tries again by itself, with fresh facts. The client would sit on a refused eviction for minutes.
        config.default_retry = false;
        work(config.try_into().context("cannot use the cluster's settings")?, stop).await
    })
}
