//! Runs the reconcilers for as long as this replica holds the Lease.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::caches::Caches;
use super::reconcile::Reconcilers;

/// Returns once `stop` is cancelled and no reconciler runs. Only then is `is_elected` dropped, which
/// lets the election give up the Lease.
pub async fn lead_while_elected(
    reconcilers: &Reconcilers,
    caches: &Caches,
    mut is_elected: watch::Receiver<bool>,
    is_leading: watch::Sender<bool>,
    stop: &CancellationToken,
) -> Result<()> {
    if stop.run_until_cancelled(until_warm(caches)).await.is_none() {
        return Ok(());
    }
    while let Some(elected) = stop.run_until_cancelled(until(&mut is_elected, true)).await {
        elected?;
        tracing::info!("leading");
        is_leading.send_replace(true);
        let running = reconcilers.start();
        let deposed = stop
            .run_until_cancelled(until(&mut is_elected, false))
            .await;
        is_leading.send_replace(false);
        running.stop().await?;
        tracing::info!("no longer leading");
        deposed.transpose()?;
    }
    Ok(())
}

async fn until_warm(caches: &Caches) {
    while !caches.is_warm() {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

async fn until(is_elected: &mut watch::Receiver<bool>, wanted: bool) -> Result<()> {
    let reached = is_elected
        .wait_for(|is_elected| *is_elected == wanted)
        .await;
    reached.map(drop).context("the leader election ended")
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::AtomicU32;
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;
    use crate::cluster::supervisor::Supervisor;
    use crate::controller::metrics::Metrics;
    use crate::controller::reconcile::{ReconcileContext, Reconciler};
    use crate::controller::testing::{eventually, offline_client};

    static STARTED: AtomicU32 = AtomicU32::new(0);
    static ENDED: AtomicU32 = AtomicU32::new(0);

    #[derive(Default)]
    struct Endless;

    impl Reconciler for Endless {
        const NAME: &str = "endless";

        async fn pass(&mut self, _: &ReconcileContext) -> Vec<anyhow::Error> {
            STARTED.fetch_add(1, SeqCst);
            std::future::pending().await
        }
    }

    impl Drop for Endless {
        fn drop(&mut self) {
            ENDED.fetch_add(1, SeqCst);
        }
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn reconcilers_follow_the_lease_and_the_end_of_the_election_is_an_error() {
        let counts = || (STARTED.load(SeqCst), ENDED.load(SeqCst));
        let caches = Arc::new(Caches::empty(offline_client()));
        let mut supervisor = Supervisor::default();
        let mut reconcilers = Reconcilers::new(caches.clone(), Metrics::default());
        reconcilers.add::<Endless>(&mut supervisor);
        let (elect, is_elected) = watch::channel(false);
        let (set_leading, is_leading) = watch::channel(false);
        let stop = supervisor.stop_token();
        let election = async move {
            for (elected, expected) in [(true, (1, 0)), (false, (1, 1)), (true, (2, 1))] {
                elect.send_replace(elected);
                assert!(eventually(|| counts() == expected).await, "{:?}", counts());
                assert_eq!(*is_leading.borrow(), elected);
            }
        };
        let leading = lead_while_elected(&reconcilers, &caches, is_elected, set_leading, &stop);
        let (outcome, ()) = tokio::join!(leading, election);
        assert_eq!(
            outcome.unwrap_err().to_string(),
            "the leader election ended"
        );
        assert_eq!(counts(), (2, 2));
    }
}
