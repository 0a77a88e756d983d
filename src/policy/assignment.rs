//! What a container is given.

use crate::device::Resource;
use crate::units::Mib;

/// A resource, and the least memory that it must have on the pod's node.
#[derive(Clone, Debug, PartialEq)]
pub struct DeviceRequest {
    pub resource: Resource,
    pub memory: Mib,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Assignment {
    /// What it asked for, and its own device variables.
    Unchanged,
    /// The profile that it named, with that profile's memory where it is known.
    AsNamed(Option<Mib>),
    /// A card with MIG off, or a slice of a card's full size.
    FullCard(DeviceRequest),
    /// A device that holds its need.
    Sized {
        device: DeviceRequest,
        need: Mib,
    },
    /// What its GpuWorkload's spec demands, whatever the need.
    Imposed(DeviceRequest),
    /// A full card that is too small, with unified memory.
    Spill {
        device: DeviceRequest,
        need: Mib,
    },
    NoGpu,
}

impl Assignment {
    /// Absent unless migfit chose a device.
    pub fn device(&self) -> Option<&DeviceRequest> {
        match self {
            Self::FullCard(device)
            | Self::Imposed(device)
            | Self::Sized { device, .. }
            | Self::Spill { device, .. } => Some(device),
            Self::Unchanged | Self::AsNamed(_) | Self::NoGpu => None,
        }
    }

    /// What a container that asked for `asked` ends up asking for.
    pub fn resource<'a>(&'a self, asked: &'a Resource) -> Option<&'a Resource> {
        if *self == Self::NoGpu {
            return None;
        }
        Some(self.device().map_or(asked, |device| &device.resource))
    }
}
