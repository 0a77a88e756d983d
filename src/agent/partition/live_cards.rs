//! The real driver behind [`CardPort`].
//!
//! A driver call can be slow or hang, so each is kept off the threads that answer the kubelet.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;
use tokio::task::block_in_place;

use super::card_calls::CardCalls;
use super::card_port::CardPort;
use crate::agent::device_access::DeviceAccess;
use crate::agent::device_id::DeviceId;
use crate::agent::last_error::LastError;
use crate::agent::metering::sampler::Sampler;
use crate::agent::threads::SupervisedThreads;
use crate::cluster::supervisor::Supervisor;
use crate::cluster::watch::Trigger;
use crate::device::{MigMode, Slice};
use crate::nvml::{Condition, Driver, DriverError, Fault, FaultCause, NvmlCard};

pub struct LiveCards {
    driver: Driver,
    sampler: Sampler,
    access: DeviceAccess,
    calls: CardCalls,
    /// The reads that were not waited for, by card. A card that is always slow has no others.
    late_reads: BTreeMap<u32, mpsc::Receiver<Result<NvmlCard, DriverError>>>,
    threads: SupervisedThreads,
    /// The cards that have their threads.
    followed: BTreeSet<u32>,
    trigger: Trigger,
    fault_sender: mpsc::Sender<Fault>,
    faults: mpsc::Receiver<Fault>,
}

impl LiveCards {
    pub fn new(
        supervisor: &mut Supervisor,
        driver: Driver,
        sampler: Sampler,
        access: DeviceAccess,
        trigger: Trigger,
    ) -> Result<Self> {
        let (fault_sender, faults) = mpsc::channel();
        Ok(Self {
            driver,
            calls: CardCalls::new(sampler.clone()),
            sampler,
            access,
            late_reads: BTreeMap::new(),
            threads: SupervisedThreads::new(supervisor, "cards"),
            followed: BTreeSet::new(),
            trigger,
            fault_sender,
            faults,
        })
    }

    /// Starts the threads that sample the card and wait for its faults.
    fn follow(&mut self, card: u32) -> Result<()> {
        if self.followed.contains(&card) {
            return Ok(());
        }
        let (sampler, trigger) = (self.sampler.clone(), self.trigger.clone());
        self.threads.spawn(&format!("sampler-{card}"), move || {
            sampler.sample_for_ever(card, &trigger)
        })?;
        self.followed.insert(card);
        let (driver, sender, trigger) =
            (self.driver, self.fault_sender.clone(), self.trigger.clone());
        self.threads.spawn(&format!("faults-{card}"), move || {
            pass_on_faults(driver, card, &sender, &trigger)
        })
    }

    fn call<T: Send + 'static>(
        &mut self,
        card: u32,
        call: impl FnOnce(Driver) -> Result<T, DriverError> + Send + 'static,
    ) -> Result<T> {
        let driver = self.driver;
        let answer = self.calls.start(card, move || call(driver))?;
        let result = self.calls.wait(card, &answer)?;
        self.noting_fault(card, result)
    }

    fn noting_fault<T>(&self, card: u32, result: Result<T, DriverError>) -> Result<T> {
        if let Some(cause) = result.as_ref().err().and_then(DriverError::fault) {
            self.fault_sender.send(Fault::of_card(card, cause))?;
        }
        Ok(result?)
    }
}

/// An error in waiting marks nothing: the card that it calls lost can be any.
fn pass_on_faults(driver: Driver, card: u32, sender: &mpsc::Sender<Fault>, trigger: &Trigger) {
    let until_no_one_listens = || -> Result<(), DriverError> {
        let faults = driver.watch_faults(card)?;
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
            tracing::warn!(card, error, "faults go unnoticed meanwhile");
        }
        std::thread::sleep(Duration::from_secs(10));
    }
}

impl CardPort for LiveCards {
    fn card_count(&self) -> Result<u32> {
        Ok(block_in_place(|| self.driver.card_count())?)
    }

    fn read(&mut self, card: u32) -> Result<NvmlCard> {
        self.follow(card)?;
        if let Some(Ok(late)) = self.late_reads.get(&card).map(mpsc::Receiver::try_recv) {
            self.late_reads.remove(&card);
            return self.noting_fault(card, late);
        }
        let (driver, sampler) = (self.driver, self.sampler.clone());
        let read = move || driver.read_card(card).inspect(|card| sampler.watch(card));
        let answer = self.calls.start(card, read)?;
        let result = self.calls.wait(card, &answer);
        if result.is_err() {
            self.late_reads.insert(card, answer);
        }
        self.noting_fault(card, result?)
    }

    fn prepare(&mut self, card: &NvmlCard) -> Result<()> {
        block_in_place(|| self.access.update(card))
    }

    fn is_prepared(&self, id: &DeviceId) -> bool {
        self.access.has(id)
    }

    fn release(&mut self, card: u32, ids: &BTreeSet<DeviceId>) {
        self.late_reads.remove(&card);
        // Sampling counts as use of a slice, and its handle dies with it.
        let (sampler, paused) = (self.sampler.clone(), ids.clone());
        // If this does not return, the calls that would change the card fail.
        _ = self.call(card, move |_| {
            sampler.pause(card, &paused);
            Ok(())
        });
        for id in ids {
            self.access.remove(id);
        }
    }

    fn create(&mut self, card: u32, slice: &Slice) -> Result<()> {
        let slice = slice.clone();
        self.call(card, move |driver| driver.create(card, &slice))
    }

    fn destroy(&mut self, card: u32, slice: &Slice) -> Result<()> {
        let slice = slice.clone();
        self.call(card, move |driver| driver.destroy(card, &slice))
    }

    fn switch_mig(&mut self, card: u32, switch: MigMode) -> Result<()> {
        // A sound card can ask for a reset in order to switch, so no refusal here marks it.
        Ok(self.call(card, move |driver| Ok(driver.switch_mig(card, switch)))??)
    }

    fn occupied(&self) -> BTreeSet<DeviceId> {
        self.sampler.occupied()
    }

    fn take_faults(&mut self) -> Vec<Fault> {
        let hung = self
            .followed
            .iter()
            .filter(|card| self.calls.is_hung(**card));
        let hung = hung.map(|card| Fault::of_card(*card, FaultCause::Hung));
        self.faults
            .try_iter()
            .chain(self.sampler.faults())
            .chain(hung)
            .collect()
    }

    fn condition(&mut self, card: u32) -> Result<Condition> {
        self.call(card, move |driver| driver.condition(card))
    }
}
