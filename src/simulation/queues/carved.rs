//! Cards that are carved on demand, under a scheduler that knows only each node's counts.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use super::queue::{Cluster, JobId, Queue, Setting};
use crate::device::{Profile, Slice};
use crate::planner::{
    self, Card, DRAIN_AFTER, Demand, Drain, DrainBudget, Host, Outcome, Rank, Room, Usage, Waiting,
};

#[derive(Clone, Copy)]
pub enum Rule {
    Planner,
    /// The first card with room, at the lowest start.
    FirstFit,
}

#[derive(Clone, Default)]
struct Device {
    job: Option<JobId>,
    is_draining: bool,
}

type Devices = BTreeMap<Slice, Device>;

pub struct Carved<'a> {
    setting: Setting<'a>,
    rule: Rule,
    /// Node after node.
    cards: Vec<Devices>,
    running: HashMap<JobId, (usize, Slice)>,
    drains: HashMap<JobId, Drain>,
    lasting: HashSet<JobId>,
    /// By node.
    budgets: Vec<DrainBudget>,
    alarm: Option<Duration>,
    recarves: usize,
}

impl<'a> Carved<'a> {
    pub fn new(setting: Setting<'a>, rule: Rule) -> Self {
        let cards =
            vec![Devices::from([(setting.whole.at(0), Device::default())]); setting.cards()];
        let (running, drains, lasting) = Default::default();
        let budgets = vec![DrainBudget::default(); setting.nodes];
        Self {
            setting,
            rule,
            cards,
            running,
            drains,
            lasting,
            budgets,
            alarm: None,
            recarves: 0,
        }
    }

    /// As the scheduler does, on the first node whose offered slices outnumber its pods.
    fn bind(&mut self, job: JobId, profile: &'a Profile) -> Option<&'a Profile> {
        let per_node = self.setting.cards_per_node;
        let is_named = |(slice, _): &(&Slice, &Device)| slice.profile == profile.name;
        let node = self.cards.chunks(per_node).position(|cards| {
            let alike = || {
                cards
                    .iter()
                    .flatten()
                    .filter(is_named)
                    .map(|(_, device)| device)
            };
            alike().filter(|device| !device.is_draining).count()
                > alike().filter_map(|device| device.job).count()
        })?;
        let cards = self.cards.iter_mut().enumerate().skip(node * per_node);
        let (card, (slice, device)) = cards
            .flat_map(|(card, devices)| devices.iter_mut().map(move |device| (card, device)))
            .find(|(_, (slice, device))| {
                slice.profile == profile.name && device.job.is_none() && !device.is_draining
            })?;
        device.job = Some(job);
        self.running.insert(job, (card, slice.clone()));
        Some(profile)
    }

    fn card(&self, devices: &Devices) -> Card<'a> {
        let usage = |device: &Device| match device.job {
            Some(job) if self.lasting.contains(&job) => Usage::Lasting,
            Some(_) => Usage::Busy,
            None => Usage::Free,
        };
        Card::new(
            self.setting.model,
            devices.iter().map(|(slice, device)| (slice, usage(device))),
        )
    }

    /// Returns whether the card's offers changed.
    fn carve(&mut self, index: usize, card: &Card) -> bool {
        let (before, draining) = (std::mem::take(&mut self.cards[index]), card.draining());
        let device = |slice: Slice| {
            let job = before.get(&slice).and_then(|device| device.job);
            let is_draining = draining.contains(&slice);
            (slice, Device { job, is_draining })
        };
        let after: Devices = card.slices().into_iter().map(device).collect();
        let is_recarved = !after.keys().eq(before.keys());
        let is_changed = is_recarved
            || after
                .values()
                .zip(before.values())
                .any(|(a, b)| a.is_draining != b.is_draining);
        self.recarves += usize::from(is_recarved);
        self.cards[index] = after;
        is_changed
    }

    fn first_fit(&mut self, job: JobId, profile: &'a Profile) -> Option<&'a Profile> {
        let (index, mut card, start) =
            self.cards.iter().enumerate().find_map(|(index, devices)| {
                let card = self.card(devices);
                card.open_starts(profile)
                    .next()
                    .map(|start| (index, card, start))
            })?;
        card.take(profile, start, Usage::Promised);
        self.carve(index, &card);
        self.bind(job, profile)
    }

    /// One pass, carried out at once. Returns whether another could find more to do.
    fn plan(&mut self, queue: &Queue, now: Duration) -> bool {
        let Setting {
            jobs,
            nodes,
            cards_per_node,
            ..
        } = self.setting;
        // Those further back can get neither a slice nor a drain.
        let front = queue
            .front(|profile| self.setting.cards() * profile.max_instances as usize + nodes + 1);
        let rank = |job: &JobId| Rank {
            created_second: jobs[*job].arrival.as_secs() as i64,
            ..Rank::default()
        };
        let last_admitted = self.running.keys().max().map(rank);
        let mut drains = std::mem::take(&mut self.drains);
        let waiting = front.iter().map(|job| Waiting {
            rank: rank(job),
            last_admitted,
            waited: now - jobs[*job].arrival,
            demand: Demand {
                profiles: vec![jobs[*job].profile.name.clone()],
                room: Room::default(),
            },
            drain: drains.remove(job),
            ..Waiting::default()
        });
        let waiting: Vec<_> = waiting.collect();
        let host = |(cards, budget): (&[Devices], &DrainBudget)| Host {
            cards: cards.iter().map(|card| self.card(card)).collect(),
            room: Room::default(),
            is_resting: budget.is_spent(now),
        };
        let mut hosts: Vec<_> = self
            .cards
            .chunks(cards_per_node)
            .zip(&self.budgets)
            .map(host)
            .collect();
        let outcomes = planner::plan(&mut hosts, &[(0..nodes).collect()], &waiting);
        self.budgets
            .iter_mut()
            .zip(&hosts)
            .for_each(|(budget, host)| budget.note(host, now));

        let mut is_changed = false;
        for (index, card) in hosts.iter().flat_map(|host| &host.cards).enumerate() {
            is_changed |= self.carve(index, card);
        }
        for (job, outcome) in front.iter().zip(outcomes) {
            match outcome {
                Outcome::Draining(drain) => _ = self.drains.insert(*job, drain),
                Outcome::GaveUp(node) => {
                    let devices = self
                        .cards
                        .iter()
                        .skip(node * cards_per_node)
                        .take(cards_per_node)
                        .flatten();
                    self.lasting.extend(
                        devices.filter_map(|(_, device)| device.job.filter(|_| device.is_draining)),
                    );
                    is_changed = true;
                }
                Outcome::Served(_) | Outcome::Waits => {}
            }
        }
        let patience = |job: &JobId| {
            self.drains
                .get(job)
                .map_or(DRAIN_AFTER, |drain| drain.until)
        };
        let alarms = front
            .iter()
            .map(|job| jobs[*job].arrival.saturating_add(patience(job)));
        let alarms = alarms.chain(self.budgets.iter().filter_map(DrainBudget::renewal));
        self.alarm = alarms.filter(|alarm| *alarm > now).min();
        is_changed
    }
}

impl<'a> Cluster<'a> for Carved<'a> {
    fn fill(&mut self, queue: &mut Queue<'a>, now: Duration) {
        // The scheduler is quicker than any carving, so a free slice goes to whoever asks for its name.
        queue.start_each(|job, profile| self.bind(job, profile));
        match self.rule {
            Rule::FirstFit => queue.start_each(|job, profile| self.first_fit(job, profile)),
            Rule::Planner => {
                while self.plan(queue, now) {
                    queue.start_each(|job, profile| self.bind(job, profile));
                }
            }
        }
    }

    fn end(&mut self, job: JobId) {
        let held = self.running.remove(&job);
        if let Some(device) = held.and_then(|(card, slice)| self.cards[card].get_mut(&slice)) {
            device.job = None;
        }
    }

    fn next_alarm(&self) -> Option<Duration> {
        self.alarm
    }

    fn recarves(&self) -> usize {
        self.recarves
    }
}
