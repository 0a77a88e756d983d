//! Tells a container that ran out of GPU memory from one that failed otherwise.

use k8s_openapi::api::core::v1::{ContainerStateTerminated, Pod};

use super::pods;
use crate::api::admitted::{self, Admitted};
use crate::frameworks::{failed_allocation, says_out_of_memory};
use crate::sizing::{Outcome, Run};

/// The run that such an end stands for, as far as the pod alone shows it.
pub fn out_of_memory(ended: &ContainerStateTerminated, admitted: &Admitted) -> Option<Run> {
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

/// For each container whose latest end was such a one: its name, its workload, and the run.
pub fn in_pod(pod: &Pod) -> Vec<(&str, String, Run)> {
    let ends = pods::container_statuses(pod).filter_map(|status| {
        let ended = [&status.state, &status.last_state]
            .into_iter()
            .flatten()
            .find_map(|state| state.terminated.as_ref())?;
        (ended.exit_code != 0).then_some((status.name.as_str(), ended))
    });
    let failure = |(name, ended)| {
        let admitted = admitted::with_gpus(pod).remove(name)?;
        let run = out_of_memory(ended, &admitted)?;
        Some((name, admitted.workload, run))
    };
    ends.filter_map(failure).collect()
}
