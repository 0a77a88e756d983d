//! How well a queue was served.

use std::time::Duration;

use anyhow::Result;

use super::scenario::SimulatedJob;

/// So that a run that takes no time has a slowdown.
const SHORTEST_RUN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
pub struct QueueScore {
    /// From the first arrival to the last end.
    pub completion: Duration,
    /// From a job's arrival to its end.
    pub mean_turnaround: Duration,
    /// Of turnaround over the time on a whole card.
    pub p95_slowdown: f64,
    pub mean_wait: Duration,
    pub longest_wait: Duration,
    pub layout_changes: usize,
}

/// Adds up the jobs of one simulation.
#[derive(Default)]
pub struct Tally {
    score: QueueScore,
    seconds_waited: f64,
    seconds_in_all: f64,
    slowdowns: Vec<f64>,
}

impl Tally {
    pub fn add(&mut self, job: &SimulatedJob, wait: Duration, end: Duration) {
        let turnaround = end.saturating_sub(job.arrival);
        self.score.completion = self.score.completion.max(end);
        self.score.longest_wait = self.score.longest_wait.max(wait);
        self.seconds_waited += wait.as_secs_f64();
        self.seconds_in_all += turnaround.as_secs_f64();
        let slowdown = turnaround.div_duration_f64(job.length.max(SHORTEST_RUN));
        self.slowdowns.push(slowdown);
    }

    /// After at least one job.
    pub fn score(mut self, layout_changes: usize) -> Result<QueueScore> {
        let jobs = self.slowdowns.len();
        let mean = |seconds: f64| Duration::try_from_secs_f64(seconds / jobs as f64);
        Ok(QueueScore {
            mean_wait: mean(self.seconds_waited)?,
            mean_turnaround: mean(self.seconds_in_all)?,
            p95_slowdown: *self
                .slowdowns
                .select_nth_unstable_by(jobs * 95 / 100, f64::total_cmp)
                .1,
            layout_changes,
            ..self.score
        })
    }
}

/// It is 1 where both are zero.
pub fn ratio(time: Duration, other: Duration) -> f64 {
    let tick = Duration::from_nanos(1);
    time.max(tick).div_duration_f64(other.max(tick))
}
