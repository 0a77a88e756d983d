//! Makes each driver call on a thread of its own, so that a card that hangs holds up the others only briefly.

use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::task::block_in_place;

use crate::agent::metering::sampler::Sampler;

/// How long the other cards wait. A healthy card's slowest calls can take this long under load.
const PATIENCE: Duration = Duration::from_secs(10);
/// So only after much longer does a card count as faulty.
const HUNG_AFTER: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
#[error("a driver call on it has not returned")]
pub struct NoAnswer;

pub struct CardCalls {
    /// While its call on a card hangs, one from here would too.
    sampler: Sampler,
    /// Each card's last call with its start, by index.
    last: BTreeMap<u32, (Instant, JoinHandle<()>)>,
}

impl CardCalls {
    pub fn new(sampler: Sampler) -> Self {
        Self {
            sampler,
            last: BTreeMap::new(),
        }
    }

    /// For how long the oldest call on the card has been under way.
    fn waited(&self, card: u32) -> Duration {
        let own = self
            .last
            .get(&card)
            .filter(|(_, thread)| !thread.is_finished());
        let starts = own
            .map(|(at, _)| *at)
            .into_iter()
            .chain(self.sampler.sampling_since(card));
        starts.map(|at| at.elapsed()).max().unwrap_or_default()
    }

    pub fn is_hung(&self, card: u32) -> bool {
        self.waited(card) > HUNG_AFTER
    }

    /// Fails at once while an earlier call is overdue, so calls on a card never overlap or pile up.
    pub fn start<T: Send + 'static>(
        &mut self,
        card: u32,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Receiver<T>> {
        let is_busy = self
            .last
            .get(&card)
            .is_some_and(|(_, thread)| !thread.is_finished());
        ensure!(!is_busy && self.waited(card) < PATIENCE, NoAnswer);
        self.join(card);
        let (sender, answer) = mpsc::channel();
        let thread = thread::Builder::new()
            .spawn(move || _ = sender.send(call()))
            .context("cannot start a thread")?;
        self.last.insert(card, (Instant::now(), thread));
        Ok(answer)
    }

    pub fn wait<T>(&mut self, card: u32, answer: &Receiver<T>) -> Result<T> {
        let patience = PATIENCE.saturating_sub(self.waited(card));
        let answer = block_in_place(|| answer.recv_timeout(patience));
        if !matches!(answer, Err(RecvTimeoutError::Timeout)) {
            self.join(card);
        }
        answer.map_err(|_| NoAnswer.into())
    }

    /// Passes on a panic.
    fn join(&mut self, card: u32) {
        if let Some((_, thread)) = self.last.remove(&card)
            && let Err(panic) = thread.join()
        {
            resume_unwind(panic);
        }
    }
}
