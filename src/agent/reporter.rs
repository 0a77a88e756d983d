//! Writes GpuNode.status when something has changed.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use jiff::SignedDuration;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::task::block_in_place;

use super::caches::NodeCaches;
use super::cdi;
use super::metering::cgroup::run_id;
use super::metering::checkpoint::Checkpoint;
use super::metering::sampler::Sampler;
use super::partition::reconciler::NodeSnapshot;
use super::settings::AgentSettings;
use super::status::{same_but_for_peaks, status};
use crate::api::gpu_node::{AgentInfo, GpuNode, GpuNodeSpec, GpuNodeStatus, boot_id};
use crate::cluster::pods;

const CHECKPOINT_EVERY: Duration = Duration::from_secs(10);

pub struct Reporter {
    client: Client,
    caches: NodeCaches,
    snapshots: watch::Receiver<Option<NodeSnapshot>>,
    sampler: Sampler,
    runs: Checkpoint,
    peak_interval: Duration,
    steady_after: SignedDuration,
    written_at: Instant,
    agent: AgentInfo,
}

impl Reporter {
    pub fn new(
        client: Client,
        caches: NodeCaches,
        snapshots: watch::Receiver<Option<NodeSnapshot>>,
        sampler: Sampler,
        runs: Checkpoint,
        settings: &AgentSettings,
        driver_version: String,
    ) -> Self {
        Self {
            client,
            caches,
            snapshots,
            sampler,
            runs,
            peak_interval: settings.peak_interval,
            steady_after: settings.steady_after,
            written_at: Instant::now(),
            agent: AgentInfo {
                version: env!("CARGO_PKG_VERSION").into(),
                driver_version,
                has_management_spec: cdi::has_management_spec(),
                ..AgentInfo::default()
            },
        }
    }

    pub async fn run(mut self) -> Result<()> {
        let mut changes = self.caches.trigger.subscribe();
        let mut checkpoint_at = Instant::now();
        loop {
            if checkpoint_at.elapsed() > CHECKPOINT_EVERY {
                checkpoint_at = Instant::now();
                self.checkpoint();
                self.agent.has_management_spec = block_in_place(cdi::has_management_spec);
            }
            let pause = match self.report().await {
                Ok(()) => Duration::from_millis(100),
                Err(error) => {
                    tracing::warn!(error = format!("{error:#}"), "trying again");
                    Duration::from_secs(2)
                }
            };
            tokio::time::sleep(pause).await;
            tokio::select! {
                () = changes.wait(CHECKPOINT_EVERY) => {}
                Ok(()) = self.snapshots.changed() => {}
            }
        }
    }

    fn checkpoint(&self) {
        self.runs.save_peaks();
        self.runs.note_steady_servers(self.steady_after);
        let pods = self.caches.pods();
        let statuses = pods.iter().flat_map(|pod| pods::container_statuses(pod));
        self.sampler.forget_all_but(
            &statuses
                .filter_map(|status| run_id(status.container_id.as_ref()?))
                .collect(),
        );
    }

    async fn report(&mut self) -> Result<()> {
        let snapshot = self.snapshots.borrow_and_update().clone();
        let (Some(snapshot), Some(node)) = (snapshot, self.caches.node()) else {
            return Ok(());
        };
        let Some(current) = self.caches.gpu_node() else {
            return create_gpu_node(&self.client, &node).await;
        };

        let finished = self.runs.unrecorded(&current.spec.recorded_runs);
        let mut status = status(
            &snapshot,
            current.reported_cards(),
            &self.caches.pods(),
            &|run| self.sampler.observation(run),
            finished,
        );
        boot_id(&node).clone_into(&mut self.agent.boot_id);
        status.agent = Some(self.agent.clone());
        let can_wait = |old: &GpuNodeStatus| {
            *old == status
                || same_but_for_peaks(old, &status)
                    && self.written_at.elapsed() < self.peak_interval
        };
        if !current.status.as_ref().is_some_and(can_wait) {
            let mut fields = json!(status);
            // A merge patch removes only what it names as null.
            fields["problem"] = json!(status.problem);
            patch_status(&self.client, &self.caches.node_name, fields).await?;
            self.written_at = Instant::now();
        }
        Ok(())
    }
}

pub async fn patch_status(client: &Client, node_name: &str, fields: Value) -> Result<()> {
    let patch = Patch::Merge(json!({"status": fields}));
    Api::<GpuNode>::all(client.clone())
        .patch_status(node_name, &PatchParams::default(), &patch)
        .await
        .context("cannot write the GpuNode's status")?;
    Ok(())
}

pub async fn create_gpu_node(client: &Client, node: &Node) -> Result<()> {
    let mut gpu_node = GpuNode::new(&node.name_any(), GpuNodeSpec::default());
    gpu_node.metadata.owner_references = node.owner_ref(&()).map(|owner| vec![owner]);
    let api = Api::all(client.clone());
    match api.create(&PostParams::default(), &gpu_node).await {
        Ok(_) => Ok(()),
        Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
        Err(error) => Err(error).context("cannot create the GpuNode"),
    }
}
