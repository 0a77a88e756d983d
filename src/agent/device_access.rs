//! What must lie on the node for a container runtime to give out a device.

use anyhow::Result;

use super::cdi::SpecFiles;
use super::device_id::DeviceId;
use super::node_files::NodeFiles;
use super::settings::{AgentSettings, DeviceStrategy};
use crate::nvml::NvmlCard;

pub enum DeviceAccess {
    Envvar(NodeFiles),
    Cdi(Box<SpecFiles>),
}

impl DeviceAccess {
    pub fn new(settings: &AgentSettings, node_files: NodeFiles, driver_version: &str) -> Self {
        match settings.device_strategy {
            DeviceStrategy::Envvar => Self::Envvar(node_files),
            DeviceStrategy::Cdi => Self::Cdi(SpecFiles::for_driver(driver_version).into()),
        }
    }

    /// Whether a container can be given the device.
    pub fn has(&self, id: &DeviceId) -> bool {
        match self {
            Self::Envvar(_) => true,
            Self::Cdi(specs) => specs.has(id),
        }
    }

    /// Before a slice is destroyed: its numbers will pass to another.
    pub fn remove(&mut self, id: &DeviceId) {
        match self {
            Self::Envvar(files) => files.remove(id),
            Self::Cdi(specs) => specs.remove(id),
        }
    }

    pub fn update(&mut self, card: &NvmlCard) -> Result<()> {
        match self {
            Self::Envvar(files) => files.update(card),
            Self::Cdi(specs) => specs.update(card)?,
        }
        Ok(())
    }
}
