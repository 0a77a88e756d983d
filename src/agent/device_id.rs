//! How devices are named to the kubelet.

use std::collections::BTreeMap;
use std::fmt;

use crate::api::gpu_node::resource_of;
use crate::cluster::pods::Counts;
use crate::device::{Resource, Slice};
use crate::nvml::{NvmlCard, NvmlDevice};

/// Names the card, the profile and the placement, so that it means the same after a reboot.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceId {
    pub card_uuid: String,
    pub slice: Option<Slice>,
}

const WHOLE: &str = "whole";

impl DeviceId {
    /// The card's devices that a container could use.
    pub fn of_ready(card: &NvmlCard) -> BTreeMap<Self, &NvmlDevice> {
        let ready = card.devices.iter().filter(|device| device.uuid().is_some());
        ready
            .map(|device| (Self::of(card, device), device))
            .collect()
    }

    /// As stable as the ID, so that a container that starts after a reboot gets the slice that was
    /// made again.
    pub fn file_name(&self) -> String {
        self.to_string().replace(['/', '@'], "_")
    }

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

/// Logs show sets of IDs, as the kubelet spells them.
impl fmt::Debug for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub fn count_by_resource<'a>(ids: impl IntoIterator<Item = &'a DeviceId>) -> Counts {
    let mut counts = Counts::new();
    for id in ids {
        *counts.entry(id.resource()).or_default() += 1;
    }
    counts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_id_fits_the_kubelet_and_reads_back() {
        let id = DeviceId {
            card_uuid: "GPU-0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f0".into(),
            slice: Some(Slice {
                profile: "2g.48gb.me.all".into(),
                start: 10,
            }),
        };
        let text = id.to_string();
        assert_eq!(
            text,
            "GPU-0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f0/2g.48gb.me.all@10"
        );
        assert!(text.len() <= 63, "the kubelet's limit");
        assert_eq!(DeviceId::parse(&text), Some(id));
    }
}
