//! The node's cards as last read, and the changes that the driver makes to them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::changes::LayoutChange;
use crate::agent::cdi::Specs;
use crate::agent::devices::{self, DeviceId, DeviceList};
use crate::agent::metering::sampler::Sampler;
use crate::agent::{DeviceStrategy, blocking};
use crate::nvml::{self, Driver, NvmlCard, NvmlDevice};

/// Reading every slice is slow under load, and only another tool's changes make it necessary.
const REREAD: Duration = Duration::from_secs(30);
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(20);
/// Each try takes the card off offer, and most refusals last until someone resets it.
const RETRY_MIG_MODE: Duration = Duration::from_secs(600);

struct Refusal {
    text: String,
    until: Instant,
    /// Reported busy meanwhile, so that the planner looks elsewhere.
    stuck: Option<DeviceId>,
}

pub struct Cards {
    driver: Driver,
    sampler: Sampler,
    specs: Option<Specs>,
    is_serving: bool,
    by_index: BTreeMap<u32, NvmlCard>,
    read_at: Option<Instant>,
    refusals: BTreeMap<u32, Refusal>,
}

impl Cards {
    pub fn new(driver: Driver, sampler: Sampler, strategy: DeviceStrategy) -> Self {
        let specs = (strategy == DeviceStrategy::Cdi).then(Specs::default);
        Self {
            driver,
            sampler,
            specs,
            is_serving: false,
            by_index: BTreeMap::new(),
            read_at: None,
            refusals: BTreeMap::new(),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &NvmlCard> {
        self.by_index.values()
    }

    pub fn devices(&self) -> impl Iterator<Item = (DeviceId, &NvmlDevice)> {
        self.all().flat_map(|card| {
            card.devices
                .iter()
                .map(move |device| (DeviceId::of(card, device), device))
        })
    }

    pub fn stock(&self) -> DeviceList {
        let mut stock = devices::stock(self.all());
        stock.retain(|id, _| self.specs.as_ref().is_none_or(|specs| specs.has(id)));
        stock
    }

    /// What was last refused, by card index.
    pub fn problems(&self) -> BTreeMap<u32, String> {
        self.refusals
            .iter()
            .map(|(card, refusal)| (*card, refusal.text.clone()))
            .collect()
    }

    pub fn stuck(&self) -> BTreeSet<DeviceId> {
        self.refusals
            .values()
            .filter_map(|refusal| refusal.stuck.clone())
            .collect()
    }

    pub fn is_willing(&self, card: &NvmlCard) -> bool {
        !self.refusals.contains_key(&card.index)
    }

    pub fn is_sound(&self, index: u32) -> bool {
        self.driver.is_sound(index)
    }

    /// For a new duty. Another tool may have had the cards until a moment ago.
    pub fn start_afresh(&mut self, is_serving: bool) {
        self.is_serving = is_serving;
        self.refusals.clear();
        self.doubt();
    }

    /// Has the next [`Self::refresh`] read every card.
    pub fn doubt(&mut self) {
        self.read_at = None;
    }

    pub fn refresh(&mut self) -> Result<(), nvml::DriverError> {
        let has_lapsed = self
            .refusals
            .extract_if(.., |_, refusal| refusal.until <= Instant::now())
            .count()
            > 0;
        if has_lapsed || self.read_at.is_none_or(|at| at.elapsed() > REREAD) {
            for index in 0..blocking(|| self.driver.card_count())? {
                self.read(index);
            }
            self.read_at = Some(Instant::now());
        }
        Ok(())
    }

    /// A card that cannot be read keeps its last known devices: unlisting them could fail a pod.
    fn read(&mut self, index: u32) {
        let result = blocking(|| {
            let card = self.driver.read_card(index)?;
            self.sampler.watch(&card);
            let described = self
                .specs
                .as_mut()
                .map_or(Ok(()), |specs| specs.update(self.driver, &card));
            self.by_index.insert(index, card);
            // Only a device that is offered needs a spec.
            if self.is_serving { described } else { Ok(()) }
        });
        if let Err(error) = result {
            self.refuse(index, format!("{error:#}"), None, RETRY_AFTER_REFUSAL);
        }
    }

    fn refuse(&mut self, card: u32, text: String, stuck: Option<DeviceId>, pause: Duration) {
        tracing::warn!(card, error = text, "the driver refused");
        self.refusals.insert(
            card,
            Refusal {
                text,
                until: Instant::now() + pause,
                stuck,
            },
        );
    }

    pub fn change(&mut self, index: u32, change: &LayoutChange) {
        // Sampling counts as use of a slice, and its handle dies with it.
        blocking(|| self.sampler.pause(&change.doomed));
        // Whatever happens below, these are offered again only once NVML has shown them again.
        if let Some(NvmlCard { uuid, devices, .. }) = self.by_index.get_mut(&index) {
            let id = |device: &NvmlDevice| DeviceId {
                card_uuid: uuid.clone(),
                slice: device.slice.clone(),
            };
            devices.retain(|device| !change.doomed.contains(&id(device)));
        }
        if let Some(specs) = &mut self.specs {
            change.doomed.iter().for_each(|id| specs.remove(id));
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
                self.refuse(index, error.to_string(), None, RETRY_MIG_MODE);
                // It must not stay empty meanwhile.
                let full = self
                    .by_index
                    .get(&index)
                    .and_then(|card| card.model.full_profile());
                if let Some(profile) = full.filter(|_| change.set_mig == Some(false)) {
                    let _ = blocking(|| self.driver.create(index, &profile.at(0)));
                }
            }
            Err((error, stuck)) => {
                self.refuse(index, error.to_string(), stuck, RETRY_AFTER_REFUSAL)
            }
        }
        self.read(index);
    }
}

/// An error comes with the device that would not go, if that was the cause.
fn apply(
    driver: Driver,
    card: u32,
    change: &LayoutChange,
) -> Result<(), (nvml::DriverError, Option<DeviceId>)> {
    for id in &change.doomed {
        if let Some(slice) = &id.slice {
            driver
                .destroy(card, slice)
                .map_err(|error| (error, Some(id.clone())))?;
        }
    }
    if let Some(enabled) = change.set_mig {
        driver
            .set_mig(card, enabled)
            .map_err(|error| (error, None))?;
    }
    change
        .create
        .iter()
        .try_for_each(|slice| driver.create(card, slice).map_err(|error| (error, None)))
}
