//! How devices are named to the kubelet.

use std::collections::BTreeMap;
use std::fmt;

use crate::api::gpu_node::resource_of;
use crate::device::{Resource, Slice};
use crate::nvml::{NvmlCard, NvmlDevice};

/// Names the card, the profile and the placement, so that it means the same after a reboot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceId {
    pub card_uuid: String,
    pub slice: Option<Slice>,
}

const WHOLE: &str = "whole";

impl DeviceId {
    pub fn of(card: &NvmlCard, device: &NvmlDevice) -> Self {
        Self {
            card_uuid: card.uuid.clone(),
            slice: device.slice.clone(),
        }
    }

    /// Another plugin's ID gives nothing.
    pub fn parse(text: &str) -> Option<Self> {
        let (card_uuid, rest) = text.split_once('/')?;
        let slice = if rest == WHOLE {
            None
        } else {
            Some(rest.parse().ok()?)
        };
        Some(Self {
            card_uuid: card_uuid.to_owned(),
            slice,
        })
    }

    pub fn resource(&self) -> Resource {
        resource_of(self.slice.as_ref())
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.slice {
            Some(slice) => write!(f, "{}/{slice}", self.card_uuid),
            None => write!(f, "{}/{WHOLE}", self.card_uuid),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ready {
    pub uuid: String,
    pub numa_node: Option<u32>,
    /// Listed as unhealthy, so that the kubelet counts it no longer and its pod keeps it.
    pub is_withheld: bool,
}

/// The devices that a container could use.
pub type DeviceList = BTreeMap<DeviceId, Ready>;

pub fn on_offer(stock: &DeviceList) -> impl Iterator<Item = &DeviceId> {
    stock
        .iter()
        .filter(|(_, ready)| !ready.is_withheld)
        .map(|(id, _)| id)
}

pub fn stock<'a>(cards: impl Iterator<Item = &'a NvmlCard>) -> DeviceList {
    let all = cards.flat_map(|card| card.devices.iter().map(move |device| (card, device)));
    let ready = all.filter_map(|(card, device)| {
        Some((
            DeviceId::of(card, device),
            Ready {
                uuid: device.uuid()?.to_owned(),
                numa_node: card.numa_node,
                is_withheld: false,
            },
        ))
    });
    ready.collect()
}

/// The device behind an ID of ours, or of NVIDIA's plugin: a UUID, with `::N` for a replica.
pub fn resolve(kubelet_id: &str, stock: &DeviceList) -> Option<DeviceId> {
    let uuid = kubelet_id.split("::").next()?;
    DeviceId::parse(kubelet_id).or_else(|| {
        Some(
            stock
                .iter()
                .find(|(_, ready)| ready.uuid == uuid)?
                .0
                .clone(),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_id_fits_the_kubelet_and_reads_back() {
        let text = "GPU-0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f0/2g.48gb.me.all@10";
        assert!(text.len() <= 63);
        assert_eq!(DeviceId::parse(text).unwrap().to_string(), text);
    }

    #[test]
    fn nvidias_ids_are_not_ours_but_resolve() {
        let id = DeviceId::parse("GPU-a/whole").unwrap();
        let stock = DeviceList::from([(
            id.clone(),
            Ready {
                uuid: "GPU-a".into(),
                numa_node: None,
                is_withheld: false,
            },
        )]);
        for theirs in ["GPU-a", "GPU-a::3", "MIG-GPU-a/1/0"] {
            assert_eq!(DeviceId::parse(theirs), None);
        }
        assert_eq!(resolve("GPU-a::3", &stock), Some(id));
    }
}
