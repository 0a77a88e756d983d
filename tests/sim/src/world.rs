//! One machine's cards, slices and processes, and the rules by which a driver refuses changes.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde::{Deserialize, Serialize};

use crate::models::{MODELS, Model, Profile};

pub const MIB: u64 = 1 << 20;
const IDLE_SLICE_BYTES: u64 = 6 * MIB;

/// NVML's return codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Uninitialized = 1,
    InvalidArgument = 2,
    NotSupported = 3,
    NoPermission = 4,
    NotFound = 6,
    InsufficientSize = 7,
    DriverNotLoaded = 9,
    Timeout = 10,
    GpuIsLost = 15,
    InUse = 19,
    InsufficientResources = 23,
    VersionMismatch = 25,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct World {
    /// Such as 535.54.03.
    pub driver: String,
    pub cards: Vec<Card>,
    pub next_token: u32,
    /// By the name of the NVML function.
    pub faults: BTreeMap<String, Fault>,
    /// While set, stand-in jobs do not finish.
    pub hold: bool,
    /// The pods whose jobs finish all the same.
    pub released: Vec<String>,
    /// Every event so far.
    pub events: Vec<Event>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub card: usize,
    pub instance: Option<u32>,
    /// Without one, it is a double-bit ECC error.
    pub xid: Option<u64>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub delay_ms: u64,
    pub code: Option<u32>,
    /// Calls left to spoil; none means all.
    pub times: Option<u32>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Card {
    pub key: String,
    pub uuid: String,
    pub mig: bool,
    /// A bad row of memory waits for a reset to be replaced.
    pub remap_pending: bool,
    /// It has fallen off the bus, until a reset.
    pub lost: bool,
    /// Calls on the card block while their function's name starts with this.
    pub hangs_in: Option<String>,
    /// The most that its processes have held, if the card is a NUMA node.
    pub kept_bytes: u64,
    pub instances: Vec<Instance>,
    pub processes: Vec<Process>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Instance {
    pub id: u32,
    pub profile: String,
    pub start: u32,
    pub compute: Option<Compute>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Compute {
    pub profile_id: u32,
    pub sm_count: u32,
    pub index: u32,
    pub uuid: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub token: u32,
    pub instance: Option<u32>,
    pub bytes: u64,
    /// In the PID namespace of whoever loaded the world; 0 where it cannot be seen from there.
    #[serde(skip)]
    pub pid: u32,
}

/// A whole card, or one of its slices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Device {
    pub card: usize,
    pub instance: Option<u32>,
}

fn uuid(prefix: &str, seed: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    seed.hash(&mut hasher);
    let high = hasher.finish();
    high.hash(&mut hasher);
    let hex = format!("{high:016x}{:016x}", hasher.finish());
    let parts = [0..8, 8..12, 12..16, 16..20, 20..32].map(|range| &hex[range]);
    format!("{prefix}-{}", parts.join("-"))
}

fn lowest_free(from: u32, taken: impl Fn(u32) -> bool) -> u32 {
    (from..u32::MAX).find(|n| !taken(*n)).unwrap_or(from)
}

impl World {
    pub fn has_driver_before(&self, version: [u32; 2]) -> bool {
        let numbers = self.driver.split('.').map(|part| part.parse().unwrap_or(0));
        numbers.take(2).lt(version)
    }

    pub fn device_by_uuid(&self, wanted: &str) -> Option<Device> {
        self.cards.iter().enumerate().find_map(|(index, card)| {
            let named = |i: &&Instance| i.compute.as_ref().is_some_and(|c| c.uuid == wanted);
            let instance = card.instances.iter().find(named).map(|i| i.id);
            (card.uuid == wanted || instance.is_some()).then_some(Device {
                card: index,
                instance,
            })
        })
    }
}

impl Card {
    pub fn new(key: &str, seed: impl Hash) -> Option<Self> {
        MODELS.iter().any(|model| model.key == key).then(|| Self {
            key: key.to_owned(),
            uuid: uuid("GPU", seed),
            mig: false,
            remap_pending: false,
            lost: false,
            hangs_in: None,
            kept_bytes: 0,
            instances: Vec::new(),
            processes: Vec::new(),
        })
    }

    pub fn reset(&mut self) {
        self.instances.clear();
        (self.remap_pending, self.lost, self.kept_bytes) = (false, false, 0);
    }

    pub(crate) fn model(&self) -> &'static Model {
        let model = MODELS.iter().find(|model| model.key == self.key);
        model.expect("a card is made only from a known key")
    }

    /// Ampere lists no profiles while MIG is off; later cards do.
    pub(crate) fn profiles(&self) -> Result<&'static [Profile], Refusal> {
        let model = self.model();
        if model.profiles.is_empty() || (!self.mig && model.architecture == "ampere") {
            return Err(Refusal::NotSupported);
        }
        Ok(&model.profiles)
    }

    pub(crate) fn profile(&self, id: u32) -> Result<&'static Profile, Refusal> {
        let profile = self.profiles()?.iter().find(|profile| profile.id == id);
        profile.ok_or(Refusal::InvalidArgument)
    }

    pub fn profile_id(&self, name: &str) -> Result<u32, Refusal> {
        let profile = self.profiles()?.iter().find(|profile| profile.name == name);
        profile.map(|p| p.id).ok_or(Refusal::InvalidArgument)
    }

    pub(crate) fn profile_of(&self, instance: &Instance) -> &'static Profile {
        let mut profiles = self.model().profiles.iter();
        let profile = profiles.find(|profile| profile.name == instance.profile);
        profile.expect("an instance is made only from a known profile")
    }

    pub fn instance(&self, id: u32) -> Result<&Instance, Refusal> {
        let instance = self.instances.iter().find(|instance| instance.id == id);
        instance.ok_or(Refusal::InvalidArgument)
    }

    pub fn compute(&self, id: u32) -> Result<&Compute, Refusal> {
        let compute = self.instance(id)?.compute.as_ref();
        compute.ok_or(Refusal::InvalidArgument)
    }

    fn set_compute(&mut self, id: u32, compute: Option<Compute>) {
        if let Some(instance) = self.instances.iter_mut().find(|i| i.id == id) {
            instance.compute = compute;
        }
    }

    pub fn set_mig(&mut self, enabled: bool) -> Result<(), Refusal> {
        if self.model().profiles.is_empty() {
            return Err(Refusal::NotSupported);
        }
        if enabled != self.mig && !(self.processes.is_empty() && self.instances.is_empty()) {
            return Err(Refusal::InUse);
        }
        self.mig = enabled;
        Ok(())
    }

    pub fn create_instance(&mut self, profile_id: u32, start: u32) -> Result<u32, Refusal> {
        if !self.mig {
            return Err(Refusal::NotSupported);
        }
        let profile = self.profile(profile_id)?;
        if !profile.starts.contains(&start) {
            return Err(Refusal::InvalidArgument);
        }
        let overlaps = self.instances.iter().any(|other| {
            other.start < start + profile.slots
                && start < other.start + self.profile_of(other).slots
        });
        let alike = self.instances.iter().filter(|i| i.profile == profile.name);
        if overlaps || alike.count() >= profile.max_instances as usize {
            return Err(Refusal::InsufficientResources);
        }
        let id = lowest_free(1, |id| self.instance(id).is_ok());
        self.instances.push(Instance {
            id,
            profile: profile.name.clone(),
            start,
            compute: None,
        });
        Ok(id)
    }

    /// Unlike a real driver, this one holds a single compute instance in a GPU instance.
    pub fn create_compute(&mut self, id: u32, profile_id: u32) -> Result<(), Refusal> {
        let instance = self.instance(id)?;
        let profile = (self.model())
            .compute_profile(self.profile_of(instance), profile_id)
            .ok_or(Refusal::NotSupported)?;
        if instance.compute.is_some() {
            return Err(Refusal::InsufficientResources);
        }
        let compute = Compute {
            profile_id,
            sm_count: profile.sm_count,
            index: lowest_free(0, |index| self.instance_at(index).is_some()),
            // As on hardware, a later slice of another profile can get the same UUID.
            uuid: uuid("MIG", (&self.uuid, id)),
        };
        self.set_compute(id, Some(compute));
        Ok(())
    }

    /// The instance whose MIG device has this index.
    pub fn instance_at(&self, index: u32) -> Option<&Instance> {
        let mut instances = self.instances.iter();
        instances.find(|i| i.compute.as_ref().is_some_and(|c| c.index == index))
    }

    pub fn destroy_compute(&mut self, id: u32) -> Result<(), Refusal> {
        self.compute(id)?;
        if self.processes_on(Some(id)).next().is_some() {
            return Err(Refusal::InUse);
        }
        self.set_compute(id, None);
        Ok(())
    }

    pub fn destroy_instance(&mut self, id: u32) -> Result<(), Refusal> {
        if self.instance(id)?.compute.is_some() {
            return Err(Refusal::InUse);
        }
        self.instances.retain(|instance| instance.id != id);
        Ok(())
    }

    pub fn processes_on(&self, instance: Option<u32>) -> impl Iterator<Item = &Process> {
        let processes = self.processes.iter();
        processes.filter(move |process| instance.is_none() || process.instance == instance)
    }

    /// Without what the driver reserves.
    pub fn usable_bytes(&self, instance: Option<u32>) -> Result<u64, Refusal> {
        Ok(MIB
            * match instance {
                Some(id) => self.profile_of(self.instance(id)?).memory_mib,
                None => self.model().memory_mib - self.model().reserved_mib(),
            })
    }

    pub fn used_bytes(&self, instance: Option<u32>) -> u64 {
        let idle = instance.map_or(0, |_| IDLE_SLICE_BYTES);
        idle + self.processes_on(instance).map(|p| p.bytes).sum::<u64>()
    }

    /// A CUDA context grows with the SM count: 190 MiB on an A100's smallest slice, 442 on its largest.
    pub fn context_bytes(&self, instance: Option<u32>) -> u64 {
        let compute = instance.and_then(|id| self.compute(id).ok());
        MIB * (148 + 3 * u64::from(compute.map_or(98, |compute| compute.sm_count)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mig_card(key: &str) -> Card {
        let mut card = Card::new(key, 0).unwrap();
        card.set_mig(true).unwrap();
        card
    }

    fn create(card: &mut Card, profile: &str, start: u32) -> Result<u32, Refusal> {
        card.create_instance(card.profile_id(profile)?, start)
    }

    #[test]
    fn refuses_overlaps_bad_placements_and_one_too_many() {
        let mut card = mig_card("a100-80gb");
        create(&mut card, "3g.40gb", 4).unwrap();
        create(&mut card, "1g.10gb+me", 0).unwrap();
        let no_room = Err(Refusal::InsufficientResources);
        assert_eq!(create(&mut card, "1g.10gb", 6), no_room);
        assert_eq!(create(&mut card, "3g.40gb", 4), no_room);
        assert_eq!(create(&mut card, "1g.10gb+me", 1), no_room);
        assert_eq!(
            create(&mut card, "2g.20gb", 1),
            Err(Refusal::InvalidArgument)
        );
        assert!(create(&mut card, "2g.20gb", 2).is_ok());
    }

    #[test]
    fn refuses_to_destroy_what_is_in_use() {
        let mut card = mig_card("a30");
        let id = create(&mut card, "1g.6gb", 0).unwrap();
        card.create_compute(id, 0).unwrap();
        card.processes.push(Process {
            token: 0,
            instance: Some(id),
            bytes: MIB,
            pid: 1,
        });
        assert_eq!(card.destroy_compute(id), Err(Refusal::InUse));
        card.processes.clear();
        assert_eq!(card.destroy_instance(id), Err(Refusal::InUse));
        assert_eq!(card.set_mig(false), Err(Refusal::InUse));
        assert_eq!(card.destroy_compute(id), Ok(()));
        assert_eq!(card.destroy_instance(id), Ok(()));
    }
}
