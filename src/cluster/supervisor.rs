//! The background tasks of a daemon. When one ends the daemon stops, so that nothing goes on from a
//! frozen cache.

use std::any::Any;
use std::panic::AssertUnwindSafe;

use anyhow::{Result, anyhow};
use futures::FutureExt;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

#[derive(Default)]
pub struct Supervisor {
    tasks: JoinSet<Result<()>>,
    stop: CancellationToken,
}

impl Supervisor {
    /// Cancelled when the daemon is to begin its orderly stop. The tasks run on until
    /// [`Self::shutdown`], since that stop may need their caches.
    pub fn stop_token(&self) -> CancellationToken {
        self.stop.clone()
    }

    /// The task fails if it panics, returns an error, or returns before the daemon is stopping.
    pub fn spawn(
        &mut self,
        name: impl Into<String>,
        task: impl Future<Output = Result<()>> + Send + 'static,
    ) {
        let name = name.into();
        let stop = self.stop.clone();
        self.tasks.spawn(async move {
            let cause = match catch_panic(task).await.flatten() {
                Ok(()) if stop.is_cancelled() => return Ok(()),
                Ok(()) => anyhow!("it ended early"),
                Err(error) => error,
            };
            let error = format!("{cause:#}");
            tracing::error!(task = name, error, "a task failed; stopping");
            stop.cancel();
            Err(cause.context(format!("the task \"{name}\" failed")))
        });
    }

    /// As [`Self::spawn`], for a task that is to end as soon as the orderly stop begins.
    pub fn spawn_until_stop(
        &mut self,
        name: impl Into<String>,
        task: impl Future<Output = Result<()>> + Send + 'static,
    ) {
        let task = self.stop.clone().run_until_cancelled_owned(task);
        self.spawn(name, async { task.await.unwrap_or(Ok(())) });
    }

    /// Ends every task, and returns the first failure.
    pub async fn shutdown(mut self) -> Result<()> {
        self.tasks.abort_all();
        let mut outcome = Ok(());
        while let Some(joined) = self.tasks.join_next().await {
            // Panics are caught, so only an aborted task has no result.
            if let Ok(result) = joined {
                outcome = outcome.and(result);
            }
        }
        outcome
    }
}

/// The caller must not use again what the future was changing.
pub async fn catch_panic<T>(future: impl Future<Output = T>) -> Result<T> {
    let outcome = AssertUnwindSafe(future).catch_unwind().await;
    outcome.map_err(|payload| anyhow!("panicked: {}", panic_message(&*payload)))
}

fn panic_message(payload: &(dyn Any + Send)) -> &str {
    if let Some(text) = payload.downcast_ref::<String>() {
        return text;
    }
    payload.downcast_ref::<&str>().unwrap_or(&"no message")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::sync::oneshot;

    use super::*;

    async fn failure_of(task: impl Future<Output = Result<()>> + Send + 'static) -> String {
        let mut supervisor = Supervisor::default();
        supervisor.spawn("healthy", std::future::pending());
        supervisor.spawn("watch", task);
        let stop = supervisor.stop_token();
        let stopped = tokio::time::timeout(Duration::from_secs(60), stop.cancelled());
        stopped.await.expect("the daemon is told to stop");
        format!("{:#}", supervisor.shutdown().await.unwrap_err())
    }

    #[tokio::test]
    async fn a_task_that_panics_fails_or_ends_stops_the_daemon_with_the_cause() {
        for (failure, cause) in [
            (
                failure_of(async { panic!("a bug") }).await,
                "panicked: a bug",
            ),
            (
                failure_of(async { Err(anyhow!("no port")) }).await,
                "no port",
            ),
            (failure_of(async { Ok(()) }).await, "it ended early"),
        ] {
            assert_eq!(failure, format!("the task \"watch\" failed: {cause}"));
        }
    }

    #[tokio::test]
    async fn tasks_run_on_during_an_orderly_stop_and_may_end_in_it() {
        let mut supervisor = Supervisor::default();
        let (ask, asked) = oneshot::channel();
        let (answer, answered) = oneshot::channel();
        supervisor.spawn("endless", std::future::pending());
        supervisor.spawn("echo", async move {
            answer.send(asked.await?).unwrap();
            Ok(())
        });
        supervisor.stop_token().cancel();
        ask.send(7).unwrap();
        assert_eq!(answered.await, Ok(7));
        supervisor.shutdown().await.unwrap();
    }
}
