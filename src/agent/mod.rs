//! The agent on each node: a device plugin, a MIG partitioner and a memory meter, and their report
//! in GpuNode.status.
//!
//! `partition` drives `device_plugin` and `metering`, which know nothing of each other.

mod caches;
mod cdi;
mod device_access;
mod device_id;
mod device_nodes;
pub mod device_plugin;
mod driver_wait;
mod files;
mod last_error;
pub mod metering;
mod node_files;
mod partition;
mod reporter;
pub mod settings;
mod status;
#[cfg(test)]
mod tests;
mod threads;

use std::path::PathBuf;

use anyhow::Result;
use kube::Client;

use self::caches::NodeCaches;
use self::device_access::DeviceAccess;
use self::device_plugin::live_node::LiveNode;
use self::device_plugin::service::ContainerSetup;
use self::metering::checkpoint::Checkpoint;
use self::metering::probe::ProbeListener;
use self::metering::sampler::Sampler;
use self::node_files::NodeFiles;
use self::partition::layout_file::LayoutFile;
use self::partition::live_cards::LiveCards;
use self::partition::reconciler::NodeReconciler;
use self::reporter::Reporter;
use self::settings::AgentSettings;
use crate::cluster::supervisor::Supervisor;
use crate::cluster::watch::Trigger;

/// Runs until the supervisor says stop, and then takes the devices off offer without failing a pod.
pub async fn run(
    client: Client,
    settings: AgentSettings,
    supervisor: &mut Supervisor,
) -> Result<()> {
    let stop = supervisor.stop_token();
    let opened = driver_wait::open(&client, &settings);
    let Some((driver, driver_version)) = stop.run_until_cancelled(opened).await.transpose()? else {
        return Ok(());
    };
    let trigger = Trigger::default();
    let sampler = Sampler::default();
    let runs = Checkpoint::open(&settings.state_dir, sampler.clone())?;
    let probe_folder = serve_probe(supervisor, &settings, sampler.clone());

    let logs_dir = settings.pod_logs_dir.clone();
    let logs = metering::logs::follow(supervisor, logs_dir, runs.clone(), trigger.clone())?;

    let followed = runs.clone();
    let caches = NodeCaches::watch(
        supervisor,
        &client,
        &settings.node_name,
        &trigger,
        move |event, pods| {
            followed.on_pod_event(event, pods);
            logs.wake();
        },
    );
    match stop.run_until_cancelled(caches.wait_until_ready()).await {
        Some(ready) => ready?,
        None => return Ok(()),
    }

    let pause = driver_wait::stop_when_paused(caches.clone(), stop.clone());
    supervisor.spawn("pause", pause);

    let node_files = NodeFiles::within(&settings.state_dir, &settings.host_state_dir);
    let setup = ContainerSetup {
        strategy: settings.device_strategy,
        probe_folder,
        node_files: node_files.clone(),
    };
    let node = LiveNode::new(supervisor, client.clone(), caches.clone(), &settings, setup)?;
    let cards = LiveCards::new(
        supervisor,
        driver,
        sampler.clone(),
        DeviceAccess::new(&settings, node_files, &driver_version),
        trigger.clone(),
    )?;
    let reconciler = NodeReconciler::new(node, cards, trigger, settings.recover_after)
        .with_layout_file(LayoutFile::within(&settings.state_dir));
    let reporter = Reporter::new(
        client,
        caches,
        reconciler.snapshots(),
        sampler,
        runs.clone(),
        &settings,
        driver_version,
    );
    supervisor.spawn("reporter", reporter.run());
    let outcome = reconciler.run(stop).await;
    runs.save_peaks();
    outcome
}

/// Returns the probe's folder on the host, unless the probe could not be put there.
fn serve_probe(
    supervisor: &mut Supervisor,
    settings: &AgentSettings,
    sampler: Sampler,
) -> Option<PathBuf> {
    match ProbeListener::install(&settings.state_dir.join("probe")) {
        Ok(listener) => {
            let on_report = move |pid, report| sampler.report(pid, report);
            supervisor.spawn("probe", listener.serve(on_report));
            Some(settings.host_state_dir.join("probe"))
        }
        Err(error) => {
            tracing::warn!(error = format!("{error:#}"), "measuring through NVML alone");
            None
        }
    }
}
