//! Goes once through the queue, and finds each pod its GPUs, a preemption, a drain, or nothing.

mod preempt;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::card::Occupancy;
use super::drain::{DRAIN_AFTER, Drain, DrainScore, Reservation};
use super::input::{NodeSet, Rank};
use super::node::{NodeLayout, NodeScore};
use super::preemption::PreemptionScore;
use super::ranking::{NodeChange, Ranking, RequestId};
use super::resources::{Demand, Resources};
use super::victims::Victims;

/// By then the scheduler has bound a pod that a node outside the plan can serve.
const SWITCH_AFTER: Duration = Duration::from_secs(10);

/// A pending pod, with what earlier passes know of it.
#[derive(Clone, Debug, Default)]
pub struct QueuedPod {
    pub rank: Rank,
    /// The hindmost rank of the pods that hold a GPU on its nodes.
    pub last_bound: Option<Rank>,
    pub waited: Duration,
    pub demand: Demand,
    pub node_set: usize,
    /// Nodes that have been tried in vain.
    pub backed_off: Vec<usize>,
    /// From the last pass.
    pub drain: Option<Drain>,
    /// It is allowed to, and a pod on its nodes has a lower priority.
    pub may_preempt: bool,
    pub nominated: Option<usize>,
    /// The node on which migfit has made room for it.
    pub preempted_on: Option<usize>,
    pub repelled_from: Vec<Arc<NodeSet>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PodOutcome {
    /// This node has room for the pod.
    Assigned(usize),
    Draining(Drain),
    Preempting {
        drain: Drain,
        /// UIDs of the pods in its way that are not leaving yet.
        victims: Vec<String>,
    },
    /// This node has the pod's devices, or is given them, and the scheduler can preempt for the rest.
    SchedulerPreempts(usize),
    /// The drain of this node has run out of time. The slices that it still holds are
    /// [`Lasting`](Occupancy::Lasting) from the next pass on.
    DrainTimedOut(usize),
    Unassigned,
}

/// Takes pods by priority, then age, and leaves in `nodes` the layouts that they need.
pub fn assign<'a>(
    nodes: &mut [NodeLayout<'a>],
    node_sets: &[NodeSet],
    pods: &[QueuedPod],
    victims: Victims<'a>,
) -> Vec<PodOutcome> {
    for drain in pods.iter().filter_map(|pod| pod.drain.as_ref()) {
        drain.reservation.apply_to(&mut nodes[drain.node]);
    }
    let mut assigner = Assigner::new(nodes, node_sets, victims);
    let mut outcomes = vec![PodOutcome::Unassigned; pods.len()];
    let classes = PodClass::of_each(pods);
    for index in by_rank(pods) {
        outcomes[index] = assigner.attend(&pods[index], classes[index]);
    }
    outcomes
}

/// The pods' indices, in the order of the queue. Within a priority, room goes first to the pod that it
/// was made for.
pub fn by_rank(pods: &[QueuedPod]) -> Vec<usize> {
    let mut indices: Vec<_> = (0..pods.len()).collect();
    indices.sort_by_key(|index| {
        let pod = &pods[*index];
        let lacks_a_node = (pod.nominated.is_none(), pod.preempted_on.is_none());
        (pod.rank.priority, lacks_a_node, pod.rank)
    });
    indices
}

/// Pods that differ in nothing but CPU, memory and rank.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PodClass {
    request: RequestId,
    node_set: usize,
}

impl PodClass {
    pub fn of_each(pods: &[QueuedPod]) -> Vec<Self> {
        let mut requests = HashMap::new();
        let mut classes = Vec::new();
        for pod in pods {
            let gpus = (&pod.demand.profiles, pod.demand.resources.whole_cards);
            let next = requests.len();
            classes.push(Self {
                request: *requests.entry(gpus).or_insert(next),
                node_set: pod.node_set,
            });
        }
        classes
    }
}

impl QueuedPod {
    pub fn priority(&self) -> i32 {
        self.rank.priority.0
    }

    /// Where the scheduler is preempting for it.
    pub fn nominated_by_scheduler(&self) -> Option<usize> {
        self.nominated
            .filter(|node| self.preempted_on != Some(*node))
    }

    /// Where room has been made for it.
    fn own_node(&self) -> Option<usize> {
        self.nominated.or(self.preempted_on)
    }

    fn may_preempt_on(&self, node: usize, node_sets: &[NodeSet]) -> bool {
        self.is_allowed_on(node, node_sets)
            && !self.repelled_from.iter().any(|nodes| nodes.contains(&node))
    }

    fn is_allowed_on(&self, node: usize, node_sets: &[NodeSet]) -> bool {
        node_sets[self.node_set].contains(&node) && !self.backed_off.contains(&node)
    }

    pub fn fits_cpu_and_memory(&self, node: &NodeLayout) -> bool {
        node.free.covers_cpu_and_memory(self.demand.resources)
    }

    fn may_use(&self, node: usize, nodes: &[NodeLayout], node_sets: &[NodeSet]) -> bool {
        self.is_allowed_on(node, node_sets) && self.fits_cpu_and_memory(&nodes[node])
    }

    /// By a pod of lower priority, or by one that is a quarter of its age or less.
    fn is_far_overtaken(&self) -> bool {
        let gap = i64::try_from(self.waited.mul_f64(0.75).as_secs()).unwrap_or(i64::MAX);
        let far_behind = Rank {
            created_second: self.rank.created_second.saturating_add(gap),
            ..self.rank
        };
        self.last_bound.is_some_and(|rank| rank >= far_behind)
    }

    pub fn accepts(&self, score: NodeScore) -> bool {
        score.mode_switches == 0 || self.waited >= SWITCH_AFTER
    }
}

/// Nodes in cooldown come last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct DrainOrder {
    is_in_cooldown: bool,
    score: DrainScore,
}

struct Assigner<'p, 'a> {
    nodes: &'p mut [NodeLayout<'a>],
    node_sets: &'p [NodeSet],
    changes: Vec<NodeChange>,
    for_room: Ranking<NodeScore>,
    for_drains: Ranking<DrainOrder>,
    /// By request and priority.
    for_preemption: Ranking<PreemptionScore, (RequestId, i32)>,
    victims: Victims<'a>,
    unassigned: UnassignedPods<'p>,
    /// Whether a slice of the very name will come free.
    is_line_moving: HashMap<PodClass, bool>,
}

/// The pods that got nothing so far. They outrank every pod still to come.
struct UnassignedPods<'p> {
    /// For each node, the distinct requests of those that could run there.
    demands: Vec<Vec<&'p Demand>>,
    /// For each request, whether each node's `demands` have it.
    is_listed: HashMap<RequestId, Vec<bool>>,
    /// The CPU and memory of those that have been listed. A pod that needs more adds no node.
    sizes: HashMap<PodClass, Vec<Resources>>,
}

impl<'p, 'a> Assigner<'p, 'a> {
    fn new(
        nodes: &'p mut [NodeLayout<'a>],
        node_sets: &'p [NodeSet],
        victims: Victims<'a>,
    ) -> Self {
        Self {
            changes: Vec::new(),
            for_room: Ranking::new(nodes.len()),
            for_drains: Ranking::new(nodes.len()),
            for_preemption: Ranking::new(nodes.len()),
            victims,
            unassigned: UnassignedPods {
                demands: vec![Vec::new(); nodes.len()],
                is_listed: HashMap::new(),
                sizes: HashMap::new(),
            },
            is_line_moving: HashMap::new(),
            nodes,
            node_sets,
        }
    }

    fn attend(&mut self, pod: &'p QueuedPod, class: PodClass) -> PodOutcome {
        let outcome = match &pod.drain {
            Some(drain) => self.follow_up(pod, class, drain),
            None => self
                .find_room(pod, class)
                .or_else(|| self.preempt(pod, class))
                .or_else(|| self.start_drain(pod, class)),
        };
        outcome.unwrap_or_else(|| {
            self.unassigned
                .add(pod, class, self.nodes, &self.node_sets[pod.node_set]);
            PodOutcome::Unassigned
        })
    }

    fn find_room(&mut self, pod: &QueuedPod, class: PodClass) -> Option<PodOutcome> {
        if let Some(assigned) = pod
            .own_node()
            .and_then(|node| self.take_own_room(pod, node))
        {
            return Some(assigned);
        }
        let nodes = &*self.nodes;
        let score_of = |node: usize| nodes[node].score(&pod.demand);
        let (_, node) = self
            .for_room
            .best_first(class.request, &self.changes, score_of)
            .take_while(|(score, _)| pod.accepts(*score))
            .find(|(_, node)| pod.may_use(*node, nodes, self.node_sets))?;
        let (_, after) = nodes[node].with(&pod.demand)?;
        self.nodes[node] = after;
        self.changes.push(NodeChange::LostRoom(node));
        Some(PodOutcome::Assigned(node))
    }

    /// On a node where room has been cleared for the pod. Another's drain pauses for it.
    fn take_own_room(&mut self, pod: &QueuedPod, node: usize) -> Option<PodOutcome> {
        if !pod.may_use(node, self.nodes, self.node_sets) {
            return None;
        }
        let mut layout = self.nodes[node].clone();
        let must_not_pause = std::mem::take(&mut layout.must_not_pause);
        let (score, after) = layout.with(&pod.demand)?;
        if score.mode_switches > 0 && pod.preempted_on != Some(node) {
            return None;
        }
        self.nodes[node] = NodeLayout {
            must_not_pause,
            ..after
        };
        self.changes.push(NodeChange::LostRoom(node));
        Some(PodOutcome::Assigned(node))
    }

    /// Gives the pod its room if the drain has cleared it, and otherwise keeps or ends the drain.
    fn follow_up(&mut self, pod: &QueuedPod, class: PodClass, drain: &Drain) -> Option<PodOutcome> {
        let node = drain.node;
        let reservation = &drain.reservation;
        let is_lost = reservation.is_taken_over(&self.nodes[node])
            || !pod.is_allowed_on(node, self.node_sets);
        reservation.release(&mut self.nodes[node]);
        self.changes.push(NodeChange::GainedRoom(node));
        if !is_lost
            && !drain.preempts
            && reservation.holds_up(&self.nodes[node], &self.unassigned.demands[node])
        {
            // The room goes to the pod of higher rank, in the next pass.
            return None;
        }
        let own_room = self.take_own_room(pod, node);
        if let Some(assigned) = own_room.or_else(|| self.find_room(pod, class)) {
            return Some(assigned);
        }
        if is_lost {
            return self.preempt(pod, class);
        }
        if drain.preempts {
            let going_on = self.go_on_preempting(pod, drain);
            return going_on.or_else(|| self.preempt(pod, class));
        }
        if let Some(preempting) = self.preempt(pod, class) {
            Some(preempting)
        } else if !reservation.is_worth_waiting_for(&self.nodes[node]) {
            None
        } else if pod.waited >= drain.until {
            self.reserve(pod, drain);
            Some(PodOutcome::DrainTimedOut(node))
        } else {
            self.reserve(pod, drain);
            Some(PodOutcome::Draining(drain.clone()))
        }
    }

    fn reserve(&mut self, pod: &QueuedPod, drain: &Drain) {
        let node = &mut self.nodes[drain.node];
        drain.reservation.claim(node);
        drain.reservation.apply_to(node);
        node.must_not_pause |= drain.no_pause.contains(&pod.waited);
        node.awaits_victims |= drain.preempts;
        self.changes.push(NodeChange::LostRoom(drain.node));
    }

    fn start_drain(&mut self, pod: &QueuedPod, class: PodClass) -> Option<PodOutcome> {
        if pod.waited < DRAIN_AFTER {
            return None;
        }
        // A drain idles a card. It is not worth that to put a backlog, whose lines all move, in exact order.
        if !pod.is_far_overtaken() && self.is_line_moving(pod, class) {
            return None;
        }
        loop {
            let nodes = &*self.nodes;
            let outranking = &self.unassigned.demands;
            let best_on = |node: usize| {
                Reservation::best(&nodes[node], &pod.demand).filter(|(_, reservation)| {
                    !reservation.holds_up(&nodes[node], &outranking[node])
                })
            };
            let order_of = |node: usize| {
                best_on(node).map(|(score, _)| DrainOrder {
                    is_in_cooldown: nodes[node].is_in_cooldown,
                    score,
                })
            };
            let (_, node) = self
                .for_drains
                .best_first(class.request, &self.changes, order_of)
                .take_while(|(order, _)| !order.is_in_cooldown || pod.is_far_overtaken())
                .find(|(_, node)| pod.may_use(*node, nodes, self.node_sets))?;
            // A pod of higher rank can have come to want the node since it was scored. A change has
            // it scored again.
            let best = best_on(node);
            self.changes.push(NodeChange::LostRoom(node));
            if let Some((_, reservation)) = best {
                let drain = Drain::new(node, reservation, pod.waited);
                self.reserve(pod, &drain);
                return Some(PodOutcome::Draining(drain));
            }
        }
    }

    /// The scheduler gives a slice that comes free to the first pod that asks for its name.
    fn is_line_moving(&mut self, pod: &QueuedPod, class: PodClass) -> bool {
        let Some(name) = pod.demand.lone_slice() else {
            return false;
        };
        *self.is_line_moving.entry(class).or_insert_with(|| {
            let nodes = self.node_sets[pod.node_set].iter();
            nodes
                .flat_map(|node| self.nodes[*node].placements())
                .any(|placement| {
                    matches!(placement.occupancy, Occupancy::Busy | Occupancy::Promised)
                        && placement.profile.name == name
                })
        })
    }
}

impl<'p> UnassignedPods<'p> {
    fn add(&mut self, pod: &'p QueuedPod, class: PodClass, nodes: &[NodeLayout], set: &NodeSet) {
        let size = pod.demand.resources;
        let sizes = self.sizes.entry(class).or_default();
        if sizes.iter().any(|other| size.covers_cpu_and_memory(*other)) {
            return;
        }
        if pod.backed_off.is_empty() {
            sizes.push(size);
        }
        let is_listed = self
            .is_listed
            .entry(class.request)
            .or_insert_with(|| vec![false; nodes.len()]);
        for &node in set {
            if !is_listed[node]
                && !pod.backed_off.contains(&node)
                && pod.fits_cpu_and_memory(&nodes[node])
            {
                is_listed[node] = true;
                self.demands[node].push(&pod.demand);
            }
        }
    }
}
