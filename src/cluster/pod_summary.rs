//! What the controller keeps of each pod in the cluster. It holds no variable, command or message,
//! since those can be secret.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodAffinityTerm, PodCondition};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use serde::Deserialize;

use super::failures::{self, Failure};
use super::kueue::PodSetName;
use super::other_schedulers;
use super::owner::{COMPLETION_INDEX, INDEX_FAILURE_COUNTS, any_controller};
use super::pods::{self, ResourceTotals, conditions};
use super::replacement::is_marked;
use super::scheduling::NodeConstraints;
use super::volumes;
use crate::api::names;

/// Of the `DisruptionTarget` condition that migfit gives a pod before it preempts it.
const PREEMPTION_REASON: &str = "PreemptionByMigfit";
const PREEMPTED_FOR: &str = "migfit: preempting to make room for the pod with UID ";
const MOST_LABELS: usize = 64;
const MOST_ANTI_AFFINITY_TERMS: usize = 4;

/// It can be listed and watched in place of a [`Pod`].
#[derive(Clone, Debug, Deserialize, kube::Resource)]
#[resource(inherit = Pod)]
#[serde(from = "Pod")]
pub struct PodSummary {
    /// With only the owner that is its controller, and with labels only while it holds GPUs. It has
    /// migfit's annotations, its index, and until it is bound that index's failure counts.
    pub metadata: ObjectMeta,
    pub node_name: Option<String>,
    pub requests: ResourceTotals,
    pub priority: i32,
    /// Its policy allows it, and the default scheduler has turned it away for want of a GPU, or is
    /// preempting for it.
    pub may_preempt: bool,
    /// The required terms, while it may preempt.
    pub anti_affinity: Vec<PodAffinityTerm>,
    pub nominated_node: Option<String>,
    /// While it terminates: the UID of the pod for which migfit preempted it.
    pub preempted_for: Option<String>,
    pub started: Option<Timestamp>,
    /// Present once it has taken the place in line of a pod that was replaced.
    pub queued: Option<Timestamp>,
    /// Present only while it waits for the scheduler to find it GPUs.
    pub constraints: Option<NodeConstraints>,
    /// Of its volumes, while it waits.
    pub claims: Vec<String>,
    /// The scheduler has turned it away, and nowhere for want of a GPU.
    pub is_held_back: bool,
    /// In the queue of another scheduler.
    pub waits_for_quota: bool,
    /// Present while it asks for GPUs under a Kueue admission.
    pub pod_set: Option<Box<PodSetName>>,
    /// By migfit, until its Workload has been requeued.
    pub is_gated: bool,
    pub is_finished: bool,
    /// Its containers are started again whenever they end.
    pub restarts_always: bool,
    /// The default scheduler has found it no node, and is not making room for it.
    pub is_unschedulable: bool,
    pub has_other_scheduler: bool,
    /// The kubelet failed it for want of a device.
    pub was_rejected: bool,
    /// It has the agent's label and a running container. Whose agent it is depends on its namespace.
    pub is_running_agent: bool,
    pub failures: Vec<Failure>,
}

impl PodSummary {
    /// For the scheduler to find it GPUs.
    pub fn is_waiting(&self) -> bool {
        self.constraints.is_some()
    }

    pub fn holds_gpus(&self) -> bool {
        self.node_name.is_some() && !self.is_finished && !self.requests.gpus.is_empty()
    }

    /// It would take GPUs if there were room, so it counts as load.
    pub fn competes_for_gpus(&self) -> bool {
        self.is_waiting() && !self.is_held_back && !self.waits_for_quota && !is_marked(self)
    }

    /// When it joined the queue.
    pub fn waiting_since(&self) -> Option<Timestamp> {
        self.queued.or(self.creation_timestamp().map(|time| time.0))
    }
}

impl From<&Pod> for PodSummary {
    fn from(pod: &Pod) -> Self {
        let spec = pod.spec.as_ref();
        let requests = pods::requests(pod);
        let is_waiting = pods::is_waiting(pod);
        let status = pod.status.as_ref();
        let reason = status.and_then(|status| status.reason.as_deref());
        let may_preempt = is_waiting
            && preempting_priority(pod).is_some()
            && was_turned_away(pod)
            && (lacks_gpus(pod) || pods::is_nominated(pod));
        let mut summary = Self {
            metadata: metadata(pod),
            node_name: pods::node_name(pod).map(String::from),
            priority: spec.and_then(|spec| spec.priority).unwrap_or(0),
            may_preempt,
            anti_affinity: anti_affinity(pod)
                .filter(|_| may_preempt)
                .cloned()
                .collect(),
            nominated_node: status
                .and_then(|status| status.nominated_node_name.clone())
                .filter(|name| !name.is_empty()),
            preempted_for: preempted_for(pod),
            started: status.and_then(|status| Some(status.start_time.as_ref()?.0)),
            queued: pods::queued(pod),
            constraints: is_waiting.then(|| NodeConstraints::of(pod)),
            claims: if is_waiting {
                volumes::claims(pod)
            } else {
                Vec::new()
            },
            is_held_back: is_unschedulable(pod) && !lacks_gpus(pod),
            waits_for_quota: other_schedulers::waits_for_quota(pod),
            pod_set: PodSetName::of(pod)
                .filter(|_| !requests.gpus.is_empty() && !pods::is_finished(pod))
                .map(Box::new),
            is_gated: pods::has_gate(pod, names::REQUEUE_GATE),
            is_finished: pods::is_finished(pod),
            restarts_always: spec.and_then(|spec| spec.restart_policy.as_deref()) == Some("Always"),
            is_unschedulable: is_unschedulable(pod),
            has_other_scheduler: pods::other_scheduler(pod).is_some(),
            was_rejected: reason == Some("UnexpectedAdmissionError") && !requests.gpus.is_empty(),
            is_running_agent: pods::is_agent(pod) && has_running_container(pod),
            failures: failures::in_pod(pod),
            requests,
        };
        if summary.holds_gpus() {
            let labels = pod.labels().iter().take(MOST_LABELS);
            let labels = labels.map(|(name, value)| (name.clone(), value.clone()));
            summary.metadata.labels = Some(labels.collect());
        }
        summary
    }
}

impl From<Pod> for PodSummary {
    fn from(pod: Pod) -> Self {
        Self::from(&pod)
    }
}

fn metadata(pod: &Pod) -> ObjectMeta {
    let is_unbound = pods::node_name(pod).is_none();
    let is_kept = |name: &str| {
        name.starts_with(names::PREFIX)
            || name == COMPLETION_INDEX
            || is_unbound && INDEX_FAILURE_COUNTS.contains(&name)
    };
    let annotations = pod
        .annotations()
        .iter()
        .filter(|(name, _)| is_kept(name))
        .map(|(name, value)| (name.clone(), value.clone()));
    ObjectMeta {
        name: pod.metadata.name.clone(),
        namespace: pod.namespace(),
        uid: pod.uid(),
        resource_version: pod.resource_version(),
        creation_timestamp: pod.creation_timestamp(),
        deletion_timestamp: pod.metadata.deletion_timestamp.clone(),
        deletion_grace_period_seconds: pod.metadata.deletion_grace_period_seconds,
        annotations: Some(annotations.collect()),
        owner_references: any_controller(pod).map(|owner| vec![owner.clone()]),
        ..ObjectMeta::default()
    }
}

/// Absent if the default scheduler would preempt no pod for it.
pub fn preempting_priority(pod: &Pod) -> Option<i32> {
    let spec = pod.spec.as_ref()?;
    let may_preempt =
        spec.preemption_policy.as_deref() != Some("Never") && pods::other_scheduler(pod).is_none();
    may_preempt.then(|| spec.priority.unwrap_or(0))
}

/// Another scheduler may have a queue of its own, so its word does not count.
fn was_turned_away(pod: &Pod) -> bool {
    pods::other_scheduler(pod).is_none()
        && conditions(pod).any(|condition| condition.reason.as_deref() == Some("Unschedulable"))
}

fn is_unschedulable(pod: &Pod) -> bool {
    was_turned_away(pod) && !pods::is_nominated(pod)
}

/// As in `0/3 nodes are available: 3 Insufficient nvidia.com/gpu`.
fn lacks_gpus(pod: &Pod) -> bool {
    let mut messages = conditions(pod).filter_map(|condition| condition.message.as_deref());
    messages.any(|message| message.contains("nvidia.com/"))
}

fn anti_affinity(pod: &Pod) -> impl Iterator<Item = &PodAffinityTerm> {
    let affinity = pod.spec.iter().flat_map(|spec| &spec.affinity);
    affinity
        .flat_map(|affinity| &affinity.pod_anti_affinity)
        .flat_map(|anti| &anti.required_during_scheduling_ignored_during_execution)
        .flatten()
        .take(MOST_ANTI_AFFINITY_TERMS)
}

/// For a victim of this pod.
pub fn preemption_condition(preemptor: &PodSummary, now: Timestamp) -> PodCondition {
    let uid = preemptor.uid().unwrap_or_default();
    PodCondition {
        type_: "DisruptionTarget".into(),
        status: "True".into(),
        reason: Some(PREEMPTION_REASON.into()),
        message: Some(format!("{PREEMPTED_FOR}{uid}")),
        last_transition_time: Some(Time(now)),
        ..PodCondition::default()
    }
}

fn preempted_for(pod: &Pod) -> Option<String> {
    pod.metadata.deletion_timestamp.as_ref()?;
    let ours =
        conditions(pod).find(|condition| condition.reason.as_deref() == Some(PREEMPTION_REASON))?;
    let uid = ours.message.as_ref()?.strip_prefix(PREEMPTED_FOR)?;
    Some(uid.into())
}

fn has_running_container(pod: &Pod) -> bool {
    pods::container_statuses(pod)
        .filter_map(|status| status.state.as_ref())
        .any(|state| state.running.is_some())
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::cluster::failures::Restart;
    use crate::units::Mib;

    #[test]
    fn a_waiting_pod_keeps_what_it_is_planned_by_and_no_secret() {
        let limits = json!({"nvidia.com/mig-1g.10gb": "1", "cpu": "2"});
        let container = json!({
            "command": ["secret"],
            "env": [{"name": "A", "value": "secret"}],
            "resources": {"limits": limits, "requests": {"cpu": "1"}},
        });
        let condition =
            json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
        let pod: Pod = from_value(json!({
            "metadata": {"annotations": {"note": "secret"}, "labels": {"note": "secret"}},
            "spec": {
                "containers": [container],
                "overhead": {"cpu": "100m", "memory": "65Mi"},
                "nodeSelector": {"zone": "a"},
                "tolerations": [{"key": "team"}],
                "priority": 7,
            },
            "status": {"conditions": [condition]},
        }))
        .unwrap();
        let summary = PodSummary::from(&pod);
        let requests = ResourceTotals {
            millicores: 1100,
            memory: Mib(65),
            gpus: from_value(json!({"nvidia.com/mig-1g.10gb": 1})).unwrap(),
        };
        assert_eq!(summary.requests, requests);
        assert_eq!(summary.constraints, Some(NodeConstraints::of(&pod)));
        assert_eq!(summary.priority, 7);
        assert!(summary.is_unschedulable);
        assert!(!format!("{summary:?}").contains("secret"));
    }

    #[test]
    fn it_tells_a_running_agent_and_an_oom_but_not_the_containers_message() {
        let summary = |component: &str| -> PodSummary {
            let ended = json!({"exitCode": 1, "message": "secret\nCUDA out of memory"});
            let well = json!({"name": "well", "state": {"running": {}}});
            let again = json!({"name": "again", "state": {"running": {}}, "lastState": {"terminated": ended}});
            let record = json!({"well": {"workload": "v"}, "again": {"workload": "w"}});
            from_value(json!({
                "metadata": {
                    "labels": {names::COMPONENT_LABEL: component},
                    "annotations": {names::ADMITTED: record.to_string()},
                },
                "spec": {"containers": [{"name": "well"}, {"name": "again"}]},
                "status": {"containerStatuses": [well, again]},
            }))
            .unwrap()
        };
        assert!(summary("agent").is_running_agent);
        let trainer = summary("trainer");
        assert!(!trainer.is_running_agent);
        let [oom] = &trainer.failures[..] else {
            panic!("{trainer:?}")
        };
        assert_eq!((&*oom.container, &*oom.workload), ("again", "w"));
        assert_eq!(oom.restart, Restart::Pending);
        assert!(!format!("{trainer:?}").contains("secret"));
    }
}
