//! The real driver behind [`CardPort`].
//!
//! A driver call can be slow, so each is kept off the threads that answer the kubelet.

use std::collections::BTreeSet;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;
use tokio::task::block_in_place;

use super::card_port::CardPort;
use crate::agent::cdi::SpecFiles;
use crate::agent::device_id::DeviceId;
use crate::agent::last_error::LastError;
use crate::agent::metering::sampler::Sampler;
use crate::agent::settings::{AgentSettings, DeviceStrategy};
use crate::agent::threads::spawn_supervised;
use crate::cluster::supervisor::Supervisor;
use crate::cluster::watch::Trigger;
use crate::device::{MigMode, Slice};
use crate::nvml::{Driver, DriverError, Fault, NvmlCard};

pub struct LiveCards {
    driver: Driver,
    sampler: Sampler,
    /// Absent unless containers get their devices through CDI.
    specs: Option<SpecFiles>,
    faults: mpsc::Receiver<Fault>,
}

impl LiveCards {
    pub fn new(
        supervisor: &mut Supervisor,
        driver: Driver,
        sampler: Sampler,
        settings: &AgentSettings,
        trigger: Trigger,
    ) -> Result<Self> {
        let (sender, faults) = mpsc::channel();
        spawn_supervised(supervisor, "faults", move || {
            pass_on_faults(driver, &sender, &trigger)
        })?;
        let specs = (settings.device_strategy == DeviceStrategy::Cdi).then(SpecFiles::default);
        Ok(Self {
            driver,
            sampler,
            specs,
            faults,
        })
    }
}

/// An error in waiting marks nothing: it is no evidence against any card.
fn pass_on_faults(driver: Driver, sender: &mpsc::Sender<Fault>, trigger: &Trigger) {
    let until_no_one_listens = || -> Result<(), DriverError> {
        let faults = driver.watch_faults()?;
        loop {
            let Some(fault) = faults.next()? else {
                continue;
            };
            tracing::warn!(?fault, "the driver reports a fault");
            if sender.send(fault).is_err() {
                return Ok(());
            }
            trigger.notify();
        }
    };
    let mut last_error = LastError::default();
    loop {
        let ended = until_no_one_listens();
        if ended.is_ok() {
            return;
        }
        if let Some(error) = last_error.if_new(&ended) {
            tracing::warn!(error, "faults go unnoticed meanwhile");
        }
        std::thread::sleep(Duration::from_secs(10));
    }
}

impl CardPort for LiveCards {
    fn card_count(&self) -> Result<u32> {
        Ok(block_in_place(|| self.driver.card_count())?)
    }

    fn read(&mut self, card: u32) -> Result<NvmlCard> {
        block_in_place(|| {
            let card = self.driver.read_card(card)?;
            self.sampler.watch(&card);
            Ok(card)
        })
    }

    fn prepare(&mut self, card: &NvmlCard) -> Result<()> {
        match &mut self.specs {
            Some(specs) => block_in_place(|| specs.update(self.driver, card)),
            None => Ok(()),
        }
    }

    fn is_prepared(&self, id: &DeviceId) -> bool {
        self.specs.as_ref().is_none_or(|specs| specs.has(id))
    }

    fn release(&mut self, ids: &BTreeSet<DeviceId>) {
        // Sampling counts as use of a slice, and its handle dies with it.
        block_in_place(|| self.sampler.pause(ids));
        if let Some(specs) = &mut self.specs {
            for id in ids {
                specs.remove(id);
            }
        }
    }

    fn create(&mut self, card: u32, slice: &Slice) -> Result<()> {
        Ok(block_in_place(|| self.driver.create(card, slice))?)
    }

    fn destroy(&mut self, card: u32, slice: &Slice) -> Result<()> {
        Ok(block_in_place(|| self.driver.destroy(card, slice))?)
    }

    fn switch_mig(&mut self, card: u32, switch: MigMode) -> Result<()> {
        Ok(block_in_place(|| self.driver.switch_mig(card, switch))?)
    }

    fn occupied(&self) -> BTreeSet<DeviceId> {
        self.sampler.occupied()
    }

    fn take_faults(&mut self) -> Vec<Fault> {
        self.faults.try_iter().collect()
    }

    fn is_sound(&self, card: u32) -> bool {
        block_in_place(|| self.driver.is_sound(card))
    }
}
