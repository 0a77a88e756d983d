//! The planner, and what it remembers from one pass to the next.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::assign::{PodOutcome, QueuedPod, assign};
use super::backoff::NodeBackoff;
use super::budget::DrainBudget;
use super::card::{CardAccess, CardLayout};
use super::card_history::CardHistory;
use super::drain::{DRAIN_AFTER, Drain};
use super::idle_cards::IdleCards;
use super::input::{CardInput, DeviceInput, NodeInput, PlannerInput};
use super::node::NodeLayout;
use super::plan::Plan;
use super::slots::Slots;
use super::victims::Victims;
use super::wait_reason::WaitReason;
use crate::device::MigMode;

/// Times count from any fixed moment. A new leader starts with a new planner, which only restarts
/// the waits.
#[derive(Default)]
pub struct Planner {
    /// By pod UID.
    waits: HashMap<String, PodWait>,
    cards: CardHistory,
    idle_cards: IdleCards,
    /// By node name. A node whose budget is untouched has no entry.
    budgets: HashMap<String, DrainBudget>,
    /// The occupants that have outlasted a drain.
    lasting: HashSet<String>,
}

#[derive(Default)]
struct PodWait {
    since: Duration,
    backoff: NodeBackoff,
    /// With its node's name, since a node's index holds for one pass only.
    drain: Option<(String, Drain)>,
    /// The node on which it last preempted.
    preempted_on: Option<String>,
    /// It had room there and was not bound. Whatever kept it off could waste every later victim too.
    has_preempted_in_vain: bool,
}

/// Why each pending pod waits, for a caller that lacks the running planner's state.
pub fn explain<'a>(input: &'a PlannerInput<'a>) -> Vec<WaitReason<'a>> {
    preview(input).wait_reasons()
}

/// What the running planner will make of the input, as far as can be told without its state.
///
/// This is a new planner's first pass, in which the drains of the cards' last plans stand. So it
/// starts no drain and switches no card. The input may lack the pods that the caller cannot see.
pub fn preview<'a>(input: &'a PlannerInput<'a>) -> Plan<'a> {
    let mut planner = Planner::default();
    let mut layouts = planner.starting_layouts(input, Duration::ZERO);
    for (node, layout) in input.nodes.iter().zip(&mut layouts) {
        let mut idle_whole_cards = 0;
        for (card, card_layout) in node.cards.iter().zip(&mut layout.cards) {
            resume_drain(card, card_layout);
            if is_usable_whole(card, card_layout) && !card.is_in_use() {
                idle_whole_cards += 1;
            }
        }
        layout.free.whole_cards = layout.free.whole_cards.min(idle_whole_cards);
    }
    planner.plan_from(input, layouts, Duration::ZERO)
}

/// A plan names the draining slices, but not the empty slots that are reserved with them. Any empty
/// slot counts as reserved: if a pending pod could have it, the plan would have a slice there.
fn resume_drain(card: &CardInput, layout: &mut CardLayout) {
    let Some(plan) = &card.last_plan else { return };
    if plan.draining.is_empty() {
        return;
    }
    layout.reserved = Slots::range(0, layout.size);
    for placement in &layout.placements {
        if !plan.draining.contains(&placement.slice()) {
            layout.reserved = layout.reserved.difference(placement.slots);
        }
    }
    layout.claimed = layout.reserved;
}

impl Planner {
    pub fn plan<'a>(&mut self, input: &'a PlannerInput<'a>, now: Duration) -> Plan<'a> {
        self.forget_ended_occupants(input);
        let layouts = self.starting_layouts(input, now);
        self.plan_from(input, layouts, now)
    }

    /// The next time after `now` at which a drain may start, pause or time out, if the input stays the same.
    pub fn next_drain_deadline(&self, now: Duration) -> Option<Duration> {
        let of_pods = self.waits.values().flat_map(|wait| {
            let waits = match &wait.drain {
                Some((_, drain)) => [drain.no_pause.end, drain.until],
                None => [DRAIN_AFTER; 2],
            };
            waits.map(|waited| wait.since.saturating_add(waited))
        });
        let of_nodes = self.budgets.values().filter_map(DrainBudget::cooldown_end);
        of_pods.chain(of_nodes).filter(|time| *time > now).min()
    }

    fn plan_from<'a>(
        &mut self,
        input: &'a PlannerInput<'a>,
        mut nodes: Vec<NodeLayout<'a>>,
        now: Duration,
    ) -> Plan<'a> {
        let cards = nodes.iter().flat_map(|node| &node.cards);
        let modes_before: Vec<_> = cards.map(|card| card.mode).collect();
        let mut waits = self.take_waits(input, now);
        let queue = queue(input, &nodes, &waits, now);

        let victims = Victims::new(input, self.lasting.clone());
        let outcomes = assign(&mut nodes, &input.node_sets, &queue, victims);
        self.idle_cards.update(input, &mut nodes, now);

        for ((wait, pod), outcome) in waits.iter_mut().zip(&queue).zip(&outcomes) {
            wait.update(pod, outcome, input, now);
            if let Some((_, drain)) = &mut wait.drain
                && nodes[drain.node].is_paused()
            {
                drain.note_pause(now.saturating_sub(wait.since));
            }
            if let PodOutcome::DrainTimedOut(node) = *outcome {
                self.note_lasting_occupants(&input.nodes[node], &nodes[node]);
            }
        }
        let uids = input.pending.iter().map(|pod| pod.uid.to_owned());
        self.waits = uids.zip(waits).collect();
        self.note_switches(input, &nodes, &modes_before, now);
        Plan {
            new_cooldowns: self.update_budgets(input, &nodes, now),
            input,
            nodes,
            queue,
            outcomes,
        }
    }

    fn starting_layouts<'a>(
        &mut self,
        input: &PlannerInput<'a>,
        now: Duration,
    ) -> Vec<NodeLayout<'a>> {
        let nodes = input.nodes.iter();
        nodes.map(|node| self.starting_layout(node, now)).collect()
    }

    fn starting_layout<'a>(&mut self, node: &NodeInput<'a>, now: Duration) -> NodeLayout<'a> {
        let servers = node.pods.iter().filter(|pod| pod.never_ends);
        let servers: Vec<_> = servers.map(|pod| pod.uid).collect();
        let is_lasting = |device: &DeviceInput| {
            device
                .occupant
                .is_some_and(|name| servers.contains(&name) || self.lasting.contains(name))
        };
        let budget = self.budgets.get(node.name);
        let mut layout = NodeLayout {
            cards: Vec::new(),
            free: node.allocatable,
            is_in_cooldown: budget.is_some_and(|budget| budget.is_spent(now)),
            must_not_pause: false,
            awaits_victims: false,
        };
        // The Node's own count lags behind a switch of mode.
        layout.free.whole_cards = 0;
        for card in &node.cards {
            let mut card_layout = self.cards.starting_layout(card, is_lasting, now);
            if !node.is_served && card_layout.access != CardAccess::Closed {
                card_layout.access = CardAccess::ExistingDevices;
            }
            if is_usable_whole(card, &card_layout) {
                layout.free.whole_cards += 1;
            }
            layout.cards.push(card_layout);
        }
        let mut held_profiles = Vec::new();
        for pod in &node.pods {
            layout.free = layout.free.less(pod.demand.resources);
            held_profiles.extend(pod.demand.profiles.iter().map(String::as_str));
        }
        layout.assume(held_profiles);
        layout
    }

    /// One for each pending pod.
    fn take_waits(&mut self, input: &PlannerInput, now: Duration) -> Vec<PodWait> {
        let mut waits = Vec::new();
        for pod in &input.pending {
            waits.push(self.waits.remove(pod.uid).unwrap_or_else(|| PodWait {
                since: pod.since.unwrap_or(now),
                ..PodWait::default()
            }));
        }
        waits
    }

    fn note_lasting_occupants(&mut self, node: &NodeInput, layout: &NodeLayout) {
        for (card, card_layout) in node.cards.iter().zip(&layout.cards) {
            for slice in card_layout.draining() {
                if let Some(occupant) = card.device(&slice).and_then(|device| device.occupant) {
                    self.lasting.insert(occupant.into());
                }
            }
        }
    }

    fn forget_ended_occupants(&mut self, input: &PlannerInput) {
        let cards = input.nodes.iter().flat_map(|node| &node.cards);
        self.lasting = cards
            .flat_map(|card| &card.devices)
            .filter_map(|device| self.lasting.take(device.occupant?))
            .collect();
    }

    fn note_switches(
        &mut self,
        input: &PlannerInput,
        nodes: &[NodeLayout],
        modes_before: &[MigMode],
        now: Duration,
    ) {
        let cards = input.nodes.iter().flat_map(|node| &node.cards);
        let layouts = nodes.iter().flat_map(|node| &node.cards);
        for ((card, layout), before) in cards.zip(layouts).zip(modes_before) {
            if layout.mode != *before {
                self.cards.note_switch(card, now);
            }
        }
        self.cards.forget_old(now);
    }

    /// Returns the nodes that enter a cooldown.
    fn update_budgets<'a>(
        &mut self,
        input: &PlannerInput<'a>,
        layouts: &[NodeLayout],
        now: Duration,
    ) -> Vec<&'a str> {
        let before = std::mem::take(&mut self.budgets);
        let mut new_cooldowns = Vec::new();
        for (node, layout) in input.nodes.iter().zip(layouts) {
            let mut budget = before.get(node.name).copied().unwrap_or_default();
            let was_in_cooldown = budget.cooldown_end().is_some();
            budget.update(layout, now);
            if budget.is_spent(now) && !was_in_cooldown {
                new_cooldowns.push(node.name);
            }
            if !budget.is_untouched() {
                self.budgets.insert(node.name.into(), budget);
            }
        }
        new_cooldowns
    }
}

impl PodWait {
    fn update(
        &mut self,
        pod: &QueuedPod,
        outcome: &PodOutcome,
        input: &PlannerInput,
        now: Duration,
    ) {
        let name = |node: usize| input.nodes[node].name;
        let assigned = match *outcome {
            PodOutcome::Assigned(node) => Some(name(node)),
            // Once it is nominated it waits for victims, whose grace period may be long.
            PodOutcome::SchedulerPreempts(node) if pod.nominated.is_none() => Some(name(node)),
            _ => None,
        };
        self.backoff.update(assigned, now);
        self.drain = match outcome {
            PodOutcome::Draining(drain) | PodOutcome::Preempting { drain, .. } => {
                Some((name(drain.node).into(), drain.clone()))
            }
            _ => None,
        };
        if let PodOutcome::Preempting { drain, .. } = outcome {
            self.preempted_on = Some(name(drain.node).into());
        }
        let mut given_up = self.backoff.nodes_to_skip();
        self.has_preempted_in_vain |=
            given_up.any(|node| self.preempted_on.as_deref() == Some(node));
    }
}

fn is_usable_whole(card: &CardInput, layout: &CardLayout) -> bool {
    layout.mode == MigMode::Disabled
        && layout.access != CardAccess::Closed
        && card.any_fault().is_none()
}

fn queue(
    input: &PlannerInput,
    nodes: &[NodeLayout],
    waits: &[PodWait],
    now: Duration,
) -> Vec<QueuedPod> {
    let names = input.nodes.iter().map(|node| node.name);
    let indices: HashMap<&str, usize> = names.zip(0..).collect();
    let last_bound_on_node: Vec<_> = input.nodes.iter().map(NodeInput::last_bound).collect();
    let last_bound_in_set: Vec<_> = input
        .node_sets
        .iter()
        .map(|set| {
            set.iter()
                .filter_map(|node| last_bound_on_node[*node])
                .max()
        })
        .collect();
    let lowest_priorities = input.lowest_priorities();
    let index_of = |name: Option<&str>| indices.get(name?).copied();
    let mut queue = Vec::new();
    for (pod, wait) in input.pending.iter().zip(waits) {
        let backed_off = wait.backoff.nodes_to_skip();
        let drain = wait.drain.as_ref().and_then(|(name, drain)| {
            let node = index_of(Some(name))?;
            drain.reservation.is_for(&nodes[node]).then(|| Drain {
                node,
                ..drain.clone()
            })
        });
        let nominated = index_of(pod.nominated_node);
        let is_nominated_elsewhere = pod.nominated_node.is_some() && nominated.is_none();
        let outranks_a_pod =
            lowest_priorities[pod.node_set].is_some_and(|lowest| lowest < pod.rank.priority.0);
        queue.push(QueuedPod {
            rank: pod.rank,
            last_bound: last_bound_in_set[pod.node_set],
            waited: now.saturating_sub(wait.since),
            demand: pod.demand.clone(),
            node_set: pod.node_set,
            backed_off: backed_off
                .filter_map(|name| indices.get(name).copied())
                .collect(),
            drain,
            may_preempt: pod.may_preempt
                && outranks_a_pod
                && !is_nominated_elsewhere
                && !wait.has_preempted_in_vain,
            nominated,
            preempted_on: index_of(wait.preempted_on.as_deref()),
            repelled_from: pod.repelled_from.clone(),
        });
    }
    queue
}
