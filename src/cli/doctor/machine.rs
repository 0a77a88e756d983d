//! Checks of the machine that the command runs on.

use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

use super::finding::Finding;
use super::nodes::remedy_for_refusal;
use super::{Args, trial};
use crate::agent::device_plugin::kubelet::Kubelet;
use crate::cli::table::count;
use crate::nvml::{self, Driver, NvmlCard, NvmlMigMode};

const CAP_SYS_ADMIN: u64 = 1 << 21;
/// The kernel gives its first PID namespace this number.
const HOST_PID_NAMESPACE: &str = "pid:[4026531836]";

pub async fn check(
    Args {
        pod_resources_socket,
        device_plugin_dir,
        carve,
        ..
    }: &Args,
) -> Result<Vec<Finding>> {
    let loaded =
        Driver::load().and_then(|driver| Ok((driver, driver.version()?, driver.card_count()?)));
    let (driver, version, card_count) = match loaded {
        Ok(loaded) => loaded,
        Err(error) => {
            let remedy = "Install NVIDIA's driver. In a container use NVIDIA's runtime, and with the GPU Operator's driver put its library folder under /run/nvidia/driver in LD_LIBRARY_PATH.";
            return Ok(vec![Finding::problem("driver", error.to_string(), remedy)]);
        }
    };
    let mut findings = vec![Finding::ok(
        "driver",
        format!(
            "version {version}, with {}",
            count(card_count as usize, "card")
        ),
    )];
    findings.push(privileges());
    let cards: Vec<_> = (0..card_count)
        .map(|index| driver.read_card(index))
        .collect();
    findings.extend(cards.iter().map(mig_mode));
    let (plugins, may_partition) = plugins(pod_resources_socket).await;
    findings.push(plugins);
    if *carve && (!may_partition || agent_listens(device_plugin_dir)) {
        let message =
            "not tried: migfit's agent may serve this node, and could offer the slice to a pod";
        findings.push(Finding::problem(
            "carve",
            message,
            "Use a node without the label, or watch the agent carve for a pod.",
        ));
    } else if *carve {
        // While these are held, an interruption cannot leave the slice behind.
        let _held = (
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
        );
        findings.push(trial::create_and_destroy(driver, cards.iter().flatten()));
    }
    Ok(findings)
}

fn privileges() -> Finding {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let effective = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    let sees_all = std::fs::read_link("/proc/self/ns/pid")
        .is_ok_and(|link| link == Path::new(HOST_PID_NAMESPACE));
    if effective.is_none_or(|capabilities| capabilities & CAP_SYS_ADMIN == 0) {
        Finding::warning(
            "privileges",
            "no CAP_SYS_ADMIN, which carving needs",
            "Run as root, or in a privileged container.",
        )
    } else if !sees_all {
        Finding::warning(
            "privileges",
            "the host's processes cannot be seen from here",
            "Run on the host, or with hostPID.",
        )
    } else {
        Finding::ok("privileges", "CAP_SYS_ADMIN, in the host's PID namespace")
    }
}

fn mig_mode(card: &Result<NvmlCard, nvml::DriverError>) -> Finding {
    let card = match card {
        Ok(card) => card,
        Err(error) => {
            return Finding::problem(
                "mig",
                error.to_string(),
                remedy_for_refusal(&error.to_string()),
            );
        }
    };
    let name = format!("gpu{} ({})", card.index, card.model.name);
    match card.mig_mode {
        NvmlMigMode::Unsupported => Finding::ok(
            "mig",
            format!("{name} has no MIG, and can be measured and offered whole"),
        ),
        NvmlMigMode::On | NvmlMigMode::OnUntilReset => Finding::ok(
            "mig",
            format!(
                "{name} has it on, with {}",
                count(card.devices.len(), "slice")
            ),
        ),
        NvmlMigMode::Off | NvmlMigMode::OffUntilReset => Finding::warning(
            "mig",
            format!("{name} has it off"),
            format!(
                "For slices, run this while it is idle: nvidia-smi -i {} -mig 1",
                card.index
            ),
        ),
    }
}

/// It does while it serves, even with no device on offer.
fn agent_listens(folder: &Path) -> bool {
    let mut sockets = std::fs::read_dir(folder).into_iter().flatten().flatten();
    sockets.any(|entry| {
        entry.file_name().to_string_lossy().starts_with("migfit-")
            && UnixStream::connect(entry.path()).is_ok()
    })
}

/// With whether a new slice is sure to stay out of pods' reach.
async fn plugins(socket: &Path) -> (Finding, bool) {
    if socket.try_exists().is_ok_and(|exists| !exists) {
        return (
            Finding::ok(
                "rivals",
                format!("no kubelet listens at {}", socket.display()),
            ),
            true,
        );
    }
    match async { Kubelet::new(Path::new(""), socket)?.allocatable().await }.await {
        Err(error) => {
            let remedy = "Run as root, or name the kubelet's socket with --pod-resources-socket.";
            (Finding::warning("rivals", error.to_string(), remedy), false)
        }
        Ok(allocatable) => {
            let finding = match allocatable.of_other_plugins.first() {
                Some(resource) => Finding::warning(
                    "rivals",
                    format!(
                        "another device plugin serves {resource}, so migfit only measures here"
                    ),
                    "Take it off this node before you hand the cards to migfit.",
                ),
                None => Finding::ok(
                    "rivals",
                    format!(
                        "none; migfit offers {}",
                        count(allocatable.ours.len(), "device")
                    ),
                ),
            };
            (finding, allocatable.ours.is_empty())
        }
    }
}
