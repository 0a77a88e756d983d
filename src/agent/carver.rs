//! The loop that brings the cards to GpuNode.spec and keeps their devices on offer. NVML is its truth.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::Result;
use kube::ResourceExt;
use tokio::sync::watch;

use super::changes::{self, Change};
use super::devices::{self, DeviceId};
use super::health::{self, Health};
use super::kubelet::Kubelet;
use super::modes::{self, Mode};
use super::offers::Offers;
use super::sampler::Sampler;
use super::shelf::Shelf;
use super::status::Snapshot;
use super::{Cluster, blocking, usage};
use crate::api::names::{MIG_LABEL, MigPolicy, WHOLE_CARDS_LABEL};
use crate::api::one_line;
use crate::gpu::{self, Card, Device, DeviceState, Driver, Fault};

const TICK: Duration = Duration::from_secs(2);
/// The kubelet takes a hundred pod-resources calls a second, and other clients need some.
const PAUSE: Duration = Duration::from_millis(100);
/// Reading every slice is slow under load, and only another tool's changes make it necessary.
const REREAD: Duration = Duration::from_secs(30);
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(20);
/// Each try takes the card off offer, and most refusals last until someone resets it.
const RETRY_MIG_MODE: Duration = Duration::from_secs(600);
/// Within the chart's termination grace period.
const LEAVE_PATIENCE: Duration = Duration::from_secs(40);

struct Refusal {
    text: String,
    until: Instant,
    /// Reported busy meanwhile, so that the planner looks elsewhere.
    stuck: Option<DeviceId>,
}

pub struct Carver {
    driver: Driver,
    cluster: Cluster,
    kubelet: Kubelet,
    sampler: Sampler,
    offers: Offers,
    publish: watch::Sender<Option<Snapshot>>,
    cards: BTreeMap<u32, Card>,
    read_at: Option<Instant>,
    /// By card index.
    refusals: BTreeMap<u32, Refusal>,
    rivals: BTreeSet<String>,
    health: Health,
    faults: mpsc::Receiver<Fault>,
    recover_after: Duration,
}

impl Carver {
    pub fn new(
        driver: Driver,
        cluster: Cluster,
        kubelet: Kubelet,
        shelf: Shelf,
        sampler: Sampler,
        publish: watch::Sender<Option<Snapshot>>,
        recover_after: Duration,
    ) -> Result<Self> {
        let faults = health::listen(driver, cluster.bell.clone())?;
        let offers = Offers::new(cluster.clone(), kubelet.clone(), shelf);
        Ok(Self {
            driver,
            cluster,
            kubelet,
            sampler,
            offers,
            publish,
            cards: BTreeMap::new(),
            read_at: None,
            refusals: BTreeMap::new(),
            rivals: BTreeSet::new(),
            health: Health::default(),
            faults,
            recover_after,
        })
    }

    /// A pass is never cut short, so that no change is left half done.
    pub async fn run(mut self, stop: watch::Receiver<bool>) {
        let mut changes = self.cluster.bell.listen();
        let mut stopping = stop.clone();
        while !*stop.borrow() {
            if let Err(error) = self.pass().await {
                tracing::warn!(error = format!("{error:#}"), "trying again");
            }
            tokio::time::sleep(PAUSE).await;
            tokio::select! {
                () = changes.wait(TICK) => {}
                _ = stopping.changed() => {}
            }
        }
        self.offers.leave(LEAVE_PATIENCE).await;
    }

    async fn pass(&mut self) -> Result<()> {
        self.refusals.retain(|_, refusal| refusal.until > Instant::now());
        self.update_health();
        if self.read_at.is_none_or(|at| at.elapsed() > REREAD) {
            for index in 0..blocking(|| self.driver.card_count())? {
                self.read_card(index);
            }
            self.read_at = Some(Instant::now());
        }
        if let Ok(healthy) = self.kubelet.healthy().await {
            self.rivals = healthy.rivals;
        }
        let bound = self.cluster.pods.state();
        let usage_known = self.offers.update_usage(&usage::requested(bound.iter().map(AsRef::as_ref))).await;
        self.offers.set_occupied(self.sampler.occupied());

        let role = self.role();
        self.publish(&role);
        match role {
            Ok(policy) => {
                self.offers.set_unwanted(self.unwanted());
                self.offers.offer().await?;
                usage_known?;
                self.offers.withhold().await?;
                self.change_cards(policy).await
            }
            Err(_) => {
                self.offers.concede(&self.rivals);
                self.offers.leave(LEAVE_PATIENCE).await;
                Ok(())
            }
        }
    }

    fn update_health(&mut self) {
        for fault in self.faults.try_iter() {
            self.cards
                .get(&fault.card)
                .into_iter()
                .for_each(|card| self.health.note(card, fault, Instant::now()));
        }
        let driver = self.driver;
        if blocking(|| self.health.recover(Instant::now(), self.recover_after, |card| driver.is_sound(card)))
        {
            // What mended it may have been a reset, which destroys every slice.
            self.read_at = None;
        }
    }

    fn devices(&self) -> impl Iterator<Item = (DeviceId, &Device)> {
        self.cards
            .values()
            .flat_map(|card| card.devices.iter().map(move |device| (DeviceId::of(card, device), device)))
    }

    /// The devices that should take no new pod. One that has been drained stays so until it is destroyed.
    fn unwanted(&self) -> BTreeSet<DeviceId> {
        let (gpu_node, withheld) = (self.cluster.gpu_node(), self.offers.withheld());
        let is_draining = |id: &DeviceId| {
            let mut cards = gpu_node.iter().flat_map(|gpu_node| &gpu_node.spec.cards);
            let wanted = cards.find(|card| card.uuid == id.card_uuid).zip(id.slice.as_ref());
            wanted.is_some_and(|(card, slice)| {
                card.draining.contains(slice) || withheld.contains(id) && !card.slices.contains(slice)
            })
        };
        self.devices()
            .map(|(id, _)| id)
            .filter(|id| is_draining(id) || self.health.of_device(id).is_some())
            .collect()
    }

    fn modes(&self, policy: MigPolicy) -> BTreeMap<u32, Mode> {
        let label = self.cluster.node().and_then(|node| node.labels().get(WHOLE_CARDS_LABEL).cloned());
        match label.map_or(Ok(0), |text| text.parse()) {
            Ok(whole_cards) => modes::modes(self.cards.values(), policy, whole_cards),
            Err(_) => BTreeMap::new(),
        }
    }

    /// The policy by which to serve, or why the agent only measures.
    fn role(&self) -> Result<MigPolicy, String> {
        if let Some(resource) = self.rivals.first() {
            return Err(format!("another device plugin serves {resource} here"));
        }
        let label = self.cluster.node().and_then(|node| node.labels().get(MIG_LABEL).cloned());
        let label = label.ok_or_else(|| format!("the node has no {MIG_LABEL} label"))?;
        MigPolicy::from_label(&label).ok_or_else(|| {
            format!("the label {MIG_LABEL} is {:?}, not keep, enable or auto", one_line(&label, 63))
        })
    }

    /// A card that cannot be read keeps its last known devices: unlisting them could fail a pod.
    fn read_card(&mut self, index: u32) {
        match blocking(|| self.driver.read_card(index)) {
            Ok(card) => {
                self.sampler.watch(&card);
                self.cards.insert(index, card);
            }
            Err(error) => self.refuse(index, &error, None, RETRY_AFTER_REFUSAL),
        }
        self.offers.set_stock(devices::stock(&self.card_list()));
    }

    fn card_list(&self) -> Vec<Card> {
        self.cards.values().cloned().collect()
    }

    fn refuse(&mut self, card: u32, error: &gpu::Error, stuck: Option<DeviceId>, pause: Duration) {
        tracing::warn!(card, %error, "the driver refused");
        self.refusals.insert(card, Refusal { text: error.to_string(), until: Instant::now() + pause, stuck });
    }

    fn busy(&self) -> BTreeSet<DeviceId> {
        let mut busy = &self.offers.usage.held() | &self.sampler.occupied();
        busy.extend(self.refusals.values().flat_map(|refusal| refusal.stuck.clone()));
        // An unhealthy slice stays, or its memory would pass to another.
        let must_stay = |(id, device): &(DeviceId, &Device)| {
            matches!(device.state, DeviceState::Divided) || self.health.of_device(id).is_some()
        };
        busy.extend(self.devices().filter(must_stay).map(|(id, _)| id));
        busy
    }

    fn publish(&self, role: &Result<MigPolicy, String>) {
        self.publish.send_replace(Some(Snapshot {
            role: role.clone(),
            cards: self.card_list(),
            busy: self.busy(),
            health: self.health.clone(),
            modes: role.as_ref().map(|policy| self.modes(*policy)).unwrap_or_default(),
            allocations: self.offers.usage.allocations.clone(),
            problems: self.refusals.iter().map(|(card, refusal)| (*card, refusal.text.clone())).collect(),
        }));
    }

    /// The devices of all cards are withdrawn together, so that the waits are shared.
    async fn change_cards(&mut self, policy: MigPolicy) -> Result<()> {
        let spec = self.cluster.gpu_node().map(|gpu_node| gpu_node.spec.clone()).unwrap_or_default();
        let (busy, modes) = (self.busy(), self.modes(policy));
        let willing = self.cards.values().filter(|card| {
            !self.refusals.contains_key(&card.index) && self.health.of_card(&card.uuid).is_none()
        });
        let changes: Vec<_> = willing
            .filter_map(|card| {
                let wanted = spec.cards.iter().find(|wanted| wanted.uuid == card.uuid);
                let mode = modes.get(&card.index).copied().unwrap_or(Mode::AsFound);
                Some((card.index, changes::change(card, wanted, mode, &busy)?))
            })
            .collect();
        if changes.is_empty() {
            return Ok(());
        }
        let doomed: BTreeSet<_> =
            changes.iter().flat_map(|(_, change)| change.doomed.iter().cloned()).collect();
        let withdrawn = if doomed.is_empty() { Ok(()) } else { self.offers.withdraw(&doomed).await };
        if let Err(reason) = &withdrawn {
            tracing::info!(reason = format!("{reason:#}"), "backed out of a withdrawal");
        }
        for (index, change) in
            changes.iter().filter(|(_, change)| withdrawn.is_ok() || change.doomed.is_empty())
        {
            self.change_card(*index, change);
        }
        self.publish(&Ok(policy));
        self.cluster.bell.ring();
        self.offers.offer().await
    }

    fn change_card(&mut self, index: u32, change: &Change) {
        // Sampling counts as use of a slice, and its handle dies with it.
        blocking(|| self.sampler.pause(&change.doomed));
        // Whatever happens below, these are offered again only once NVML has shown them again.
        if let Some(card) = self.cards.get_mut(&index) {
            let card_uuid = card.uuid.clone();
            card.devices.retain(|device| {
                !change
                    .doomed
                    .contains(&DeviceId { card_uuid: card_uuid.clone(), slice: device.slice.clone() })
            });
        }
        match blocking(|| apply(self.driver, index, change)) {
            Ok(()) if change.set_mig.is_some() => {
                tracing::info!(card = index, mig = change.set_mig, "switched")
            }
            Ok(()) => tracing::info!(
                card = index,
                destroyed = change.doomed.len(),
                created = change.create.len(),
                "changed"
            ),
            Err((error, None)) if change.set_mig.is_some() => {
                self.refuse(index, &error, None, RETRY_MIG_MODE);
                // It must not stay empty meanwhile.
                let full = self
                    .cards
                    .get(&index)
                    .and_then(|card| card.model.full_profile())
                    .map(|profile| profile.at(0));
                if let Some(slice) = full.filter(|_| change.set_mig == Some(false)) {
                    let _ = blocking(|| self.driver.create(index, &slice));
                }
            }
            Err((error, stuck)) => self.refuse(index, &error, stuck, RETRY_AFTER_REFUSAL),
        }
        self.read_card(index);
    }
}

/// An error comes with the device that would not go, if that was the cause.
fn apply(driver: Driver, card: u32, change: &Change) -> Result<(), (gpu::Error, Option<DeviceId>)> {
    for id in &change.doomed {
        if let Some(slice) = &id.slice {
            driver.destroy(card, slice).map_err(|error| (error, Some(id.clone())))?;
        }
    }
    if let Some(enabled) = change.set_mig {
        driver.set_mig(card, enabled).map_err(|error| (error, None))?;
    }
    change.create.iter().try_for_each(|slice| driver.create(card, slice).map_err(|error| (error, None)))
}
