//! Holds a pod to what Kueue has admitted it for, or will.

use k8s_openapi::api::core::v1::Pod;

use super::snapshot::ClusterSnapshot;
use crate::cluster::kueue::{Charge, is_placed_by_topology};
use crate::cluster::pods::{self, Counts};
use crate::device::{Resource, Shares};
use crate::policy::{Allowance, Assignment, Eligibility, FullCardCause, KeepCause, Reason};

pub fn restrict(eligibility: Eligibility, pod: &Pod, charge: Charge) -> Eligibility {
    match charge {
        _ if eligibility.keeps_its_request() => eligibility,
        _ if is_placed_by_topology(pod) => Eligibility::Keep(KeepCause::KueueTopology),
        Charge::AsWritten(cause) => Eligibility::Keep(cause),
        Charge::ByGroup => Eligibility::FullCard(FullCardCause::KueuePodGroup),
        _ => eligibility,
    }
}

fn most(charge: Charge) -> Option<Shares> {
    match charge {
        Charge::ToCome { most, .. }
        | Charge::Rebated { paid: most, .. }
        | Charge::FullPrice(most) => Some(most),
        Charge::Unknown | Charge::ByGroup | Charge::AsWritten(_) => None,
    }
}

/// Otherwise a full card that is given as a precaution would keep the Job waiting for ever.
pub fn could_admit_full_cards(charge: Charge) -> bool {
    match charge {
        Charge::ToCome { most, .. } | Charge::Rebated { most, .. } => most >= Shares::CARD,
        _ => true,
    }
}

/// For one container, while the rest of its pod holds these.
pub fn allowance(cluster: &ClusterSnapshot, held: &Counts) -> Option<Allowance> {
    let prices = &cluster.inventory.prices;
    Some(Allowance {
        most: most(cluster.kueue.charge)?.less(prices.total(held)),
        prices: prices.clone(),
    })
}

pub fn allows(cluster: &ClusterSnapshot, gpus: &Counts) -> bool {
    most(cluster.kueue.charge).is_none_or(|most| cluster.inventory.prices.total(gpus) <= most)
}

/// Only a rebate can be taken back, so no other pod would gain by the wait. A pod that names its node cannot have a gate.
pub fn must_gate(cluster: &ClusterSnapshot, pod: &Pod, gpus: &Counts) -> bool {
    matches!(cluster.kueue.charge, Charge::Rebated { .. })
        && !allows(cluster, gpus)
        && pods::node_name(pod).is_none()
}

/// Says where the device and Kueue's charge differ.
pub fn explain(
    reason: Reason,
    chosen: &Assignment,
    is_gated: bool,
    cluster: &ClusterSnapshot,
) -> Reason {
    let is_slice = (chosen.device()).is_some_and(|device| device.resource != Resource::Card);
    match cluster.kueue.charge {
        Charge::Rebated { paid, .. } if is_gated => Reason::AdmittedForLess(reason.into(), paid),
        Charge::Unknown if is_slice && cluster.owner.is_queued_by_kueue => {
            Reason::ChargedByKueue(reason.into())
        }
        _ => reason,
    }
}
