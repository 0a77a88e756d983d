//! Moves finished runs from GpuNodes into GpuWorkloads, each exactly once.
//!
//! The agent reports a run until GpuNode.spec acknowledges it, and that comes only after the run is in its
//! history. A leader that dies in between finds it there.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Resource, ResourceExt};
use serde_json::json;

use super::results::{Usage, annotate};
use super::run_event::news;
use super::{advice, history};
use crate::api::gpu_node::{FinishedRun, GpuNode};
use crate::api::gpu_workload::{GpuWorkload, GpuWorkloadSpec};
use crate::api::names::is_object_name;
use crate::cluster::offers::Offers;
use crate::controller::caches::Caches;
use crate::controller::events::{Events, node_and_gpu_node, pod_and_owner};
use crate::controller::metrics::Metrics;
use crate::controller::{Reconciler, first_error};

pub struct Recorder<'a> {
    events: &'a Events,
    metrics: &'a Metrics,
}

impl Reconciler for Recorder<'_> {
    const NAME: &'static str = "recorder";

    async fn pass(&mut self, caches: &Caches) -> Result<()> {
        let nodes = caches.gpu_nodes_with_nodes();
        let offers = Offers::anywhere(&nodes);
        let reported: BTreeSet<_> = nodes
            .iter()
            .flat_map(|(_, gpu_node)| finished(gpu_node))
            .map(|run| run.record.id.as_str())
            .collect();
        let mut results = Vec::new();
        for (_, gpu_node) in &nodes {
            let mut recorded = Vec::new();
            for run in finished(gpu_node) {
                let result = match gpu_node.spec.recorded_runs.contains(&run.record.id) {
                    true => Ok(()),
                    false => self.record(caches, gpu_node, run, &reported, &offers).await,
                };
                results.push(result.map(|()| recorded.push(run.record.id.clone())));
            }
            // An acknowledged run leaves the status, so its pod is annotated first.
            results.push(annotate_pods(caches, gpu_node).await);
            if recorded != gpu_node.spec.recorded_runs {
                let (api, patch) = (
                    Api::<GpuNode>::all(caches.client.clone()),
                    Patch::Merge(json!({"spec": {"recordedRuns": recorded}})),
                );
                results.push(
                    api.patch(&gpu_node.name_any(), &PatchParams::default(), &patch)
                        .await
                        .map(drop)
                        .context("cannot acknowledge runs"),
                );
            }
        }
        first_error(results)
    }
}

fn finished(gpu_node: &GpuNode) -> impl Iterator<Item = &FinishedRun> {
    gpu_node
        .status
        .iter()
        .flat_map(|status| &status.finished_runs)
}

/// From running containers, and then from finished ones, whose peaks are final.
async fn annotate_pods(caches: &Caches, gpu_node: &GpuNode) -> Result<()> {
    let mut by_pod = BTreeMap::<_, Vec<Usage>>::new();
    for (slice, holder) in gpu_node.status.iter().flat_map(|status| status.holders()) {
        let usages = by_pod
            .entry((&holder.namespace, &holder.pod, &holder.pod_uid))
            .or_default();
        match usages
            .iter_mut()
            .find(|usage| usage.container == holder.container)
        {
            Some(usage) => {
                (usage.slice, usage.peak) = (
                    format!("{} {slice}", usage.slice),
                    usage.peak.max(holder.peak),
                )
            }
            None => usages.push(Usage {
                container: &holder.container,
                slice,
                peak: holder.peak,
            }),
        }
    }
    for FinishedRun {
        namespace,
        pod_uid,
        record,
        ..
    } in finished(gpu_node)
    {
        let usage = record.slice.as_ref().map(|devices| Usage {
            container: &record.container,
            slice: devices.to_string(),
            peak: record.run.peak,
        });
        by_pod
            .entry((namespace, &record.pod, pod_uid))
            .or_default()
            .extend(usage);
    }
    let mut results = Vec::new();
    for ((namespace, name, uid), usages) in by_pod {
        if let Some(pod) = caches.pod(namespace, name, uid) {
            results.push(annotate(&caches.client, &pod, &usages).await);
        }
    }
    first_error(results)
}

impl<'a> Recorder<'a> {
    pub fn new(events: &'a Events, metrics: &'a Metrics) -> Self {
        Self { events, metrics }
    }

    async fn record(
        &self,
        caches: &Caches,
        gpu_node: &GpuNode,
        run: &FinishedRun,
        reported: &BTreeSet<&str>,
        offers: &Offers<'_>,
    ) -> Result<()> {
        if !(is_object_name(&run.namespace) && is_object_name(&run.workload)) {
            return Ok(());
        }
        let api = Api::<GpuWorkload>::namespaced(caches.client.clone(), &run.namespace);
        let mut workload = match api
            .get_opt(&run.workload)
            .await
            .context("cannot read a GpuWorkload")?
        {
            Some(workload) => workload,
            None => match api
                .create(
                    &PostParams::default(),
                    &GpuWorkload::new(&run.workload, GpuWorkloadSpec::default()),
                )
                .await
            {
                Err(error) if namespace_is_gone(&error) => return Ok(()),
                created => created.context("cannot create a GpuWorkload")?,
            },
        };
        if let Some(status) = history::with_run(
            workload.status.take().unwrap_or_default(),
            &run.record,
            reported,
        ) {
            workload.status = Some(status);
            advice::advise(&mut workload, offers);
            // This carries the version that was read, so of two leaders only one succeeds.
            api.replace_status(&run.workload, &PostParams::default(), &workload)
                .await
                .context("cannot record a run")?;
            self.metrics.count_run(&run.record);
        }
        let pod = caches.pod(&run.namespace, &run.record.pod, &run.pod_uid);
        let subjects = pod
            .iter()
            .flat_map(|pod| pod_and_owner(pod))
            .chain([workload.object_ref(&())]);
        self.events
            .tell(subjects, &news(&run.record, &run.record.pod, offers))
            .await;
        self.events
            .tell(
                node_and_gpu_node(gpu_node),
                &news(
                    &run.record,
                    &format!("{}/{}", run.namespace, run.record.pod),
                    offers,
                ),
            )
            .await;
        Ok(())
    }
}

/// Or is being deleted.
fn namespace_is_gone(error: &kube::Error) -> bool {
    let kube::Error::Api(status) = error else {
        return false;
    };
    let Some(details) = &status.details else {
        return false;
    };
    let is_terminating = details
        .causes
        .iter()
        .any(|cause| cause.reason == "NamespaceTerminating");
    (status.is_not_found() && details.kind == "namespaces")
        || (status.is_forbidden() && is_terminating)
}
