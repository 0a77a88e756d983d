//! Plays a queue of jobs on a cluster, from one event to the next.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::device::{Model, Profile};

/// An index into the jobs, which are in order of age.
pub type JobId = usize;

pub struct Job<'a> {
    pub profile: &'a Profile,
    pub arrival: Duration,
    /// On a whole card.
    pub length: Duration,
}

#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub model: &'a Model,
    pub whole: &'a Profile,
    pub nodes: usize,
    pub cards_per_node: usize,
    pub jobs: &'a [Job<'a>],
    /// A job's time grows as its share of the SMs falls.
    pub is_slowed: bool,
}

/// The less the better, compared field by field.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub struct Score {
    /// From the first arrival to the last end.
    pub completion: Duration,
    pub mean_wait: Duration,
    pub longest_wait: Duration,
    pub recarves: usize,
}

/// A way to share the cards.
pub trait Cluster<'a> {
    /// Starts what it can, through [`Queue::start_each`].
    fn fill(&mut self, queue: &mut Queue<'a>, now: Duration);

    fn end(&mut self, job: JobId);

    /// When to fill again, even if no job has come or gone.
    fn next_alarm(&self) -> Option<Duration> {
        None
    }

    fn recarves(&self) -> usize {
        0
    }
}

pub struct Queue<'a> {
    jobs: &'a [Job<'a>],
    by_profile: BTreeMap<&'a str, VecDeque<JobId>>,
    started: Vec<(JobId, &'a Profile)>,
}

impl<'a> Queue<'a> {
    /// Offers jobs by age, and starts each on the slice that is found for it. One that gets none holds up only
    /// those that ask for the same.
    pub fn start_each(&mut self, mut find: impl FnMut(JobId, &'a Profile) -> Option<&'a Profile>) {
        let mut lines: Vec<_> = self.by_profile.values_mut().collect();
        while let Some((job, index)) = lines
            .iter()
            .enumerate()
            .filter_map(|(index, line)| Some((*line.front()?, index)))
            .min()
        {
            match find(job, self.jobs[job].profile) {
                Some(slice) => self
                    .started
                    .extend(lines[index].pop_front().map(|job| (job, slice))),
                None => _ = lines.swap_remove(index),
            }
        }
    }

    /// By age, leaving out those that are further back than this in their profile's line.
    pub fn front(&self, most: impl Fn(&Profile) -> usize) -> Vec<JobId> {
        let lines = self.by_profile.values().flat_map(|line| {
            line.iter()
                .take(line.front().map_or(0, |job| most(self.jobs[*job].profile)))
        });
        let mut jobs: Vec<_> = lines.copied().collect();
        jobs.sort_unstable();
        jobs
    }
}

impl<'a> Setting<'a> {
    pub fn cards(self) -> usize {
        self.nodes * self.cards_per_node
    }

    pub fn play(self, mut cluster: impl Cluster<'a>) -> Result<Score> {
        let mut queue = Queue {
            jobs: self.jobs,
            by_profile: BTreeMap::new(),
            started: Vec::new(),
        };
        let mut arrivals = self.jobs.iter().enumerate().peekable();
        let mut running = BinaryHeap::<Reverse<(Duration, JobId)>>::new();
        let (mut score, mut seconds_waited) = (Score::default(), 0.0);
        loop {
            let next_end = running.peek().map(|Reverse((end, _))| *end);
            let next = [
                arrivals.peek().map(|(_, job)| job.arrival),
                next_end,
                cluster.next_alarm(),
            ];
            let Some(now) = next.into_iter().flatten().min() else {
                break;
            };
            while let Some(Reverse((_, job))) =
                running.peek().copied().filter(|next| next.0.0 <= now)
            {
                running.pop();
                cluster.end(job);
                score.completion = now;
            }
            while let Some((id, job)) = arrivals.next_if(|(_, job)| job.arrival <= now) {
                queue
                    .by_profile
                    .entry(&job.profile.name)
                    .or_default()
                    .push_back(id);
            }
            cluster.fill(&mut queue, now);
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
        Ok(Score {
            mean_wait,
            recarves: cluster.recarves(),
            ..score
        })
    }

    fn time_on(self, job: &Job, slice: &Profile) -> Duration {
        if self.is_slowed {
            job.length * self.whole.sm_count / slice.sm_count.max(1)
        } else {
            job.length
        }
    }
}
