//! Which devices pods hold.
//!
//! The kubelet never says that a device is free, and does not list one that only an init container
//! holds. So a device that was handed out counts as held until the kubelet's list accounts for
//! every request.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::device_list::{DeviceList, resolve};
use super::node_port::DeviceAllocation;
use crate::agent::device_id::{DeviceId, count_by_resource};
use crate::cluster::pods::Counts;
use crate::device::Resource;

/// Time for a pod that was given a device to reach the agent's own list of pods.
const GRACE: Duration = Duration::from_secs(2);

/// A device without an entry is free.
#[derive(Default)]
pub struct Holds {
    by_device: BTreeMap<DeviceId, Hold>,
    /// The kubelet's last list. Absent until it has first answered.
    allocations: Option<Vec<(DeviceId, DeviceAllocation)>>,
}

/// `handed_out` is absent if this agent has not done that.
#[derive(Clone, Copy)]
enum Hold {
    /// A pod may have it, whether or not the kubelet lists it.
    Presumed { handed_out: Option<Instant> },
    /// A pod has it for as long as the kubelet lists it.
    Allocated { handed_out: Option<Instant> },
    /// It has dropped out of a list that is too short for the bound pods. Its pod may have ended, or
    /// the kubelet may have restarted and not yet found its pods.
    Missing,
}

impl Hold {
    fn handed_out(self) -> Option<Instant> {
        match self {
            Self::Presumed { handed_out } | Self::Allocated { handed_out } => handed_out,
            Self::Missing => None,
        }
    }
}

impl Holds {
    pub fn hand_out(&mut self, id: DeviceId, now: Instant) {
        let handed_out = Some(now);
        self.by_device.insert(id, Hold::Presumed { handed_out });
    }

    /// Takes in the kubelet's list, and what the bound pods ask for.
    pub fn update(
        &mut self,
        existing: &DeviceList,
        allocations: Vec<DeviceAllocation>,
        requested: &Counts,
        now: Instant,
    ) {
        let unaccounted = unaccounted_for(&allocations, requested);
        if self.allocations.is_none() {
            // An earlier agent may have handed out any device of such a resource.
            for id in existing
                .keys()
                .filter(|id| unaccounted.contains(&id.resource()))
            {
                let presumed = Hold::Presumed { handed_out: None };
                self.by_device.entry(id.clone()).or_insert(presumed);
            }
        }
        let is_complete = allocations.len() >= requested.values().sum::<u32>() as usize;
        let resolved: Vec<_> = allocations
            .into_iter()
            .filter_map(|allocation| Some((resolve(&allocation.id, existing)?, allocation)))
            .collect();
        let allocated: BTreeSet<_> = resolved.iter().map(|(id, _)| id).collect();
        for id in &allocated {
            let hold = Hold::Allocated { handed_out: None };
            self.by_device.entry((*id).clone()).or_insert(hold);
        }
        self.by_device.retain(|id, hold| {
            let handed_out = hold.handed_out();
            let is_recent = handed_out.is_some_and(|at| now.duration_since(at) < GRACE);
            *hold = match hold {
                Hold::Presumed { .. } if is_recent || unaccounted.contains(&id.resource()) => *hold,
                _ if allocated.contains(id) => Hold::Allocated { handed_out },
                _ if !is_complete => Hold::Missing,
                _ => return false,
            };
            true
        });
        self.allocations = Some(resolved);
    }

    pub fn allocations(&self) -> &[(DeviceId, DeviceAllocation)] {
        self.allocations.as_deref().unwrap_or_default()
    }

    pub fn allocated(&self) -> BTreeSet<DeviceId> {
        self.allocations()
            .iter()
            .map(|(id, _)| id.clone())
            .collect()
    }

    pub fn held(&self) -> BTreeSet<DeviceId> {
        let held = self
            .by_device
            .iter()
            .filter(|(_, hold)| !matches!(hold, Hold::Missing));
        held.map(|(id, _)| id.clone()).collect()
    }

    pub fn is_held_or_missing(&self, id: &DeviceId) -> bool {
        self.by_device.contains_key(id)
    }

    /// Of a device that is still held.
    pub fn handed_out_at(&self, id: &DeviceId) -> Option<Instant> {
        self.by_device.get(id)?.handed_out()
    }

    /// The resources of which a bound pod may hold any device, since not all that it holds are known.
    pub fn in_doubt(&self, requested: &Counts) -> BTreeSet<Resource> {
        short_of(&count_by_resource(&self.allocated()), requested)
    }
}

fn unaccounted_for(allocations: &[DeviceAllocation], requested: &Counts) -> BTreeSet<Resource> {
    let distinct: BTreeSet<_> = allocations
        .iter()
        .map(|allocation| (&allocation.resource, &allocation.id))
        .collect();
    let mut listed = Counts::new();
    for (resource, _) in distinct {
        *listed.entry(resource.clone()).or_default() += 1;
    }
    short_of(&listed, requested)
}

fn short_of(listed: &Counts, requested: &Counts) -> BTreeSet<Resource> {
    let short = requested
        .iter()
        .filter(|(resource, count)| listed.get(resource).unwrap_or(&0) < count);
    short.map(|(resource, _)| resource.clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::device_plugin::device_list::ListedDevice;

    fn id(start: u32) -> DeviceId {
        DeviceId::parse(&format!("GPU-a/1g.10gb@{start}")).unwrap()
    }

    fn listed(start: u32) -> Vec<DeviceAllocation> {
        vec![DeviceAllocation {
            namespace: String::new(),
            pod: String::new(),
            container: String::new(),
            resource: id(0).resource(),
            id: id(start).to_string(),
        }]
    }

    fn existing() -> DeviceList {
        let device = |start| ListedDevice {
            uuid: format!("MIG-{start}"),
            numa_node: None,
            is_withheld: false,
        };
        (0..3).map(|start| (id(start), device(start))).collect()
    }

    fn asking(count: u32) -> Counts {
        Counts::from([(id(0).resource(), count)])
    }

    #[test]
    fn an_init_containers_device_is_held_though_the_kubelet_does_not_list_it() {
        let mut holds = Holds::default();
        let start = Instant::now();
        holds.update(&existing(), listed(0), &asking(1), start);
        assert_eq!(holds.held(), [id(0)].into());
        holds.hand_out(id(2), start);
        holds.update(&existing(), listed(0), &asking(1), start);
        assert_eq!(
            holds.held(),
            [id(0), id(2)].into(),
            "its pod has not been seen yet"
        );
        holds.update(&existing(), listed(0), &asking(2), start + GRACE * 9);
        assert_eq!(holds.held(), [id(0), id(2)].into());
        holds.update(&existing(), listed(0), &asking(1), start + GRACE * 9);
        assert_eq!(holds.held(), [id(0)].into());
    }

    #[test]
    fn a_request_that_the_kubelet_does_not_list_is_in_doubt() {
        let mut holds = Holds::default();
        for (allocations, expected) in [(listed(0), 0), (Vec::new(), 1)] {
            holds.update(&existing(), allocations, &asking(1), Instant::now());
            assert_eq!(holds.in_doubt(&asking(1)).len(), expected);
        }
    }

    #[test]
    fn a_new_agent_trusts_an_idle_device_whose_own_resource_is_accounted_for() {
        let other = Counts::from([(Resource::Slice("3g.40gb".into()), 1)]);
        let mut holds = Holds::default();
        holds.update(&existing(), Vec::new(), &other, Instant::now());
        assert!(!holds.is_held_or_missing(&id(0)));
    }

    #[test]
    fn a_new_agent_that_cannot_account_for_a_request_trusts_no_device() {
        let mut holds = Holds::default();
        holds.update(&existing(), listed(0), &asking(2), Instant::now());
        assert_eq!(holds.held().len(), 3);
    }
}
