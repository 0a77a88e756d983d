//! Which waiting pods can be deleted so that their owner makes another, at no cost.

use std::fmt;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;

use super::kueue::PodSetName;
use super::owner;
use super::pods::{self, Counts};
use crate::api::{admitted, names};
use crate::text::one_line;

/// A Job counts only the pods that have this finalizer, as failed or as succeeded.
pub const JOB_TRACKING: &str = "batch.kubernetes.io/job-tracking";

/// Why migfit does not replace a pod.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Obstacle {
    NoOwner,
    OtherOwner(String),
    /// Kueue, another scheduler, or the manager or owner of its Job.
    ManagedBy(String),
    /// Its Job is suspended, ending or being deleted, or has not been read yet.
    JobIsStopping,
    /// Its Job has no `completions`, and makes no more pods once one has succeeded.
    JobMakesNoMorePods,
    /// It has another's finalizer, or lacks its Job's.
    Finalizers,
}

/// Follows "since".
impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoOwner => f.write_str("it has no owner that would make another"),
            Self::OtherOwner(kind) => write!(f, "its owner is a {}", one_line(kind, 63)),
            Self::ManagedBy(manager) => write!(f, "{} manages it", one_line(manager, 63)),
            Self::JobIsStopping => f.write_str("its Job is stopping"),
            Self::JobMakesNoMorePods => f.write_str("its Job would make no other"),
            Self::Finalizers => f.write_str("something else has changed its finalizers"),
        }
    }
}

/// The pod's controller, if that makes a new pod for one that is gone.
pub fn replacing_owner(pod: &impl ResourceExt) -> Option<&OwnerReference> {
    owner::controller(pod, &["Job", "ReplicaSet", "StatefulSet"])
}

/// The mark holds the pod's UID, so that one in a template or a copy means nothing.
pub fn is_marked(pod: &impl ResourceExt) -> bool {
    let mark = pod.annotations().get(names::REPLACING);
    mark.is_some() && mark == pod.meta().uid.as_ref()
}

/// Whether migfit gave some container another device than it asked for.
pub fn is_rewritten(pod: &impl ResourceExt) -> bool {
    let records = admitted::records(pod);
    records.values().any(|record| record.request.is_some())
}

/// What a new pod would ask for without migfit. Absent if that is what this one asks for.
pub fn gpus_as_written(pod: &Pod) -> Option<Counts> {
    let records = admitted::records(pod);
    let mut counts = Counts::new();
    let mut differs = false;
    for container in pods::containers(pod) {
        let own = pods::container_gpus(container);
        let record = records.get(&container.name);
        match record.and_then(|record| record.request.as_ref()) {
            Some(rewrite) if rewrite.to.as_ref().is_some_and(|to| own.contains_key(to)) => {
                counts.insert(rewrite.from.clone(), 1);
                differs = true;
            }
            _ => counts.extend(own),
        }
    }
    differs.then_some(counts)
}

/// As [`obstacle`], for a migfit that reads Kueue's admissions. The next pod of a Job is then held to the same one.
pub fn obstacle_beside_kueue(pod: &Pod, job: Option<&Job>) -> Option<Obstacle> {
    let is_admitted = job.is_some() && PodSetName::of(pod).is_some();
    owners_obstacle(pod, job)
        .or_else(|| kueues_obstacle(pod, job).filter(|_| !is_admitted))
        .or_else(|| own_obstacle(pod, job))
}

/// `job` is the pod's Job, if it has one.
pub fn obstacle(pod: &Pod, job: Option<&Job>) -> Option<Obstacle> {
    owners_obstacle(pod, job)
        .or_else(|| kueues_obstacle(pod, job))
        .or_else(|| own_obstacle(pod, job))
}

fn kueues_obstacle(pod: &Pod, job: Option<&Job>) -> Option<Obstacle> {
    let is_queued = owner::has_kueue_label(pod) || job.is_some_and(owner::has_kueue_label);
    is_queued.then(|| Obstacle::ManagedBy("Kueue".into()))
}

fn own_obstacle(pod: &Pod, job: Option<&Job>) -> Option<Obstacle> {
    if let Some(scheduler) = pods::other_scheduler(pod) {
        return Some(Obstacle::ManagedBy(scheduler.into()));
    }
    let expected = job.map(|_| JOB_TRACKING);
    (pod.finalizers() != expected.as_slice()).then_some(Obstacle::Finalizers)
}

/// As far as the pod's owner shows one.
pub fn owners_obstacle(pod: &impl ResourceExt, job: Option<&Job>) -> Option<Obstacle> {
    match (replacing_owner(pod), job) {
        (None, _) => Some(match controller_kind(pod) {
            Some(kind) => Obstacle::OtherOwner(kind.into()),
            None => Obstacle::NoOwner,
        }),
        (Some(_), Some(job)) => jobs_obstacle(job),
        (Some(owner), None) => (owner.kind == "Job").then_some(Obstacle::JobIsStopping),
    }
}

fn controller_kind(object: &impl ResourceExt) -> Option<&str> {
    Some(&owner::any_controller(object)?.kind)
}

fn jobs_obstacle(job: &Job) -> Option<Obstacle> {
    let Some(spec) = job.spec.as_ref().filter(|_| !is_stopping(job)) else {
        return Some(Obstacle::JobIsStopping);
    };
    if let Some(manager) = &spec.managed_by
        && manager != "kubernetes.io/job-controller"
    {
        return Some(Obstacle::ManagedBy(manager.clone()));
    }
    if let Some(kind) = controller_kind(job).filter(|kind| *kind != "CronJob") {
        return Some(Obstacle::ManagedBy(format!("a {kind}")));
    }
    let succeeded = job.status.as_ref().and_then(|status| status.succeeded);
    (spec.completions.is_none() && succeeded > Some(0)).then_some(Obstacle::JobMakesNoMorePods)
}

fn is_stopping(job: &Job) -> bool {
    let endings = ["SuccessCriteriaMet", "FailureTarget", "Complete", "Failed"];
    job.metadata.deletion_timestamp.is_some()
        || owner::is_suspended(job)
        || endings.iter().any(|type_| owner::has_condition(job, type_))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::Obstacle::*;
    use super::*;

    fn owned_by(version: &str, kind: &str) -> Value {
        let owner = json!({"apiVersion": version, "kind": kind, "controller": true});
        json!({"metadata": {"ownerReferences": [owner]}})
    }

    fn merged<T: serde::de::DeserializeOwned>(mut base: Value, change: Value) -> T {
        json_patch::merge(&mut base, &change);
        from_value(base).unwrap()
    }

    #[test]
    fn a_pod_needs_an_owner_that_makes_another_and_no_one_elses_claim() {
        let of_set = |change| obstacle(&merged(owned_by("apps/v1", "ReplicaSet"), change), None);
        let managed_by = |manager: &str| Some(ManagedBy(manager.into()));
        for (change, expected) in [
            (json!({}), None),
            (owned_by("apps/v1", "StatefulSet"), None),
            (json!({"metadata": null}), Some(NoOwner)),
            (
                owned_by("apps.kruise.io/v1", "StatefulSet"),
                Some(OtherOwner("StatefulSet".into())),
            ),
            (owned_by("batch/v1", "Job"), Some(JobIsStopping)),
            (
                json!({"metadata": {"labels": {"kueue.x-k8s.io/managed": "true"}}}),
                managed_by("Kueue"),
            ),
            (
                json!({"spec": {"schedulerName": "volcano"}}),
                managed_by("volcano"),
            ),
            (json!({"metadata": {"finalizers": ["a"]}}), Some(Finalizers)),
        ] {
            assert_eq!(of_set(change.clone()), expected, "{change}");
        }
    }

    #[test]
    fn a_jobs_pod_needs_a_job_that_runs_on_its_own_and_tracks_it() {
        let with_finalizers = |finalizers: &[&str]| -> Pod {
            let change = json!({"metadata": {"finalizers": finalizers}});
            merged(owned_by("batch/v1", "Job"), change)
        };
        let job = |change| -> Job { merged(json!({"spec": {"completions": 2}}), change) };
        let condition =
            |type_, status| json!({"status": {"conditions": [{"type": type_, "status": status}]}});
        let managed_by = |manager: &str| Some(ManagedBy(manager.into()));
        for (change, expected) in [
            (json!({"status": {"succeeded": 1}}), None),
            (json!({"spec": {"completions": null}}), None),
            (owned_by("batch/v1", "CronJob"), None),
            (condition("Suspended", "False"), None),
            (condition("FailureTarget", "True"), Some(JobIsStopping)),
            (json!({"spec": {"suspend": true}}), Some(JobIsStopping)),
            (
                json!({"metadata": {"deletionTimestamp": "2030-01-01T00:00:00Z"}}),
                Some(JobIsStopping),
            ),
            (
                json!({"spec": {"completions": null}, "status": {"succeeded": 1}}),
                Some(JobMakesNoMorePods),
            ),
            (json!({"spec": {"managedBy": "a/b"}}), managed_by("a/b")),
            (owned_by("v1", "JobSet"), managed_by("a JobSet")),
            (
                json!({"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "q"}}}),
                managed_by("Kueue"),
            ),
        ] {
            let pod = with_finalizers(&[JOB_TRACKING]);
            let found = obstacle(&pod, Some(&job(change.clone())));
            assert_eq!(found, expected, "{change}");
        }
        for finalizers in [&[][..], &[JOB_TRACKING, "other"]] {
            let found = obstacle(&with_finalizers(finalizers), Some(&job(json!({}))));
            assert_eq!(found, Some(Finalizers));
        }
    }

    #[test]
    fn beside_kueue_the_pod_of_an_admitted_job_can_be_replaced() {
        let queued = json!({"labels": {"kueue.x-k8s.io/queue-name": "q"}});
        let job: Job = from_value(json!({"metadata": queued, "spec": {}})).unwrap();
        let admitted = json!({"metadata": {
            "finalizers": [JOB_TRACKING],
            "annotations": {"kueue.x-k8s.io/workload": "w"},
            "labels": {"kueue.x-k8s.io/podset": "main"},
        }});
        let by_kueue = Some(ManagedBy("Kueue".into()));
        let mut pod: Pod = merged(owned_by("batch/v1", "Job"), admitted.clone());
        assert_eq!(obstacle(&pod, Some(&job)), by_kueue);
        assert_eq!(obstacle_beside_kueue(&pod, Some(&job)), None);
        pod.annotations_mut().clear();
        assert_eq!(obstacle_beside_kueue(&pod, Some(&job)), by_kueue);
        let queued_itself = merged(owned_by("apps/v1", "ReplicaSet"), admitted);
        assert_eq!(obstacle_beside_kueue(&queued_itself, None), by_kueue);
    }

    #[test]
    fn a_mark_counts_only_on_the_pod_that_it_names() {
        let marked = |metadata| is_marked(&merged::<Pod>(json!({}), json!({"metadata": metadata})));
        let mark = json!({names::REPLACING: "u"});
        assert!(marked(json!({"uid": "u", "annotations": mark})));
        assert!(!marked(json!({"uid": "copy", "annotations": mark})));
        assert!(!marked(json!({})));
    }
}
