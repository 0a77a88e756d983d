//! The agent on each node: device plugin, carving, sampling, and the report in GpuNode.status.

mod cdi;
pub mod device_plugin;
mod devices;
pub mod metering;
mod partition;
mod reporter;
mod status;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::runtime::reflector::Store;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;

use crate::api::gpu_node::{CardStatus, GpuNode};
use crate::cluster::supervisor::Supervisor;
use crate::cluster::trim;
use crate::cluster::watch::{Trigger, named, reflect};
use crate::nvml::Driver;

pub struct AgentSettings {
    pub node_name: String,
    pub device_plugin_dir: PathBuf,
    pub pod_resources_socket: PathBuf,
    pub state_dir: PathBuf,
    pub host_state_dir: PathBuf,
    pub peak_interval: Duration,
    pub recover_after: Duration,
    pub steady_after: jiff::SignedDuration,
    pub device_strategy: DeviceStrategy,
}

/// How a container is given its devices.
#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum DeviceStrategy {
    /// NVIDIA_VISIBLE_DEVICES, which NVIDIA's container runtime reads
    #[default]
    Envvar,
    /// The Container NvmlDevice Interface, with a spec for each device in /var/run/cdi
    Cdi,
}

/// The agent's view of its own node in the API server.
#[derive(Clone)]
pub struct NodeCaches {
    client: Client,
    node_name: String,
    node: Store<Node>,
    gpu_node: Store<GpuNode>,
    pods: Store<Pod>,
    trigger: Trigger,
}

impl NodeCaches {
    fn node(&self) -> Option<Arc<Node>> {
        self.node.find(|_| true)
    }

    fn gpu_node(&self) -> Option<Arc<GpuNode>> {
        self.gpu_node.find(|_| true)
    }

    fn reported_cards(&self) -> Vec<CardStatus> {
        self.gpu_node()
            .and_then(|gpu_node| Some(gpu_node.status.as_ref()?.cards.clone()))
            .unwrap_or_default()
    }
}

fn pods_on(node_name: &str) -> String {
    format!("spec.nodeName={node_name}")
}

/// No critical section here leaves its data half-changed, so a poisoned lock is still good.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps slow driver calls off the threads that answer the kubelet.
fn blocking<T>(call: impl FnOnce() -> T) -> T {
    tokio::task::block_in_place(call)
}

/// A node without a driver is no error: the DaemonSet may cover it, or the driver may come later.
async fn wait_for_driver() -> Driver {
    let mut last_error = String::new();
    loop {
        match blocking(Driver::load) {
            Ok(driver) => return driver,
            Err(error) if error.to_string() == last_error => {}
            Err(error) => {
                last_error = error.to_string();
                tracing::warn!(%error, "idle until this node has a driver");
            }
        }
        tokio::time::sleep(Duration::from_secs(10)).await;
    }
}

pub async fn run(
    client: Client,
    settings: AgentSettings,
    supervisor: &mut Supervisor,
) -> Result<()> {
    let stop = supervisor.stop_token();
    let driver = tokio::select! {
        driver = wait_for_driver() => driver,
        () = stop.cancelled() => return Ok(()),
    };
    let trigger = Trigger::default();
    let sampler = metering::sampler::Sampler::start(trigger.clone())?;
    let runs = metering::checkpoint::Checkpoint::open(&settings.state_dir, sampler.clone())?;
    let listening = sampler.clone();
    let probe = metering::probe::serve(&settings.state_dir.join("probe"), move |pid, report| {
        listening.report(pid, report)
    })
    .inspect_err(|error| {
        tracing::warn!(error = format!("{error:#}"), "measuring through NVML alone")
    });
    let shelf = device_plugin::device_table::DeviceTable::new(
        probe.ok().map(|()| settings.host_state_dir.join("probe")),
        settings.device_strategy,
    );
    let cluster = watch_cluster(
        supervisor,
        client,
        &settings.node_name,
        runs.clone(),
        trigger,
    );
    tokio::select! {
        warm = async {
            tokio::try_join!(cluster.node.wait_until_ready(), cluster.gpu_node.wait_until_ready(), cluster.pods.wait_until_ready())
        } => warm?,
        () = stop.cancelled() => return Ok(()),
    };

    let kubelet = device_plugin::kubelet::Kubelet::new(
        &settings.device_plugin_dir,
        &settings.pod_resources_socket,
    )?;
    let (publish, snapshots) = watch::channel(None);
    let reporter = reporter::Reporter::new(
        cluster.clone(),
        snapshots,
        sampler.clone(),
        runs.clone(),
        &settings,
    );
    supervisor.spawn("reporter", async move {
        reporter.run().await;
        Ok(())
    });
    partition::reconciler::Reconciler::new(
        driver, cluster, kubelet, shelf, sampler, publish, &settings,
    )?
    .run(stop)
    .await;
    runs.checkpoint();
    Ok(())
}

fn watch_cluster(
    supervisor: &mut Supervisor,
    client: Client,
    node_name: &str,
    runs: metering::checkpoint::Checkpoint,
    trigger: Trigger,
) -> NodeCaches {
    let for_pods = trigger.clone();
    // A pod that is deleted as it ends shows its outcome in one event only, so each event is read.
    let on_pod = move |event: &Event<Pod>, pods: &Store<Pod>| {
        match event {
            Event::Apply(pod) | Event::InitApply(pod) => runs.see(pod),
            Event::Delete(pod) => {
                runs.see(pod);
                runs.keep_pods(|uid| pod.uid().as_deref() != Some(uid));
            }
            Event::InitDone => {
                runs.keep_pods(|uid| pods.find(|pod| pod.uid().as_deref() == Some(uid)).is_some())
            }
            Event::Init => {}
        }
        for_pods.notify();
    };
    let on_this_node = watcher::Config::default().fields(&pods_on(node_name));
    NodeCaches {
        node: reflect(
            supervisor,
            Api::all(client.clone()),
            named(node_name),
            trim::node,
            trigger.on_any_event(),
        ),
        gpu_node: reflect(
            supervisor,
            Api::all(client.clone()),
            named(node_name),
            |_| {},
            trigger.on_any_event(),
        ),
        pods: reflect(
            supervisor,
            Api::all(client.clone()),
            on_this_node,
            trim::pod,
            on_pod,
        ),
        node_name: node_name.to_owned(),
        client,
        trigger,
    }
}
