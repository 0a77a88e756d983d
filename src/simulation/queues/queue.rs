//! Plays a queue of jobs on a cluster, from one event to the next.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::device::{Model, Profile};

/// An index into the jobs, which are in order of age.
pub type JobId = usize;

pub struct SimulatedJob<'a> {
    pub profile: &'a Profile,
    pub arrival: Duration,
    /// On a whole card.
    pub length: Duration,
}

#[derive(Clone, Copy)]
pub struct Scenario<'a> {
    pub model: &'a Model,
    pub whole: &'a Profile,
    pub nodes: usize,
    pub cards_per_node: usize,
    pub jobs: &'a [SimulatedJob<'a>],
    /// A job's time grows as its share of the SMs falls.
    pub is_slowed: bool,
}

/// The less the better, compared field by field.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub struct QueueScore {
    /// From the first arrival to the last end.
    pub completion: Duration,
    pub mean_wait: Duration,
    pub longest_wait: Duration,
    pub layout_changes: usize,
}

/// A way to share the cards.
pub trait SharingPolicy<'a> {
    /// Starts what it can, through [`Queue::start_each`].
    fn fill(&mut self, queue: &mut Queue<'a>, now: Duration);

    fn end(&mut self, job: JobId);

    /// When to fill again, even if no job has come or gone.
    fn next_alarm(&self) -> Option<Duration> {
        None
    }

    fn layout_changes(&self) -> usize {
        0
    }
}

pub struct Queue<'a> {
    jobs: &'a [SimulatedJob<'a>],
    by_profile: BTreeMap<&'a str, VecDeque<JobId>>,
    started: Vec<(JobId, &'a Profile)>,
}

impl<'a> Queue<'a> {
    /// Offers jobs by age, and starts each on the slice that is found for it. One that gets none holds up only
    /// those that ask for the same.
    pub fn start_each(&mut self, mut find: impl FnMut(JobId, &'a Profile) -> Option<&'a Profile>) {
        let mut lines: Vec<_> = self.by_profile.values_mut().collect();
        loop {
            let heads = lines
                .iter()
                .enumerate()
                .filter_map(|(index, line)| Some((*line.front()?, index)));
            let Some((job, index)) = heads.min() else {
                return;
            };
            if let Some(slice) = find(job, self.jobs[job].profile) {
                lines[index].pop_front();
                self.started.push((job, slice));
            } else {
                lines.swap_remove(index);
            }
        }
    }

    fn push(&mut self, job: JobId) {
        let line = self.by_profile.entry(&self.jobs[job].profile.name);
        line.or_default().push_back(job);
    }

    /// By age, leaving out those that are further back than this in their profile's line.
    pub fn front(&self, most: impl Fn(&Profile) -> usize) -> Vec<JobId> {
        let mut jobs = Vec::new();
        for line in self.by_profile.values() {
            if let Some(first) = line.front() {
                jobs.extend(line.iter().take(most(self.jobs[*first].profile)));
            }
        }
        jobs.sort_unstable();
        jobs
    }
}

impl<'a> Scenario<'a> {
    pub fn cards(self) -> usize {
        self.nodes * self.cards_per_node
    }

    pub fn play(self, mut policy: impl SharingPolicy<'a>) -> Result<QueueScore> {
        let mut queue = Queue {
            jobs: self.jobs,
            by_profile: BTreeMap::new(),
            started: Vec::new(),
        };
        let mut arrivals = self.jobs.iter().enumerate().peekable();
        let mut running = BinaryHeap::<Reverse<(Duration, JobId)>>::new();
        let mut score = QueueScore::default();
        let mut seconds_waited = 0.0;
        loop {
            let next_end = running.peek().map(|Reverse((end, _))| *end);
            let next = [
                arrivals.peek().map(|(_, job)| job.arrival),
                next_end,
                policy.next_alarm(),
            ];
            let Some(now) = next.into_iter().flatten().min() else {
                break;
            };
            while let Some(&Reverse((end, job))) = running.peek()
                && end <= now
            {
                running.pop();
                policy.end(job);
                score.completion = now;
            }
            while let Some((id, _)) = arrivals.next_if(|(_, job)| job.arrival <= now) {
                queue.push(id);
            }
            policy.fill(&mut queue, now);
            for (id, slice) in queue.started.drain(..) {
                let job = &self.jobs[id];
                running.push(Reverse((now.saturating_add(self.time_on(job, slice)), id)));
                seconds_waited += (now - job.arrival).as_secs_f64();
                score.longest_wait = score.longest_wait.max(now - job.arrival);
            }
        }
        ensure!(
            queue.by_profile.values().all(VecDeque::is_empty),
            "the simulation left runs waiting"
        );
        let mean_wait = Duration::try_from_secs_f64(seconds_waited / self.jobs.len() as f64)?;
        Ok(QueueScore {
            mean_wait,
            layout_changes: policy.layout_changes(),
            ..score
        })
    }

    fn time_on(self, job: &SimulatedJob, slice: &Profile) -> Duration {
        if self.is_slowed {
            job.length * self.whole.sm_count / slice.sm_count.max(1)
        } else {
            job.length
        }
    }
}
