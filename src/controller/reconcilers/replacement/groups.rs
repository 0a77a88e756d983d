//! Groups the waiting pods that would get the same answer, and puts the groups in turn. No I/O.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::batch::v1::Job;
use kube::ResourceExt;
use serde_json::json;

use crate::api::names;
use crate::cluster::pod_summary::PodSummary;
use crate::cluster::turns::in_turns;
use crate::cluster::{owner, planner_input, replacement};

/// The load, quotas, deadlines and ConfigMaps all change without a sign on the pod.
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(3);

/// A pod, and what else its answer depends on.
pub struct WaitingPod {
    pub summary: Arc<PodSummary>,
    pub job: Option<Arc<Job>>,
    /// The versions of its GpuWorkloads.
    pub evidence: Vec<String>,
    pub has_room: Option<bool>,
    /// How often its predecessors have been replaced to no avail.
    pub tries: usize,
}

pub struct Group {
    pub key: u64,
    /// Equal for groups that wait for the same devices, and are sized by the same means.
    demand: u64,
    /// In the order of the queue. There is at least one.
    pub pods: Vec<WaitingPod>,
}

impl Group {
    pub fn namespace(&self) -> Option<String> {
        self.pods.first()?.summary.namespace()
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl WaitingPod {
    fn demand(&self) -> u64 {
        let pod = &self.summary;
        hash((
            &pod.metadata.namespace,
            &pod.requests.gpus,
            pod.constraints.as_ref().map(|rules| rules.key()),
            pod.annotations().contains_key(names::ADMITTED),
            pod.annotations().get(names::MEMORY),
            self.evidence.is_empty(),
            self.has_room,
            replacement::owners_obstacle(&**pod, self.job.as_deref()),
            self.job.as_deref().is_some_and(owner::has_kueue_label),
            // Each admission has its own price.
            pod.pod_set.as_ref().map(|name| &name.workload),
        ))
    }

    fn key(&self, demand: u64) -> u64 {
        let pod = &self.summary;
        let mut annotations: Vec<_> = pod.annotations().iter().collect();
        annotations.retain(|(key, _)| key.starts_with(names::PREFIX) && *key != names::DECISION);
        let owner = pod.owner_references().first();
        // With no admission record, only the owner tells what a pod runs.
        let is_of_its_own_kind = !pod.annotations().contains_key(names::ADMITTED)
            || self.job.as_deref().is_some_and(has_own_limits);
        let own = owner.map(|owner| &owner.uid).or(pod.metadata.uid.as_ref());
        let spec = self.job.as_ref().and_then(|job| job.spec.as_ref());
        hash((
            demand,
            annotations,
            &self.evidence,
            (pod.requests.millicores, pod.requests.memory, pod.priority),
            (owner.map(|owner| &owner.kind), pod.restarts_always),
            own.filter(|_| is_of_its_own_kind),
            spec.map(|spec| {
                let limits = [spec.backoff_limit, spec.backoff_limit_per_index];
                let policy = json!(spec.pod_failure_policy).to_string();
                (limits, spec.parallelism, spec.completions, policy)
            }),
        ))
    }
}

/// What is left of a deadline or of the retries differs from Job to Job.
fn has_own_limits(job: &Job) -> bool {
    let spec = job.spec.as_ref();
    owner::has_failed_pods(job) || spec.is_some_and(|spec| spec.active_deadline_seconds.is_some())
}

/// In the order of the queue, by their first pods.
pub fn group(mut pods: Vec<WaitingPod>) -> Vec<Group> {
    // A pod that has come back leads its equals, so that its tries count for them too.
    pods.sort_by_cached_key(|pod| {
        let rank = planner_input::rank(&pod.summary);
        (rank, Reverse(pod.tries), pod.summary.name_any())
    });
    let mut groups = Vec::<Group>::new();
    let mut indices = HashMap::new();
    for pod in pods {
        let demand = pod.demand();
        let key = pod.key(demand);
        let index = *indices.entry(key).or_insert(groups.len());
        match groups.get_mut(index) {
            Some(group) => group.pods.push(pod),
            None => groups.push(Group {
                key,
                demand,
                pods: vec![pod],
            }),
        }
    }
    groups
}

/// Those that are due a look, the longest unseen first. Each demand has a turn before any has a second,
/// so that thousands of workloads in one queue do not hide a pod that could use an empty card.
/// So has each namespace.
pub fn due(mut groups: Vec<Group>, looked_at: &HashMap<u64, Instant>, now: Instant) -> Vec<Group> {
    let last_look = |group: &Group| looked_at.get(&group.key).copied();
    groups.retain(|group| last_look(group).is_none_or(|at| now >= at + LOOK_AGAIN_AFTER));
    groups.sort_by_key(last_look);
    in_turns(in_turns(groups, |group| group.demand), Group::namespace)
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use serde_json::{Value, from_value};

    use super::*;

    /// Of a Job of its own.
    fn pod(name: &str, second: i64, change: Value) -> WaitingPod {
        let owner =
            json!({"apiVersion": "batch/v1", "kind": "Job", "uid": name, "controller": true});
        let annotations =
            json!({names::ADMITTED: "w", names::DECISION: name, owner::COMPLETION_INDEX: name});
        let mut all = json!({
            "metadata": {
                "name": name, "uid": name, "creationTimestamp": Timestamp::from_second(second).unwrap(),
                "ownerReferences": [owner], "annotations": annotations,
            },
            "spec": {"containers": [{"resources": {"limits": {"nvidia.com/gpu": "1"}}}]},
            "job": {"spec": {"completions": 1}},
        });
        json_patch::merge(&mut all, &change);
        WaitingPod {
            job: from_value(all["job"].take()).unwrap(),
            evidence: Vec::from_iter(all["evidence"].as_str().map(String::from)),
            has_room: all["hasRoom"].as_bool(),
            tries: all["tries"].as_u64().unwrap_or(0) as usize,
            summary: from_value(all).unwrap(),
        }
    }

    fn annotated(key: &str, value: Value) -> Value {
        json!({"metadata": {"annotations": {key: value}}})
    }

    fn names_in(groups: &[Group]) -> Vec<String> {
        let names = |group: &Group| group.pods.iter().map(|p| p.summary.name_any()).collect();
        groups.iter().map(names).collect()
    }

    #[test]
    fn each_namespace_has_a_turn_before_any_has_a_second() {
        let pods = ["a1", "a2", "a3", "b1"]
            .into_iter()
            .zip(0..)
            .map(|(name, second)| {
                let metadata =
                    json!({"namespace": name[..1], "annotations": {names::MEMORY: name}});
                pod(name, second, json!({"metadata": metadata}))
            });
        let due = due(group(pods.collect()), &HashMap::new(), Instant::now());
        assert_eq!(names_in(&due), ["a1", "b1", "a2", "a3"]);
    }

    #[test]
    fn pods_of_many_jobs_are_one_group_in_the_order_of_the_queue() {
        let since = Timestamp::UNIX_EPOCH;
        let queued = json!({"type": names::QUEUED, "status": "True", "lastTransitionTime": since});
        let groups = group(vec![
            pod("a", 7, json!({})),
            pod("b", 5, json!({})),
            pod("c", 5, json!({"tries": 1})),
            pod("d", 9, json!({"status": {"conditions": [queued]}})),
        ]);
        assert_eq!(names_in(&groups), ["dcba"]);
    }

    #[test]
    fn whatever_can_change_the_answer_parts_two_pods() {
        for change in [
            annotated(names::ADMITTED, json!("other")),
            annotated(names::SIZE, json!("2")),
            json!({"metadata": {"namespace": "other"}}),
            json!({"spec": {"nodeSelector": {"a": "b"}}}),
            json!({"job": {"spec": {"backoffLimit": 0}}}),
            json!({"job": {"spec": {"managedBy": "a/b"}}}),
            json!({"evidence": "2"}),
            json!({"hasRoom": true}),
        ] {
            let pods = vec![pod("a", 1, json!({})), pod("b", 2, change.clone())];
            assert_eq!(names_in(&group(pods)), ["a", "b"], "{change}");
        }
        for change in [
            annotated(names::ADMITTED, Value::Null),
            json!({"job": {"spec": {"activeDeadlineSeconds": 60}}}),
            json!({"job": {"status": {"failed": 1}}}),
        ] {
            let pods = vec![pod("a", 1, change.clone()), pod("b", 2, change.clone())];
            assert_eq!(names_in(&group(pods)), ["a", "b"], "{change}");
        }
    }

    #[test]
    fn groups_are_looked_at_in_turn_and_a_rare_demand_does_not_wait_for_a_common_one() {
        let of_workload = |name, second| pod(name, second, annotated(names::ADMITTED, json!(name)));
        let groups = group(vec![
            of_workload("a", 1),
            of_workload("b", 2),
            of_workload("c", 3),
            of_workload("d", 4),
            pod("rare", 5, annotated(names::MEMORY, json!("8Gi"))),
        ]);
        let start = Instant::now();
        let now = start + LOOK_AGAIN_AFTER;
        let looked_at = [(groups[0].key, start), (groups[1].key, now)].into();
        assert_eq!(
            names_in(&due(groups, &looked_at, now)),
            ["c", "rare", "d", "a"]
        );
    }
}
