//! Asks the policy for the device of each GPU container in a pod.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;

use super::annotations::{self, BadInput};
use super::container::ContainerContext;
use super::snapshot::ClusterSnapshot;
use super::undo::change_request;
use crate::cluster::inventory::UsableNodes;
use crate::cluster::pods::{self, Counts};
use crate::frameworks;
use crate::policy::{self, Assignment, Eligibility, FullCardCause, Limits, Reason, Requirement};
use crate::sizing::{self, Outcome, Query};
use crate::units::Mib;

/// Each container is sized alone, but one node must be able to supply them all.
pub fn select_all(
    pod: &Pod,
    containers: &[ContainerContext],
    nodes: &UsableNodes,
    cluster: &ClusterSnapshot,
) -> Result<Vec<(Assignment, Reason)>, BadInput> {
    let context = PodContext {
        cluster,
        default_memory: annotations::default_memory(&cluster.namespace)?,
        deadline: deadline(pod, cluster),
    };
    let mut nodes = nodes.clone();
    for container in containers {
        if matches!(
            container.eligibility,
            Eligibility::Keep(_) | Eligibility::NamesProfile(_)
        ) {
            nodes.narrow_to_resource(&container.asked);
        }
    }

    let mut narrowed = nodes.clone();
    let mut selected = Vec::new();
    for container in containers {
        let (assignment, reason) =
            context.select(container, container.eligibility.clone(), &narrowed);
        if let Some(device) = assignment.device() {
            narrowed.narrow_to_device(device);
        }
        selected.push((assignment, reason));
    }
    if containers.len() < 2 || narrowed.can_hold(&requested_with(pod, containers, &selected)) {
        return Ok(selected);
    }

    // Init containers take turns on one device with the others, if they ask for the same name.
    let mut on_full_cards = selected.clone();
    for (container, selection) in containers.iter().zip(&mut on_full_cards) {
        if selection.0.device().is_some() {
            let full_card = Eligibility::FullCard(FullCardCause::NoRoomForEachContainer);
            *selection = context.select(container, full_card, &nodes);
        }
    }
    if nodes.can_hold(&requested_with(pod, containers, &on_full_cards)) {
        return Ok(on_full_cards);
    }
    Ok(selected)
}

/// What holds for all the containers of a pod.
struct PodContext<'a> {
    cluster: &'a ClusterSnapshot,
    default_memory: Option<Mib>,
    deadline: Option<Duration>,
}

impl PodContext<'_> {
    fn select(
        &self,
        container: &ContainerContext,
        eligibility: Eligibility,
        nodes: &UsableNodes,
    ) -> (Assignment, Reason) {
        let ContainerContext {
            program,
            history,
            framework,
            size,
            ..
        } = container;
        let limits = Limits {
            min_compute_slices: container.annotations.min_compute,
            deadline: self.deadline,
            quotas: self.cluster.quotas.clone(),
            ..history.limits.clone()
        };
        let requirement = Requirement {
            eligibility,
            runs: &history.runs,
            query: Query {
                pool_share: frameworks::pool_share(*framework, program, &history.learned),
                is_retried: self.cluster.owner.will_retry && self.is_retry_a_remedy(container),
                ..limits.query(*size)
            },
            has_hidden_failure: history.has_hidden_failure(*size),
            default_memory: self.default_memory,
            hints: frameworks::memory_hints(*framework, *size, program, &history.learned),
            never_ends: container.never_ends,
        };
        let candidates = nodes.candidates();
        let speeds = candidates.speeds(&history.runs, *size);
        policy::select(&requirement, &speeds, &candidates, None, &limits)
    }

    /// Not where it starts by wiping its checkpoints, or where nothing says if it would be in time.
    fn is_retry_a_remedy(&self, container: &ContainerContext) -> bool {
        let mut runs = container.history.runs.iter();
        let is_timed = runs.any(|run| {
            run.outcome == Outcome::Succeeded && sizing::covers(run.size, container.size)
        });
        !container.program.mentions("--overwrite") && (self.deadline.is_none() || is_timed)
    }
}

/// The pod's or its Job's, whichever is shorter.
fn deadline(pod: &Pod, cluster: &ClusterSnapshot) -> Option<Duration> {
    let own = pod
        .spec
        .as_ref()
        .and_then(|spec| spec.active_deadline_seconds);
    let seconds = own
        .into_iter()
        .chain(cluster.owner.deadline_seconds)
        .min()?;
    seconds.try_into().ok().map(Duration::from_secs)
}

fn requested_with(
    pod: &Pod,
    containers: &[ContainerContext],
    selected: &[(Assignment, Reason)],
) -> Counts {
    let mut pod = pod.clone();
    for (container, (assignment, _)) in containers.iter().zip(selected) {
        if *assignment != Assignment::Unchanged
            && let Some(spec) =
                pods::containers_mut(&mut pod).find(|spec| spec.name == container.spec.name)
        {
            change_request(
                spec,
                Some(&container.asked),
                assignment.resource(&container.asked),
            );
        }
    }
    pods::pod_gpus(&pod)
}
