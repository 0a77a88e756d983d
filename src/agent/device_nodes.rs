//! The device nodes that a container needs in order to use a card or a slice.

use std::fs;
use std::io::ErrorKind;

use anyhow::{Context, Result};

use crate::nvml::DeviceNumbers;

const NVIDIA_MAJOR: u32 = 195;
const CONTROL_MINOR: u32 = 255;
const MAJORS_FILE: &str = "/proc/devices";
const CAPABILITIES_FILE: &str = "/proc/driver/nvidia-caps/mig-minors";

pub struct CharDevice {
    /// In the container.
    pub path: String,
    pub major: u32,
    pub minor: u32,
}

/// The kernel's tables of device numbers.
pub struct KernelTables {
    pub majors: String,
    pub capabilities: String,
}

fn node(path: &str, major: u32, minor: u32) -> CharDevice {
    let path = path.to_owned();
    CharDevice { path, major, minor }
}

impl KernelTables {
    pub fn read() -> Result<Self> {
        let majors = fs::read_to_string(MAJORS_FILE)
            .with_context(|| format!("cannot read {MAJORS_FILE}"))?;
        let capabilities = match fs::read_to_string(CAPABILITIES_FILE) {
            // A driver with no MIG has none.
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            other => other.with_context(|| format!("cannot read {CAPABILITIES_FILE}"))?,
        };
        Ok(Self {
            majors,
            capabilities,
        })
    }

    fn major(&self, driver: &str) -> Result<u32> {
        let of_line = |line: &str| {
            line.strip_suffix(driver)?
                .strip_suffix(' ')?
                .trim()
                .parse()
                .ok()
        };
        self.majors
            .lines()
            .find_map(of_line)
            .with_context(|| format!("the kernel has not loaded {driver}"))
    }

    fn capability(&self, owner: &str) -> Result<CharDevice> {
        let of_line = |line: &str| {
            line.strip_prefix(owner)?
                .strip_prefix("/access ")?
                .trim()
                .parse()
                .ok()
        };
        let minor = self.capabilities.lines().find_map(of_line);
        let minor = minor.with_context(|| format!("the driver lists no capability for {owner}"))?;
        let path = format!("/dev/nvidia-caps/nvidia-cap{minor}");
        Ok(node(&path, self.major("nvidia-caps")?, minor))
    }

    pub fn nodes(
        &self,
        DeviceNumbers { minor, instances }: DeviceNumbers,
    ) -> Result<Vec<CharDevice>> {
        let unified_memory = self.major("nvidia-uvm")?;
        let mut nodes = vec![
            node("/dev/nvidiactl", NVIDIA_MAJOR, CONTROL_MINOR),
            node("/dev/nvidia-uvm", unified_memory, 0),
            node("/dev/nvidia-uvm-tools", unified_memory, 1),
            node(&format!("/dev/nvidia{minor}"), NVIDIA_MAJOR, minor),
        ];
        if let Some((instance, compute)) = instances {
            nodes.push(self.capability(&format!("gpu{minor}/gi{instance}"))?);
            nodes.push(self.capability(&format!("gpu{minor}/gi{instance}/ci{compute}"))?);
        }
        Ok(nodes)
    }
}
