//! The devices that a container could use, as ListAndWatch sends them.

use std::collections::BTreeMap;

use crate::agent::device_id::DeviceId;
use crate::nvml::NvmlCard;

pub type DeviceList = BTreeMap<DeviceId, ListedDevice>;

#[derive(Clone, Debug, PartialEq)]
pub struct ListedDevice {
    pub uuid: String,
    pub numa_node: Option<u32>,
    /// Listed as unhealthy, so that the kubelet counts it no longer and its pod keeps it.
    pub is_withheld: bool,
}

pub fn of_cards<'a>(cards: impl Iterator<Item = &'a NvmlCard>) -> DeviceList {
    let mut list = DeviceList::new();
    for card in cards {
        for device in &card.devices {
            let Some(uuid) = device.uuid() else { continue };
            let listed = ListedDevice {
                uuid: uuid.to_owned(),
                numa_node: card.numa_node,
                is_withheld: false,
            };
            list.insert(DeviceId::of(card, device), listed);
        }
    }
    list
}

pub fn on_offer(list: &DeviceList) -> impl Iterator<Item = &DeviceId> {
    list.iter()
        .filter(|(_, device)| !device.is_withheld)
        .map(|(id, _)| id)
}

pub fn withheld(list: &DeviceList) -> impl Iterator<Item = &DeviceId> {
    list.iter()
        .filter(|(_, device)| device.is_withheld)
        .map(|(id, _)| id)
}

/// The device behind an ID of ours, or of NVIDIA's plugin: a UUID, with `::N` for a replica.
pub fn resolve(kubelet_id: &str, list: &DeviceList) -> Option<DeviceId> {
    if let Some(ours) = DeviceId::parse(kubelet_id) {
        return Some(ours);
    }
    let uuid = kubelet_id.split("::").next()?;
    let (id, _) = list.iter().find(|(_, device)| device.uuid == uuid)?;
    Some(id.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nvidias_ids_are_not_ours_but_resolve() {
        let id = DeviceId::parse("GPU-a/whole").unwrap();
        let device = ListedDevice {
            uuid: "GPU-a".into(),
            numa_node: None,
            is_withheld: false,
        };
        for theirs in ["GPU-a", "GPU-a::3", "MIG-GPU-a/1/0"] {
            assert_eq!(DeviceId::parse(theirs), None);
        }
        assert_eq!(
            resolve("GPU-a::3", &[(id.clone(), device)].into()),
            Some(id)
        );
    }
}
