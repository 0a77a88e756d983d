//! What Kueue means for one pod's device.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::load::QueueLoad;
use super::queues::{Queue, Queues, Unsuitable};
use super::workload::WorkloadSummary;
use crate::api::kueue::{self, ResourceFlavorSpec};
use crate::cluster::inventory::Inventory;
use crate::cluster::pods;
use crate::device::{Resource, Shares};
use crate::policy::KeepCause;

#[derive(Clone, Debug, Default)]
pub struct KueueTerms {
    pub charge: Charge,
    /// Kueue will add its labels and tolerations to the pod.
    pub flavor: Option<ResourceFlavorSpec>,
}

/// The amounts are for one pod. Its queue could never admit it for more than `most`.
#[derive(Clone, Copy, Debug, Default)]
pub enum Charge {
    /// Kueue does not queue the pod, or migfit does not know what it pays.
    #[default]
    Unknown,
    /// It will pay for what it is given.
    ToCome { load: QueueLoad, most: Shares },
    /// It was admitted for `paid`, which may be less than it asks for.
    Rebated { paid: Shares, most: Shares },
    /// It was admitted for what it asks for.
    FullPrice(Shares),
    /// It will pay what another pod of its group is given.
    ByGroup,
    /// It would not be admitted, or could not be placed, under another request.
    AsWritten(KeepCause),
}

/// Where Kueue counts a pod that it has admitted.
#[derive(Clone, Debug, PartialEq)]
pub struct PodSetName {
    pub workload: String,
    pub pod_set: String,
}

impl PodSetName {
    /// A pod with no owner is a copy, or has a Workload that was made from it.
    pub fn of(pod: &Pod) -> Option<Self> {
        pod.owner_references().first()?;
        let workload = pod.annotations().get(kueue::WORKLOAD_ANNOTATION)?;
        let pod_set = pod.labels().get(kueue::POD_SET_LABEL)?;
        crate::api::names::is_subdomain_name(workload).then(|| Self {
            workload: workload.clone(),
            pod_set: pod_set.clone(),
        })
    }
}

/// Kueue has yet to make a Workload from this pod.
pub fn is_queued_itself(pod: &Pod) -> bool {
    pods::has_gate(pod, kueue::ADMISSION_GATE)
}

pub fn is_placed_by_topology(pod: &Pod) -> bool {
    let mut names = kueue::TOPOLOGY_ANNOTATIONS.iter();
    names.any(|name| pod.annotations().contains_key(*name))
}

/// A StatefulSet's pods get their group's name later.
fn is_in_a_group(pod: &Pod) -> bool {
    let parent = pod.annotations().get(kueue::SUSPENDING_PARENT);
    pod.labels().contains_key(kueue::POD_GROUP)
        || pod.annotations().contains_key(kueue::POD_GROUP)
        || parent.is_some_and(|parent| parent != "deployment")
}

impl From<Charge> for KueueTerms {
    fn from(charge: Charge) -> Self {
        Self {
            charge,
            flavor: None,
        }
    }
}

impl KueueTerms {
    /// For a pod that was made from one of the Workload's templates.
    pub fn of_admission(workload: &WorkloadSummary, pod_set: &str, queues: &Queues) -> Self {
        let most = queues.most_of(workload.admitted_by.as_deref().unwrap_or_default());
        let most = most.divided_among(workload.pods());
        let charge = workload.pod_set(pod_set).and_then(|set| match set.paid? {
            paid if set.was_rebated() => Some(Charge::Rebated { paid, most }),
            // A queue that counts slices by name shows no shares.
            Shares(0) => None,
            paid => Some(Charge::FullPrice(paid)),
        });
        charge.unwrap_or_default().into()
    }

    /// For a pod from which Kueue will make a Workload.
    pub fn of_queue(
        queue: Result<Queue, Unsuitable>,
        namespace: &str,
        pod: &Pod,
        inventory: &Inventory,
    ) -> Self {
        let queue = match queue {
            Ok(queue) => queue,
            Err(unsuitable) => return charge_without_shares(&unsuitable, pod).into(),
        };
        let flavors = queue.flavors_for(namespace, pod, inventory);
        let mut devices = flavors.iter().map(|(_, devices)| devices);
        let first = devices.next();
        let charge = if devices.any(|devices| Some(devices) != first) {
            Charge::AsWritten(KeepCause::KueueFlavors)
        } else if is_in_a_group(pod) {
            Charge::ByGroup
        } else {
            let Queue { load, most, .. } = queue;
            Charge::ToCome { load, most }
        };
        Self {
            charge,
            flavor: flavors.first().map(|(flavor, _)| (*flavor).clone()),
        }
    }
}

fn charge_without_shares(unsuitable: &Unsuitable, pod: &Pod) -> Charge {
    match unsuitable {
        Unsuitable::Topology(_) => Charge::AsWritten(KeepCause::KueueTopology),
        Unsuitable::NoShares { covers_slices, .. } if !covers_slices => {
            Charge::AsWritten(KeepCause::KueueCountsOnlyCards)
        }
        Unsuitable::Missing(_) | Unsuitable::AdmissionChecks(_) if is_in_a_group(pod) => {
            Charge::ByGroup
        }
        _ => Charge::Unknown,
    }
}

impl Queue {
    /// Those under which the pod could use some GPU that migfit knows, each with the names of its devices.
    pub fn flavors_for(
        &self,
        namespace: &str,
        pod: &Pod,
        inventory: &Inventory,
    ) -> Vec<(&ResourceFlavorSpec, BTreeSet<Resource>)> {
        let own = inventory.constraints_of(namespace, pod);
        let with_devices = self.flavors.iter().filter_map(|flavor| {
            let nodes = inventory.usable_by(&own.clone().with_flavor(flavor)?);
            (!nodes.is_empty()).then(|| (flavor, nodes.resources()))
        });
        with_devices.collect()
    }
}
