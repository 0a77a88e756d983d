//! What a pod's owner will do if the pod is slow, or fails.

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

const DEFAULT_BACKOFF_LIMIT: i32 = 6;
const INDEX_FAILURES: &str = "batch.kubernetes.io/job-index-failure-count";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Owner {
    pub deadline_seconds: Option<i64>,
    /// A new pod will follow one that runs out of memory.
    pub will_retry: bool,
}

pub fn job_name(pod: &Pod) -> Option<&str> {
    let mut owners = pod.owner_references().iter();
    owners
        .find(|owner| owner.kind == "Job" && owner.api_version == "batch/v1")
        .map(|owner| owner.name.as_str())
}

impl Owner {
    pub fn of(pod: &Pod, job: Option<&Job>) -> Self {
        Self {
            deadline_seconds: job.and_then(|job| job.spec.as_ref()?.active_deadline_seconds),
            will_retry: job.is_some_and(|job| has_retries_left(job, pod)),
        }
    }
}

/// Pods that run side by side share one limit, and could all fail together.
fn has_retries_left(job: &Job, pod: &Pod) -> bool {
    let Some(spec) = &job.spec else { return false };
    let mut rules = spec.pod_failure_policy.iter().flat_map(|policy| &policy.rules);
    let is_replaced = pod.spec.as_ref().is_some_and(|spec| spec.restart_policy.as_deref() == Some("Never"));
    if !is_replaced || rules.any(|rule| rule.action.starts_with("Fail") && rule.on_exit_codes.is_some()) {
        return false;
    }
    let status = job.status.clone().unwrap_or_default();
    let uncounted =
        status.uncounted_terminated_pods.and_then(|pods| pods.failed).map_or(0, |uids| uids.len());
    let failed = i64::from(status.failed.unwrap_or(0)) + uncounted as i64;
    let at_once = spec.parallelism.unwrap_or(1).min(spec.completions.unwrap_or(i32::MAX)).max(1);
    let limit = spec
        .backoff_limit
        .unwrap_or(spec.backoff_limit_per_index.map_or(DEFAULT_BACKOFF_LIMIT, |_| i32::MAX));
    let index_failures =
        pod.annotations().get(INDEX_FAILURES).and_then(|text| text.parse().ok()).unwrap_or(0);
    failed + i64::from(at_once) <= i64::from(limit)
        && spec.backoff_limit_per_index.is_none_or(|limit| index_failures < limit)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_job_retries_while_all_its_running_pods_could_fail() {
        let fails_fast =
            json!({"rules": [{"action": "FailJob", "onExitCodes": {"operator": "In", "values": [1]}}]});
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
            (json!({"parallelism": 16, "backoffLimitPerIndex": 2}), json!({"failed": 90}), true),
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
