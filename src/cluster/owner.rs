//! What a pod's owner will do if the pod is slow, or fails.

use jiff::Timestamp;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;

use super::pods;
use crate::api::kueue;

const DEFAULT_BACKOFF_LIMIT: i32 = 6;
pub const COMPLETION_INDEX: &str = "batch.kubernetes.io/job-completion-index";
const INDEX_FAILURES: &str = "batch.kubernetes.io/job-index-failure-count";
pub const INDEX_FAILURE_COUNTS: [&str; 2] = [
    INDEX_FAILURES,
    "batch.kubernetes.io/job-index-ignored-failure-count",
];
/// A Job counts restarts in place against its limit, and two can pass before the pod is evicted.
const FAILURES_BEFORE_EVICTION: i64 = 3;
pub const REPLACING_KINDS: &[&str] = &[
    "ReplicaSet",
    "StatefulSet",
    "DaemonSet",
    "ReplicationController",
];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Owner {
    /// This pod's part of what is left of its Job's deadline.
    pub deadline_seconds: Option<i64>,
    /// A new pod will follow one that runs out of memory.
    pub will_retry: bool,
    /// A new pod will follow one that is evicted.
    pub will_replace: bool,
    pub is_queued_by_kueue: bool,
}

/// Of whatever kind.
pub fn any_controller(object: &impl ResourceExt) -> Option<&OwnerReference> {
    let mut owners = object.owner_references().iter();
    owners.find(|owner| owner.controller == Some(true))
}

/// The pod's controller, if that is of one of these built-in kinds.
pub fn controller<'a>(pod: &'a impl ResourceExt, kinds: &[&str]) -> Option<&'a OwnerReference> {
    pod.owner_references().iter().find(|owner| {
        owner.controller == Some(true)
            && kinds.contains(&owner.kind.as_str())
            && ["v1", "apps/v1", "batch/v1"].contains(&owner.api_version.as_str())
    })
}

pub fn has_failed_pods(job: &Job) -> bool {
    failed_pods(job) > 0
}

pub fn is_suspended(job: &Job) -> bool {
    job.spec.as_ref().and_then(|spec| spec.suspend) == Some(true)
}

pub fn has_condition(job: &Job, type_: &str) -> bool {
    let statuses = job.status.iter();
    let mut conditions = statuses.flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == type_ && condition.status == "True")
}

impl Owner {
    pub fn of(pod: &Pod, job: Option<&Job>, now: Timestamp) -> Self {
        let mut owner = Self {
            deadline_seconds: None,
            will_retry: controller(pod, &["ReplicaSet"]).is_some(),
            will_replace: controller(pod, REPLACING_KINDS).is_some(),
            is_queued_by_kueue: has_kueue_label(pod),
        };
        if let Some(job) = job {
            let failures_per_oom = if restarts_in_place(pod) {
                FAILURES_BEFORE_EVICTION
            } else {
                1
            };
            owner.deadline_seconds = seconds_for_one_pod(job, now);
            owner.will_retry |= survives_failures(job, pod, failures_per_oom);
            owner.will_replace |= survives_failures(job, pod, 1);
            owner.is_queued_by_kueue |= has_kueue_label(job);
        }
        owner
    }
}

/// A Job's deadline is for all its completions, which run `parallelism` at a time.
fn seconds_for_one_pod(job: &Job, now: Timestamp) -> Option<i64> {
    let spec = job.spec.as_ref()?;
    let status = job.status.as_ref();
    let started = status.and_then(|status| status.start_time.as_ref());
    let spent = started.map_or(0, |time| now.duration_since(time.0).as_secs().max(0));
    let kueues = job.labels().get(kueue::MAX_SECONDS_LABEL);
    let kueues = kueues.and_then(|seconds| seconds.parse().ok());
    let deadline = spec
        .active_deadline_seconds
        .into_iter()
        .chain(kueues)
        .min()?;
    let left = deadline.saturating_sub(spent).max(0);
    let succeeded = status.and_then(|status| status.succeeded).unwrap_or(0);
    let remaining = spec.completions.unwrap_or(1).saturating_sub(succeeded);
    let at_once = spec.parallelism.unwrap_or(1);
    let rounds = remaining
        .max(1)
        .unsigned_abs()
        .div_ceil(at_once.max(1).unsigned_abs());
    Some(left / i64::from(rounds))
}

pub fn has_kueue_label(object: &impl ResourceExt) -> bool {
    object
        .labels()
        .keys()
        .any(|label| label.starts_with(kueue::PREFIX))
}

/// Whether a new pod of the Job does the same work as a failed one, by their indexes.
pub fn is_retry_of(job: &Job, index: Option<&String>, failed_index: Option<&String>) -> bool {
    let spec = job.spec.as_ref();
    let counts = spec
        .into_iter()
        .flat_map(|spec| [spec.completions, spec.parallelism]);
    let has_one_pod = counts.flatten().all(|count| count <= 1);
    has_one_pod || index.is_some() && index == failed_index
}

fn restarts_in_place(pod: &Pod) -> bool {
    let Some(spec) = &pod.spec else { return false };
    let mut with_gpus =
        pods::containers(pod).filter(|container| !pods::container_gpus(container).is_empty());
    spec.restart_policy.as_deref() != Some("Never")
        || with_gpus.any(|container| pods::restarts_in_place(pod, container))
}

fn failed_pods(job: &Job) -> i64 {
    let Some(status) = &job.status else { return 0 };
    let terminated = status.uncounted_terminated_pods.as_ref();
    let uncounted = terminated.and_then(|pods| pods.failed.as_ref());
    i64::from(status.failed.unwrap_or(0)) + uncounted.map_or(0, Vec::len) as i64
}

/// Pods that run side by side share one limit, and could each fail that often.
fn survives_failures(job: &Job, pod: &Pod, failures: i64) -> bool {
    let Some(spec) = &job.spec else { return false };
    if let Some(policy) = &spec.pod_failure_policy {
        let mut on_exit_codes = policy
            .rules
            .iter()
            .filter(|rule| rule.on_exit_codes.is_some());
        if on_exit_codes.any(|rule| rule.action.starts_with("Fail")) {
            return false;
        }
    }
    if let Some(limit) = spec.backoff_limit_per_index
        && index_failures(pod) >= limit
    {
        return false;
    }
    let limit = match (spec.backoff_limit, spec.backoff_limit_per_index) {
        (Some(limit), _) => limit,
        // Kubernetes' default where each index has a limit of its own.
        (None, Some(_)) => i32::MAX,
        (None, None) => DEFAULT_BACKOFF_LIMIT,
    };
    let mut at_once = spec.parallelism.unwrap_or(1);
    if let Some(completions) = spec.completions {
        at_once = at_once.min(completions);
    }
    failed_pods(job) + failures * i64::from(at_once.max(1)) <= i64::from(limit)
}

fn index_failures(pod: &Pod) -> i32 {
    let count = pod.annotations().get(INDEX_FAILURES);
    count.and_then(|text| text.parse().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_pod_that_restarts_in_place_needs_an_owner_that_replaces_it() {
        let of = |version: &str, kind: &str, limit: Option<i32>| {
            let owner = json!({"apiVersion": version, "kind": kind, "name": "o", "uid": "u", "controller": true});
            let pod = json!({"metadata": {"ownerReferences": [owner]}, "spec": {"restartPolicy": "OnFailure"}});
            let job =
                limit.map(|limit| from_value(json!({"spec": {"backoffLimit": limit}})).unwrap());
            let owner = Owner::of(
                &from_value(pod).unwrap(),
                job.as_ref(),
                Timestamp::UNIX_EPOCH,
            );
            (owner.will_retry, owner.will_replace)
        };
        assert_eq!(of("apps/v1", "ReplicaSet", None), (true, true));
        assert_eq!(of("apps/v1", "StatefulSet", None), (false, true));
        assert_eq!(of("argoproj.io/v1alpha1", "Workflow", None), (false, false));
        assert_eq!(
            [0, 2, 3].map(|limit| of("batch/v1", "Job", Some(limit))),
            [(false, false), (false, true), (true, true)]
        );
    }

    #[test]
    fn what_is_left_of_a_deadline_is_shared_among_the_remaining_completions() {
        let started = "2026-01-01T00:00:00Z";
        let later = "2026-01-01T00:10:00Z";
        for (mut spec, succeeded, now, expected) in [
            (json!({}), 0, started, 3600),
            (json!({}), 0, later, 3000),
            (json!({}), 0, "2026-01-02T00:00:00Z", 0),
            (json!({"parallelism": 4}), 0, started, 3600),
            (json!({"completions": 10}), 0, started, 360),
            (json!({"completions": 10}), 4, later, 500),
            (
                json!({"completions": 10, "parallelism": 4}),
                0,
                started,
                1200,
            ),
            (json!({"completions": 10, "parallelism": 4}), 6, later, 3000),
            (
                json!({"completions": 0, "parallelism": 0}),
                0,
                started,
                3600,
            ),
        ] {
            spec["activeDeadlineSeconds"] = 3600.into();
            let status = json!({"startTime": started, "succeeded": succeeded});
            let job = from_value(json!({"spec": spec, "status": status})).unwrap();
            let seconds = seconds_for_one_pod(&job, now.parse().unwrap());
            assert_eq!(seconds, Some(expected), "{spec} {status} {now}");
        }
    }

    #[test]
    fn kueues_maximum_execution_time_is_a_deadline() {
        for (own, expected) in [(None, 600), (Some(900), 600), (Some(60), 60)] {
            let metadata = json!({"labels": {kueue::MAX_SECONDS_LABEL: "600"}});
            let job = json!({"metadata": metadata, "spec": {"activeDeadlineSeconds": own}});
            let seconds = seconds_for_one_pod(&from_value(job).unwrap(), Timestamp::UNIX_EPOCH);
            assert_eq!(seconds, Some(expected));
        }
    }

    #[test]
    fn a_job_retries_while_all_its_running_pods_could_fail() {
        let fails_fast = json!({"rules": [{"action": "FailJob", "onExitCodes": {"operator": "In", "values": [1]}}]});
        for (spec, status, expected) in [
            (json!({}), json!({}), true),
            (json!({"backoffLimit": 0}), json!({}), false),
            (json!({"backoffLimit": 2}), json!({"failed": 1}), true),
            (
                json!({"backoffLimit": 2}),
                json!({"failed": 1, "uncountedTerminatedPods": {"failed": ["u"]}}),
                false,
            ),
            (json!({"parallelism": 16}), json!({}), false),
            (
                json!({"parallelism": 16, "backoffLimitPerIndex": 2}),
                json!({"failed": 90}),
                true,
            ),
            (json!({"backoffLimitPerIndex": 1}), json!({}), false),
            (json!({"podFailurePolicy": fails_fast}), json!({}), false),
        ] {
            let pod = json!({"metadata": {"annotations": {INDEX_FAILURES: "1"}}, "spec": {"restartPolicy": "Never"}});
            let job = from_value(json!({"spec": spec, "status": status})).unwrap();
            assert_eq!(
                Owner::of(&from_value(pod).unwrap(), Some(&job), Timestamp::UNIX_EPOCH).will_retry,
                expected,
                "{spec} {status}"
            );
        }
    }

    #[test]
    fn a_gpu_containers_own_restart_rules_count_as_restarting_in_place() {
        let rule =
            |action| json!([{"action": action, "exitCodes": {"operator": "In", "values": [1]}}]);
        for (policy, rules, others_rules, in_place) in [
            ("Never", json!(null), json!(null), false),
            ("Never", json!(null), rule("Restart"), false),
            ("OnFailure", json!(null), json!(null), true),
            ("Never", rule("Restart"), json!(null), true),
            ("Never", json!(null), rule("RestartAllContainers"), true),
        ] {
            let resources = json!({"limits": {"nvidia.com/gpu": "1"}});
            let main = json!({"name": "main", "restartPolicy": policy, "restartPolicyRules": rules, "resources": resources});
            let other = json!({"name": "other", "restartPolicyRules": others_rules});
            let pod = json!({"spec": {"restartPolicy": "Never", "containers": [main, other]}});
            let pod = from_value(pod).unwrap();
            let job = from_value(json!({"spec": {"backoffLimit": 2}})).unwrap();
            let owner = Owner::of(&pod, Some(&job), Timestamp::UNIX_EPOCH);
            assert_eq!(owner.will_retry, !in_place, "{main} {other}");
        }
    }
}
