//! Drops what no cache needs, which includes every value that could be a secret.

use k8s_openapi::api::core::v1::{
    Container, ContainerStatus, Node, NodeStatus, Pod, PodStatus, ResourceRequirements,
};

use super::pods;
use crate::api::names;

pub fn node(node: &mut Node) {
    node.metadata.annotations = None;
    node.status = node.status.take().map(
        |NodeStatus {
             capacity,
             allocatable,
             ..
         }| NodeStatus {
            capacity,
            allocatable,
            ..NodeStatus::default()
        },
    );
}

pub fn pod(pod: &mut Pod) {
    if let Some(annotations) = &mut pod.metadata.annotations {
        annotations.retain(|name, _| name.starts_with(names::PREFIX));
    }
    pod.metadata.labels =
        pods::is_agent(pod).then(|| [(names::COMPONENT_LABEL.into(), "agent".into())].into());
    pod.metadata.generate_name = None;
    let is_bound = pods::node_name(pod).is_some();
    if let Some(spec) = &mut pod.spec {
        (
            spec.volumes,
            spec.ephemeral_containers,
            spec.security_context,
        ) = (None, None, None);
        (
            spec.service_account,
            spec.service_account_name,
            spec.image_pull_secrets,
        ) = (None, None, None);
        (
            spec.dns_policy,
            spec.preemption_policy,
            spec.priority_class_name,
        ) = (None, None, None);
        if is_bound {
            (spec.affinity, spec.node_selector, spec.tolerations) = (None, None, None);
            (spec.topology_spread_constraints, spec.scheduler_name) = (None, None);
        }
    }
    for container in pods::containers_mut(pod) {
        let Container {
            name,
            resources,
            restart_policy,
            ..
        } = std::mem::take(container);
        let resources = resources.map(as_requests);
        *container = Container {
            name,
            resources,
            restart_policy,
            ..Container::default()
        };
    }
    pod.status = pod.status.take().map(status);
}

/// The controller looks at a single container only to tell how it ended, or whether an agent runs.
/// Each takes kilobytes, however empty.
pub fn pod_for_the_controller(whole: &mut Pod) {
    pod(whole);
    let has_ended = |status: &ContainerStatus| {
        [&status.state, &status.last_state]
            .into_iter()
            .flatten()
            .any(|state| state.terminated.is_some())
    };
    let is_agent = pods::is_agent(whole);
    if let Some(status) = whole.status.as_mut().filter(|_| !is_agent) {
        let lists = [
            &mut status.container_statuses,
            &mut status.init_container_statuses,
        ];
        lists
            .into_iter()
            .flatten()
            .for_each(|list| list.retain(has_ended));
    }
    let is_any_over = pods::container_statuses(whole).any(has_ended);
    let requests = Some(pods::total_requests(whole));
    if let Some(spec) = whole.spec.as_mut().filter(|_| !is_any_over) {
        spec.resources = Some(ResourceRequirements {
            requests,
            ..ResourceRequirements::default()
        });
        (spec.containers, spec.init_containers, spec.overhead) = (Vec::new(), None, None);
    }
}

/// A limit counts only where it stands for a request that is left out.
fn as_requests(
    ResourceRequirements {
        limits, requests, ..
    }: ResourceRequirements,
) -> ResourceRequirements {
    ResourceRequirements {
        requests: Some(limits.into_iter().chain(requests).flatten().collect()),
        ..ResourceRequirements::default()
    }
}

fn status(whole: PodStatus) -> PodStatus {
    let mut status = PodStatus {
        phase: whole.phase,
        reason: whole.reason,
        start_time: whole.start_time,
        nominated_node_name: whole.nominated_node_name,
        conditions: whole.conditions,
        container_statuses: whole.container_statuses,
        init_container_statuses: whole.init_container_statuses,
        ..PodStatus::default()
    };
    if let Some(conditions) = &mut status.conditions {
        conditions.retain(|condition| {
            condition.type_ == "DisruptionTarget"
                || condition.type_ == "PodScheduled" && condition.status != "True"
        });
    }
    for container in [
        &mut status.container_statuses,
        &mut status.init_container_statuses,
    ]
    .into_iter()
    .flatten()
    .flatten()
    {
        (
            container.resources,
            container.allocated_resources,
            container.allocated_resources_status,
        ) = (None, None, None);
        (container.volume_mounts, container.user) = (None, None);
        (container.image, container.image_id) = Default::default();
    }
    status
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cluster::scheduling;

    #[test]
    fn a_waiting_pod_keeps_what_it_is_planned_by_and_no_secret() {
        let amounts = json!({"nvidia.com/mig-1g.10gb": "1", "cpu": "2"});
        let container = json!({"env": [{"name": "A", "value": "secret"}], "resources": {"limits": amounts, "requests": {"cpu": "1"}}});
        let conditions =
            json!([{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]);
        let whole: Pod = serde_json::from_value(json!({
            "metadata": {"annotations": {"note": "secret"}},
            "spec": {"containers": [container], "overhead": {"cpu": "100m", "memory": "65Mi"},
                "nodeSelector": {"zone": "a"}, "tolerations": [{"key": "team"}]},
            "status": {"conditions": conditions},
        }))
        .unwrap();
        let planned_by = |pod: &Pod| {
            (
                pods::demand(pod),
                pod.spec.as_ref().map(scheduling::constraints),
                pod.status.clone(),
            )
        };
        for trim in [pod, pod_for_the_controller] {
            let mut trimmed = whole.clone();
            trim(&mut trimmed);
            assert_eq!(planned_by(&trimmed), planned_by(&whole));
            assert!(!json!(trimmed).to_string().contains("secret"));
        }
    }

    #[test]
    fn the_controller_keeps_the_status_of_an_agent_and_of_a_container_that_has_ended() {
        let kept = |component: &str| {
            let running = json!({"name": "well", "state": {"running": {}}});
            let restarted = json!({"name": "again", "state": {"running": {}}, "lastState": {"terminated": {"exitCode": 1}}});
            let mut pod: Pod = serde_json::from_value(json!({
                "metadata": {"labels": {"app.kubernetes.io/component": component}},
                "spec": {"containers": [{"name": "well"}, {"name": "again"}]},
                "status": {"containerStatuses": [running, restarted]},
            }))
            .unwrap();
            pod_for_the_controller(&mut pod);
            assert_eq!(
                pods::containers(&pod).count(),
                2,
                "an eviction rests on their restart policies"
            );
            (
                pods::is_agent(&pod),
                pods::container_statuses(&pod)
                    .map(|status| status.name.clone())
                    .collect(),
            )
        };
        assert_eq!(kept("trainer"), (false, vec!["again".to_owned()]));
        assert_eq!(
            kept("agent"),
            (true, vec!["well".to_owned(), "again".to_owned()])
        );
    }
}
