//! Tells when another scheduler holds a pod back for its queue, so that a slice would go unused.
//!
//! Volcano does not say so on the pod. It also caps a queue by what nodes advertise, so there a slice may be just what is missing.

use k8s_openapi::api::core::v1::{Pod, PodCondition};

use super::pods;

/// YuniKorn's.
const REASON: &str = "SchedulingSkipped";
/// Parts of KAI's messages. It checks the numbers in the Queue before it looks at any node, and
/// rewrites the message once the queue has room.
const MESSAGES: [&str; 2] = [
    "Non-preemptible workload is over quota",
    "quota has reached the allowable limit",
];

/// False when in doubt, since a pod that is wrongly taken to be held back never gets its slice.
pub fn waits_for_quota(pod: &Pod) -> bool {
    let says_so = |condition: &PodCondition| {
        let message = condition.message.as_deref().unwrap_or_default();
        condition.reason.as_deref() == Some(REASON)
            || MESSAGES.iter().any(|part| message.contains(part))
    };
    let mut refusals = pods::conditions(pod)
        .filter(|condition| condition.type_ == "PodScheduled" && condition.status == "False");
    pods::other_scheduler(pod).is_some() && refusals.any(says_so)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    const OVER_QUOTA: &str = "NonPreemptibleOverQuota: Non-preemptible workload is over quota. \
        Workload requested 3 GPUs, but team quota is 7 GPUs, while 7 GPUs are already allocated";

    fn pod(scheduler: &str, type_: &str, status: &str, message: &str) -> Pod {
        let condition =
            json!({"type": type_, "status": status, "reason": "Unschedulable", "message": message});
        from_value(json!({
            "spec": {"containers": [], "schedulerName": scheduler},
            "status": {"conditions": [condition]},
        }))
        .unwrap()
    }

    #[test]
    fn a_pod_is_held_back_only_on_its_schedulers_word() {
        let over_limit = |allocated: u32| {
            format!(
                "OverLimit: team quota has reached the allowable limit of GPUs. Limit is 2 GPUs, \
                currently {allocated} GPUs allocated and workload requested 7 GPUs."
            )
        };
        let in_a_pool = format!("Node-Pool 'a100': {OVER_QUOTA}");
        let (too_large, queue_is_full) = (over_limit(0), over_limit(2));
        let kai_lacks_slice = "no nodes with enough resources were found: \
            1 node(s) didn't have enough of mig profile: nvidia.com/mig-1g.10gb.";
        // The same whether the queue is full or no node advertises the slice.
        let volcano_waits =
            "pod group is not ready, 1 Pending, 1 minAvailable; Pending: 1 Unschedulable";
        let yunikorn_lacks_node = "request is waiting for cluster resources become available";
        let cases = [
            ("kai-scheduler", OVER_QUOTA, true),
            ("renamed", in_a_pool.as_str(), true),
            ("kai-scheduler", too_large.as_str(), true),
            ("kai-scheduler", queue_is_full.as_str(), true),
            ("kai-scheduler", kai_lacks_slice, false),
            ("kai-scheduler", "Unable to schedule pod", false),
            ("volcano", volcano_waits, false),
            ("volcano", "queue resource quota insufficient", false),
            ("yunikorn", yunikorn_lacks_node, false),
            ("default-scheduler", OVER_QUOTA, false),
        ];
        for (scheduler, message, expected) in cases {
            let pod = pod(scheduler, "PodScheduled", "False", message);
            assert_eq!(waits_for_quota(&pod), expected, "{scheduler}: {message}");
        }
    }

    #[test]
    fn yunikorn_says_it_by_the_reason() {
        let mut pod = pod("yunikorn", "PodScheduled", "False", "");
        assert!(!waits_for_quota(&pod));
        pod.status.as_mut().unwrap().conditions.as_mut().unwrap()[0].reason = Some(REASON.into());
        assert!(waits_for_quota(&pod));
    }

    #[test]
    fn only_a_refusal_to_schedule_counts() {
        assert!(!waits_for_quota(&Pod::default()));
        for (type_, status) in [("PodScheduled", "True"), ("Ready", "False")] {
            let pod = pod("kai-scheduler", type_, status, OVER_QUOTA);
            assert!(!waits_for_quota(&pod), "{type_}: {status}");
        }
    }
}
