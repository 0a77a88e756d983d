use std::path::PathBuf;

use anyhow::Result;

use crate::agent;
use crate::agent::settings::{AgentSettings, DeviceStrategy};

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, env = "NODE_NAME")]
    node_name: String,
    /// Holds the driver's library, in lib64 or the like [default: where the system's loader looks]
    #[arg(long, value_name = "DIR", env = "MIGFIT_DRIVER_ROOT")]
    driver_root: Option<PathBuf>,
    /// Holds the kubelet's registration socket
    #[arg(
        long,
        value_name = "DIR",
        default_value = "/var/lib/kubelet/device-plugins"
    )]
    device_plugin_dir: PathBuf,
    #[arg(
        long,
        value_name = "FILE",
        default_value = "/var/lib/kubelet/pod-resources/kubelet.sock"
    )]
    pod_resources_socket: PathBuf,
    /// Where runs wait until the controller has recorded them
    #[arg(long, value_name = "DIR", default_value = "/var/lib/migfit")]
    state_dir: PathBuf,
    /// The state folder as the kubelet sees it, which mounts the probe from there [default: the same path]
    #[arg(long, value_name = "DIR")]
    host_state_dir: Option<PathBuf>,
    /// The kubelet's folder of pod logs, which are searched for a GPU's out-of-memory error [default: no log is read]
    #[arg(long, value_name = "DIR")]
    pod_logs_dir: Option<PathBuf>,
    /// The least time between reports of running containers' peaks
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = super::positive_duration)]
    peak_interval: jiff::SignedDuration,
    /// How long a server's peak must stand before it counts as measured
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = super::positive_duration)]
    steady_after: jiff::SignedDuration,
    /// How long a device must be free of faults before it is offered again
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = super::positive_duration)]
    recover_after: jiff::SignedDuration,
    /// How a container is given its devices
    #[arg(long, value_name = "STRATEGY", value_enum, default_value_t)]
    device_strategy: DeviceStrategy,
    #[command(flatten)]
    logs: super::daemon::Logs,
}

pub fn run(args: Args) -> Result<()> {
    let settings = AgentSettings {
        node_name: args.node_name,
        driver_root: args.driver_root,
        device_plugin_dir: args.device_plugin_dir,
        pod_resources_socket: args.pod_resources_socket,
        host_state_dir: args
            .host_state_dir
            .unwrap_or_else(|| args.state_dir.clone()),
        state_dir: args.state_dir,
        pod_logs_dir: args.pod_logs_dir,
        peak_interval: args.peak_interval.unsigned_abs(),
        recover_after: args.recover_after.unsigned_abs(),
        steady_after: args.steady_after,
        device_strategy: args.device_strategy,
    };
    super::daemon::run(&args.logs, async |client, supervisor| {
        agent::run(client, settings, supervisor).await
    })
}
