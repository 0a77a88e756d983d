//! Plays a queue of jobs on a cluster, from one event to the next.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::time::Duration;

use anyhow::{Result, ensure};

use super::scenario::Scenario;
use super::score::{QueueScore, Tally};
use crate::device::Profile;

/// A pod's place in line. In [`play`], each job has one pod, whose number is the job's.
pub type PodId = usize;

/// A way to share the cards.
pub trait SharingPolicy<'a> {
    /// Starts what it can, through [`Queue::start_each`].
    fn fill(&mut self, queue: &mut Queue<'a>, now: Duration);

    fn end(&mut self, pod: PodId);

    /// When to fill again, even if no pod has come or gone.
    fn next_alarm(&self) -> Option<Duration> {
        None
    }

    fn layout_changes(&self) -> usize {
        0
    }
}

#[derive(Default)]
pub struct Queue<'a> {
    /// The waiting pods, by the profile that they ask for.
    pub lines: Vec<(&'a Profile, BTreeSet<PodId>)>,
    /// With the slice that each was given. The caller takes them out.
    pub started: Vec<(PodId, &'a Profile)>,
}

impl<'a> Queue<'a> {
    /// Offers pods by age, and starts each on the slice that is found for it. One that gets none holds up only
    /// those that ask for the same.
    pub fn start_each(&mut self, mut find: impl FnMut(PodId, &'a Profile) -> Option<&'a Profile>) {
        let mut heads = BinaryHeap::new();
        for (index, (_, line)) in self.lines.iter().enumerate() {
            if let Some(pod) = line.first() {
                heads.push(Reverse((*pod, index)));
            }
        }
        while let Some(Reverse((pod, index))) = heads.pop() {
            let (profile, line) = &mut self.lines[index];
            if let Some(slice) = find(pod, profile) {
                self.started.push((pod, slice));
                line.pop_first();
                heads.extend(line.first().map(|next| Reverse((*next, index))));
            }
        }
    }

    pub fn line(&mut self, profile: &'a Profile) -> &mut BTreeSet<PodId> {
        let mut lines = self.lines.iter();
        let index = lines.position(|(other, _)| other.name == profile.name);
        let index = index.unwrap_or_else(|| {
            self.lines.push((profile, BTreeSet::new()));
            self.lines.len() - 1
        });
        &mut self.lines[index].1
    }

    pub fn check_empty(&self) -> Result<()> {
        ensure!(
            self.lines.iter().all(|(_, line)| line.is_empty()),
            "the simulation left runs waiting"
        );
        Ok(())
    }
}

/// The pods that run, by when they end.
#[derive(Default)]
pub struct Running(BinaryHeap<Reverse<(Duration, PodId)>>);

impl Running {
    pub fn add(&mut self, pod: PodId, end: Duration) {
        self.0.push(Reverse((end, pod)));
    }

    pub fn next_end(&self) -> Option<Duration> {
        self.0.peek().map(|Reverse((end, _))| *end)
    }

    pub fn take_ended(&mut self, now: Duration) -> Option<PodId> {
        if self.next_end()? > now {
            return None;
        }
        self.0.pop().map(|Reverse((_, pod))| pod)
    }
}

/// Each job asks for the smallest slice that holds its peak.
pub fn play<'a>(scenario: Scenario<'a>, mut policy: impl SharingPolicy<'a>) -> Result<QueueScore> {
    let mut queue = Queue::default();
    let mut arrivals = scenario.jobs.iter().enumerate().peekable();
    let mut running = Running::default();
    let mut tally = Tally::default();
    loop {
        let next = [
            arrivals.peek().map(|(_, job)| job.arrival),
            running.next_end(),
            policy.next_alarm(),
        ];
        let Some(now) = next.into_iter().flatten().min() else {
            break;
        };
        while let Some(pod) = running.take_ended(now) {
            policy.end(pod);
        }
        while let Some((pod, job)) = arrivals.next_if(|(_, job)| job.arrival <= now) {
            queue.line(job.profile).insert(pod);
        }
        policy.fill(&mut queue, now);
        while let Some((pod, slice)) = queue.started.pop() {
            let job = &scenario.jobs[pod];
            let end = now.saturating_add(scenario.time_on(job, slice));
            running.add(pod, end);
            tally.add(job, now - job.arrival, end);
        }
    }
    queue.check_empty()?;
    tally.score(policy.layout_changes())
}
