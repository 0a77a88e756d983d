//! Moves finished runs from GpuNodes into GpuWorkloads, each exactly once.
//!
//! The agent reports a run until GpuNode.spec acknowledges it, and that comes only after the run is in its
//! history. A leader that dies in between finds it there.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use k8s_openapi::api::batch::v1::Job;
use kube::api::{Patch, PatchParams, PostParams};
use kube::runtime::reflector::{ObjectRef, Store};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::json;

use super::pod_usage::Annotator;
use super::run_event::run_event;
use super::{advice, history};
use crate::api::gpu_node::{FinishedRun, GpuNode};
use crate::api::gpu_workload::{GpuWorkload, GpuWorkloadSpec, GpuWorkloadStatus, RunRecord};
use crate::api::names::is_object_name;
use crate::cluster::card_models::possible_devices;
use crate::cluster::owner_name::owner_name;
use crate::cluster::readable;
use crate::controller::events::{node_and_gpu_node, with_owner};
use crate::controller::reconcile::{ReconcileContext, Reconciler};
use crate::controller::turns::{Task, TaskId, Turns};
use crate::policy::Candidates;

#[derive(Default)]
pub struct Recorder {
    runs: Turns,
    annotator: Annotator,
}

impl Reconciler for Recorder {
    const NAME: &str = "recorder";

    async fn pass(&mut self, context: &ReconcileContext) -> Vec<anyhow::Error> {
        let caches = &context.caches;
        let nodes = caches.gpu_nodes_with_nodes();
        let candidates = possible_devices(nodes.iter().map(|(_, gpu_node)| gpu_node.as_ref()));
        let reported: BTreeSet<_> = nodes
            .iter()
            .flat_map(|(_, gpu_node)| finished(gpu_node))
            .map(|run| run.record.id.as_str())
            .collect();
        let gpu_nodes = || nodes.iter().map(|(_, gpu_node)| gpu_node.as_ref());
        let mut tasks = Vec::new();
        for gpu_node in gpu_nodes() {
            // The run of a GpuWorkload that cannot be read stays on its node until that is mended.
            let can_be_recorded = |run: &&FinishedRun| {
                !gpu_node.spec.recorded_runs.contains(&run.record.id)
                    && !caches
                        .unreadable
                        .contains::<GpuWorkload>(&run.namespace, &run.workload)
            };
            tasks.extend(finished(gpu_node).filter(can_be_recorded).map(|run| Task {
                namespace: run.namespace.clone(),
                id: task_id(gpu_node, run),
                item: (gpu_node, run),
            }));
        }
        let work = async |(gpu_node, run): &(&GpuNode, &FinishedRun)| {
            let recorded = record(context, gpu_node, run, &reported, &candidates).await;
            recorded.with_context(|| {
                format!("cannot record a run of {}/{}", run.namespace, run.workload)
            })
        };
        let mut errors = self.runs.run(&tasks, work).await;

        // An acknowledged run leaves the status, so its pod is annotated, and its Events are written, first.
        errors.extend(self.annotator.annotate_pods(caches, gpu_nodes()).await);
        context.events.flush().await;
        for gpu_node in gpu_nodes() {
            let settled = finished(gpu_node).filter(|run| self.is_settled(gpu_node, run));
            let recorded: Vec<_> = settled.map(|run| run.record.id.clone()).collect();
            if recorded != gpu_node.spec.recorded_runs {
                errors.extend(acknowledge(&caches.client, gpu_node, &recorded).await.err());
            }
        }
        errors
    }
}

impl Recorder {
    fn is_settled(&self, gpu_node: &GpuNode, run: &FinishedRun) -> bool {
        gpu_node.spec.recorded_runs.contains(&run.record.id)
            || self.runs.is_done(task_id(gpu_node, run))
                && !self.annotator.is_outstanding(&run.pod_uid)
    }
}

fn task_id(gpu_node: &GpuNode, run: &FinishedRun) -> TaskId {
    TaskId::of((&gpu_node.metadata.name, &run.record.id))
}

fn finished(gpu_node: &GpuNode) -> impl Iterator<Item = &FinishedRun> {
    gpu_node
        .status
        .iter()
        .flat_map(|status| &status.finished_runs)
}

async fn acknowledge(client: &Client, gpu_node: &GpuNode, recorded: &[String]) -> Result<()> {
    let name = gpu_node.name_any();
    let patch = Patch::Merge(json!({"spec": {"recordedRuns": recorded}}));
    Api::<GpuNode>::all(client.clone())
        .patch(&name, &PatchParams::default(), &patch)
        .await
        .with_context(|| format!("cannot acknowledge runs on {name}"))?;
    Ok(())
}

async fn record(
    context: &ReconcileContext,
    gpu_node: &GpuNode,
    run: &FinishedRun,
    reported: &BTreeSet<&str>,
    candidates: &Candidates,
) -> Result<()> {
    let ReconcileContext {
        caches,
        metrics,
        events,
    } = context;
    let namespace = &run.namespace;
    let record = &with_jobs_owner(run, &caches.jobs);
    if !(caches.has_opted_in(namespace) && is_object_name(&run.workload)) {
        return Ok(());
    }
    let api = Api::<GpuWorkload>::namespaced(caches.client.clone(), namespace);
    let Some(mut workload) = get_or_create(&api, &run.workload).await? else {
        return Ok(());
    };
    let status = workload.status.take().unwrap_or_default();
    let was_told_of = was_told_of(&status, record);
    if let Some(status) = history::with_run(status, record, reported) {
        workload.status = Some(status);
        advice::advise(
            &mut workload,
            candidates,
            &caches.namespace_defaults(namespace),
        );
        // Of two leaders only one succeeds.
        advice::write_status(&caches.client, &workload)
            .await
            .context("cannot write the GpuWorkload's status")?;
        metrics.count_run(record);
    } else if was_told_of {
        return Ok(());
    }
    let event = run_event(record, &record.pod, candidates);
    if let Some(pod) = caches.pod(namespace, &record.pod, &run.pod_uid) {
        events.publish(with_owner(&*pod), &event).await;
    }
    events.publish([workload.object_ref(&())], &event).await;
    let event = run_event(record, &format!("{namespace}/{}", record.pod), candidates);
    events.publish(node_and_gpu_node(gpu_node), &event).await;
    Ok(())
}

/// For a run that is not added to the history. A leader may have died before it wrote the Events, but then
/// the agent's report is the one that was stored. Another comes from an agent that has forgotten the run.
fn was_told_of(status: &GpuWorkloadStatus, record: &RunRecord) -> bool {
    let mut stored = status.history.iter();
    !stored.any(|stored| stored.id == record.id && stored.run == record.run)
}

/// A CronJob names each Job anew, so its own name says more. The agent sees only the pod.
fn with_jobs_owner(run: &FinishedRun, jobs: &Store<Job>) -> RunRecord {
    let mut record = run.record.clone();
    let job = record
        .owner
        .as_deref()
        .and_then(|owner| owner.strip_prefix("Job/"))
        .and_then(|name| jobs.get(&ObjectRef::new(name).within(&run.namespace)));
    if let Some(owner) = job.and_then(|job| owner_name(job.as_ref())) {
        record.owner = Some(owner);
    }
    record
}

/// Absent if its namespace is gone.
async fn get_or_create(api: &Api<GpuWorkload>, name: &str) -> Result<Option<GpuWorkload>> {
    let existing = readable::get(api, name)
        .await
        .context("cannot read the GpuWorkload")?;
    if existing.is_some() {
        return Ok(existing);
    }
    let new = GpuWorkload::new(name, GpuWorkloadSpec::default());
    match api.create(&PostParams::default(), &new).await {
        Ok(created) => Ok(Some(created)),
        Err(error) if namespace_is_gone(&error) => Ok(None),
        Err(error) => Err(error).context("cannot create the GpuWorkload"),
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use kube::runtime::{reflector, watcher};
    use serde_json::{Value, from_value};

    use super::*;
    use crate::controller::caches::Caches;
    use crate::controller::caches::fixed::store;
    use crate::controller::testing::{client_with, context};

    /// The runs that are acknowledged in each second of a minute, and the paths of all calls.
    async fn acknowledged(failing: &'static str) -> (Vec<Value>, Vec<String>) {
        let (client, calls) = client_with(move |_, path| match path {
            _ if path.contains(failing) => (500, json!({"code": 500})),
            _ if path.contains("/gpuworkloads/") || path.contains("/gpunodes/") => (
                200,
                json!({"metadata": {"namespace": "lab", "name": "w"}, "spec": {}}),
            ),
            _ => (200, json!({"metadata": {}})),
        });
        let mut runs = Vec::new();
        let mut pods = Vec::new();
        for (namespace, name) in [("lab", "a"), ("lab", "b"), ("not-opted-in", "c")] {
            let record = json!({"id": name, "pod": name, "container": "main", "slice": "gpu0"});
            runs.push(
                json!({"namespace": namespace, "workload": name, "podUid": name, "record": record}),
            );
            let annotations = json!({"migfit.io/admitted": r#"{"main": {"workload": "w"}}"#});
            let metadata = json!({"namespace": namespace, "name": name, "uid": name, "annotations": annotations});
            pods.push(from_value(json!({"metadata": metadata})).unwrap());
        }
        let node = json!({"metadata": {"name": "n"}, "spec": {}});
        let mut caches = Caches::empty(client).enforcing("lab");
        caches.pods = store(pods);
        caches.nodes = store([from_value(node.clone()).unwrap()]);
        let mut gpu_node: GpuNode = from_value(node).unwrap();
        gpu_node.status = from_value(json!({"finishedRuns": runs})).unwrap();
        caches.gpu_nodes = store([gpu_node]);
        let (context, mut recorder) = (context(caches), Recorder::default());
        let (mut acknowledged, mut paths) = (Vec::new(), Vec::new());
        for _ in 0..60 {
            recorder.pass(&context).await;
            tokio::time::advance(Duration::from_secs(1)).await;
            let calls = std::mem::take(&mut *calls.lock().unwrap());
            acknowledged.push(calls.last().unwrap().1["spec"]["recordedRuns"].clone());
            paths.extend(calls.into_iter().map(|(path, _)| path));
        }
        (acknowledged, paths)
    }

    #[tokio::test(start_paused = true)]
    async fn a_run_waits_for_its_pods_annotation_for_a_while_and_holds_up_no_other() {
        let (acknowledged, paths) = acknowledged("/pods/a").await;
        assert_eq!(acknowledged[0], json!(["b", "c"]));
        assert_eq!(acknowledged[14], json!(["b", "c"]));
        assert_eq!(acknowledged[15], json!(["a", "b", "c"]));
        assert!(!paths.iter().any(|path| path.contains("not-opted-in")));
    }

    #[tokio::test(start_paused = true)]
    async fn a_run_that_cannot_be_recorded_is_not_acknowledged() {
        let (acknowledged, _) = acknowledged("/gpuworkloads/a").await;
        assert_eq!(acknowledged, vec![json!(["b", "c"]); 60]);
    }

    #[test]
    fn a_cron_jobs_run_is_filed_under_its_name() {
        let (jobs, mut writer) = reflector::store::<Job>();
        let cron = json!({"apiVersion": "batch/v1", "kind": "CronJob", "name": "nightly", "uid": "u", "controller": true});
        for (name, owners) in [("nightly-291", json!([cron])), ("once", json!([]))] {
            let job =
                json!({"metadata": {"namespace": "lab", "name": name, "ownerReferences": owners}});
            writer
                .apply_watcher_event(&watcher::Event::Apply(serde_json::from_value(job).unwrap()));
        }
        for (seen, filed) in [
            ("Job/nightly-291", "CronJob/nightly"),
            ("Job/once", "Job/once"),
            ("Job/deleted", "Job/deleted"),
        ] {
            let run = json!({"namespace": "lab", "record": {"owner": seen}});
            let record = with_jobs_owner(&serde_json::from_value(run).unwrap(), &jobs);
            assert_eq!(record.owner.as_deref(), Some(filed));
        }
    }

    #[test]
    fn a_namespace_that_is_gone_is_told_from_a_missing_resource_and_a_missing_right() {
        let terminating = json!({"causes": [{"reason": "NamespaceTerminating"}]});
        for (reason, details, expected) in [
            (
                "NotFound",
                json!({"kind": "namespaces", "name": "lab"}),
                true,
            ),
            ("NotFound", json!({}), false),
            ("Forbidden", terminating, true),
            ("Forbidden", json!({"kind": "gpuworkloads"}), false),
        ] {
            let status = json!({"reason": reason, "details": details});
            let error = kube::Error::Api(serde_json::from_value(status.clone()).unwrap());
            assert_eq!(namespace_is_gone(&error), expected, "{status}");
        }
    }

    #[test]
    fn a_measured_run_that_is_reported_again_with_no_peak_gets_no_event() {
        let measured = json!({"id": "a", "outcome": "Succeeded", "peak": "6Gi"});
        let status = serde_json::from_value(json!({"history": [measured]})).unwrap();
        let forgotten = json!({"id": "a", "outcome": "Succeeded", "partlyWatched": true});
        for (record, expected) in [(measured, false), (forgotten, true)] {
            let record = serde_json::from_value(record).unwrap();
            assert_eq!(was_told_of(&status, &record), expected);
        }
    }
}
