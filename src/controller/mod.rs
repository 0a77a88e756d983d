//! Every replica serves the webhook from its caches. The leader alone writes.

mod caches;
mod events;
mod health;
mod metrics;
mod reconcilers;
mod webhook;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use kube::Client;
use kube_lease_manager::LeaseManagerBuilder;
use tokio::sync::watch;

use self::caches::Caches;
use self::events::Events;
use self::metrics::Metrics;
pub use self::reconcilers::planning::why_never;
use self::reconcilers::{
    advice, agent_watchdog, announce, eviction, history, job_resize, planning, recording,
};
use self::webhook::tls;
use crate::cluster::supervisor::Supervisor;

pub struct Settings {
    pub namespace: String,
    /// Of the Service, the Secret, the Lease and the webhook configuration.
    pub name: String,
    pub identity: String,
    pub webhook_address: SocketAddr,
    pub health_address: SocketAddr,
    pub certificate_lifetime: jiff::SignedDuration,
    /// A Secret that cert-manager fills. Without one, the controller makes its own certificate.
    pub certificate_secret: Option<String>,
}

/// For the API server to learn that this replica is going, since a call that fails skips the webhook.
const DRAIN: Duration = Duration::from_secs(3);

/// One of the leader's jobs. It reads the caches, and writes only what differs.
trait Reconciler {
    const NAME: &str;
    async fn pass(&mut self, caches: &Caches) -> Result<()>;
}

async fn reconcile<R: Reconciler>(mut reconciler: R, caches: &Caches, metrics: &Metrics) {
    let (mut changes, errors) = (caches.trigger.subscribe(), metrics.errors_of(R::NAME));
    loop {
        let started = std::time::Instant::now();
        let pause = match reconciler.pass(caches).await {
            // On a large cluster something always changes, and the webhook needs the processor too.
            Ok(()) => started
                .elapsed()
                .clamp(Duration::from_millis(50), Duration::from_secs(1)),
            Err(error) => {
                errors.inc();
                tracing::warn!(job = R::NAME, error = format!("{error:#}"), "trying again");
                Duration::from_secs(1)
            }
        };
        tokio::time::sleep(pause).await;
        changes.wait(Duration::from_secs(5)).await;
    }
}

/// Keeps the first error, so that one object that fails holds up no other.
fn first_error(results: Vec<Result<()>>) -> Result<()> {
    results.into_iter().collect()
}

async fn lead(caches: &Caches, metrics: &Metrics, is_leading: &watch::Sender<bool>) {
    while !caches.is_warm() {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    tracing::info!("leading");
    is_leading.send_replace(true);
    let events = Events::new(caches.client.clone());
    tokio::join!(
        reconcile(planning::Planner::new(&events, metrics), caches, metrics),
        reconcile(recording::Recorder::new(&events, metrics), caches, metrics),
        reconcile(announce::Announcer::new(&events), caches, metrics),
        reconcile(agent_watchdog::Guard::default(), caches, metrics),
        reconcile(job_resize::Backlog::new(&events), caches, metrics),
        reconcile(eviction::Evictor::new(&events), caches, metrics),
        reconcile(advice::Adviser, caches, metrics),
        reconcile(history::Expiry, caches, metrics),
    );
}

async fn lead_while_elected(
    caches: &Caches,
    metrics: &Metrics,
    mut is_leader: watch::Receiver<bool>,
    is_leading: watch::Sender<bool>,
) {
    while is_leader.wait_for(|is_leader| *is_leader).await.is_ok() {
        tokio::select! {
            () = lead(caches, metrics, &is_leading) => {}
            _ = is_leader.wait_for(|is_leader| !is_leader) => tracing::info!("no longer leading"),
        }
        is_leading.send_replace(false);
    }
}

pub async fn run(client: Client, settings: Settings, supervisor: &mut Supervisor) -> Result<()> {
    let caches = Arc::new(Caches::start(
        supervisor,
        client.clone(),
        settings.namespace.clone(),
    ));
    let lease = LeaseManagerBuilder::new(client.clone(), &settings.name)
        .with_namespace(&settings.namespace)
        .with_identity(&settings.identity);
    let lease = lease
        .with_duration(15)
        .with_grace(5)
        .build()
        .await
        .context("cannot reach the leader's Lease")?;
    let (is_leader, election) = lease.watch().await;

    let stop = supervisor.stop_token();
    let metrics = Metrics::default();
    let (publish, served) = watch::channel(None);
    let keeper = tls::Keeper::new(supervisor, client, &settings, is_leader.clone(), publish);
    let webhook = tokio::spawn(tls::serve(
        settings.webhook_address,
        metrics.count_admissions(webhook::server::router(caches.clone())),
        served.clone(),
    ));

    let (tell_leading, is_leading) = watch::channel(false);
    let health = health::router(health::Replica {
        caches: caches.clone(),
        metrics: metrics.clone(),
        served,
        is_leading,
    });
    let listener = tokio::net::TcpListener::bind(settings.health_address).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {}", settings.health_address))?;

    tokio::select! {
        () = lead_while_elected(&caches, &metrics, is_leader, tell_leading) => anyhow::bail!("the leader election ended"),
        () = keeper.run() => {}
        never = caches.keep_fleet() => match never {},
        result = webhook => result??,
        result = axum::serve(listener, health) => result?,
        () = stop.cancelled() => {}
    }
    // With its receivers gone, the election gives up the Lease.
    let _ = tokio::join!(
        tokio::time::timeout(DRAIN, election),
        tokio::time::sleep(DRAIN)
    );
    Ok(())
}
