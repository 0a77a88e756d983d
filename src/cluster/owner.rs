//! What a pod's owner will do if the pod is slow, or fails.

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;

const DEFAULT_BACKOFF_LIMIT: i32 = 6;
const INDEX_FAILURES: &str = "batch.kubernetes.io/job-index-failure-count";
/// A Job counts restarts in place against its limit, and two can pass before the pod is evicted.
const FAILURES_BEFORE_EVICTION: i64 = 3;
pub const KUEUE: &str = "kueue.x-k8s.io/";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Owner {
    pub deadline_seconds: Option<i64>,
    /// A new pod will follow one that runs out of memory.
    pub will_retry: bool,
    /// A new pod will follow one that is evicted.
    pub will_replace: bool,
    pub is_queued_by_kueue: bool,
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

impl Owner {
    pub fn of(pod: &Pod, job: Option<&Job>) -> Self {
        let restarts_in_place = pod
            .spec
            .as_ref()
            .is_some_and(|spec| spec.restart_policy.as_deref() != Some("Never"));
        let bears = |failures| job.is_some_and(|job| bears_failures(job, pod, failures));
        let mut labels = pod
            .labels()
            .keys()
            .chain(job.into_iter().flat_map(|job| job.labels().keys()));
        Self {
            deadline_seconds: job.and_then(|job| job.spec.as_ref()?.active_deadline_seconds),
            will_retry: bears(if restarts_in_place {
                FAILURES_BEFORE_EVICTION
            } else {
                1
            }) || controller(pod, &["ReplicaSet"]).is_some(),
            will_replace: bears(1)
                || controller(
                    pod,
                    &[
                        "ReplicaSet",
                        "StatefulSet",
                        "DaemonSet",
                        "ReplicationController",
                    ],
                )
                .is_some(),
            is_queued_by_kueue: labels.any(|label| label.starts_with(KUEUE)),
        }
    }
}

fn failed_pods(job: &Job) -> i64 {
    job.status.as_ref().map_or(0, |status| {
        let uncounted = status
            .uncounted_terminated_pods
            .as_ref()
            .and_then(|pods| pods.failed.as_ref());
        i64::from(status.failed.unwrap_or(0)) + uncounted.map_or(0, Vec::len) as i64
    })
}

/// Pods that run side by side share one limit, and could each fail that often.
fn bears_failures(job: &Job, pod: &Pod, failures: i64) -> bool {
    let Some(spec) = &job.spec else { return false };
    let mut rules = spec
        .pod_failure_policy
        .iter()
        .flat_map(|policy| &policy.rules);
    let at_once = spec
        .parallelism
        .unwrap_or(1)
        .min(spec.completions.unwrap_or(i32::MAX))
        .max(1);
    let limit = spec.backoff_limit.unwrap_or(
        spec.backoff_limit_per_index
            .map_or(DEFAULT_BACKOFF_LIMIT, |_| i32::MAX),
    );
    let index_failures = pod
        .annotations()
        .get(INDEX_FAILURES)
        .and_then(|text| text.parse().ok())
        .unwrap_or(0);
    !rules.any(|rule| rule.action.starts_with("Fail") && rule.on_exit_codes.is_some())
        && failed_pods(job) + failures * i64::from(at_once) <= i64::from(limit)
        && spec
            .backoff_limit_per_index
            .is_none_or(|limit| index_failures < limit)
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
            let owner = Owner::of(&from_value(pod).unwrap(), job.as_ref());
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
                Owner::of(&from_value(pod).unwrap(), Some(&job)).will_retry,
                expected,
                "{spec} {status}"
            );
        }
    }
}
