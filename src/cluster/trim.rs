//! Drops what no cache needs, which includes every value that could be a secret.

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{
    Container, ContainerStatus, Node, NodeStatus, NodeSystemInfo, PersistentVolume,
    PersistentVolumeSpec, Pod, PodStatus,
};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::ResourceExt;

use super::owner_name::TEMPLATE_HASH_LABEL;
use super::pod_summary::PodSummary;
use super::pods;
use crate::api::gpu_workload::GpuWorkload;
use crate::api::{admitted, kueue, names};

/// In bytes, for the annotations of a Job, or of a pod with no GPU. The API server allows 256 KiB.
const FEW_ANNOTATIONS: usize = 8 << 10;

pub fn node(node: &mut Node) {
    node.metadata.annotations = None;
    node.status = node.status.take().map(|status| NodeStatus {
        capacity: status.capacity,
        allocatable: status.allocatable,
        node_info: status.node_info.map(|info| NodeSystemInfo {
            boot_id: info.boot_id,
            ..NodeSystemInfo::default()
        }),
        ..NodeStatus::default()
    });
}

pub fn volume(volume: &mut PersistentVolume) {
    volume.metadata.annotations = None;
    volume.metadata.labels = None;
    volume.spec = volume.spec.take().map(|spec| PersistentVolumeSpec {
        claim_ref: spec.claim_ref,
        node_affinity: spec.node_affinity,
        ..PersistentVolumeSpec::default()
    });
}

/// Keeps those that fit.
fn limit_annotations(object: &mut impl ResourceExt, mut bytes: usize) {
    object.annotations_mut().retain(|name, value| {
        let left = bytes.checked_sub(name.len() + value.len());
        left.inspect(|left| bytes = *left).is_some()
    });
}

fn limit_pods_annotations(pod: &mut impl ResourceExt, has_gpus: bool) {
    if let Some(decision) = admitted::decision(pod) {
        pod.annotations_mut()
            .insert(names::DECISION.into(), decision);
    }
    let for_records = if has_gpus { admitted::LONGEST } else { 0 };
    limit_annotations(pod, FEW_ANNOTATIONS + for_records);
}

pub fn summary(pod: &mut PodSummary) {
    limit_pods_annotations(pod, !pod.requests.gpus.is_empty());
}

/// A write of the status ignores these, so the copy can still be sent as one.
pub fn workload(workload: &mut GpuWorkload) {
    workload.metadata.annotations = None;
    workload.metadata.labels = None;
    workload.metadata.owner_references = None;
    workload.metadata.finalizers = None;
}

pub fn disruption_budget(budget: &mut PodDisruptionBudget) {
    budget.metadata.annotations = None;
    budget.metadata.labels = None;
}

pub fn job(job: &mut Job) {
    job.annotations_mut()
        .retain(|name, _| name.starts_with(names::PREFIX));
    limit_annotations(job, FEW_ANNOTATIONS);
    job.labels_mut()
        .retain(|name, _| name.starts_with(kueue::PREFIX));
    if let Some(spec) = &mut job.spec {
        spec.template = Default::default();
    }
}

/// For the agent, which follows each container of its node's pods.
pub fn pod(pod: &mut Pod) {
    pod.annotations_mut()
        .retain(|name, _| name.starts_with(names::PREFIX));
    limit_pods_annotations(pod, !pods::pod_gpus(pod).is_empty());
    pod.labels_mut()
        .retain(|name, _| name == TEMPLATE_HASH_LABEL);
    if let Some(spec) = &mut pod.spec {
        spec.volumes = None;
        spec.ephemeral_containers = None;
        spec.security_context = None;
        spec.image_pull_secrets = None;
        spec.affinity = None;
        spec.tolerations = None;
    }
    for container in pods::containers_mut(pod) {
        let whole = std::mem::take(container);
        *container = Container {
            name: whole.name,
            resources: whole.resources,
            restart_policy: whole.restart_policy,
            ..Container::default()
        };
    }
    pod.status = pod.status.take().map(pod_status);
}

fn pod_status(whole: PodStatus) -> PodStatus {
    let trim_all = |list: Vec<_>| list.into_iter().map(container_status).collect();
    let mut conditions = whole.conditions;
    if let Some(conditions) = &mut conditions {
        conditions
            .retain(|condition| ["DisruptionTarget", names::QUEUED].contains(&&*condition.type_));
    }
    PodStatus {
        phase: whole.phase,
        reason: whole.reason,
        start_time: whole.start_time,
        conditions,
        container_statuses: whole.container_statuses.map(trim_all),
        init_container_statuses: whole.init_container_statuses.map(trim_all),
        ..PodStatus::default()
    }
}

fn container_status(whole: ContainerStatus) -> ContainerStatus {
    ContainerStatus {
        name: whole.name,
        container_id: whole.container_id,
        ready: whole.ready,
        started: whole.started,
        restart_count: whole.restart_count,
        state: whole.state,
        last_state: whole.last_state,
        ..ContainerStatus::default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_keeps_its_requests_and_its_containers_states_and_no_secret() {
        let limits = json!({"nvidia.com/mig-1g.10gb": "1", "cpu": "2"});
        let container = json!({
            "env": [{"name": "A", "value": "secret"}],
            "resources": {"limits": limits, "requests": {"cpu": "1"}},
        });
        let status = json!({"name": "main", "containerID": "cri://1", "state": {"running": {}}});
        let whole: Pod = serde_json::from_value(json!({
            "metadata": {"annotations": {"note": "secret"}},
            "spec": {"containers": [container], "overhead": {"cpu": "100m", "memory": "65Mi"}},
            "status": {"containerStatuses": [status]},
        }))
        .unwrap();
        let mut trimmed = whole.clone();
        pod(&mut trimmed);
        assert_eq!(pods::requests(&trimmed), pods::requests(&whole));
        assert_eq!(trimmed.status, whole.status);
        assert!(!json!(trimmed).to_string().contains("secret"));
    }
}
