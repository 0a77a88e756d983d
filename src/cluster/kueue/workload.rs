//! What is kept of each Kueue Workload. It holds no template, since that can hold secrets.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use serde::Deserialize;

use crate::api::kueue::{self, PodSet, PodSetAssignment, Workload};
use crate::api::names::{self, GPU_SHARES, REBATE};
use crate::api::pricing::{self, PodSetRecord, PricingRecord};
use crate::cluster::owner::any_controller;
use crate::cluster::pods::{self, Counts};
use crate::device::{Prices, Resource, Shares};
use crate::text::one_line;
use crate::units::parse_quantity;

const TRY_REBATE_AGAIN_AFTER: SignedDuration = SignedDuration::from_mins(2);

/// It can be listed and watched in place of a [`Workload`].
#[derive(Clone, Debug, Deserialize, kube::Resource)]
#[resource(inherit = Workload)]
#[serde(from = "Workload")]
pub struct WorkloadSummary {
    /// With no labels or annotations, and only the owner that is its controller.
    pub metadata: ObjectMeta,
    pub local_queue: String,
    /// The ClusterQueue whose quota it holds.
    pub admitted_by: Option<String>,
    pub priority: i32,
    pub is_active: bool,
    pub is_finished: bool,
    pub is_elastic: bool,
    /// Kueue counts the rebate as a resource of its own, which no queue covers.
    counts_the_rebate: bool,
    /// Those that ask for GPUs.
    pub pod_sets: Vec<PodSetSummary>,
    /// Absent until it has been priced.
    pub record: Option<PricingRecord>,
    /// Its price and the reason, in words.
    pub sentence: Option<String>,
}

/// The amounts are for one pod.
#[derive(Clone, Debug)]
pub struct PodSetSummary {
    pub name: String,
    /// Without those that have finished.
    pub pods: u32,
    pub gpus: Counts,
    pub rebate: Shares,
    /// By its admission, which can rest on an older rebate.
    pub paid: Option<Shares>,
    pub record: Option<PodSetRecord>,
    /// Its pods can find each other by name.
    pub has_subdomain: bool,
}

impl WorkloadSummary {
    pub fn owner(&self) -> Option<&OwnerReference> {
        self.owner_references().first()
    }

    /// One that pods own was made from them as the webhook left them, and one with no owner has no pods.
    pub fn is_from_templates(&self) -> bool {
        self.owner().is_some_and(|owner| owner.kind != "Pod")
    }

    /// Outside enforce mode, only to take back what was done before.
    pub fn can_be_priced(&self, is_enforced: bool) -> bool {
        let is_waiting = self.admitted_by.is_none() && !self.is_finished;
        let is_new_business = is_enforced && self.is_from_templates() && !self.pod_sets.is_empty();
        is_waiting && (is_new_business || self.record.is_some())
    }

    /// When Kueue was last seen to, if that was lately. Its sign of that goes with the rebate, so it is remembered.
    pub fn lacked_transformation(&self, now: Timestamp) -> Option<Timestamp> {
        if self.counts_the_rebate && self.pod_sets.iter().any(|set| set.rebate > Shares(0)) {
            return Some(now);
        }
        let seen = self.record.as_ref()?.lacked_transformation;
        seen.filter(|seen| now.duration_since(*seen) < TRY_REBATE_AGAIN_AFTER)
    }

    /// migfit has deactivated it.
    pub fn is_requeuing(&self) -> bool {
        let record = self.record.as_ref();
        !self.is_active && record.is_some_and(|record| record.is_requeuing)
    }

    /// It holds quota for GPUs, or waits for some.
    pub fn is_in_line(&self) -> bool {
        let wants_quota = self.admitted_by.is_some() || self.is_active || self.is_requeuing();
        wants_quota && !self.is_finished && !self.pod_sets.is_empty()
    }

    pub fn pod_set(&self, name: &str) -> Option<&PodSetSummary> {
        self.pod_sets.iter().find(|set| set.name == name)
    }

    /// Those that ask for GPUs.
    pub fn pods(&self) -> u32 {
        let counts = self.pod_sets.iter().map(|set| set.pods);
        counts.fold(0, u32::saturating_add)
    }

    /// Of all those pods.
    pub fn total(&self, of_one_pod: impl Fn(&PodSetSummary) -> Shares) -> Shares {
        let sets = self.pod_sets.iter();
        sets.map(|set| of_one_pod(set).times(set.pods)).sum()
    }
}

impl PodSetSummary {
    pub fn full_price(&self, prices: &Prices) -> Shares {
        prices.total(&self.gpus)
    }

    /// What Kueue has charged, or else would charge now.
    pub fn price(&self, prices: &Prices) -> Shares {
        let asked = || self.full_price(prices).less(self.rebate);
        self.paid.unwrap_or_else(asked)
    }

    pub fn floor(&self) -> Shares {
        self.record.unwrap_or_default().floor
    }

    pub fn was_rebated(&self) -> bool {
        self.rebate > Shares(0) || self.record.is_some_and(|record| record.was_rebated)
    }
}

impl From<&Workload> for WorkloadSummary {
    fn from(workload: &Workload) -> Self {
        let Workload { spec, status, .. } = workload;
        let record = pricing::record(workload);
        let sets = spec.pod_sets.iter();
        let sets = sets.map(|set| pod_set(workload, set, record.as_ref()));
        let mut conditions = status.conditions.iter();
        let mut requests = status.resource_requests.iter();
        let annotation = |name| workload.annotations().get(name);
        Self {
            metadata: ObjectMeta {
                name: workload.metadata.name.clone(),
                namespace: workload.namespace(),
                uid: workload.uid(),
                resource_version: workload.resource_version(),
                generation: workload.metadata.generation,
                creation_timestamp: workload.creation_timestamp(),
                owner_references: any_controller(workload).map(|owner| vec![owner.clone()]),
                ..ObjectMeta::default()
            },
            local_queue: spec.queue_name.clone(),
            admitted_by: (status.admission.as_ref()).map(|it| it.cluster_queue.clone()),
            priority: spec.priority.unwrap_or(0),
            is_active: spec.active != Some(false),
            is_finished: workload.metadata.deletion_timestamp.is_some()
                || conditions.any(|it| it.type_ == "Finished" && it.status == "True"),
            is_elastic: annotation(kueue::ELASTIC_ANNOTATION).is_some_and(|value| value == "true"),
            counts_the_rebate: requests.any(|request| request.resources.contains_key(REBATE)),
            pod_sets: sets.filter(|set| !set.gpus.is_empty()).collect(),
            sentence: annotation(names::PRICE).map(|text| one_line(text, 900)),
            record,
        }
    }
}

impl From<Workload> for WorkloadSummary {
    fn from(workload: Workload) -> Self {
        Self::from(&workload)
    }
}

fn pod_set(workload: &Workload, set: &PodSet, record: Option<&PricingRecord>) -> PodSetSummary {
    let admission = workload.status.admission.iter();
    let mut assignments = admission.flat_map(|admission| &admission.pod_set_assignments);
    let assignment = assignments.find(|assignment| assignment.name == set.name);
    let mut reclaimable = workload.status.reclaimable_pods.iter();
    let finished = reclaimable.find(|pods| pods.name == set.name);
    let left = (set.count).saturating_sub(finished.map_or(0, |pods| pods.count));
    let admitted = assignment.and_then(|it| it.count).unwrap_or(set.count);
    let spec = set.template.spec.as_ref();
    let rebate = spec.and_then(|spec| spec.overhead.as_ref()?.get(REBATE));
    PodSetSummary {
        name: set.name.clone(),
        pods: left.min(admitted),
        gpus: pods::pod_gpus(&template_pod(set)),
        rebate: rebate.map(shares).unwrap_or_default(),
        paid: assignment.map(|assignment| usage(assignment).divided_among(admitted)),
        record: record.and_then(|record| record.pod_sets.get(&set.name).copied()),
        has_subdomain: spec.is_some_and(|spec| spec.subdomain.is_some()),
    }
}

/// A queue that does not count shares charges for cards.
fn usage(assignment: &PodSetAssignment) -> Shares {
    let usage = &assignment.resource_usage;
    let of_cards = || {
        let cards = parse_quantity(&usage.get(&Resource::Card.to_string())?.0)?;
        Some(Shares::CARD.times(cards as u32))
    };
    let charged = usage.get(GPU_SHARES).map(shares).or_else(of_cards);
    charged.unwrap_or_default()
}

fn shares(quantity: &Quantity) -> Shares {
    Shares(parse_quantity(&quantity.0).unwrap_or(0.0) as u64)
}

pub fn template_pod(set: &PodSet) -> Pod {
    Pod {
        metadata: set.template.metadata.clone().unwrap_or_default(),
        spec: set.template.spec.clone(),
        status: None,
    }
}
