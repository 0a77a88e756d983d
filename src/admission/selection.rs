//! Asks the policy for the device of each GPU container in a pod.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;

use super::annotations::{self, BadInput};
use super::container::ContainerContext;
use super::kueue;
use super::namespace_limits::NamespaceLimits;
use super::snapshot::ClusterSnapshot;
use super::undo::change_request;
use crate::api::admitted::AdmissionRecords;
use crate::cluster::inventory::UsableNodes;
use crate::cluster::kueue::{Charge, QueueLoad};
use crate::cluster::namespace::NamespaceDefaults;
use crate::cluster::pods::{self, Counts};
use crate::device::Shares;
use crate::frameworks;
use crate::policy::{
    self, AfterFailure, Assignment, Current, Eligibility, FullCardCause, Limits, Load, Reason,
    Requirement,
};
use crate::sizing::{self, Outcome, Query, Run};
use crate::units::Mib;

pub type Selection = (Assignment, Reason);

/// What holds for all the containers of a pod.
pub struct PodContext<'a> {
    /// With the changes of an earlier admission.
    as_it_came: &'a Pod,
    earlier: &'a AdmissionRecords,
    containers: &'a [ContainerContext<'a>],
    cluster: &'a ClusterSnapshot,
    defaults: &'a NamespaceDefaults,
    default_memory: Option<Mib>,
    deadline: Option<Duration>,
    limits: &'a NamespaceLimits<'a>,
    /// An init container's device, too, stays the pod's until the pod ends.
    never_ends: bool,
    /// Absent for a pod that is being created.
    has_room: Option<bool>,
}

impl<'a> PodContext<'a> {
    pub fn new(
        pod: &'a Pod,
        earlier: &'a AdmissionRecords,
        containers: &'a [ContainerContext],
        defaults: &'a NamespaceDefaults,
        limits: &'a NamespaceLimits,
        cluster: &'a ClusterSnapshot,
    ) -> Result<Self, BadInput> {
        let uid = pod.metadata.uid.as_deref();
        let restart_policy = pod
            .spec
            .as_ref()
            .and_then(|spec| spec.restart_policy.as_deref());
        Ok(Self {
            as_it_came: pod,
            earlier,
            containers,
            cluster,
            defaults,
            default_memory: annotations::default_memory(&cluster.namespace)?,
            deadline: deadline(pod, cluster),
            limits,
            never_ends: restart_policy.is_none_or(|policy| policy == "Always")
                || containers.iter().any(|container| container.never_ends),
            // The load is no reason to move a pod that it does not count as waiting.
            has_room: uid.map(|uid| cluster.inventory.has_room_for(uid).unwrap_or(true)),
        })
    }

    /// Each container is sized alone, but one node must be able to supply them all.
    pub fn select_all(&self, pod: &Pod, nodes: &UsableNodes) -> Vec<Selection> {
        let containers = self.containers;
        let inventory = &self.cluster.inventory;
        let mut nodes = nodes.clone();
        for container in containers {
            if container.eligibility.keeps_its_request() {
                nodes.narrow_to_resource(&container.asked);
            }
        }
        let mut load = inventory.load_on(&nodes, pod);
        if let Charge::ToCome { load: queue, .. } = self.cluster.kueue.charge {
            load = Some(self.load_in_queue(queue, pod, &nodes, load));
        }
        let (selected, narrowed) = self.select_each(&nodes, load.as_ref());
        if containers.len() < 2 {
            return selected;
        }
        // All its containers saw the same free device, so the load's choice holds only where each
        // can have a card.
        let requested = requested_with(pod, containers, &selected);
        let devices = requested.values().sum::<u32>() as usize;
        let has_room =
            self.has_room == Some(true) || devices <= inventory.most_empty_cards(&narrowed);
        if has_room && narrowed.can_hold(&requested) && kueue::allows(self.cluster, &requested) {
            return selected;
        }

        let (least, narrowed) = self.select_each(&nodes, None);
        let requested = requested_with(pod, containers, &least);
        let fits_a_node = narrowed.can_hold(&requested);
        if fits_a_node && kueue::allows(self.cluster, &requested) {
            return least;
        }
        // Init containers take turns on one device with the others, if they ask for the same name.
        let mut on_full_cards = least.clone();
        for (container, selection) in containers.iter().zip(&mut on_full_cards) {
            if selection.0.device().is_some() {
                let full_card = Eligibility::FullCard(FullCardCause::NoRoomForEachContainer);
                *selection = self.select(container, full_card, &nodes, None, &Counts::new());
            }
        }
        let requested = requested_with(pod, containers, &on_full_cards);
        if nodes.can_hold(&requested) && (!fits_a_node || kueue::allows(self.cluster, &requested)) {
            return on_full_cards;
        }
        least
    }

    /// Kueue's quota is what such a pod waits for, so the cards' own load counts only for its CPU and memory.
    fn load_in_queue(
        &self,
        queue: QueueLoad,
        pod: &Pod,
        nodes: &UsableNodes,
        of_cards: Option<Load>,
    ) -> Load {
        let (candidates, request) = (nodes.candidates(), pods::demand(pod).resources);
        let on_nodes = of_cards.map_or(0.0, |load| load.least_share);
        let load_of = |queue: QueueLoad, least| {
            let mut load = queue.on(&candidates, request, least);
            load.least_share = load.least_share.max(on_nodes);
            load
        };
        let (least, _) = self.select_each(nodes, Some(&load_of(queue.long(), Shares::CARD)));
        let least = requested_with(pod, self.containers, &least);
        load_of(queue, self.cluster.inventory.prices.total(&least))
    }

    /// With the nodes that have all the selected devices.
    fn select_each<'n>(
        &self,
        nodes: &UsableNodes<'n>,
        load: Option<&Load>,
    ) -> (Vec<Selection>, UsableNodes<'n>) {
        let mut narrowed = nodes.clone();
        let mut selected = Vec::new();
        let mut held = Counts::new();
        for container in self.containers {
            if container.eligibility.keeps_its_request() {
                self.hold(&mut held, container, pods::container_gpus(container.spec));
            }
        }
        for container in self.containers {
            let load = load.map(|load| Load {
                current: self.current(container),
                ..load.clone()
            });
            let selection = self.select(
                container,
                container.eligibility.clone(),
                &narrowed,
                load.as_ref(),
                &held,
            );
            if let Some(device) = selection.0.device() {
                narrowed.narrow_to_device(device);
                self.hold(&mut held, container, [(device.resource.clone(), 1)].into());
            }
            selected.push(selection);
        }
        (selected, narrowed)
    }

    /// An init container that has ended before the others start adds nothing to the pod's request.
    fn hold(&self, held: &mut Counts, container: &ContainerContext, devices: Counts) {
        let name = &container.spec.name;
        let specs = self.as_it_came.spec.iter();
        let mut init = specs.flat_map(|spec| spec.init_containers.iter().flatten());
        if !init.any(|init| init.name == *name) || pods::is_sidecar(self.as_it_came, name) {
            for (resource, count) in devices {
                *held.entry(resource).or_default() += count;
            }
        }
    }

    fn current(&self, container: &ContainerContext) -> Option<Current> {
        let name = &container.spec.name;
        let memory = self
            .earlier
            .get(name)
            .and_then(|record| record.setup.device);
        Some(Current {
            has_room: self.has_room?,
            resource: pods::gpu_resource(self.as_it_came, name)?,
            memory: memory.unwrap_or_default(),
        })
    }

    /// `held` is what the pod's other containers take.
    fn select(
        &self,
        container: &ContainerContext,
        eligibility: Eligibility,
        nodes: &UsableNodes,
        load: Option<&Load>,
        held: &Counts,
    ) -> Selection {
        let ContainerContext {
            program,
            history,
            framework,
            size,
            ..
        } = container;
        let limits = Limits {
            policy: history
                .policy
                .or(self.defaults.policy)
                .unwrap_or(self.cluster.default_policy),
            max_slowdown: history.limits.max_slowdown.or(self.defaults.max_slowdown),
            min_compute_slices: container.annotations.min_compute,
            needs_video_decoder: policy::decodes_video(program),
            deadline: self.deadline,
            quotas: self.limits.quotas_beside(held),
            ruled_out: self.cluster.limit_ranges.ruled_out_beside(held),
            allowance: kueue::allowance(self.cluster, held),
            ..history.limits.clone()
        };
        let is_retried = self.cluster.owner.will_retry && self.is_retry_a_remedy(container);
        let requirement = Requirement {
            eligibility,
            runs: &history.runs,
            query: Query {
                pool_share: frameworks::pool_share(*framework, program, &history.learned),
                is_retried,
                ..limits.query(*size)
            },
            related_runs: &history.related.runs,
            has_related_workloads: history.related.has_other_workloads,
            after_failure: self.after_failure(container),
            too_small: history
                .unexplained
                .too_small(*size, is_retried)
                .max(history.job_failures.too_small),
            default_memory: self.default_memory,
            hints: frameworks::memory_hints(*framework, *size, program, &history.learned),
            never_ends: self.never_ends,
        };
        let candidates = nodes.candidates();
        // Related runs tell of the curve, but may be far shorter than this one.
        let has_own_time = history.runs.iter().any(Run::is_timed);
        let timed = if has_own_time || self.deadline.is_some() {
            &history.runs
        } else {
            &history.related.runs
        };
        let speeds = candidates.speeds(timed, *size);
        policy::select(&requirement, &speeds, &candidates, load, &limits)
    }

    fn after_failure(&self, container: &ContainerContext) -> Option<AfterFailure> {
        let history = &container.history;
        if !kueue::could_admit_full_cards(self.cluster.kueue.charge) {
            None
        } else if history.job_failures.latest_is_unexplained
            || history.unexplained.call_for_a_full_card(container.size)
        {
            Some(AfterFailure::Unexplained)
        } else if history.job_failures.any_was_shrunk && !self.cluster.owner.will_retry {
            Some(AfterFailure::LastTry)
        } else {
            None
        }
    }

    /// Not where an OOM does not fail it, where it starts by wiping its checkpoints, or where nothing
    /// says if it would be in time.
    fn is_retry_a_remedy(&self, container: &ContainerContext) -> bool {
        let mut runs = container.history.runs.iter();
        let is_timed = runs.any(|run| {
            run.outcome == Outcome::Succeeded && sizing::covers(run.size, container.size)
        });
        !container.swallows_oom()
            && !container.program.mentions("--overwrite")
            && (self.deadline.is_none() || is_timed)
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

fn requested_with(pod: &Pod, containers: &[ContainerContext], selected: &[Selection]) -> Counts {
    pods::pod_gpus(&with_requests(pod, containers, selected))
}

pub fn with_requests(pod: &Pod, containers: &[ContainerContext], selected: &[Selection]) -> Pod {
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
    pod
}
