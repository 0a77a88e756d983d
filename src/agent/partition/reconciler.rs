//! The loop that brings the cards to GpuNode.spec and keeps their devices on offer. NVML is its truth.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::Result;
use kube::ResourceExt;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::cards::Cards;
use super::changes::{self, LayoutChange};
use super::health::{self, Health};
use super::modes::{self, ModeGoal};
use super::original_layouts::OriginalLayouts;
use super::role::{self, AgentRole};
use crate::agent::device_plugin::advertiser::Advertiser;
use crate::agent::device_plugin::device_table::DeviceTable;
use crate::agent::device_plugin::holds;
use crate::agent::device_plugin::kubelet::Kubelet;
use crate::agent::devices::DeviceId;
use crate::agent::metering::sampler::Sampler;
use crate::agent::status::Snapshot;
use crate::agent::{AgentSettings, NodeCaches, blocking};
use crate::api::names::{MIG_LABEL, MigPolicy, WHOLE_CARDS_LABEL};
use crate::nvml::{DeviceState, Driver, Fault, NvmlCard, NvmlDevice};

const TICK: Duration = Duration::from_secs(2);
/// The kubelet takes a hundred pod-resources calls a second, and other clients need some.
const PAUSE: Duration = Duration::from_millis(100);
/// Within the chart's termination grace period.
const LEAVE_PATIENCE: Duration = Duration::from_secs(40);

pub struct Reconciler {
    cluster: NodeCaches,
    kubelet: Kubelet,
    sampler: Sampler,
    offers: Advertiser,
    publish: watch::Sender<Option<Snapshot>>,
    cards: Cards,
    originals: OriginalLayouts,
    duty: Option<AgentRole>,
    rivals: BTreeSet<String>,
    health: Health,
    faults: mpsc::Receiver<Fault>,
    recover_after: Duration,
}

impl Reconciler {
    pub fn new(
        driver: Driver,
        cluster: NodeCaches,
        kubelet: Kubelet,
        shelf: DeviceTable,
        sampler: Sampler,
        publish: watch::Sender<Option<Snapshot>>,
        settings: &AgentSettings,
    ) -> Result<Self> {
        let reported = cluster.reported_cards();
        Ok(Self {
            faults: health::listen(driver, cluster.trigger.clone())?,
            offers: Advertiser::new(cluster.clone(), kubelet.clone(), shelf),
            cards: Cards::new(driver, sampler.clone(), settings.device_strategy),
            originals: OriginalLayouts::as_reported(&reported),
            health: Health::as_reported(&reported, Instant::now()),
            recover_after: settings.recover_after,
            duty: None,
            rivals: BTreeSet::new(),
            cluster,
            kubelet,
            sampler,
            publish,
        })
    }

    /// A pass is never cut short, so that no change is left half done.
    pub async fn run(mut self, stop: CancellationToken) {
        let mut changes = self.cluster.trigger.subscribe();
        while !stop.is_cancelled() {
            if let Err(error) = self.pass().await {
                tracing::warn!(error = format!("{error:#}"), "trying again");
            }
            tokio::time::sleep(PAUSE).await;
            tokio::select! {
                () = changes.wait(TICK) => {}
                () = stop.cancelled() => {}
            }
        }
        self.offers.leave(LEAVE_PATIENCE).await;
    }

    async fn pass(&mut self) -> Result<()> {
        if let Ok(healthy) = self.kubelet.healthy().await {
            self.rivals = healthy.rivals;
        }
        let duty = role::duty(self.label(MIG_LABEL).as_deref(), &self.rivals);
        if self.duty.replace(duty.clone()).as_ref() != Some(&duty) {
            self.cards.start_afresh(matches!(duty, AgentRole::Serve(_)));
        }
        self.update_health();
        self.cards.refresh()?;
        self.offers.set_stock(self.cards.stock());
        let bound = self.cluster.pods.state();
        let usage_known = self
            .offers
            .update_usage(&holds::requested(bound.iter().map(AsRef::as_ref)))
            .await;
        self.offers.set_occupied(self.sampler.occupied());
        self.originals.update(self.cards.all(), &duty);
        self.publish(&duty);

        if let AgentRole::Serve(policy) = duty {
            self.offers.set_unwanted(self.unwanted());
            self.offers.offer().await?;
            usage_known?;
            self.offers.withhold().await?;
            return self.carve(policy).await;
        }
        self.offers.concede(&self.rivals);
        self.offers.leave(LEAVE_PATIENCE).await;
        if duty == AgentRole::Restore {
            self.restore().await
        } else {
            Ok(())
        }
    }

    fn label(&self, name: &str) -> Option<String> {
        self.cluster.node()?.labels().get(name).cloned()
    }

    fn update_health(&mut self) {
        // On the first pass no card is known yet.
        if self.cards.all().next().is_none() {
            return;
        }
        for fault in self.faults.try_iter() {
            let card = self.cards.all().find(|card| card.index == fault.card);
            card.into_iter()
                .for_each(|card| self.health.note(card, fault, Instant::now()));
        }
        let is_sound = |card| self.cards.is_sound(card);
        if blocking(|| {
            self.health
                .recover(Instant::now(), self.recover_after, is_sound)
        }) {
            // What mended it may have been a reset, which destroys every slice.
            self.cards.doubt();
        }
    }

    /// The devices that should take no new pod. One that has been drained stays so until it is destroyed.
    fn unwanted(&self) -> BTreeSet<DeviceId> {
        let (gpu_node, withheld) = (self.cluster.gpu_node(), self.offers.withheld());
        let is_draining = |id: &DeviceId| {
            let mut cards = gpu_node.iter().flat_map(|gpu_node| &gpu_node.spec.cards);
            let wanted = cards
                .find(|card| card.uuid == id.card_uuid)
                .zip(id.slice.as_ref());
            wanted.is_some_and(|(card, slice)| {
                card.draining.contains(slice)
                    || withheld.contains(id) && !card.slices.contains(slice)
            })
        };
        let ids = self.cards.devices().map(|(id, _)| id);
        ids.filter(|id| is_draining(id) || self.health.of_device(id).is_some())
            .collect()
    }

    fn modes(&self, policy: MigPolicy) -> BTreeMap<u32, ModeGoal> {
        match self
            .label(WHOLE_CARDS_LABEL)
            .map_or(Ok(0), |text| text.parse())
        {
            Ok(whole_cards) => modes::modes(self.cards.all(), policy, whole_cards),
            Err(_) => BTreeMap::new(),
        }
    }

    fn busy(&self) -> BTreeSet<DeviceId> {
        let mut busy = &self.offers.usage.held() | &self.sampler.occupied();
        busy.extend(self.cards.stuck());
        // An unhealthy slice stays, or its memory would pass to another.
        let must_stay = |(id, device): &(DeviceId, &NvmlDevice)| {
            matches!(device.state, DeviceState::Divided) || self.health.of_device(id).is_some()
        };
        busy.extend(self.cards.devices().filter(must_stay).map(|(id, _)| id));
        busy
    }

    fn publish(&self, duty: &AgentRole) {
        self.publish.send_replace(Some(Snapshot {
            duty: duty.clone(),
            cards: self.cards.all().cloned().collect(),
            originals: self.originals.clone(),
            busy: self.busy(),
            health: self.health.clone(),
            modes: if let AgentRole::Serve(policy) = duty {
                self.modes(*policy)
            } else {
                BTreeMap::new()
            },
            allocations: self.offers.usage.allocations.clone(),
            problems: self.cards.problems(),
        }));
    }

    /// By card index. A card is changed only once the API server holds how it was found.
    fn changes(
        &self,
        change: impl Fn(&NvmlCard) -> Option<LayoutChange>,
    ) -> Vec<(u32, LayoutChange)> {
        let stored = OriginalLayouts::as_reported(&self.cluster.reported_cards());
        let willing = self.cards.all().filter(|card| {
            self.cards.is_willing(card)
                && self.health.of_card(&card.uuid).is_none()
                && stored.of(card).is_some()
        });
        willing
            .filter_map(|card| Some((card.index, change(card)?)))
            .collect()
    }

    /// The devices of all cards are withdrawn together, so that the waits are shared.
    async fn carve(&mut self, policy: MigPolicy) -> Result<()> {
        let spec = self
            .cluster
            .gpu_node()
            .map(|gpu_node| gpu_node.spec.clone())
            .unwrap_or_default();
        let (busy, modes) = (self.busy(), self.modes(policy));
        let changes = self.changes(|card| {
            let wanted = spec.cards.iter().find(|wanted| wanted.uuid == card.uuid);
            changes::change(
                card,
                wanted,
                modes.get(&card.index).copied().unwrap_or(ModeGoal::AsFound),
                &busy,
            )
        });
        if changes.is_empty() {
            return Ok(());
        }
        let doomed: BTreeSet<_> = changes
            .iter()
            .flat_map(|(_, change)| change.doomed.iter().cloned())
            .collect();
        let withdrawn = if doomed.is_empty() {
            Ok(())
        } else {
            self.offers.withdraw(&doomed).await
        };
        if let Err(reason) = &withdrawn {
            tracing::info!(reason = format!("{reason:#}"), "backed out of a withdrawal");
        }
        for (index, change) in changes
            .iter()
            .filter(|(_, change)| withdrawn.is_ok() || change.doomed.is_empty())
        {
            self.cards.change(*index, change);
            self.offers.set_stock(self.cards.stock());
        }
        self.publish(&AgentRole::Serve(policy));
        self.cluster.trigger.notify();
        self.offers.offer().await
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
        let in_doubt = self.offers.update_usage_afresh().await?;
        let mut busy = self.busy();
        busy.extend(
            self.cards
                .devices()
                .map(|(id, _)| id)
                .filter(|id| in_doubt.contains(&id.resource())),
        );
        let changes = self.changes(|card| changes::back_to(card, self.originals.of(card)?, &busy));
        for (index, change) in &changes {
            self.cards.change(*index, change);
            self.cluster.trigger.notify();
        }
        Ok(())
    }
}
