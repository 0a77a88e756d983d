//! Checks of the machine that the command runs on.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

use super::finding::{Finding, Level};
use super::{Args, local_cards, remedies, trial, versions};
use crate::agent::device_plugin::kubelet::Kubelet;
use crate::api::card_problem::CardProblem;
use crate::cli::table::count;
use crate::nvml::Driver;

const CAP_SYS_ADMIN: u64 = 1 << 21;
/// The kernel gives its first PID namespace this number.
const HOST_PID_NAMESPACE: &str = "pid:[4026531836]";

pub async fn check(
    Args {
        pod_resources_socket,
        device_plugin_dir,
        carve,
        driver_root,
        ..
    }: &Args,
) -> Result<Vec<Finding>> {
    let (driver, version, card_count) = match load(driver_root.clone()) {
        Ok(loaded) => loaded,
        Err(problem) => return Ok(vec![*problem, versions::of_machine()]),
    };
    let mut findings = vec![Finding::ok(
        "driver",
        format!(
            "version {version}, with {}",
            count(card_count as usize, "card")
        ),
    )];
    findings.extend(remedies::if_too_old(&version, "this machine"));
    findings.push(privileges());
    let by_card = local_cards::check(driver, card_count);
    findings.extend(by_card.concat());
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
        let is_sound = |found: &[Finding]| found.iter().all(|it| it.level != Level::Problem);
        let sound = (0..).zip(&by_card).filter(|(_, found)| is_sound(found));
        findings.push(trial::create_and_destroy(
            driver,
            sound.map(|(index, _)| index),
        ));
    }
    findings.push(versions::of_machine());
    Ok(findings)
}

/// With its version, and the number of cards.
fn load(root: Option<PathBuf>) -> Result<(Driver, String, u32), Box<Finding>> {
    let loaded = local_cards::in_background(move || {
        let driver = Driver::load_from(root.as_deref());
        driver.and_then(|driver| Ok((driver, driver.version()?, driver.card_count()?)))
    });
    let (message, remedy) = match loaded.recv_timeout(local_cards::PATIENCE) {
        Ok(Ok(loaded)) => return Ok(loaded),
        Ok(Err(error)) => (
            error.to_string(),
            "Install NVIDIA's driver. In a container use NVIDIA's runtime. If the library lies elsewhere, name its root with --driver-root: /run/nvidia/driver for the GPU Operator's driver, /home/kubernetes/bin/nvidia on GKE.",
        ),
        Err(_) => (
            "the driver does not answer".into(),
            remedies::for_card(Some(CardProblem::Hung)),
        ),
    };
    Err(Finding::problem("driver", message, remedy).into())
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
