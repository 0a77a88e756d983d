//! Has a Job's waiting pods made again when evidence has changed the answer, since a pod's request is fixed.
//!
//! Deleting such a pod would count as a failure, and suspending its Job does not. The marker goes into the same
//! patch as the suspension, so that any later leader resumes the Job.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Patch, PatchParams};
use kube::runtime::reflector::ObjectRef;
use kube::{Api, Resource as _, ResourceExt};
use serde_json::{Value, json};

use crate::admission::{ContainerDecision, limits};
use crate::api::admitted;
use crate::api::names::{Mode, REMADE, RESUME};
use crate::cluster::offers::Offers;
use crate::cluster::owner::{self, KUEUE};
use crate::cluster::{is_gone_or_changed, pods};
use crate::controller::caches::Caches;
use crate::controller::events::{Events, News};
use crate::controller::{Reconciler, first_error};
use crate::device::Resource;
use crate::sizing;

/// In case new pods do not come out as expected, as when another webhook has its say.
const MOST_TIMES: u32 = 5;

pub struct Backlog<'a> {
    events: &'a Events,
    /// By Job UID: the evidence on which its pods were last found to be right.
    settled: HashMap<String, Vec<Option<Resource>>>,
}

impl Reconciler for Backlog<'_> {
    const NAME: &'static str = "backlog";

    async fn pass(&mut self, caches: &Caches) -> Result<()> {
        let all = caches.pods.state();
        let mut by_job = BTreeMap::<&str, Vec<&Pod>>::new();
        for pod in all.iter().filter(|pod| !pods::is_finished(pod)) {
            owner::controller(pod, &["Job"])
                .into_iter()
                .for_each(|owner| by_job.entry(&owner.uid).or_default().push(pod));
        }
        self.settled
            .retain(|uid, _| by_job.contains_key(uid.as_str()));
        let (mut results, mut waiting) = (Vec::new(), Vec::new());
        for job in caches.jobs.state() {
            let own = by_job
                .get(job.uid().unwrap_or_default().as_str())
                .map_or(&[][..], Vec::as_slice);
            if job.annotations().contains_key(RESUME) {
                results.push(resume(caches, &job, own).await);
            } else if may_remake(&job, own) && own.iter().all(|pod| caches.is_managed(pod)) {
                waiting.push((job, own[0]));
            }
        }
        // The offers take a look at every node, and most passes have no use for them.
        if !waiting.is_empty() {
            let nodes = caches.gpu_nodes_with_nodes();
            let offers = Offers::anywhere(&nodes);
            for (job, pod) in waiting {
                results.push(self.review(caches, &job, pod, &offers).await);
            }
        }
        first_error(results)
    }
}

fn times_remade(job: &Job) -> u32 {
    job.annotations()
        .get(REMADE)
        .map_or(0, |text| text.parse().unwrap_or(MOST_TIMES))
}

fn suspension(job: &Job) -> Option<&str> {
    let mut conditions = job
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    conditions
        .find(|condition| condition.type_ == "Suspended")
        .map(|condition| condition.status.as_str())
}

/// Whether all its pods wait for GPUs, and nothing else decides when it runs.
fn may_remake(job: &Job, own: &[&Pod]) -> bool {
    let Some(spec) = &job.spec else { return false };
    let is_anothers = spec.suspend == Some(true)
        || suspension(job).is_some() && times_remade(job) == 0
        || spec
            .managed_by
            .as_ref()
            .is_some_and(|manager| manager != "kubernetes.io/job-controller")
        || job
            .owner_references()
            .iter()
            .any(|owner| owner.controller == Some(true) && owner.kind != "CronJob")
        || job.labels().keys().any(|label| label.starts_with(KUEUE));
    !is_anothers
        && times_remade(job) < MOST_TIMES
        && !own.is_empty()
        && own.iter().all(|pod| is_turned_away(pod))
}

/// By the stock scheduler: another one may have a queue of its own.
fn is_turned_away(pod: &Pod) -> bool {
    let scheduler = pod
        .spec
        .as_ref()
        .and_then(|spec| spec.scheduler_name.as_deref());
    let mut conditions = pod
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    pods::is_waiting(pod)
        && scheduler.is_none_or(|name| name == "default-scheduler")
        && conditions.any(|condition| condition.reason.as_deref() == Some("Unschedulable"))
        && pod
            .status
            .as_ref()
            .is_none_or(|status| status.nominated_node_name.is_none())
}

/// What each container's history calls for. While that stays the same, the pod need not be read again.
fn evidence(caches: &Caches, pod: &Pod, offers: &Offers) -> Vec<Option<Resource>> {
    let namespace = pod.namespace().unwrap_or_default();
    let advice = admitted::record(pod).into_values().flat_map(|admitted| {
        let workload = caches
            .workloads
            .get(&ObjectRef::new(&admitted.workload).within(&namespace));
        let runs = workload
            .as_ref()
            .and_then(|workload| Some(workload.status.as_ref()?.runs()))
            .unwrap_or_default();
        [false, true].map(|is_retried| {
            let spec = &workload.as_ref()?.spec;
            limits::advised(
                spec,
                sizing::need(&runs, &spec.query(admitted.size, 1.0, is_retried)),
                offers,
            )
        })
    });
    advice.collect()
}

impl<'a> Backlog<'a> {
    pub fn new(events: &'a Events) -> Self {
        Self {
            events,
            settled: HashMap::new(),
        }
    }

    async fn review(
        &mut self,
        caches: &Caches,
        job: &Arc<Job>,
        cached: &Pod,
        offers: &Offers<'_>,
    ) -> Result<()> {
        let (uid, evidence) = (
            job.uid().unwrap_or_default(),
            evidence(caches, cached, offers),
        );
        let is_unmeasured = !evidence.is_empty() && evidence.iter().all(Option::is_none);
        if is_unmeasured || self.settled.get(&uid) == Some(&evidence) {
            return Ok(());
        }
        let Some((pod, _, decision)) = caches.decide_again(cached).await? else {
            self.settled.insert(uid, evidence);
            return Ok(());
        };
        let differs = |decided: &&ContainerDecision| {
            let container = pods::containers(&pod).find(|container| container.name == decided.name);
            container.and_then(|container| pods::container_gpus(container).into_keys().next())
                != decided.given
        };
        let Some(changed) = decision
            .containers
            .iter()
            .find(differs)
            .filter(|_| decision.mode == Mode::Enforce)
        else {
            self.settled.insert(uid, evidence);
            return Ok(());
        };
        let times = (times_remade(job) + 1).to_string();
        if is_turned_away(&pod)
            && patch(caches, job, json!({RESUME: "true", REMADE: times}), true).await?
        {
            let message = format!(
                "Suspended for a moment, so that its waiting pods are made again. {}",
                changed.sentence
            );
            self.events
                .tell(
                    [job.object_ref(&())],
                    &News::normal("Resizing", message).on(&times),
                )
                .await;
        }
        Ok(())
    }
}

/// Only once its pods are gone: one that ends after the Job is resumed would count as failed.
async fn resume(caches: &Caches, job: &Job, own: &[&Pod]) -> Result<()> {
    let is_suspended = job
        .spec
        .as_ref()
        .is_some_and(|spec| spec.suspend == Some(true));
    let status = job.status.clone().unwrap_or_default();
    let has_ended = status
        .conditions
        .iter()
        .flatten()
        .any(|condition| ["Complete", "Failed"].contains(&condition.type_.as_str()));
    let is_still =
        suspension(job) == Some("True") && own.is_empty() && status.active.unwrap_or(0) == 0;
    if is_still || has_ended || !is_suspended {
        patch(caches, job, json!({RESUME: null}), false).await?;
    }
    Ok(())
}

/// False if the Job has changed since it was seen, which wakes this loop again.
async fn patch(caches: &Caches, job: &Job, annotations: Value, suspend: bool) -> Result<bool> {
    let api = Api::<Job>::namespaced(caches.client.clone(), &job.namespace().unwrap_or_default());
    let metadata = json!({"resourceVersion": job.resource_version(), "annotations": annotations});
    let patch = Patch::Merge(json!({"metadata": metadata, "spec": {"suspend": suspend}}));
    match api
        .patch(&job.name_any(), &PatchParams::default(), &patch)
        .await
    {
        Err(error) if is_gone_or_changed(&error) => Ok(false),
        result => result
            .map(|_| true)
            .context("cannot suspend or resume a Job"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;

    #[test]
    fn only_a_job_that_wholly_waits_and_that_no_one_else_queues_is_remade() {
        let may = |job: Value, change: Value| {
            let mut pod = json!({
                "spec": {"containers": [{"name": "a", "resources": {"limits": {"nvidia.com/gpu": "1"}}}]},
                "status": {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]},
            });
            let waiting: Pod = from_value(pod.clone()).unwrap();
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
