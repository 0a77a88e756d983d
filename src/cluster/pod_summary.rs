//! What the controller keeps of each pod in the cluster. It holds no variable, command or message,
//! since those can be secret.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use serde::Deserialize;

use super::failures::{self, Failure};
use super::owner::{COMPLETION_INDEX, INDEX_FAILURE_COUNTS};
use super::pods::{self, ResourceTotals};
use super::replacement::is_marked;
use super::scheduling::NodeConstraints;
use super::volumes;
use crate::api::names;

/// It can be listed and watched in place of a [`Pod`].
#[derive(Clone, Debug, Deserialize, kube::Resource)]
#[resource(inherit = Pod)]
#[serde(from = "Pod")]
pub struct PodSummary {
    /// With no labels, and only the owner that is its controller. It has migfit's annotations, its
    /// index, and until it is bound that index's failure counts.
    pub metadata: ObjectMeta,
    pub node_name: Option<String>,
    pub requests: ResourceTotals,
    pub priority: i32,
    /// Present once it has taken the place in line of a pod that was replaced.
    pub queued: Option<Timestamp>,
    /// Present only while it waits for the scheduler to find it GPUs.
    pub constraints: Option<NodeConstraints>,
    /// Of its volumes, while it waits.
    pub claims: Vec<String>,
    /// The scheduler has turned it away, and nowhere for want of a GPU.
    pub is_held_back: bool,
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

    /// It would take GPUs if there were room, so it counts as load.
    pub fn competes_for_gpus(&self) -> bool {
        self.is_waiting() && !self.is_held_back && !is_marked(self)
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
        let reason = pod
            .status
            .as_ref()
            .and_then(|status| status.reason.as_deref());
        Self {
            metadata: metadata(pod),
            node_name: pods::node_name(pod).map(String::from),
            priority: spec.and_then(|spec| spec.priority).unwrap_or(0),
            queued: pods::queued(pod),
            constraints: is_waiting.then(|| NodeConstraints::of(pod)),
            claims: if is_waiting {
                volumes::claims(pod)
            } else {
                Vec::new()
            },
            is_held_back: is_unschedulable(pod) && !lacks_gpus(pod),
            is_finished: pods::is_finished(pod),
            restarts_always: spec.and_then(|spec| spec.restart_policy.as_deref()) == Some("Always"),
            is_unschedulable: is_unschedulable(pod),
            has_other_scheduler: pods::other_scheduler(pod).is_some(),
            was_rejected: reason == Some("UnexpectedAdmissionError") && !requests.gpus.is_empty(),
            is_running_agent: pods::is_agent(pod) && has_running_container(pod),
            failures: failures::in_pod(pod),
            requests,
        }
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
    let controller = pod
        .owner_references()
        .iter()
        .find(|owner| owner.controller == Some(true));
    ObjectMeta {
        name: pod.metadata.name.clone(),
        namespace: pod.namespace(),
        uid: pod.uid(),
        resource_version: pod.resource_version(),
        creation_timestamp: pod.creation_timestamp(),
        deletion_timestamp: pod.metadata.deletion_timestamp.clone(),
        annotations: Some(annotations.collect()),
        owner_references: controller.map(|owner| vec![owner.clone()]),
        ..ObjectMeta::default()
    }
}

/// Another scheduler may have a queue of its own, so its word does not count.
fn is_unschedulable(pod: &Pod) -> bool {
    let statuses = pod.status.iter();
    let mut conditions = statuses.flat_map(|status| status.conditions.iter().flatten());
    pods::other_scheduler(pod).is_none()
        && conditions.any(|condition| condition.reason.as_deref() == Some("Unschedulable"))
        && !pods::is_nominated(pod)
}

/// As in `0/3 nodes are available: 3 Insufficient nvidia.com/gpu`.
fn lacks_gpus(pod: &Pod) -> bool {
    let conditions = pod
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    let mut messages = conditions.filter_map(|condition| condition.message.as_deref());
    messages.any(|message| message.contains("nvidia.com/"))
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
