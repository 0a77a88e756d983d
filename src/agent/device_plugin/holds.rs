//! Which devices pods hold.
//!
//! The kubelet never says that a device is free, and does not list one that only an init container holds.
//! So a device that was handed out stays suspect until the kubelet's list accounts for every request.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;

use super::kubelet::Allocation;
use crate::agent::devices::{DeviceId, DeviceList, resolve};
use crate::cluster::pods::{self, Counts};
use crate::device::Resource;

/// Time for a pod that was given a device to reach the agent's own list of pods.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Usage {
    suspect: BTreeMap<DeviceId, Instant>,
    started: bool,
    pub allocations: Vec<(DeviceId, Allocation)>,
}

/// What the pods bound to this node ask for.
pub fn requested<'a>(pods: impl IntoIterator<Item = &'a Pod>) -> Counts {
    let mut total = Counts::new();
    for (resource, count) in pods
        .into_iter()
        .filter(|pod| !pods::is_finished(pod))
        .flat_map(pods::pod_gpus)
    {
        *total.entry(resource).or_default() += count;
    }
    total
}

pub fn count<'a>(ids: impl IntoIterator<Item = &'a DeviceId>) -> Counts {
    let mut counts = Counts::new();
    for id in ids {
        *counts.entry(id.resource()).or_default() += 1;
    }
    counts
}

impl Usage {
    pub fn update(
        &mut self,
        stock: &DeviceList,
        allocations: Vec<Allocation>,
        requested: &Counts,
        handed_out: BTreeMap<DeviceId, Instant>,
        now: Instant,
    ) {
        if !std::mem::replace(&mut self.started, true) {
            // An earlier agent may have handed out any of them.
            self.suspect.extend(
                stock
                    .keys()
                    .map(|id| (id.clone(), now.checked_sub(GRACE).unwrap_or(now))),
            );
        }
        self.suspect.extend(handed_out);
        let accounted_for = |id: &DeviceId| {
            let resource = id.resource();
            let listed: BTreeSet<_> = allocations
                .iter()
                .filter(|a| a.resource == resource)
                .map(|a| &a.id)
                .collect();
            listed.len() >= requested.get(&resource).map_or(0, |count| *count as usize)
        };
        self.suspect.retain(|id, since| {
            now.saturating_duration_since(*since) < GRACE || !accounted_for(id)
        });
        let resolved = allocations
            .into_iter()
            .filter_map(|allocation| Some((resolve(&allocation.id, stock)?, allocation)));
        self.allocations = resolved.collect();
    }

    pub fn unaccounted_for(&self, mut requested: Counts) -> BTreeSet<Resource> {
        let listed = count(
            self.allocations
                .iter()
                .map(|(id, _)| id)
                .collect::<BTreeSet<_>>(),
        );
        requested.retain(|resource, count| listed.get(resource) < Some(count));
        requested.into_keys().collect()
    }

    pub fn held(&self) -> BTreeSet<DeviceId> {
        self.suspect
            .keys()
            .chain(self.allocations.iter().map(|(id, _)| id))
            .cloned()
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::devices::Ready;

    fn id(start: u32) -> DeviceId {
        DeviceId::parse(&format!("GPU-a/1g.10gb@{start}")).unwrap()
    }

    fn listed(start: u32) -> Vec<Allocation> {
        let name = String::new;
        vec![Allocation {
            namespace: name(),
            pod: name(),
            container: name(),
            resource: id(0).resource(),
            id: id(start).to_string(),
        }]
    }

    fn stock() -> DeviceList {
        (0..3)
            .map(|start| {
                (
                    id(start),
                    Ready {
                        uuid: format!("MIG-{start}"),
                        numa_node: None,
                        is_withheld: false,
                    },
                )
            })
            .collect()
    }

    fn asking(count: u32) -> Counts {
        Counts::from([(id(0).resource(), count)])
    }

    #[test]
    fn an_init_containers_device_is_held_though_the_kubelet_does_not_list_it() {
        let (mut usage, start) = (Usage::default(), Instant::now());
        usage.update(&stock(), listed(0), &asking(1), BTreeMap::new(), start);
        assert_eq!(usage.held(), [id(0)].into());
        usage.update(
            &stock(),
            listed(0),
            &asking(1),
            [(id(2), start)].into(),
            start,
        );
        assert_eq!(
            usage.held(),
            [id(0), id(2)].into(),
            "its pod has not been seen yet"
        );
        usage.update(
            &stock(),
            listed(0),
            &asking(2),
            BTreeMap::new(),
            start + GRACE * 9,
        );
        assert_eq!(usage.held(), [id(0), id(2)].into());
        usage.update(
            &stock(),
            listed(0),
            &asking(1),
            BTreeMap::new(),
            start + GRACE * 9,
        );
        assert_eq!(usage.held(), [id(0)].into());
    }

    #[test]
    fn a_request_that_the_kubelet_does_not_list_is_unaccounted_for() {
        let mut usage = Usage::default();
        for (allocations, expected) in [(listed(0), 0), (Vec::new(), 1)] {
            usage.update(
                &stock(),
                allocations,
                &asking(1),
                BTreeMap::new(),
                Instant::now(),
            );
            assert_eq!(usage.unaccounted_for(asking(1)).len(), expected);
        }
    }

    #[test]
    fn a_new_agent_that_cannot_account_for_a_request_trusts_no_device() {
        let mut usage = Usage::default();
        usage.update(
            &stock(),
            listed(0),
            &asking(2),
            BTreeMap::new(),
            Instant::now(),
        );
        assert_eq!(usage.held().len(), 3);
    }
}
