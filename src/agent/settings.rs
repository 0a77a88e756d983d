//! What the agent's flags set.

use std::path::PathBuf;
use std::time::Duration;

pub struct AgentSettings {
    pub node_name: String,
    pub driver_root: Option<PathBuf>,
    pub device_plugin_dir: PathBuf,
    pub pod_resources_socket: PathBuf,
    pub state_dir: PathBuf,
    pub host_state_dir: PathBuf,
    pub pod_logs_dir: Option<PathBuf>,
    pub peak_interval: Duration,
    pub recover_after: Duration,
    pub steady_after: jiff::SignedDuration,
    pub device_strategy: DeviceStrategy,
}

/// How a container is given its devices.
#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum DeviceStrategy {
    /// NVIDIA_VISIBLE_DEVICES, which NVIDIA's container runtime reads, and the device nodes
    #[default]
    Envvar,
    /// The Container Device Interface, with a spec for each device in /var/run/cdi
    Cdi,
}
