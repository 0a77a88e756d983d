//! Has a Job's waiting pods made again when evidence has changed the answer, since a pod's request is fixed.
//!
//! Deleting such a pod would count as a failure, and suspending its Job does not. The marker goes into the same
//! patch as the suspension, so that any later leader resumes the Job.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};
use k8s_openapi::api::batch::v1::Job;
use kube::api::{Patch, PatchParams};
use kube::runtime::reflector::ObjectRef;
use kube::{Api, Resource as _, ResourceExt};
use serde_json::{Value, json};

use crate::api::admitted;
use crate::api::gpu_workload::GpuWorkloadStatus;
use crate::api::names::{Mode, REMADE, RESUME};
use crate::cluster::owner;
use crate::cluster::pod_summary::PodSummary;
use crate::cluster::{is_gone_or_changed, pods};
use crate::controller::caches::Caches;
use crate::controller::events::Event;
use crate::controller::reconcile::{ReconcileContext, Reconciler};
use crate::device::Resource;
use crate::policy::{self, Candidates};
use crate::sizing::Query;

/// In case new pods do not come out as expected, as when another webhook has its say.
const MOST_TIMES: u32 = 5;

#[derive(Default)]
pub struct JobResize {
    /// By Job UID: the evidence on which its pods were last found to be right.
    settled: HashMap<String, Vec<Option<Resource>>>,
}

impl Reconciler for JobResize {
    const NAME: &str = "backlog";

    async fn pass(&mut self, context: &ReconcileContext) -> Vec<anyhow::Error> {
        let caches = &context.caches;
        let unfinished = caches.pods.state_filter(|pod| !pod.is_finished);
        let mut by_job = BTreeMap::<&str, Vec<&PodSummary>>::new();
        for pod in &unfinished {
            if let Some(owner) = owner::controller(&**pod, &["Job"]) {
                by_job.entry(&owner.uid).or_default().push(pod);
            }
        }
        self.settled
            .retain(|uid, _| by_job.contains_key(uid.as_str()));
        let mut errors = Vec::new();
        let mut waiting = Vec::new();
        for job in caches.jobs.state() {
            let uid = job.uid().unwrap_or_default();
            let own = by_job.remove(uid.as_str()).unwrap_or_default();
            if job.annotations().contains_key(RESUME) {
                errors.extend(resume(caches, &job, &own).await.err());
            } else if may_remake(&job, &own) && own.iter().all(|pod| caches.is_managed(pod)) {
                waiting.push((job, own[0]));
            }
        }
        // The candidates take a look at every node, and most passes have no use for them.
        if !waiting.is_empty() {
            let candidates = caches.inventory().candidates();
            for (job, pod) in waiting {
                errors.extend(self.review(context, &job, pod, &candidates).await.err());
            }
        }
        errors
    }
}

fn times_remade(job: &Job) -> u32 {
    job.annotations()
        .get(REMADE)
        .map_or(0, |text| text.parse().unwrap_or(MOST_TIMES))
}

/// The status of the Job's condition of that type.
fn condition<'a>(job: &'a Job, type_: &str) -> Option<&'a str> {
    let conditions = job.status.as_ref()?.conditions.as_ref()?;
    let found = conditions
        .iter()
        .find(|condition| condition.type_ == type_)?;
    Some(&found.status)
}

/// Whether all its pods wait for GPUs, and nothing else decides when it runs.
fn may_remake(job: &Job, own: &[&PodSummary]) -> bool {
    let Some(spec) = &job.spec else { return false };
    let is_anothers = spec.suspend == Some(true)
        || (condition(job, "Suspended").is_some() && times_remade(job) == 0)
        || spec
            .managed_by
            .as_ref()
            .is_some_and(|manager| manager != "kubernetes.io/job-controller")
        || job
            .owner_references()
            .iter()
            .any(|owner| owner.controller == Some(true) && owner.kind != "CronJob")
        || owner::has_kueue_label(job);
    !is_anothers
        && times_remade(job) < MOST_TIMES
        && !own.is_empty()
        && own.iter().all(|pod| is_turned_away(pod))
}

fn is_turned_away(pod: &PodSummary) -> bool {
    pod.is_waiting() && pod.is_unschedulable
}

/// What each container's history calls for. While that stays the same, the pod need not be read again.
fn evidence(caches: &Caches, pod: &PodSummary, candidates: &Candidates) -> Vec<Option<Resource>> {
    let namespace = pod.namespace().unwrap_or_default();
    let mut advice = Vec::new();
    for admitted in admitted::records(pod).into_values() {
        let Some(workload) = caches
            .workloads
            .get(&ObjectRef::new(&admitted.workload).within(&namespace))
        else {
            advice.push(None);
            continue;
        };
        let runs = workload
            .status
            .as_ref()
            .map(GpuWorkloadStatus::runs)
            .unwrap_or_default();
        let limits = workload.spec.limits();
        for is_retried in [false, true] {
            let query = Query {
                is_retried,
                ..limits.query(admitted.size)
            };
            advice.push(policy::advise(&runs, query, candidates, &limits));
        }
    }
    advice
}

impl JobResize {
    async fn review(
        &mut self,
        context: &ReconcileContext,
        job: &Job,
        cached: &PodSummary,
        candidates: &Candidates,
    ) -> Result<()> {
        let caches = &context.caches;
        let uid = job.uid().unwrap_or_default();
        let evidence = evidence(caches, cached, candidates);
        let is_unmeasured = !evidence.is_empty() && evidence.iter().all(Option::is_none);
        if is_unmeasured || self.settled.get(&uid) == Some(&evidence) {
            return Ok(());
        }
        let Some((pod, _, decision)) = caches.decide_again(cached).await? else {
            self.settled.insert(uid, evidence);
            return Ok(());
        };
        let mut containers = decision.containers.iter();
        match containers.find(|decided| decided.given != pods::gpu_resource(&pod, &decided.name)) {
            Some(changed) if decision.mode == Mode::Enforce => {
                if is_turned_away(&PodSummary::from(&pod)) {
                    suspend(context, job, &changed.sentence).await?;
                }
            }
            _ => {
                self.settled.insert(uid, evidence);
            }
        }
        Ok(())
    }
}

async fn suspend(context: &ReconcileContext, job: &Job, sentence: &str) -> Result<()> {
    let times = (times_remade(job) + 1).to_string();
    let change = json!({
        "metadata": {"annotations": {RESUME: "true", REMADE: times}},
        "spec": {"suspend": true},
    });
    if patch(&context.caches, job, change).await? {
        tracing::debug!(
            namespace = job.namespace(),
            job = job.name_any(),
            next = sentence,
            "suspended a Job"
        );
        let message =
            format!("Suspended for a moment, so that its waiting pods are made again. {sentence}");
        let event = Event::normal("Resizing", message).with_key(&times);
        context.events.publish([job.object_ref(&())], &event).await;
    }
    Ok(())
}

/// Only once its pods are gone: one that ends after the Job is resumed would count as failed.
async fn resume(caches: &Caches, job: &Job, own: &[&PodSummary]) -> Result<()> {
    let is_suspended = job.spec.as_ref().and_then(|spec| spec.suspend) == Some(true);
    let has_ended = condition(job, "Complete").is_some() || condition(job, "Failed").is_some();
    let active = job
        .status
        .as_ref()
        .and_then(|status| status.active)
        .unwrap_or(0);
    let is_still = condition(job, "Suspended") == Some("True") && own.is_empty() && active == 0;
    if is_still || has_ended || !is_suspended {
        let change =
            json!({"metadata": {"annotations": {RESUME: null}}, "spec": {"suspend": false}});
        if patch(caches, job, change).await? {
            tracing::debug!(
                namespace = job.namespace(),
                job = job.name_any(),
                "resumed a Job"
            );
        }
    }
    Ok(())
}

/// False if the Job has changed since it was seen, which wakes this loop again.
async fn patch(caches: &Caches, job: &Job, mut change: Value) -> Result<bool> {
    let namespace = job.namespace().unwrap_or_default();
    let name = job.name_any();
    change["metadata"]["resourceVersion"] = json!(job.resource_version());
    let api = Api::<Job>::namespaced(caches.client.clone(), &namespace);
    match api
        .patch(&name, &PatchParams::default(), &Patch::Merge(change))
        .await
    {
        Ok(_) => Ok(true),
        Err(error) if is_gone_or_changed(&error) => Ok(false),
        Err(error) => Err(error)
            .with_context(|| format!("cannot suspend or resume the Job {namespace}/{name}")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;
    use crate::controller::testing::{CapturedLog, client_answering, context};

    #[tokio::test]
    async fn a_job_is_resumed_only_once_its_pods_are_gone_and_both_steps_are_logged() {
        let log = CapturedLog::start();
        let (client, calls) = client_answering(200, "");
        let context = context(Caches::empty(client));
        let job: Job = from_value(json!({
            "metadata": {"namespace": "lab", "name": "j", "resourceVersion": "7"},
            "spec": {"suspend": true},
            "status": {"conditions": [{"type": "Suspended", "status": "True"}]},
        }))
        .unwrap();
        let pod = from_value(json!({})).unwrap();
        suspend(&context, &job, "").await.unwrap();
        resume(&context.caches, &job, &[&pod]).await.unwrap();
        assert_eq!(calls.lock().unwrap().len(), 1);
        resume(&context.caches, &job, &[]).await.unwrap();

        let change = |annotations: Value, suspend: bool| {
            let metadata = json!({"resourceVersion": "7", "annotations": annotations});
            json!({"metadata": metadata, "spec": {"suspend": suspend}})
        };
        let calls = calls.lock().unwrap();
        assert_eq!(
            calls[0].1,
            change(json!({RESUME: "true", REMADE: "1"}), true)
        );
        assert_eq!(calls[1].1, change(json!({RESUME: null}), false));
        for step in ["suspended", "resumed"] {
            let line = format!(r#"{step} a Job namespace="lab" job="j""#);
            assert!(log.text().contains(&line), "{}", log.text());
        }
    }

    #[test]
    fn only_a_job_that_wholly_waits_and_that_no_one_else_queues_is_remade() {
        let may = |job: Value, change: Value| {
            let mut pod = json!({
                "spec": {"containers": [{"name": "a", "resources": {"limits": {"nvidia.com/gpu": "1"}}}]},
                "status": {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]},
            });
            let waiting: PodSummary = from_value(pod.clone()).unwrap();
            let mut base = json!({"spec": {}});
            json_patch::merge(&mut pod, &change);
            json_patch::merge(&mut base, &job);
            may_remake(
                &from_value(base).unwrap(),
                &[&waiting, &from_value(pod).unwrap()],
            )
        };
        let owned =
            |kind| json!({"metadata": {"ownerReferences": [{"kind": kind, "controller": true}]}});
        let resumed = json!({"conditions": [{"type": "Suspended", "status": "False"}]});
        for job in [
            json!({}),
            owned("CronJob"),
            json!({"metadata": {"annotations": {REMADE: "1"}}, "status": resumed}),
        ] {
            assert!(may(job.clone(), json!({})), "{job}");
        }
        for job in [
            json!({"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "q"}}}),
            json!({"spec": {"managedBy": "example.org/queue"}}),
            json!({"spec": {"suspend": true}}),
            json!({"status": resumed}),
            json!({"metadata": {"annotations": {REMADE: "5"}}}),
            owned("JobSet"),
        ] {
            assert!(!may(job.clone(), json!({})), "{job}");
        }
        for change in [
            json!({"nodeName": "a"}),
            json!({"schedulerName": "other"}),
            json!({"schedulingGates": [{"name": "g"}]}),
        ] {
            assert!(!may(json!({}), json!({"spec": change})), "{change}");
        }
    }
}
