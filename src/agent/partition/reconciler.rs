//! The loop that brings the cards to GpuNode.spec and keeps their devices on offer. It trusts only
//! what the driver shows.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::card_port::CardPort;
use super::cards::NodeCards;
use super::changes::{self, LayoutChange};
use super::health::DeviceHealth;
use super::layout_file::LayoutFile;
use super::modes::{ModeGoal, ModeGoals};
use super::original_layouts::OriginalLayouts;
use super::role::AgentRole;
use crate::agent::device_id::DeviceId;
use crate::agent::device_plugin::advertiser::{Advertiser, Offered};
use crate::agent::device_plugin::device_list::{on_offer, withheld};
use crate::agent::device_plugin::holds::Holds;
use crate::agent::device_plugin::node_port::{DeviceAllocation, NodePort, requested};
use crate::agent::last_error::LastError;
use crate::api::card_problem::{CardProblem, Problem};
use crate::api::gpu_node::{GpuNode, WantedCard};
use crate::api::names::{MIG_LABEL, MigPolicy, WHOLE_CARDS_LABEL};
use crate::cluster::supervisor::catch_panic;
use crate::cluster::watch::Trigger;
use crate::nvml::{DeviceState, NvmlCard};

const TICK: Duration = Duration::from_secs(2);
/// The kubelet takes a hundred pod-resources calls a second, and other clients need some.
const PAUSE: Duration = Duration::from_millis(100);

/// What the reconciler last knew.
#[derive(Clone)]
pub struct NodeSnapshot {
    pub role: AgentRole,
    pub cards: Vec<NvmlCard>,
    pub originals: OriginalLayouts,
    pub busy: BTreeSet<DeviceId>,
    pub health: DeviceHealth,
    pub goals: ModeGoals,
    pub allocations: Vec<(DeviceId, DeviceAllocation)>,
    /// By card index.
    pub problems: BTreeMap<u32, Problem>,
}

pub struct NodeReconciler<N: NodePort, C> {
    node: N,
    trigger: Trigger,
    advertiser: Advertiser<N>,
    cards: NodeCards<C>,
    originals: OriginalLayouts,
    layout_file: Option<LayoutFile>,
    health: DeviceHealth,
    recover_after: Duration,
    /// Absent before the first pass.
    role: Option<AgentRole>,
    /// The resources that other plugins served when the kubelet last answered.
    of_other_plugins: BTreeSet<String>,
    allocatable_error: LastError,
    holds_error: LastError,
    snapshots: watch::Sender<Option<NodeSnapshot>>,
}

impl<N: NodePort, C: CardPort> NodeReconciler<N, C> {
    pub fn new(node: N, cards: C, trigger: Trigger, recover_after: Duration) -> Self {
        let gpu_node = node.gpu_node();
        let reported = gpu_node
            .as_deref()
            .map(GpuNode::reported_cards)
            .unwrap_or_default();
        Self {
            advertiser: Advertiser::new(node.clone(), trigger.clone()),
            cards: NodeCards::new(cards),
            originals: OriginalLayouts::as_reported(reported),
            layout_file: None,
            health: DeviceHealth::as_reported(reported, Instant::now()),
            role: None,
            of_other_plugins: BTreeSet::new(),
            allocatable_error: LastError::default(),
            holds_error: LastError::default(),
            snapshots: watch::Sender::new(None),
            node,
            trigger,
            recover_after,
        }
    }

    pub fn with_layout_file(mut self, file: LayoutFile) -> Self {
        let gpu_node = self.node.gpu_node();
        let reported = gpu_node.as_deref().map(GpuNode::reported_cards);
        self.originals = file.load().updated_by(reported.unwrap_or_default());
        self.layout_file = Some(file);
        self
    }

    pub fn snapshots(&self) -> watch::Receiver<Option<NodeSnapshot>> {
        self.snapshots.subscribe()
    }

    /// Leaves in good order even after a panic. That needs only the list of devices, which is never
    /// half changed.
    pub async fn run(mut self, stop: CancellationToken) -> Result<()> {
        let outcome = catch_panic(self.reconcile_until(&stop)).await;
        stop.cancel();
        self.advertiser.leave().await;
        outcome.context("the reconciler failed")
    }

    /// A pass is never cut short, so that no change is left half done.
    async fn reconcile_until(&mut self, stop: &CancellationToken) {
        let mut changes = self.trigger.subscribe();
        while !stop.is_cancelled() {
            if let Err(error) = self.pass().await {
                tracing::warn!(error = format!("{error:#}"), "trying again");
            }
            sleep(PAUSE).await;
            stop.run_until_cancelled(changes.wait(TICK)).await;
        }
    }

    async fn pass(&mut self) -> Result<()> {
        let role = self.update_role().await;
        self.cards.refresh();
        self.update_health();
        let table = self.advertiser.table();
        table.set_existing(self.cards.usable_devices());
        let holds_known = self.advertiser.update_holds(&self.node.cached_pods()).await;
        table.set_occupied(self.cards.port.occupied());
        self.originals.update(self.cards.all(), &role);
        if let Some(file) = &mut self.layout_file {
            file.save(&self.originals);
        }
        self.publish(&role);

        if let AgentRole::Serve(policy) = role {
            let faulty = self.faulty();
            let unwanted = &self.unwanted_for_drain() | &faulty;
            let offered = self.advertiser.offer(&unwanted).await?;
            holds_known?;
            let offered = self
                .advertiser
                .withhold(offered, &unwanted, &faulty)
                .await?;
            return self.partition(offered, policy, &unwanted).await;
        }
        if let Some(error) = self.holds_error.if_new(&holds_known) {
            tracing::warn!(error, "cannot tell which devices pods hold");
        }
        self.advertiser.concede(&self.of_other_plugins);
        self.advertiser.leave().await;
        if role == AgentRole::Restore {
            self.restore().await?;
        }
        Ok(())
    }

    async fn update_role(&mut self) -> AgentRole {
        let allocatable = self.node.allocatable().await;
        if let Some(error) = self.allocatable_error.if_new(&allocatable) {
            tracing::warn!(error, "cannot look for other device plugins");
        }
        if let Ok(allocatable) = allocatable {
            self.of_other_plugins = allocatable.of_other_plugins;
        }
        let role = AgentRole::of(
            self.node.label(MIG_LABEL).as_deref(),
            &self.of_other_plugins,
        );
        if self.role.as_ref() != Some(&role) {
            tracing::debug!(?role, "taking a role");
            self.cards.start_role(&role);
            self.role = Some(role.clone());
        }
        role
    }

    fn update_health(&mut self) {
        let now = Instant::now();
        for fault in self.cards.port.take_faults() {
            if let Some(card) = self.cards.get(fault.card) {
                self.health.note(card, fault, now);
            }
        }
        let cards: Vec<_> = self
            .cards
            .all()
            .map(|card| (card.index, card.uuid.clone()))
            .collect();
        for (index, uuid) in cards {
            if let Some(condition) = self.cards.check(index, self.health.concerns(&uuid))
                && self
                    .health
                    .update(&uuid, condition, now, self.recover_after)
            {
                self.cards.note_recovery(index);
            }
        }
    }

    fn wanted_cards(&self) -> Vec<WantedCard> {
        match self.node.gpu_node() {
            Some(gpu_node) => gpu_node.spec.cards.clone(),
            None => Vec::new(),
        }
    }

    /// One that has been drained stays so until it is destroyed.
    fn unwanted_for_drain(&self) -> BTreeSet<DeviceId> {
        let wanted_cards = self.wanted_cards();
        let listed = self.advertiser.table().listed();
        let withheld: BTreeSet<_> = withheld(&listed).collect();
        let is_draining = |id: &DeviceId| {
            let wanted = wanted_cards.iter().find(|card| card.uuid == id.card_uuid);
            let (Some(wanted), Some(slice)) = (wanted, &id.slice) else {
                return false;
            };
            wanted.draining.contains(slice)
                || withheld.contains(id) && !wanted.slices.contains(slice)
        };
        let ids = self.cards.devices().map(|(id, _)| id);
        let draining = ids.filter(is_draining).collect();
        self.advertiser.unwanted_for_drain(draining)
    }

    fn faulty(&self) -> BTreeSet<DeviceId> {
        let ids = self.cards.devices().map(|(id, _)| id);
        ids.filter(|id| self.health.of_device(id).is_some())
            .collect()
    }

    fn goals(&self, policy: MigPolicy) -> ModeGoals {
        let label = self.node.label(WHOLE_CARDS_LABEL);
        ModeGoals::new(self.cards.all(), policy, label.as_deref())
    }

    fn busy(&self) -> BTreeSet<DeviceId> {
        let mut busy = self.advertiser.table().read_holds(Holds::held);
        busy.extend(self.cards.port.occupied());
        busy.extend(self.cards.stuck());
        for (id, device) in self.cards.devices() {
            // An unhealthy slice stays, or its memory would pass to another.
            if device.state == DeviceState::Divided || self.health.of_device(&id).is_some() {
                busy.insert(id);
            }
        }
        busy
    }

    fn problems(&self, goals: &ModeGoals) -> BTreeMap<u32, Problem> {
        let mut problems = self.cards.problems();
        for card in self.cards.all() {
            if goals.of(card) == ModeGoal::OnDemand && card.model.profiles.is_empty() {
                let text = "the driver lists no profiles while MIG is off, so MIG cannot be turned on when a pod needs it";
                problems
                    .entry(card.index)
                    .or_insert(Problem::new(CardProblem::NoProfiles, text));
            }
        }
        problems
    }

    fn publish(&self, role: &AgentRole) {
        let policy = match role {
            AgentRole::Serve(policy) => *policy,
            AgentRole::Restore | AgentRole::Measure(_) => MigPolicy::Keep,
        };
        let goals = self.goals(policy);
        self.snapshots.send_replace(Some(NodeSnapshot {
            role: role.clone(),
            cards: self.cards.all().cloned().collect(),
            originals: self.originals.clone(),
            busy: self.busy(),
            health: self.health.clone(),
            problems: self.problems(&goals),
            goals,
            allocations: self
                .advertiser
                .table()
                .read_holds(|holds| holds.allocations().to_vec()),
        }));
    }

    /// By card index. A card is changed only once the API server holds its original layout.
    fn changes(
        &self,
        change_of: impl Fn(&NvmlCard) -> Option<LayoutChange>,
    ) -> BTreeMap<u32, LayoutChange> {
        let Some(gpu_node) = self.node.gpu_node() else {
            return BTreeMap::new();
        };
        let stored = OriginalLayouts::as_reported(gpu_node.reported_cards());
        let may_change = |card: &&NvmlCard| {
            !self.cards.is_backing_off(card)
                && self.health.of_card(&card.uuid).is_none()
                && stored.of(card).is_some()
        };
        self.cards
            .all()
            .filter(may_change)
            .filter_map(|card| Some((card.index, change_of(card)?)))
            .collect()
    }

    /// The devices of all cards are withdrawn together, so that the waits are shared.
    async fn partition(
        &mut self,
        offered: Offered,
        policy: MigPolicy,
        unwanted: &BTreeSet<DeviceId>,
    ) -> Result<()> {
        let wanted_cards = self.wanted_cards();
        let goals = self.goals(policy);
        let mut busy = self.busy();
        // A kubelet that has just restarted lists no pod's devices, so they all look free.
        let ids = self.cards.devices().map(|(id, _)| id);
        busy.extend(ids.filter(|id| self.advertiser.table().awaits_readmission(id)));
        if self.node.may_scheduler_lag() {
            busy.extend(on_offer(&self.advertiser.table().listed()).cloned());
        }
        let mut changes = self.changes(|card| {
            let wanted = wanted_cards.iter().find(|wanted| wanted.uuid == card.uuid);
            changes::to_wanted(card, wanted, goals.of(card), &busy)
        });
        if changes.is_empty() {
            return Ok(());
        }
        let doomed: BTreeSet<_> = changes
            .values()
            .flat_map(|change| change.doomed.clone())
            .collect();
        if !doomed.is_empty()
            && let Err(reason) = self.advertiser.withdraw(offered, &doomed).await
        {
            tracing::info!(reason = format!("{reason:#}"), "backed out of a withdrawal");
            changes.retain(|_, change| change.doomed.is_empty());
        }
        for (index, change) in &changes {
            self.cards.change(*index, change);
            self.advertiser
                .table()
                .set_existing(self.cards.usable_devices());
        }
        self.publish(&AgentRole::Serve(policy));
        self.trigger.notify();
        self.advertiser.offer(unwanted).await?;
        Ok(())
    }

    /// Nothing is on offer by now, but pods were let in while the agent left.
    async fn restore(&mut self) -> Result<()> {
        if self
            .cards
            .all()
            .all(|card| self.originals.of(card).is_none())
        {
            return Ok(());
        }
        let pods = self.node.list_pods().await?;
        self.advertiser.update_holds(&pods).await?;
        // A kubelet that has just restarted lists no pod's devices.
        let in_doubt = self
            .advertiser
            .table()
            .read_holds(|holds| holds.in_doubt(&requested(&pods)));
        let mut busy = self.busy();
        for (id, _) in self.cards.devices() {
            if in_doubt.contains(&id.resource()) {
                busy.insert(id);
            }
        }
        let changes =
            self.changes(|card| changes::to_original(card, self.originals.of(card)?, &busy));
        for (index, change) in &changes {
            self.cards.change(*index, change);
            self.trigger.notify();
        }
        Ok(())
    }
}
