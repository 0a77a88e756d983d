//! The product's own loop: the webhook sizes each pod from the runs that have ended, the planner lays
//! out the cards, and the controller replaces a waiting pod whose answer has changed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;

use super::planned::{Planned, Pod};
use super::queue::{PodId, Queue, Running, SharingPolicy};
use super::scenario::{JobId, Scenario};
use super::score::{QueueScore, Tally};
use super::webhook::Webhook;
use crate::device::{Profile, Resource};
use crate::planner::Resources;
use crate::policy::{Current, Load};

/// The groups of waiting pods that are asked again at one event, the oldest first. A backlog in which every
/// run has another size would otherwise take time that grows with its square.
const MOST_GROUPS_ASKED: usize = 64;
/// A group is asked again once the load has moved by this share, other devices are free, or a run of
/// its workload has ended.
const NOTICEABLE: f64 = 0.05;

pub struct Schedule<'a> {
    /// For each job. All but the last ran out of memory.
    pub tries: Vec<Vec<Try<'a>>>,
    pub replacements: usize,
    pub score: QueueScore,
}

#[derive(Clone)]
pub struct Try<'a> {
    pub profile: &'a Profile,
    /// Counted over all nodes.
    pub card: usize,
    pub slot: u32,
    pub start: Duration,
    pub end: Duration,
}

/// Waiting pods with the same workload, size and request get the same answer.
type Group<'a> = (usize, Option<u64>, &'a str);

struct Simulation<'a> {
    scenario: Scenario<'a>,
    webhook: Webhook<'a>,
    cluster: Planned<'a>,
    queue: Queue<'a>,
    running: Running,
    groups: BTreeMap<Group<'a>, BTreeSet<PodId>>,
    /// The first pod of each group.
    oldest: BTreeSet<PodId>,
    /// The groups that kept their request, under a load like `settled_under`.
    settled: BTreeSet<Group<'a>>,
    settled_under: Load,
    tries: Vec<Vec<Try<'a>>>,
    replacements: usize,
    now: Duration,
}

pub fn play<'a>(scenario: Scenario<'a>, webhook: Webhook<'a>) -> Result<Schedule<'a>> {
    let mut simulation = Simulation {
        scenario,
        webhook,
        cluster: Planned::new(scenario),
        queue: Queue::default(),
        running: Running::default(),
        groups: BTreeMap::new(),
        oldest: BTreeSet::new(),
        settled: BTreeSet::new(),
        settled_under: Load::default(),
        tries: vec![Vec::new(); scenario.jobs.len()],
        replacements: 0,
        now: Duration::ZERO,
    };
    simulation.schedule();
    let mut arrivals = scenario.jobs.iter().enumerate().peekable();
    loop {
        let next = [
            arrivals.peek().map(|(_, job)| job.arrival),
            simulation.running.next_end(),
            simulation.cluster.next_alarm(),
        ];
        let Some(now) = next.into_iter().flatten().min() else {
            return simulation.finish();
        };
        simulation.now = now;
        let mut jobs = simulation.end_tries();
        while let Some((job, _)) = arrivals.next_if(|(_, job)| job.arrival <= now) {
            jobs.push(job);
        }
        for job in &jobs {
            simulation.admit(*job);
        }
        if !jobs.is_empty() || simulation.cluster.next_alarm() == Some(now) {
            simulation.schedule();
        }
        simulation.replace_waiting_pods();
    }
}

fn is_alike(load: &Load, other: &Load) -> bool {
    let near = |a: f64, b: f64| (a - b).abs() <= NOTICEABLE * a.max(b);
    let mut pools = load.pools.iter().zip(&other.pools);
    load.pools.len() == other.pools.len()
        && pools.all(|(a, b)| near(a.busy, b.busy) && near(a.sliced, b.sliced))
        && load.free.len() == other.free.len()
        && load.free.iter().all(|free| other.free.contains(free))
}

impl<'a> Simulation<'a> {
    /// Returns the jobs that ran out of memory.
    fn end_tries(&mut self) -> Vec<JobId> {
        let mut failed = Vec::new();
        let mut has_room = false;
        while let Some(id) = self.running.take_ended(self.now) {
            let Pod { job, profile, .. } = self.cluster.pods[id];
            let simulated = &self.scenario.jobs[job];
            let time = self.scenario.time_on(simulated, profile);
            self.webhook.record(simulated.row, profile, time);
            self.settled
                .retain(|(workload, ..)| *workload != simulated.row.workload);
            self.cluster.end(id);
            has_room = true;
            if profile.memory < simulated.row.peak {
                failed.push(job);
            }
        }
        if has_room {
            self.schedule();
        }
        failed
    }

    fn admit(&mut self, job: JobId) {
        let id = self.cluster.pods.len();
        let profile = self
            .webhook
            .select(self.scenario.jobs[job].row, &self.load());
        self.cluster.pods.push(Pod {
            uid: id.to_string(),
            job,
            profile,
            queued: self.now,
            created: self.now,
        });
        self.cluster.add_load(profile, 1);
        self.enqueue(id);
    }

    fn load(&self) -> Load {
        let nodes = &self.cluster.all_nodes;
        self.cluster.load.on(nodes, Resources::default())
    }

    /// One at a time, so that each sees what the one before has done to the load.
    fn replace_waiting_pods(&mut self) {
        if self.oldest.is_empty() {
            return;
        }
        let mut load = self.load();
        let mut from = 0;
        let mut unchanged = 0;
        while unchanged < MOST_GROUPS_ASKED
            && let Some(&id) = self.oldest.range(from..).next()
        {
            from = id + 1;
            if !is_alike(&load, &self.settled_under) {
                self.settled.clear();
                self.settled_under = load.clone();
            }
            if self.settled.contains(&self.group_of(id)) {
                unchanged += 1;
                continue;
            }
            let pod = &self.cluster.pods[id];
            let (job, asked_for) = (pod.job, pod.profile);
            load.current = Some(Current {
                resource: Resource::Slice(asked_for.name.clone()),
                memory: asked_for.memory,
                has_room: self.cluster.load.has_room_for(&pod.uid) == Some(true),
            });
            let profile = self.webhook.select(self.scenario.jobs[job].row, &load);
            if profile.name == asked_for.name {
                self.settled.insert(self.group_of(id));
                unchanged += 1;
                continue;
            }
            self.queue.line(asked_for).remove(&id);
            self.leave_group(id);
            self.replacements += 1;
            let pod = &mut self.cluster.pods[id];
            pod.uid = format!("{id}-{}", self.replacements);
            pod.profile = profile;
            pod.created = self.now;
            self.enqueue(id);
            self.schedule();
            load = self.load();
        }
    }

    /// Runs the planner and the scheduler, and starts the pods that they place.
    fn schedule(&mut self) {
        self.cluster.fill(&mut self.queue, self.now);
        while let Some((id, profile)) = self.queue.started.pop() {
            self.leave_group(id);
            let job = self.cluster.pods[id].job;
            let (card, slice) = &self.cluster.cards.running[&id];
            // A try that runs out of memory is taken to do so at its very end.
            let time = self.scenario.time_on(&self.scenario.jobs[job], profile);
            let end = self.now.saturating_add(time);
            self.tries[job].push(Try {
                profile,
                card: *card,
                slot: slice.start,
                start: self.now,
                end,
            });
            self.running.add(id, end);
        }
    }

    fn group_of(&self, id: PodId) -> Group<'a> {
        let Pod { job, profile, .. } = self.cluster.pods[id];
        let row = self.scenario.jobs[job].row;
        (row.workload, row.size.map(f64::to_bits), &profile.name)
    }

    fn enqueue(&mut self, id: PodId) {
        self.queue.line(self.cluster.pods[id].profile).insert(id);
        let group = self.groups.entry(self.group_of(id)).or_default();
        if let Some(first) = group.first() {
            self.oldest.remove(first);
        }
        group.insert(id);
        self.oldest.extend(group.first());
    }

    fn leave_group(&mut self, id: PodId) {
        let group = self.groups.entry(self.group_of(id)).or_default();
        group.remove(&id);
        self.oldest.remove(&id);
        self.oldest.extend(group.first());
    }

    fn finish(self) -> Result<Schedule<'a>> {
        self.queue.check_empty()?;
        let mut tally = Tally::default();
        for (job, tries) in self.scenario.jobs.iter().zip(&self.tries) {
            let (mut wait, mut end) = (Duration::ZERO, job.arrival);
            for attempt in tries {
                wait += attempt.start - end;
                end = attempt.end;
            }
            tally.add(job, wait, end);
        }
        Ok(Schedule {
            score: tally.score(self.cluster.layout_changes())?,
            tries: self.tries,
            replacements: self.replacements,
        })
    }
}
