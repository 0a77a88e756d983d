//! Tells a container that ran out of GPU memory from one that failed otherwise.

use std::cell::LazyCell;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod};

use super::pods;
use crate::api::admitted::{self, AdmissionRecord};
use crate::frameworks::find_oom;
use crate::sizing::{Outcome, Run};
use crate::units::Mib;

/// The run that such an end stands for, as far as the pod alone shows it.
pub fn out_of_memory(ended: &ContainerStateTerminated, admitted: &AdmissionRecord) -> Option<Run> {
    let text = ended.message.as_deref().unwrap_or_default();
    let is_the_hosts = ended.reason.as_deref() == Some("OOMKilled");
    if ended.exit_code == 0 || is_the_hosts {
        return None;
    }
    find_oom(text).map(|oom| Run {
        outcome: Outcome::OutOfMemory,
        capacity: admitted.setup.device,
        failed_allocation: oom.failed_allocation,
        size: admitted.size,
        ..Run::default()
    })
}

/// A GPU container whose latest end was a failure.
#[derive(Clone, Debug)]
pub struct Failure {
    pub container: String,
    pub workload: String,
    /// Its outcome is OutOfMemory or Failed.
    pub run: Run,
    /// migfit chose its device, and it could have had a larger one.
    pub was_shrunk: bool,
    pub restart: Restart,
    /// It is a server, and has failed only this once.
    pub is_servers_first: bool,
}

/// What the failed pods of a Job say of its next pod. The history cannot tell a retry from its siblings.
#[derive(Clone, Copy, Debug, Default)]
pub struct JobFailures {
    pub any_was_shrunk: bool,
    /// The latest try at the same work failed on a shrunk device, and no error text says why.
    pub latest_is_unexplained: bool,
    /// The largest device on which the same work was out of memory. The history may take that run for an outlier.
    pub too_small: Option<Mib>,
}

impl JobFailures {
    /// Oldest first.
    pub fn add(&mut self, failure: &Failure, is_same_work: bool) {
        self.any_was_shrunk |= failure.was_shrunk;
        if is_same_work {
            self.latest_is_unexplained = failure.was_shrunk && !failure.is_oom();
            self.too_small = self
                .too_small
                .max(failure.run.capacity.filter(|_| failure.is_oom()));
        }
    }
}

impl Failure {
    pub fn is_oom(&self) -> bool {
        self.run.outcome == Outcome::OutOfMemory
    }
}

/// Of a container that has ended, within its pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Restart {
    Never,
    Pending,
    RunningSince(Timestamp),
}

pub fn in_pod(pod: &Pod) -> Vec<Failure> {
    // Most pods have no container that has ended, and their records need not be parsed.
    let records = LazyCell::new(|| admitted::with_gpus(pod));
    let failure = |status: &ContainerStatus| {
        let mut states = status.state.iter().chain(&status.last_state);
        let ended = states.find_map(|state| state.terminated.as_ref())?;
        in_container(pod, status, ended, records.get(&status.name)?)
    };
    pods::container_statuses(pod).filter_map(failure).collect()
}

fn in_container(
    pod: &Pod,
    status: &ContainerStatus,
    ended: &ContainerStateTerminated,
    admitted: &AdmissionRecord,
) -> Option<Failure> {
    let run = match out_of_memory(ended, admitted) {
        Some(run) => run,
        None if ended.exit_code == 0 || was_stopped(pod) => return None,
        None if is_a_sidecars_stop(pod, &status.name, ended) => return None,
        None => Run {
            outcome: Outcome::Failed,
            capacity: admitted.setup.device,
            size: admitted.size,
            ..Run::default()
        },
    };
    let is_down = status
        .state
        .as_ref()
        .is_some_and(|state| state.running.is_none());
    Some(Failure {
        run,
        was_shrunk: admitted.setup.is_shrunk,
        is_servers_first: admitted.setup.is_server
            && status.restart_count.saturating_add(is_down.into()) < 2,
        container: status.name.clone(),
        workload: admitted.workload.clone(),
        restart: restart(pod, status),
    })
}

/// The kubelet stops a pod's sidecars once its other containers have ended, or an init container has failed.
pub fn is_a_sidecars_stop(pod: &Pod, container: &str, ended: &ContainerStateTerminated) -> bool {
    let had_ended = |other: &ContainerStatus| match other
        .state
        .as_ref()
        .and_then(|state| state.terminated.as_ref())
    {
        Some(other) => ended.finished_at.is_none() || other.finished_at <= ended.finished_at,
        None => pods::is_finished(pod),
    };
    let mut others =
        pods::container_statuses(pod).filter(|status| !pods::is_sidecar(pod, &status.name));
    pods::is_sidecar(pod, container) && others.all(had_ended)
}

/// By a deletion, an eviction or a preemption.
fn was_stopped(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_some()
        || pods::conditions(pod)
            .any(|condition| condition.type_ == "DisruptionTarget" && condition.status == "True")
}

fn restart(pod: &Pod, status: &ContainerStatus) -> Restart {
    let container = pods::containers(pod).find(|container| container.name == status.name);
    if !container.is_some_and(|container| pods::restarts_in_place(pod, container)) {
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

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::api::names;

    /// The kubelet shares 12 KiB of messages among a pod's containers, and keeps the start of each.
    #[test]
    fn a_shrunk_container_whose_message_was_cut_has_failed_without_explanation() {
        let record = json!({"main": {"workload": "w", "setup": {"isShrunk": true}}});
        let ended = json!({"exitCode": 1, "message": "Traceback (most recent call last):\n  File"});
        let pod = from_value(json!({
            "metadata": {"annotations": {names::ADMITTED: record.to_string()}},
            "spec": {"containers": [{"name": "main", "resources": {"limits": {"nvidia.com/mig-1g.10gb": "1"}}}]},
            "status": {"containerStatuses": [{"name": "main", "state": {"terminated": ended}}]},
        }));
        let mut of_job = JobFailures::default();
        of_job.add(&in_pod(&pod.unwrap())[0], true);
        assert!(of_job.latest_is_unexplained);
    }
}
