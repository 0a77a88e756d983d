//! When the agent opens the driver, and when it lets go of it.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use kube::{Api, Client};
use serde_json::json;
use tokio::sync::oneshot;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::caches::NodeCaches;
use super::last_error::LastError;
use super::reporter::{create_gpu_node, patch_status};
use super::settings::AgentSettings;
use crate::api::gpu_node::{GpuNode, NodeProblem, Role};
use crate::api::gpu_operator;
use crate::cluster::readable::{self, Kind};
use crate::nvml::Driver;

/// The kernel module makes it, and every container sees it.
const KERNEL_MODULE: &str = "/proc/driver/nvidia/version";
const RETRY: Duration = Duration::from_secs(3);
/// So that a rollout is not held up by a node on which no container ever gets the library.
const SHORTEST_LIFE: Duration = Duration::from_secs(20);

/// A node without a driver is no error: the DaemonSet may cover it, or the driver may come later.
/// It fails once the kernel has the driver, because NVIDIA's runtime mounts the library only into a
/// container that it creates.
pub async fn open(client: &Client, settings: &AgentSettings) -> Result<(Driver, String)> {
    let started = Instant::now();
    let node_name = &settings.node_name;
    let go_ahead = || ensure_not_paused(client, node_name);
    until_done("not opening the driver yet", go_ahead).await;
    let mut reported = None;
    let mut report_error = LastError::default();
    loop {
        let error = match load(settings.driver_root.clone()).await {
            Ok(loaded) => {
                tracing::info!(version = loaded.1, "opened the driver");
                let forget = || forget_faults_after_reboot(client, node_name);
                until_done("not starting yet", forget).await;
                return Ok(loaded);
            }
            Err(error) => error,
        };
        let problem = if Path::new(KERNEL_MODULE).exists() {
            NodeProblem::NoLibrary
        } else {
            NodeProblem::NoDriver
        };
        if reported != Some(problem) {
            let result = report(client, node_name, problem, &error).await;
            if let Some(error) = report_error.if_new(&result) {
                tracing::warn!(error, "trying again");
            }
            if result.is_ok() {
                tracing::warn!(%error, "idle until this node has a driver");
                reported = Some(problem);
            }
        }
        if problem == NodeProblem::NoLibrary && started.elapsed() > SHORTEST_LIFE {
            return Err(error.context("the kernel has the driver; exiting for a new container"));
        }
        sleep(RETRY).await;
    }
}

/// With its version. The call touches every card, and one that hangs must not keep the agent from stopping.
async fn load(root: Option<PathBuf>) -> Result<(Driver, String)> {
    let (sender, loaded) = oneshot::channel();
    std::thread::Builder::new().spawn(move || {
        let driver = Driver::load_from(root.as_deref());
        _ = sender.send(driver.and_then(|driver| Ok((driver, driver.version()?))));
    })?;
    Ok(loaded.await??)
}

/// Only the end of the process closes every handle on the driver. The next one waits in [`open`].
pub async fn stop_when_paused(caches: NodeCaches, stop: CancellationToken) -> Result<()> {
    let mut changes = caches.trigger.subscribe();
    loop {
        if let Some((reason, label)) = caches.node().as_deref().and_then(gpu_operator::pause) {
            tracing::info!(label, "stopping, as the GPU Operator begins {reason}");
            stop.cancel();
            return Ok(());
        }
        changes.wait(RETRY).await;
    }
}

async fn until_done<F: Future<Output = Result<()>>>(meanwhile: &str, step: impl Fn() -> F) {
    let mut last_reason = LastError::default();
    loop {
        let result = step().await;
        if let Some(reason) = last_reason.if_new(&result) {
            tracing::info!(reason, "{meanwhile}");
        }
        if result.is_ok() {
            return;
        }
        sleep(RETRY).await;
    }
}

async fn ensure_not_paused(client: &Client, node_name: &str) -> Result<()> {
    let node = read::<Node>(client, node_name).await?;
    match node.as_ref().and_then(gpu_operator::pause) {
        Some((reason, label)) => Err(anyhow!("{label} is paused for {reason}")),
        None => Ok(()),
    }
}

/// The cards stay in the status, with how they were found. A node that shows no sign of a GPU gets
/// no GpuNode.
async fn report(
    client: &Client,
    node_name: &str,
    problem: NodeProblem,
    error: &anyhow::Error,
) -> Result<()> {
    if read::<GpuNode>(client, node_name).await?.is_none() {
        if problem == NodeProblem::NoDriver {
            return Ok(());
        }
        let node = read(client, node_name).await?;
        create_gpu_node(client, &node.context("there is no such Node")?).await?;
    }
    let status = json!({"role": Role::Measuring, "problem": problem, "message": error.to_string()});
    patch_status(client, node_name, status).await
}

/// The agent takes up the faults in the status, and a reboot has reset every card.
async fn forget_faults_after_reboot(client: &Client, node_name: &str) -> Result<()> {
    let gpu_node = read::<GpuNode>(client, node_name).await?;
    let status = gpu_node.and_then(|gpu_node| gpu_node.status);
    let (Some(mut status), Some(node)) = (status, read(client, node_name).await?) else {
        return Ok(());
    };
    if !status.is_of_earlier_boot(&node) {
        return Ok(());
    }
    for card in &mut status.cards {
        (card.unhealthy, card.unhealthy_cause) = (None, None);
        for device in &mut card.devices {
            (device.unhealthy, device.unhealthy_cause) = (None, None);
        }
    }
    patch_status(client, node_name, json!({"cards": status.cards})).await
}

/// Without a watch, which every node that has no GPU would keep open for nothing.
async fn read<K: Kind>(client: &Client, name: &str) -> Result<Option<K>> {
    let by_name = ListParams::default().fields(&format!("metadata.name={name}"));
    let mut listed = readable::list(Api::all(client.clone()), &by_name)
        .await
        .with_context(|| format!("cannot read the {}", K::kind(&())))?;
    Ok(listed.objects.pop())
}
