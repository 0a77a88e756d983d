//! The node's cards as last read, and the changes that the driver makes to them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;

use super::card_calls::NoAnswer;
use super::card_port::CardPort;
use super::changes::LayoutChange;
use super::modes::switches_without_reset;
use super::role::AgentRole;
use crate::agent::device_id::DeviceId;
use crate::agent::device_plugin::device_list::{self, DeviceList};
use crate::api::card_problem::{CardProblem, Problem};
use crate::device::{MigMode, Profile, catalog};
use crate::nvml::{Condition, DriverError, NvmlCard, NvmlDevice};

/// Reading every slice is slow under load, and only another tool's changes make it necessary.
const REREAD: Duration = Duration::from_secs(30);
/// Of a card that has a fault. Any other is checked when it is read.
const RECHECK: Duration = Duration::from_secs(2);
const BACKOFF: Duration = Duration::from_secs(20);
/// Each try takes the card off offer, and most refusals last until someone resets it.
const MIG_MODE_BACKOFF: Duration = Duration::from_secs(600);

/// What the driver refused. The card is not changed again until the backoff is over.
struct DriverRefusal {
    problem: Problem,
    until: Instant,
    /// The device that would not go. It is reported busy, so that the planner looks elsewhere.
    stuck: Option<DeviceId>,
}

impl DriverRefusal {
    fn new(error: &anyhow::Error, backoff: Duration) -> Self {
        let of_driver = error.downcast_ref().and_then(DriverError::problem);
        Self {
            problem: Problem {
                cause: of_driver.or(error.is::<NoAnswer>().then_some(CardProblem::Hung)),
                text: format!("{error:#}"),
            },
            until: Instant::now() + backoff,
            stuck: None,
        }
    }

    /// The step that failed says more than the driver's code, unless that blames the caller or the card.
    fn in_step(mut self, step: CardProblem) -> Self {
        let cause = &mut self.problem.cause;
        if !matches!(
            cause,
            Some(CardProblem::NoPermission | CardProblem::Lost | CardProblem::Hung)
        ) {
            *cause = Some(step);
        }
        self
    }
}

pub struct NodeCards<C> {
    pub port: C,
    is_serving: bool,
    by_index: BTreeMap<u32, NvmlCard>,
    /// Absent if they must be read again.
    read_at: Option<Instant>,
    refusals: BTreeMap<u32, DriverRefusal>,
    /// Absent for a card that has been read since.
    checked_at: BTreeMap<u32, Instant>,
}

impl<C: CardPort> NodeCards<C> {
    pub fn new(port: C) -> Self {
        Self {
            port,
            is_serving: false,
            by_index: BTreeMap::new(),
            read_at: None,
            refusals: BTreeMap::new(),
            checked_at: BTreeMap::new(),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &NvmlCard> {
        self.by_index.values()
    }

    pub fn get(&self, index: u32) -> Option<&NvmlCard> {
        self.by_index.get(&index)
    }

    pub fn devices(&self) -> impl Iterator<Item = (DeviceId, &NvmlDevice)> {
        self.all().flat_map(|card| {
            card.devices
                .iter()
                .map(move |device| (DeviceId::of(card, device), device))
        })
    }

    pub fn usable_devices(&self) -> DeviceList {
        let mut list = device_list::of_cards(self.all());
        list.retain(|id, _| self.port.is_prepared(id));
        list
    }

    /// What was last refused, by card index.
    pub fn problems(&self) -> BTreeMap<u32, Problem> {
        self.refusals
            .iter()
            .map(|(card, refusal)| (*card, refusal.problem.clone()))
            .collect()
    }

    pub fn stuck(&self) -> BTreeSet<DeviceId> {
        self.refusals
            .values()
            .filter_map(|refusal| refusal.stuck.clone())
            .collect()
    }

    pub fn is_backing_off(&self, card: &NvmlCard) -> bool {
        self.refusals.contains_key(&card.index)
    }

    /// Another tool may have had the cards until a moment ago.
    pub fn start_role(&mut self, role: &AgentRole) {
        self.is_serving = matches!(role, AgentRole::Serve(_));
        self.refusals.clear();
        self.invalidate();
    }

    /// Has the next [`Self::refresh`] read every card.
    fn invalidate(&mut self) {
        self.read_at = None;
    }

    /// Absent unless a check is due and the card answers.
    pub fn check(&mut self, index: u32, has_fault: bool) -> Option<Condition> {
        let checked_at = self.checked_at.get(&index);
        if checked_at.is_some_and(|at| !has_fault || at.elapsed() < RECHECK) {
            return None;
        }
        self.checked_at.insert(index, Instant::now());
        let condition = self.port.condition(index);
        condition
            .inspect_err(|error| {
                tracing::debug!(card = index, error = format!("{error:#}"), "not checked")
            })
            .ok()
    }

    /// What mended the card may have been a reset, which destroys every slice.
    pub fn note_recovery(&mut self, index: u32) {
        self.refusals.remove(&index);
        self.read(index);
    }

    pub fn refresh(&mut self) {
        let refused = self.refusals.len();
        self.refusals
            .retain(|_, refusal| refusal.until > Instant::now());
        let has_backoff_ended = self.refusals.len() < refused;
        if has_backoff_ended || self.read_at.is_none_or(|at| at.elapsed() > REREAD) {
            match self.port.card_count() {
                Ok(count) => (0..count).for_each(|index| self.read(index)),
                Err(error) => self.back_off(0, DriverRefusal::new(&error, BACKOFF)),
            }
            self.read_at = Some(Instant::now());
        }
    }

    /// Driver 535 lists none while MIG is off, and without them nothing would ask to turn it on.
    fn known_profiles(&self, model_name: &str) -> Vec<Profile> {
        let mut models = self.all().map(|card| &card.model);
        match models.find(|model| model.name == model_name && !model.profiles.is_empty()) {
            Some(model) => model.profiles.clone(),
            None => catalog::profiles_of(model_name),
        }
    }

    /// A card that cannot be read keeps its last known devices: unlisting them could fail a pod.
    fn read(&mut self, index: u32) {
        self.checked_at.remove(&index);
        let mut card = match self.port.read(index) {
            Ok(card) => card,
            Err(error) => return self.back_off(index, DriverRefusal::new(&error, BACKOFF)),
        };
        if card.model.profiles.is_empty() && switches_without_reset(&card) {
            card.model.profiles = self.known_profiles(&card.model.name);
        }
        let prepared = self.port.prepare(&card);
        self.by_index.insert(index, card);
        match prepared {
            Ok(()) => {}
            Err(error) if self.is_serving => {
                let refusal = DriverRefusal::new(&error, BACKOFF);
                self.back_off(index, refusal.in_step(CardProblem::NoCdiSpec))
            }
            // Only a device that is offered needs to be.
            Err(error) => {
                tracing::debug!(card = index, error = format!("{error:#}"), "not prepared")
            }
        }
    }

    fn back_off(&mut self, card: u32, refusal: DriverRefusal) {
        tracing::warn!(card, error = refusal.problem.text, "the driver refused");
        self.refusals.insert(card, refusal);
    }

    pub fn change(&mut self, index: u32, change: &LayoutChange) {
        tracing::debug!(card = index, ?change, "changing the layout");
        self.port.release(index, &change.doomed);
        // Whatever happens below, these are offered again only once NVML has shown them again.
        if let Some(card) = self.by_index.get_mut(&index) {
            for id in &change.doomed {
                card.devices.retain(|device| device.slice != id.slice);
            }
        }
        match (self.apply(index, change), change.switch) {
            (Ok(()), Some(switch)) => {
                tracing::info!(card = index, mig = switch == MigMode::Enabled, "switched")
            }
            (Ok(()), None) => tracing::info!(
                card = index,
                destroyed = change.doomed.len(),
                created = change.create.len(),
                "changed"
            ),
            (Err(refusal), _) => self.back_off(index, refusal),
        }
        self.read(index);
    }

    fn apply(&mut self, index: u32, change: &LayoutChange) -> Result<(), DriverRefusal> {
        for id in &change.doomed {
            if let Some(slice) = &id.slice
                && let Err(error) = self.port.destroy(index, slice)
            {
                return Err(DriverRefusal {
                    stuck: Some(id.clone()),
                    ..DriverRefusal::new(&error, BACKOFF)
                });
            }
        }
        if let Some(switch) = change.switch
            && let Err(error) = self.port.switch_mig(index, switch)
        {
            if switch == MigMode::Disabled {
                self.fill_empty_card(index);
            }
            return Err(
                DriverRefusal::new(&error, MIG_MODE_BACKOFF).in_step(CardProblem::MigSwitch)
            );
        }
        for slice in &change.create {
            self.port
                .create(index, slice)
                .map_err(|error| DriverRefusal::new(&error, BACKOFF))?;
        }
        Ok(())
    }

    /// A card that stays in MIG mode with no slice would run nothing for the whole backoff.
    fn fill_empty_card(&mut self, index: u32) {
        let Some(full) = self.get(index).and_then(|card| card.model.full_profile()) else {
            return;
        };
        let slice = full.at(0);
        if let Err(error) = self.port.create(index, &slice) {
            tracing::warn!(
                card = index,
                error = format!("{error:#}"),
                "the card is left without a slice"
            );
        }
    }
}
