//! Finds GPUs for waiting pods.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Duration;

use fixedbitset::FixedBitSet;

use super::card::Usage;
use super::drain::{Burden, Claim, DRAIN_AFTER, Drain};
use super::host::{Demand, Host, Price, Room};
use super::ranking::{Change, Ranking, Shape};

/// By then the scheduler has bound a pod that a node outside the plan can serve.
const SWITCH_AFTER: Duration = Duration::from_secs(10);

/// The indices of some hosts.
pub type Pool = FixedBitSet;

/// A pod's place in the queue. The lesser goes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub priority: Reverse<i32>,
    pub created_second: i64,
}

#[derive(Clone, Debug, Default)]
pub struct Waiting {
    pub rank: Rank,
    /// The hindmost rank of the pods that hold a GPU in its pool.
    pub last_admitted: Option<Rank>,
    pub waited: Duration,
    pub demand: Demand,
    /// Which of the pools holds the hosts on which the scheduler could put it.
    pub pool: usize,
    /// Hosts that have been tried in vain.
    pub passed_over: Vec<usize>,
    /// From the last plan.
    pub drain: Option<Drain>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// This host has room for the pod.
    Served(usize),
    Draining(Drain),
    /// The drain has run out of time. The slices that it still holds are [`Lasting`](super::Usage::Lasting)
    /// from the next plan on.
    GaveUp(usize),
    Waits,
}

/// Serves pods by priority, then age, and leaves in `hosts` the layouts to carve.
pub fn plan(hosts: &mut [Host<'_>], pools: &[Pool], waiting: &[Waiting]) -> Vec<Outcome> {
    for drain in waiting.iter().filter_map(|pod| pod.drain.as_ref()) {
        drain.claim.reserve(&mut hosts[drain.host]);
    }
    let mut planner = Planner {
        changes: Vec::new(),
        rivals: vec![Vec::new(); hosts.len()],
        by_price: Ranking::new(hosts.len()),
        by_burden: Ranking::new(hosts.len()),
        hosts,
        pools,
        rivalled: HashMap::new(),
        unserved: HashMap::new(),
        moving: HashMap::new(),
    };
    let mut queue: Vec<_> = waiting.iter().enumerate().collect();
    queue.sort_by_key(|(_, pod)| pod.rank);
    let (mut outcomes, mut shapes) = (vec![Outcome::Waits; waiting.len()], HashMap::new());
    for (index, pod) in queue {
        let next = shapes.len();
        let shape = *shapes
            .entry((&pod.demand.profiles, pod.demand.room.whole_cards))
            .or_insert(next);
        outcomes[index] = planner.attend(
            pod,
            Class {
                shape,
                pool: pod.pool,
            },
        );
    }
    outcomes
}

/// Pods that differ in nothing but CPU, memory and rank.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Class {
    shape: Shape,
    pool: usize,
}

struct Planner<'p, 'a> {
    hosts: &'p mut [Host<'a>],
    pools: &'p [Pool],
    changes: Vec<Change>,
    by_price: Ranking<Price>,
    /// Hosts that rest come last.
    by_burden: Ranking<(bool, Burden)>,
    /// For each host, what the pods that could run there ask for, of those that got nothing so far.
    /// They outrank every pod still to come.
    rivals: Vec<Vec<&'p Demand>>,
    /// The hosts among whose rivals each shape is.
    rivalled: HashMap<Shape, Pool>,
    /// What has been counted among the rivals.
    unserved: HashMap<Class, Vec<Room>>,
    /// Whether a slice of the very name will come free.
    moving: HashMap<Class, bool>,
}

impl Waiting {
    fn is_allowed_on(&self, index: usize, pools: &[Pool]) -> bool {
        pools[self.pool].contains(index) && !self.passed_over.contains(&index)
    }

    fn may_use(&self, index: usize, hosts: &[Host], pools: &[Pool]) -> bool {
        self.is_allowed_on(index, pools) && hosts[index].room.holds(self.demand.room)
    }

    /// By a pod of lower priority, or by one that is half its age or less.
    fn is_far_overtaken(&self) -> bool {
        let half_wait = i64::try_from(self.waited.as_secs() / 2).unwrap_or(i64::MAX);
        let bar = Rank {
            created_second: self.rank.created_second.saturating_add(half_wait),
            ..self.rank
        };
        self.last_admitted >= Some(bar)
    }

    fn may_pay(&self, price: Price) -> bool {
        price.switches == 0 || self.waited >= SWITCH_AFTER
    }
}

impl<'p> Planner<'p, '_> {
    fn attend(&mut self, pod: &'p Waiting, class: Class) -> Outcome {
        let outcome = match &pod.drain {
            Some(drain) => self.follow_up(pod, class, drain),
            None => self
                .serve(pod, class)
                .or_else(|| self.start_drain(pod, class)),
        };
        outcome.unwrap_or_else(|| {
            self.note_unserved(pod, class);
            Outcome::Waits
        })
    }

    fn serve(&mut self, pod: &Waiting, class: Class) -> Option<Outcome> {
        let hosts = &*self.hosts;
        let price_of = |index: usize| hosts[index].price(&pod.demand);
        let (_, index) = (self.by_price.cheapest(class.shape, &self.changes, price_of))
            .take_while(|(price, _)| pod.may_pay(*price))
            .find(|(_, index)| pod.may_use(*index, hosts, self.pools))?;
        self.hosts[index] = self.hosts[index].with(&pod.demand)?.1;
        self.changes.push(Change::Loss(index));
        Some(Outcome::Served(index))
    }

    fn follow_up(&mut self, pod: &Waiting, class: Class, drain: &Drain) -> Option<Outcome> {
        let index = drain.host;
        let is_allowed = pod.is_allowed_on(index, self.pools);
        let stands = is_allowed
            && !drain
                .claim
                .holds_up(&self.hosts[index], &self.rivals[index]);
        let mut released = self.hosts[index].clone();
        released.release();
        if stands
            && released.room.holds(pod.demand.room)
            && let Some((_, after)) = released
                .with(&pod.demand)
                .filter(|(price, _)| price.switches == 0)
        {
            self.hosts[index] = after;
            self.changes.push(Change::Gain(index));
            return Some(Outcome::Served(index));
        }
        if stands && drain.claim.is_worth_waiting_for(&released) {
            let Some(served) = self.serve(pod, class) else {
                let is_over = pod.waited >= drain.until;
                return Some(if is_over {
                    Outcome::GaveUp(index)
                } else {
                    Outcome::Draining(drain.clone())
                });
            };
            self.release(index);
            return Some(served);
        }
        self.release(index);
        // The room of a pod that is outranked goes to its rival, in the next plan.
        if is_allowed && !stands {
            None
        } else {
            self.serve(pod, class)
        }
    }

    fn release(&mut self, index: usize) {
        self.hosts[index].release();
        self.changes.push(Change::Gain(index));
    }

    fn start_drain(&mut self, pod: &Waiting, class: Class) -> Option<Outcome> {
        // A drain idles a card. It is not worth that to put a backlog, whose lines all move, in exact order.
        if pod.waited < DRAIN_AFTER || (!pod.is_far_overtaken() && self.is_line_moving(pod, class))
        {
            return None;
        }
        loop {
            let (hosts, rivals) = (&*self.hosts, &self.rivals);
            let claim_on = |index: usize| {
                let found = Claim::cheapest(&hosts[index], &pod.demand);
                found.filter(|(_, claim)| !claim.holds_up(&hosts[index], &rivals[index]))
            };
            let burden_of = |index: usize| Some((hosts[index].is_resting, claim_on(index)?.0));
            let (_, index) = (self
                .by_burden
                .cheapest(class.shape, &self.changes, burden_of))
            .take_while(|((is_resting, _), _)| !is_resting || pod.is_far_overtaken())
            .find(|(_, index)| pod.may_use(*index, hosts, self.pools))?;
            // A host can have gained a rival since it was priced. A change has it priced again.
            let found = claim_on(index);
            self.changes.push(Change::Loss(index));
            if let Some((_, claim)) = found {
                claim.reserve(&mut self.hosts[index]);
                return Some(Outcome::Draining(Drain::new(index, claim, pod.waited)));
            }
        }
    }

    /// The scheduler gives a slice that comes free to the first pod that asks for its name.
    fn is_line_moving(&mut self, pod: &Waiting, class: Class) -> bool {
        let Some(name) = pod.demand.lone_slice() else {
            return false;
        };
        *self.moving.entry(class).or_insert_with(|| {
            let mut spots = self.pools[pod.pool]
                .ones()
                .flat_map(|index| self.hosts[index].spots());
            spots.any(|spot| {
                matches!(spot.usage, Usage::Busy | Usage::Promised) && spot.profile.name == *name
            })
        })
    }

    fn note_unserved(&mut self, pod: &'p Waiting, class: Class) {
        let (noted, demand) = (self.unserved.entry(class).or_default(), &pod.demand);
        if noted.iter().any(|room| demand.room.holds(*room)) {
            return;
        }
        if pod.passed_over.is_empty() {
            noted.push(demand.room);
        }
        let rivalled = self
            .rivalled
            .entry(class.shape)
            .or_insert_with(|| Pool::with_capacity(self.hosts.len()));
        for index in self.pools[pod.pool]
            .difference(rivalled)
            .collect::<Vec<_>>()
        {
            if pod.may_use(index, self.hosts, self.pools) {
                rivalled.insert(index);
                self.rivals[index].push(demand);
            }
        }
    }
}
