//! Threads for the loops that block in the driver.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;

use anyhow::{Context, Result};
use tokio::sync::mpsc;

use crate::cluster::supervisor::Supervisor;

/// The supervisor hears of any thread's end or panic as of a task's. Unlike tokio's blocking pool,
/// a thread that hangs in the driver does not keep the process from exiting.
pub struct SupervisedThreads(mpsc::UnboundedSender<thread::Result<()>>);

impl SupervisedThreads {
    pub fn new(supervisor: &mut Supervisor, name: &str) -> Self {
        let (report, mut ended) = mpsc::unbounded_channel();
        supervisor.spawn(name, async move {
            match ended.recv().await {
                Some(Err(panic)) => resume_unwind(panic),
                Some(Ok(())) | None => Ok(()),
            }
        });
        Self(report)
    }

    pub fn spawn(&self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
        let report = self.0.clone();
        thread::Builder::new()
            .name(name.to_owned())
            .spawn(move || report.send(catch_unwind(AssertUnwindSafe(work))))
            .with_context(|| format!("cannot start the thread \"{name}\""))?;
        Ok(())
    }
}

pub fn spawn_supervised(
    supervisor: &mut Supervisor,
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> Result<()> {
    SupervisedThreads::new(supervisor, name).spawn(name, work)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test]
    async fn a_thread_that_panics_or_ends_stops_the_agent() {
        let cases: [(fn(), _); 2] = [(|| panic!("a bug"), "a bug"), (|| {}, "ended early")];
        for (work, cause) in cases {
            let mut supervisor = Supervisor::default();
            spawn_supervised(&mut supervisor, "sampler", work).unwrap();
            let stopped = supervisor.stop_token().cancelled_owned();
            tokio::time::timeout(Duration::from_secs(60), stopped)
                .await
                .unwrap();
            let error = format!("{:#}", supervisor.shutdown().await.unwrap_err());
            assert!(
                error.contains("sampler") && error.contains(cause),
                "{error}"
            );
        }
    }
}
