//! Takes room from pods of lower priority, for a pod that has found none.

use super::{Assigner, PodClass, PodOutcome, QueuedPod};
use crate::planner::drain::Drain;
use crate::planner::input::BoundPod;
use crate::planner::node::NodeLayout;
use crate::planner::preemption::{Preemption, PreemptionScore, Search};
use crate::planner::ranking::NodeChange;
use crate::planner::victims::Victims;

/// Of those that would also lose pods for their CPU or memory. The scheduler looks at as many.
const MOST_NODES_COMPARED: usize = 100;

impl<'a> Assigner<'_, 'a> {
    pub(super) fn preempt(&mut self, pod: &QueuedPod, class: PodClass) -> Option<PodOutcome> {
        if !pod.may_preempt || self.awaits_a_switch(pod, class) {
            return None;
        }
        let on_its_node = pod.own_node().and_then(|node| {
            let search = search(pod, node, self.nodes, &self.victims);
            let found = search.best()?;
            let is_made = found.is_schedulers || found.in_the_way.busy_slices == 0;
            let is_usable = pod.may_preempt_on(node, self.node_sets) && search.has_cpu_and_memory();
            (is_usable && (is_made || pod.nominated_by_scheduler().is_some()))
                .then_some((node, found))
        });
        let (node, found) = match on_its_node {
            Some(found) => found,
            // The scheduler is making room there, by what it knows and the planner does not.
            None if pod.nominated_by_scheduler().is_some() => return None,
            None => self.cheapest_preemption(pod, class)?,
        };
        if found.is_schedulers && search(pod, node, self.nodes, &self.victims).awaits_a_pause() {
            return None;
        }
        Some(self.carry_out(pod, node, found))
    }

    /// An idle card will be the pod's in a few seconds.
    fn awaits_a_switch(&mut self, pod: &QueuedPod, class: PodClass) -> bool {
        let nodes = &*self.nodes;
        let score_of = |node: usize| nodes[node].score(&pod.demand);
        self.for_room
            .best_first(class.request, &self.changes, score_of)
            .any(|(_, node)| pod.may_use(node, nodes, self.node_sets))
    }

    fn cheapest_preemption(
        &mut self,
        pod: &QueuedPod,
        class: PodClass,
    ) -> Option<(usize, Preemption<'a>)> {
        let search = |node: usize| search(pod, node, self.nodes, &self.victims);
        let score_of = |node: usize| Some(search(node).score(&search(node).best()?));
        let nodes = self
            .for_preemption
            .best_first((class.request, pod.priority()), &self.changes, score_of)
            .filter(|(_, node)| {
                pod.may_preempt_on(*node, self.node_sets) && search(*node).has_cpu_and_memory()
            });
        let mut best: Option<(PreemptionScore, usize, Preemption)> = None;
        for (least, node) in nodes.take(MOST_NODES_COMPARED) {
            if best.as_ref().is_some_and(|(score, ..)| *score <= least) {
                break;
            }
            let Some(found) = search(node).best() else {
                continue;
            };
            let score = search(node).full_score(&found);
            if best.as_ref().is_none_or(|(best, ..)| score < *best) {
                best = Some((score, node, found));
            }
        }
        best.map(|(_, node, found)| (node, found))
    }

    fn carry_out(&mut self, pod: &QueuedPod, node: usize, found: Preemption<'a>) -> PodOutcome {
        let is_clear = found.in_the_way.busy_slices == 0;
        if !is_clear && !found.is_schedulers {
            let drain = Drain::preempting(node, found.reservation, pod.waited);
            return self.keep_preempting(pod, drain, &found.in_the_way.pods);
        }
        self.nodes[node] = found.after;
        found.reservation.claim(&mut self.nodes[node]);
        let needs_no_victim = is_clear && self.nodes[node].free.covers(pod.demand.resources);
        self.charge(pod, node, &found.in_the_way.pods);
        if needs_no_victim {
            PodOutcome::Assigned(node)
        } else {
            PodOutcome::SchedulerPreempts(node)
        }
    }

    /// Absent unless a pod in the way may be leaving. Until then nothing is lost by looking afresh.
    pub(super) fn go_on_preempting(
        &mut self,
        pod: &QueuedPod,
        drain: &Drain,
    ) -> Option<PodOutcome> {
        let search = search(pod, drain.node, self.nodes, &self.victims);
        let in_the_way = search.in_the_way_of(&drain.reservation)?;
        let has_begun = in_the_way.ended + in_the_way.unknown > 0
            || in_the_way.pods.iter().any(|pod| pod.is_terminating);
        let grace_periods = in_the_way.pods.iter().map(|pod| pod.grace_period);
        let until = drain
            .until
            .saturating_add(grace_periods.max().unwrap_or_default());
        if !has_begun || !search.has_cpu_and_memory() {
            None
        } else if pod.waited >= until {
            self.reserve(pod, drain);
            Some(PodOutcome::DrainTimedOut(drain.node))
        } else {
            // An unknown occupant is mostly a victim on its way out. It could also be a pod that stays.
            let victims = match in_the_way.unknown {
                0 => &in_the_way.pods[..],
                _ => &[],
            };
            Some(self.keep_preempting(pod, drain.clone(), victims))
        }
    }

    fn keep_preempting(
        &mut self,
        pod: &QueuedPod,
        drain: Drain,
        in_the_way: &[&'a BoundPod<'a>],
    ) -> PodOutcome {
        let victims = in_the_way
            .iter()
            .filter(|pod| !self.victims.is_leaving(pod));
        let victims = victims.map(|victim| victim.uid.to_owned()).collect();
        self.charge(pod, drain.node, in_the_way);
        self.reserve(pod, &drain);
        PodOutcome::Preempting { drain, victims }
    }

    fn charge(&mut self, pod: &QueuedPod, node: usize, victims: &[&'a BoundPod<'a>]) {
        let free = &mut self.nodes[node].free;
        let lacking = pod.demand.resources.less(*free);
        *free = free.less(pod.demand.resources);
        self.victims.choose(node, victims, lacking);
        // It can have taken slots from a drain.
        self.changes.push(NodeChange::GainedRoom(node));
    }
}

fn search<'s, 'a>(
    pod: &'s QueuedPod,
    node: usize,
    nodes: &'s [NodeLayout<'a>],
    victims: &'s Victims<'a>,
) -> Search<'s, 'a> {
    Search {
        pod,
        node,
        layout: &nodes[node],
        victims,
    }
}
