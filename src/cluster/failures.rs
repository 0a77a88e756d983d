//! Tells a container that ran out of GPU memory from one that failed otherwise.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod};

use super::pods;
use crate::api::admitted::{self, AdmissionRecord};
use crate::frameworks::{failed_allocation, says_out_of_memory};
use crate::sizing::{Outcome, Run};

/// The run that such an end stands for, as far as the pod alone shows it.
pub fn out_of_memory(ended: &ContainerStateTerminated, admitted: &AdmissionRecord) -> Option<Run> {
    let text = ended.message.as_deref().unwrap_or_default();
    let is_the_hosts = ended.reason.as_deref() == Some("OOMKilled");
    (ended.exit_code != 0 && !is_the_hosts && says_out_of_memory(text)).then(|| Run {
        outcome: Outcome::OutOfMemory,
        capacity: admitted.setup.device,
        failed_allocation: failed_allocation(text),
        size: admitted.size,
        ..Run::default()
    })
}

/// A container whose latest end was for want of GPU memory.
#[derive(Clone, Debug)]
pub struct GpuOom {
    pub container: String,
    pub workload: String,
    pub run: Run,
    pub restart: Restart,
}

/// Of a container that has ended, within its pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Restart {
    Never,
    Pending,
    RunningSince(Timestamp),
}

pub fn in_pod(pod: &Pod) -> Vec<GpuOom> {
    pods::container_statuses(pod)
        .filter_map(|status| in_container(pod, status))
        .collect()
}

fn in_container(pod: &Pod, status: &ContainerStatus) -> Option<GpuOom> {
    let mut states = status.state.iter().chain(&status.last_state);
    let ended = states.find_map(|state| state.terminated.as_ref())?;
    let admitted = admitted::with_gpus(pod).remove(&status.name)?;
    Some(GpuOom {
        run: out_of_memory(ended, &admitted)?,
        container: status.name.clone(),
        workload: admitted.workload,
        restart: restart(pod, status),
    })
}

fn restart(pod: &Pod, status: &ContainerStatus) -> Restart {
    let container = pods::containers(pod).find(|container| container.name == status.name);
    let own_policy = container.and_then(|container| container.restart_policy.as_deref());
    let pod_policy = pod
        .spec
        .as_ref()
        .and_then(|spec| spec.restart_policy.as_deref());
    if own_policy.or(pod_policy) == Some("Never") {
        return Restart::Never;
    }
    let running = status
        .state
        .as_ref()
        .and_then(|state| state.running.as_ref());
    match running.and_then(|running| running.started_at.as_ref()) {
        Some(started) => Restart::RunningSince(started.0),
        None => Restart::Pending,
    }
}
