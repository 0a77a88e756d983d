//! Runs each reconciler on a thread of its own, so that a long plan delays neither the watchdog nor
//! the webhook, whatever the number of the runtime's workers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::caches::Caches;
use super::events::EventQueue;
use super::metrics::Metrics;
use crate::cluster::supervisor::{Supervisor, catch_panic};

/// With no change in the cluster, a pass still comes this often.
const RESYNC_INTERVAL: Duration = Duration::from_secs(5);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(1);

/// One of the leader's jobs. It reads the caches, and writes only what differs. It starts from its
/// default state with each new leadership, and after a panic.
pub trait Reconciler: Default + 'static {
    /// For logs and metrics.
    const NAME: &str;
    const MIN_PAUSE: Duration = Duration::from_millis(50);

    /// Returns every error, since one object that fails must hold up no other.
    async fn pass(&mut self, context: &ReconcileContext) -> Vec<anyhow::Error>;
}

pub struct ReconcileContext {
    pub caches: Arc<Caches>,
    pub metrics: Metrics,
    /// This reconciler's own, so that one's flood of Events holds up no other.
    pub events: EventQueue,
}

pub struct Reconcilers {
    caches: Arc<Caches>,
    metrics: Metrics,
    entries: Vec<ReconcilerEntry>,
}

struct ReconcilerEntry {
    context: Arc<ReconcileContext>,
    run: fn(&ReconcileContext, &CancellationToken),
}

/// The reconcilers of one leadership.
pub struct RunningReconcilers {
    threads: JoinSet<()>,
    cancel_on_drop: DropGuard,
}

impl Reconcilers {
    pub fn new(caches: Arc<Caches>, metrics: Metrics) -> Self {
        Self {
            caches,
            metrics,
            entries: Vec::new(),
        }
    }

    pub fn add<R: Reconciler>(&mut self, supervisor: &mut Supervisor) {
        let (events, writer) = EventQueue::new(self.caches.client.clone());
        supervisor.spawn(format!("{} events", R::NAME), async move {
            writer.run().await;
            Ok(())
        });
        let context = ReconcileContext {
            caches: self.caches.clone(),
            metrics: self.metrics.clone(),
            events,
        };
        self.entries.push(ReconcilerEntry {
            context: Arc::new(context),
            run: run_until_cancelled::<R>,
        });
    }

    pub fn start(&self) -> RunningReconcilers {
        let cancel = CancellationToken::new();
        let mut threads = JoinSet::new();
        for entry in &self.entries {
            let run = entry.run;
            let context = entry.context.clone();
            let cancel = cancel.clone();
            threads.spawn_blocking(move || run(&context, &cancel));
        }
        RunningReconcilers {
            threads,
            cancel_on_drop: cancel.drop_guard(),
        }
    }
}

impl RunningReconcilers {
    /// Cuts every pass short at its next wait, and returns when none is left running.
    pub async fn stop(mut self) -> anyhow::Result<()> {
        drop(self.cancel_on_drop);
        while let Some(joined) = self.threads.join_next().await {
            joined.context("a reconciler's thread failed")?;
        }
        Ok(())
    }
}

fn run_until_cancelled<R: Reconciler>(context: &ReconcileContext, cancel: &CancellationToken) {
    Handle::current().block_on(async {
        tokio::select! {
            biased;
            () = cancel.cancelled() => {}
            () = restart_after_panics::<R>(context) => {}
        }
    });
}

async fn restart_after_panics<R: Reconciler>(context: &ReconcileContext) {
    while let Err(error) = catch_panic(reconcile::<R>(context)).await {
        context.metrics.errors_of(R::NAME).inc();
        tracing::error!(job = R::NAME, %error, "starting a reconciler afresh");
        tokio::time::sleep(PAUSE_AFTER_ERROR.max(R::MIN_PAUSE)).await;
    }
}

async fn reconcile<R: Reconciler>(context: &ReconcileContext) {
    let mut reconciler = R::default();
    let mut changes = context.caches.trigger.subscribe();
    let failed_passes = context.metrics.errors_of(R::NAME);
    loop {
        let started = Instant::now();
        let errors = reconciler.pass(context).await;
        for error in &errors {
            tracing::warn!(job = R::NAME, error = format!("{error:#}"), "trying again");
        }
        let pause = if errors.is_empty() {
            // On a large cluster something always changes, and the webhook needs the processor too.
            started.elapsed().min(MAX_PAUSE)
        } else {
            failed_passes.inc();
            PAUSE_AFTER_ERROR
        };
        tokio::time::sleep(pause.max(R::MIN_PAUSE)).await;
        changes.wait(RESYNC_INTERVAL).await;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::AtomicU32;
    use std::sync::atomic::Ordering::SeqCst;

    use anyhow::anyhow;
    use futures::FutureExt;

    use super::*;
    use crate::controller::testing::{CapturedLog, eventually, offline_client};

    fn reconcilers() -> Reconcilers {
        Reconcilers::new(
            Arc::new(Caches::empty(offline_client())),
            Metrics::default(),
        )
    }

    /// One worker is the fewest that a runtime can have.
    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn a_blocked_reconciler_delays_no_other_and_a_stop_waits_for_it() {
        static RELEASE: Barrier = Barrier::new(2);
        static BLOCKED: AtomicU32 = AtomicU32::new(0);
        static WRITES: AtomicU32 = AtomicU32::new(0);
        static PASSES: AtomicU32 = AtomicU32::new(0);

        #[derive(Default)]
        struct Slow;
        impl Reconciler for Slow {
            const NAME: &str = "slow";
            async fn pass(&mut self, _: &ReconcileContext) -> Vec<anyhow::Error> {
                BLOCKED.fetch_add(1, SeqCst);
                RELEASE.wait();
                tokio::task::yield_now().await;
                WRITES.fetch_add(1, SeqCst);
                Vec::new()
            }
        }

        #[derive(Default)]
        struct Quick;
        impl Reconciler for Quick {
            const NAME: &str = "quick";
            async fn pass(&mut self, context: &ReconcileContext) -> Vec<anyhow::Error> {
                PASSES.fetch_add(BLOCKED.load(SeqCst), SeqCst);
                context.caches.trigger.notify();
                Vec::new()
            }
        }

        let mut supervisor = Supervisor::default();
        let mut reconcilers = reconcilers();
        reconcilers.add::<Slow>(&mut supervisor);
        reconcilers.add::<Quick>(&mut supervisor);
        let running = reconcilers.start();
        let ran_meanwhile = eventually(|| PASSES.load(SeqCst) >= 3).await;
        let mut stopping = Box::pin(running.stop());
        let stopped_early = (&mut stopping).now_or_never().is_some();
        RELEASE.wait();

        assert!(ran_meanwhile && !stopped_early);
        stopping.await.unwrap();
        assert_eq!(WRITES.load(SeqCst), 0, "a pass went on after the stop");
    }

    #[tokio::test]
    async fn every_error_and_a_panic_are_logged_and_counted_and_a_panic_clears_the_state() {
        static STARTS: AtomicU32 = AtomicU32::new(0);

        #[derive(Default)]
        struct Faulty {
            has_passed: bool,
        }
        impl Reconciler for Faulty {
            const NAME: &str = "faulty";
            async fn pass(&mut self, context: &ReconcileContext) -> Vec<anyhow::Error> {
                assert!(!self.has_passed, "a bug");
                self.has_passed = true;
                if STARTS.fetch_add(1, SeqCst) > 0 {
                    return Vec::new();
                }
                context.caches.trigger.notify();
                vec![anyhow!("first"), anyhow!("its cause").context("second")]
            }
        }

        let log = CapturedLog::start();
        let mut supervisor = Supervisor::default();
        let mut reconcilers = reconcilers();
        reconcilers.add::<Faulty>(&mut supervisor);
        tokio::select! {
            () = restart_after_panics::<Faulty>(&reconcilers.entries[0].context) => panic!("it ended"),
            restarted = eventually(|| STARTS.load(SeqCst) == 2) => assert!(restarted),
        }
        assert_eq!(reconcilers.metrics.errors_of("faulty").get(), 2);
        for text in ["first", "second: its cause", "panicked: a bug"] {
            assert!(log.text().contains(text), "{}", log.text());
        }
    }
}
