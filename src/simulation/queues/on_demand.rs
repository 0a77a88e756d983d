//! Cards that are partitioned on demand, under a scheduler that knows only each node's counts.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::queue::{JobId, Queue, Scenario, SharingPolicy};
use crate::device::{MigMode, Profile, Slice};
use crate::planner::{
    BoundPod, CardInput, CardLayout, CardPlan, Demand, DeviceInput, NodeInput, Occupancy,
    PendingPod, Planner, PlannerInput, Rank, Resources,
};

/// Runs the planner that the controller runs.
pub struct Planned<'a> {
    cards: SimulatedCards<'a>,
    planner: Planner,
    /// The planner knows nodes, cards and pods by name. Here each is named by its index.
    names: Vec<String>,
    alarm: Option<Duration>,
}

/// Takes the first card with room, at the lowest start.
pub struct FirstFit<'a> {
    cards: SimulatedCards<'a>,
}

/// The cluster's cards, which change at once when they are told to.
struct SimulatedCards<'a> {
    scenario: Scenario<'a>,
    /// Node after node.
    cards: Vec<BTreeMap<Slice, SliceState>>,
    /// Each job's card and slice.
    running: HashMap<JobId, (usize, Slice)>,
    layout_changes: usize,
}

#[derive(Clone, Default, PartialEq)]
struct SliceState {
    job: Option<JobId>,
    is_draining: bool,
}

impl<'a> SimulatedCards<'a> {
    fn new(scenario: Scenario<'a>) -> Self {
        let full = BTreeMap::from([(scenario.whole.at(0), SliceState::default())]);
        Self {
            scenario,
            cards: vec![full; scenario.cards()],
            running: HashMap::new(),
            layout_changes: 0,
        }
    }

    fn cards_of(&self, node: usize) -> std::ops::Range<usize> {
        let per_node = self.scenario.cards_per_node;
        node * per_node..(node + 1) * per_node
    }

    /// The scheduler sees the slices that are offered, less the pods on any slice of that name.
    fn seems_to_have_room(&self, node: usize, profile: &Profile) -> bool {
        let mut offered = 0;
        let mut pods = 0;
        for (slice, state) in self.cards[self.cards_of(node)].iter().flatten() {
            if slice.profile == profile.name {
                offered += usize::from(!state.is_draining);
                pods += usize::from(state.job.is_some());
            }
        }
        offered > pods
    }

    /// As the scheduler does, on the first node with room.
    fn bind(&mut self, job: JobId, profile: &'a Profile) -> Option<&'a Profile> {
        let node = (0..self.scenario.nodes).find(|node| self.seems_to_have_room(*node, profile))?;
        for card in self.cards_of(node) {
            for (slice, state) in &mut self.cards[card] {
                if slice.profile == profile.name && state.job.is_none() && !state.is_draining {
                    state.job = Some(job);
                    self.running.insert(job, (card, slice.clone()));
                    return Some(profile);
                }
            }
        }
        None
    }

    fn bind_all(&mut self, queue: &mut Queue<'a>) {
        queue.start_each(|job, profile| self.bind(job, profile));
    }

    fn end(&mut self, job: JobId) {
        if let Some((card, slice)) = self.running.remove(&job)
            && let Some(state) = self.cards[card].get_mut(&slice)
        {
            state.job = None;
        }
    }

    /// Returns whether what the card offers has changed.
    fn partition(&mut self, card: usize, slices: Vec<Slice>, draining: &[Slice]) -> bool {
        let before = &self.cards[card];
        let mut after = BTreeMap::new();
        for slice in slices {
            let state = SliceState {
                job: before.get(&slice).and_then(|state| state.job),
                is_draining: draining.contains(&slice),
            };
            after.insert(slice, state);
        }
        if !after.keys().eq(before.keys()) {
            self.layout_changes += 1;
        }
        let has_changed = after != *before;
        self.cards[card] = after;
        has_changed
    }
}

impl<'a> FirstFit<'a> {
    pub fn new(scenario: Scenario<'a>) -> Self {
        Self {
            cards: SimulatedCards::new(scenario),
        }
    }

    fn place(&mut self, job: JobId, profile: &'a Profile) -> Option<&'a Profile> {
        for (card, slices) in self.cards.cards.iter().enumerate() {
            let slices = slices.iter().map(|(slice, state)| match state.job {
                Some(_) => (slice, Occupancy::Busy),
                None => (slice, Occupancy::Free),
            });
            let mut layout = CardLayout::new(self.cards.scenario.model, slices);
            if let Some(start) = layout.open_starts(profile).next() {
                layout.take(profile, start, Occupancy::Promised);
                self.cards.partition(card, layout.slices(), &[]);
                return self.cards.bind(job, profile);
            }
        }
        None
    }
}

impl<'a> SharingPolicy<'a> for FirstFit<'a> {
    fn fill(&mut self, queue: &mut Queue<'a>, _: Duration) {
        self.cards.bind_all(queue);
        queue.start_each(|job, profile| self.place(job, profile));
    }

    fn end(&mut self, job: JobId) {
        self.cards.end(job);
    }

    fn layout_changes(&self) -> usize {
        self.cards.layout_changes
    }
}

impl<'a> Planned<'a> {
    pub fn new(scenario: Scenario<'a>) -> Self {
        let most = scenario.cards().max(scenario.jobs.len());
        Self {
            cards: SimulatedCards::new(scenario),
            planner: Planner::default(),
            names: (0..most).map(|index| index.to_string()).collect(),
            alarm: None,
        }
    }

    /// One pass, carried out at once. Returns whether another could find more to do.
    fn plan(&mut self, queue: &Queue, now: Duration) -> bool {
        let input = planner_input(&self.cards, queue, &self.names);
        let plan = self.planner.plan(&input, now);
        let mut has_more = plan.has_timed_out_drain();
        let nodes = 0..input.nodes.len();
        // Every card has MIG on and only known profiles, so none is left out.
        let plans: Vec<CardPlan> = nodes.flat_map(|node| plan.cards(node)).collect();
        for (card, plan) in plans.into_iter().enumerate() {
            has_more |= self.cards.partition(card, plan.slices, &plan.draining);
        }
        self.alarm = self.planner.next_drain_deadline(now);
        has_more
    }
}

impl<'a> SharingPolicy<'a> for Planned<'a> {
    fn fill(&mut self, queue: &mut Queue<'a>, now: Duration) {
        // The scheduler is quicker than the agent, so a free slice goes to whoever asks for its name.
        self.cards.bind_all(queue);
        while self.plan(queue, now) {
            self.cards.bind_all(queue);
        }
    }

    fn end(&mut self, job: JobId) {
        self.cards.end(job);
    }

    fn next_alarm(&self) -> Option<Duration> {
        self.alarm
    }

    fn layout_changes(&self) -> usize {
        self.cards.layout_changes
    }
}

fn planner_input<'i>(
    cards: &'i SimulatedCards,
    queue: &Queue,
    names: &'i [String],
) -> PlannerInput<'i> {
    let scenario = cards.scenario;
    // Those further back can get neither a slice nor a drain.
    let front = queue
        .front(|profile| scenario.cards() * profile.max_instances as usize + scenario.nodes + 1);
    let pending = front.into_iter().map(|job| PendingPod {
        uid: &names[job],
        rank: rank(scenario, job),
        demand: demand(scenario, job),
        node_set: 0,
        since: Some(scenario.jobs[job].arrival),
    });
    let nodes = 0..scenario.nodes;
    PlannerInput {
        node_sets: vec![nodes.clone().collect()],
        nodes: nodes.map(|node| node_input(cards, node, names)).collect(),
        pending: pending.collect(),
    }
}

fn node_input<'i>(cards: &'i SimulatedCards, node: usize, names: &'i [String]) -> NodeInput<'i> {
    let mut input = NodeInput {
        name: &names[node],
        is_served: true,
        allocatable: Resources::default(),
        cards: Vec::new(),
        pods: Vec::new(),
    };
    for (card, index) in cards.cards_of(node).zip(0..) {
        let slices = &cards.cards[card];
        let devices = slices.iter().map(|(slice, state)| DeviceInput {
            slice: Some(slice),
            is_busy: state.job.is_some(),
            occupant: state.job.map(|job| names[job].as_str()),
            fault: None,
        });
        input.cards.push(CardInput {
            uuid: &names[card],
            index,
            model: cards.scenario.model,
            mode: MigMode::Enabled,
            is_switchable: false,
            fault: None,
            refusal: None,
            devices: devices.collect(),
            last_plan: None,
        });
        for job in slices.values().filter_map(|state| state.job) {
            input.pods.push(BoundPod {
                uid: &names[job],
                rank: rank(cards.scenario, job),
                demand: demand(cards.scenario, job),
                never_ends: false,
            });
        }
    }
    input
}

fn rank(scenario: Scenario, job: JobId) -> Rank {
    Rank {
        created_second: scenario.jobs[job].arrival.as_secs() as i64,
        ..Rank::default()
    }
}

fn demand(scenario: Scenario, job: JobId) -> Demand {
    Demand {
        profiles: vec![scenario.jobs[job].profile.name.clone()],
        resources: Resources::default(),
    }
}
