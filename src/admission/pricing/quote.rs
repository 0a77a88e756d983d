//! What each pod of one template would cost.

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::admission::{ClusterSnapshot, decide};
use crate::api::kueue::{PodSet, ResourceList};
use crate::api::names::Mode;
use crate::cluster::kueue::{Charge, KueueTerms, Queue, WorkloadSummary, template_pod};
use crate::cluster::owner::COMPLETION_INDEX;
use crate::cluster::pods;
use crate::device::Shares;

#[derive(Clone, Debug)]
pub struct Quote {
    pub(super) by_load: Offer,
    /// In a long queue.
    pub(super) least: Offer,
    /// Of its RuntimeClass, which Kueue no longer adds once the template has any overhead.
    pub class_overhead: ResourceList,
}

#[derive(Clone, Debug)]
pub(super) struct Offer {
    pub price: Shares,
    pub sentence: String,
}

/// As the Workload's owner would make it. `job` is that owner, if it is a Job.
pub fn expected_pod(set: &PodSet, workload: &WorkloadSummary, job: Option<&Job>) -> Pod {
    let mut pod = template_pod(set);
    pod.metadata.uid = None;
    pod.metadata.owner_references = workload.metadata.owner_references.clone();
    let mode = job.and_then(|job| job.spec.as_ref()?.completion_mode.as_deref());
    // A JobSet's Jobs are Indexed unless it says otherwise, which its Workload does not show.
    if mode == Some("Indexed") || workload.owner().is_some_and(|owner| owner.kind == "JobSet") {
        pod.annotations_mut()
            .insert(COMPLETION_INDEX.into(), "0".into());
    }
    pod
}

/// Kueue chooses the flavor, so the price is that of the dearest. `pods` is how many the Workload has with GPUs.
pub fn quote(pod: &Pod, pods: u32, queue: &Queue, mut cluster: ClusterSnapshot) -> Quote {
    let inventory = cluster.inventory.clone();
    let full = inventory.prices.total(&pods::pod_gpus(pod));
    let most = full.min(queue.most.divided_among(pods));
    // Its pods come later, when others have ended.
    for quota in &mut cluster.quotas {
        quota.used.clear();
    }
    let flavors = queue.flavors_for(&cluster.namespace.name_any(), pod, &inventory);
    let mut under = |load| {
        let by_flavor = flavors.iter().map(|(flavor, _)| {
            cluster.kueue = KueueTerms {
                charge: Charge::ToCome { load, most },
                flavor: Some((*flavor).clone()),
            };
            price_of(pod, &cluster, full)
        });
        let no_gpu = "migfit knows of no GPU that it may use in its queue's flavors.";
        let dearest = by_flavor.max_by_key(|(price, _)| *price);
        let (price, sentence) = dearest.unwrap_or_else(|| (full, no_gpu.into()));
        Offer { price, sentence }
    };
    Quote {
        by_load: under(queue.load),
        least: under(queue.load.long()),
        class_overhead: ResourceList::new(),
    }
}

fn price_of(pod: &Pod, cluster: &ClusterSnapshot, full: Shares) -> (Shares, String) {
    match decide(pod, cluster) {
        Ok(decision) if decision.mode == Mode::Off => (full, "Its pods turn migfit off.".into()),
        Ok(decision) => {
            let price = cluster.inventory.prices.total(&decision.gpus);
            (price.min(full), decision.sentence())
        }
        Err(error) => (full, format!("migfit cannot size its pods: {error}.")),
    }
}
