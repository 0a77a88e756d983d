//! What to do about pods that ask for more than their admission paid for. No I/O.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use crate::api::pricing::PricingRecord;
use crate::cluster::kueue::{PodSetSummary, WorkloadSummary};
use crate::cluster::pod_summary::PodSummary;
use crate::device::{Prices, Resource, Shares};

/// A pod that has run this long would lose too much if its Job were stopped.
const WORTH_WAITING_FOR: SignedDuration = SignedDuration::from_mins(10);

/// For the replacer to make a Job's waiting pod again, which stops none of its others.
const TIME_TO_REPLACE: SignedDuration = SignedDuration::from_secs(30);

#[derive(Debug, PartialEq)]
pub enum Step {
    Nothing,
    /// The gates of its pods hold nothing back.
    Ungate,
    /// Its other pods finish first.
    Wait(Overrun),
    Requeue(Overrun, PricingRecord),
}

#[derive(Debug, PartialEq)]
pub struct Overrun {
    pub pod: String,
    pub cost: Shares,
    pub paid: Shares,
}

/// `pods` are those of the Workload that ask for GPUs, and are not ending. The Workload is absent if it is gone.
pub fn step(
    workload: Option<&WorkloadSummary>,
    pods: &[Arc<PodSummary>],
    prices: &Prices,
    leading_since: Timestamp,
    now: Timestamp,
) -> Step {
    let ungate = || match pods.iter().any(|pod| pod.is_gated) {
        true => Step::Ungate,
        false => Step::Nothing,
    };
    let Some(workload) = workload.filter(|workload| !workload.is_finished) else {
        return ungate();
    };
    // Kueue is taking its pods away.
    if !workload.is_active || workload.admitted_by.is_none() {
        return Step::Nothing;
    }
    let is_a_jobs = workload.owner().is_some_and(|owner| owner.kind == "Job");
    let may_be_replaced = |pod: &PodSummary| {
        let created = pod.creation_timestamp().map(|time| time.0);
        let since = created.map_or(leading_since, |created| created.max(leading_since));
        is_a_jobs && pod.is_waiting() && now.duration_since(since) < TIME_TO_REPLACE
    };
    let (mut over, mut has_long_runs) = (Vec::new(), false);
    for pod in pods.iter().filter(|pod| !may_be_replaced(pod)) {
        let set = (pod.pod_set.as_ref()).and_then(|name| workload.pod_set(&name.pod_set));
        match set.and_then(|set| Some((&**pod, set, overrun(pod, set, prices)?))) {
            Some(found) => over.push(found),
            None => {
                let age = pod.started.map(|started| now.duration_since(started));
                has_long_runs |= age > Some(WORTH_WAITING_FOR);
            }
        }
    }
    // Pods that work together would wait for the gated one for ever.
    let can_wait = is_a_jobs && workload.pod_sets.iter().all(|set| !set.has_subdomain);
    let record = after_requeue(workload, &over, prices);
    match over.into_iter().max_by_key(|(.., overrun)| overrun.cost) {
        None => ungate(),
        Some((.., most)) if can_wait && has_long_runs => Step::Wait(most),
        Some((.., most)) => Step::Requeue(most, record),
    }
}

fn overrun(pod: &PodSummary, set: &PodSetSummary, prices: &Prices) -> Option<Overrun> {
    let (cost, paid) = (prices.total(&pod.requests.gpus), set.paid?);
    // A slice gets dearer when a model joins on which it is a larger part. That is no reason to stop a run.
    let runs_on_slices =
        pod.node_name.is_some() && !pod.requests.gpus.contains_key(&Resource::Card);
    (set.was_rebated() && cost > paid && !runs_on_slices).then(|| Overrun {
        pod: pod.name_any(),
        cost,
        paid,
    })
}

/// Each requeue but one raises a floor, and a pod set at full price is never requeued. So there is no loop.
fn after_requeue(
    workload: &WorkloadSummary,
    over: &[(&PodSummary, &PodSetSummary, Overrun)],
    prices: &Prices,
) -> PricingRecord {
    let mut record = workload.record.clone().unwrap_or_default();
    let has_missed_before = record.has_missed_webhook;
    for (pod, set, Overrun { cost, .. }) in over {
        let before = set.floor();
        record.has_missed_webhook |= !pod.is_gated;
        let floor = if !pod.is_gated && !has_missed_before {
            // The webhook may well give the next one a slice.
            before
        } else if *cost > before {
            *cost
        } else {
            // Kueue charges otherwise than migfit reckons.
            set.full_price(prices)
        };
        let noted = record.pod_sets.entry(set.name.clone()).or_default();
        noted.floor = floor.max(noted.floor);
    }
    record.is_requeuing = true;
    record
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::api::kueue;
    use crate::api::names::{GPU_SHARES, PRICING, REBATE, REQUEUE_GATE};
    use crate::device::catalog;

    const CARD: &str = "nvidia.com/gpu";
    const SMALL: &str = "nvidia.com/mig-1g.10gb";
    const LARGER: &str = "nvidia.com/mig-2g.20gb";

    fn spec(resource: &str) -> Value {
        json!({"containers": [{"resources": {"limits": {resource: "1"}}}]})
    }

    /// A Job's, which has paid 4 shares.
    fn workload(change: impl FnOnce(&mut Value)) -> WorkloadSummary {
        let mut template = json!({"spec": spec(CARD)});
        template["spec"]["overhead"] = json!({REBATE: "24"});
        let assignment = json!({"name": "main", "count": 2, "resourceUsage": {GPU_SHARES: "8"}});
        let mut workload = json!({
            "metadata": {"ownerReferences": [{"kind": "Job", "controller": true}]},
            "spec": {"podSets": [{"name": "main", "count": 2, "template": template}]},
            "status": {"admission": {"podSetAssignments": [assignment]}},
        });
        change(&mut workload);
        from_value(workload).unwrap()
    }

    fn pod(resource: &str, change: Value) -> Arc<PodSummary> {
        let metadata = json!({
            "name": "p",
            "annotations": {kueue::WORKLOAD_ANNOTATION: "w"},
            "labels": {kueue::POD_SET_LABEL: "main"},
            "ownerReferences": [{}],
        });
        let mut pod = json!({"metadata": metadata, "spec": spec(resource)});
        json_patch::merge(&mut pod, &change);
        Arc::new(from_value(pod).unwrap())
    }

    fn gated(resource: &str) -> Arc<PodSummary> {
        pod(
            resource,
            json!({"spec": {"schedulingGates": [{"name": REQUEUE_GATE}]}}),
        )
    }

    fn running(resource: &str, minutes: i64) -> Arc<PodSummary> {
        let started = Timestamp::UNIX_EPOCH - SignedDuration::from_mins(minutes);
        pod(
            resource,
            json!({"spec": {"nodeName": "a"}, "status": {"startTime": started}}),
        )
    }

    fn step_for(workload: Option<&WorkloadSummary>, pods: &[Arc<PodSummary>]) -> Step {
        let prices = Prices::new([&catalog::model("a100-80gb").unwrap()]);
        step(
            workload,
            pods,
            &prices,
            Timestamp::MIN,
            Timestamp::UNIX_EPOCH,
        )
    }

    fn summary(step: Step) -> String {
        match step {
            Step::Requeue(_, record) => format!("floor {}", record.pod_sets["main"].floor.0),
            Step::Wait(_) => "Wait".into(),
            other => format!("{other:?}"),
        }
    }

    #[test]
    fn a_workload_is_requeued_for_a_pod_that_it_has_not_paid_for() {
        let of_a_job = workload(|_| {});
        for (pods, expected) in [
            (vec![running(SMALL, 1), pod(SMALL, json!({}))], "Nothing"),
            (vec![gated(SMALL)], "Ungate"),
            (vec![gated(LARGER)], "floor 8"),
            (vec![gated(CARD), gated(LARGER)], "floor 28"),
            (vec![pod(CARD, json!({}))], "floor 0"),
            (
                vec![pod(
                    CARD,
                    json!({"metadata": {"creationTimestamp": Timestamp::UNIX_EPOCH}}),
                )],
                "Nothing",
            ),
            (vec![running(CARD, 60)], "floor 0"),
            (vec![running(CARD, 1), running(SMALL, 60)], "Wait"),
            (vec![running(LARGER, 1)], "Nothing"),
            (vec![gated(LARGER), running(SMALL, 9)], "floor 8"),
            (vec![gated(LARGER), running(SMALL, 11)], "Wait"),
        ] {
            assert_eq!(
                summary(step_for(Some(&of_a_job), &pods)),
                expected,
                "{pods:?}"
            );
        }
    }

    #[test]
    fn that_depends_on_the_workloads_state_and_kind() {
        let pods = [gated(LARGER), running(SMALL, 60)];
        assert_eq!(step_for(None, &pods), Step::Ungate);
        let finished = json!([{"type": "Finished", "status": "True"}]);
        for (parent, key, value, expected) in [
            ("/spec", "active", json!(false), "Nothing"),
            ("/status", "admission", json!(null), "Nothing"),
            ("/status", "conditions", finished, "Ungate"),
            (
                "/spec/podSets/0/template/spec",
                "overhead",
                json!(null),
                "Ungate",
            ),
            (
                "/spec/podSets/0/template/spec",
                "subdomain",
                json!("peers"),
                "floor 8",
            ),
            (
                "/metadata/ownerReferences/0",
                "kind",
                json!("JobSet"),
                "floor 8",
            ),
        ] {
            let changed = workload(|it| it.pointer_mut(parent).unwrap()[key] = value);
            assert_eq!(summary(step_for(Some(&changed), &pods)), expected, "{key}");
        }
    }

    #[test]
    fn requeues_that_do_not_help_lead_to_the_full_price() {
        for (pod, expected) in [(gated(LARGER), [8, 28]), (pod(CARD, json!({})), [0, 28])] {
            let mut record = PricingRecord::default();
            for floor in expected {
                let annotations = json!({PRICING: json!(record).to_string()});
                let again = workload(|it| it["metadata"]["annotations"] = annotations);
                let Step::Requeue(_, next) = step_for(Some(&again), std::slice::from_ref(&pod))
                else {
                    panic!("{record:?}")
                };
                assert!(next.is_requeuing);
                assert_eq!(next.pod_sets["main"].floor, Shares(floor));
                record = next;
            }
        }
    }
}
