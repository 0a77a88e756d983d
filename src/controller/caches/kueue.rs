//! The copy of Kueue's objects, and what it tells a pod's decision and a Workload's price.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::node::v1::RuntimeClass;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::{Api, ResourceExt};

use super::{Caches, Watches};
use crate::admission::pricing::{self, NoRebate, Pricing, Quote};
use crate::api::kueue::{self, ClusterQueue, LocalQueue, ResourceFlavor, ResourceList, Workload};
use crate::api::names::{Mode, is_subdomain_name};
use crate::cluster::kueue::{
    KueueTerms, PodSetName, Queue, Queues, WorkloadSummary, is_queued_itself,
};
use crate::cluster::pods::TooLarge;
use crate::cluster::readable::{self, Unreadable};
use crate::cluster::watch::{Trigger, is_warm};

pub struct KueueCaches {
    pub workloads: Store<WorkloadSummary>,
    pub local_queues: Store<LocalQueue>,
    pub cluster_queues: Store<ClusterQueue>,
    pub flavors: Store<ResourceFlavor>,
}

fn drop_annotations(object: &mut impl ResourceExt) {
    object.meta_mut().annotations = None;
}

impl KueueCaches {
    pub(super) fn start(watches: &mut Watches, trigger: &Trigger) -> Self {
        Self {
            workloads: watches.all(|_| {}, trigger),
            local_queues: watches.all(drop_annotations, trigger),
            cluster_queues: watches.all(drop_annotations, trigger),
            flavors: watches.all(drop_annotations, trigger),
        }
    }
}

impl Caches {
    /// Absent if it is turned off, or while Kueue's objects cannot be listed, which must hold up no other pod.
    pub fn kueue(&self) -> Option<&KueueCaches> {
        self.kueue.as_ref().filter(|kueue| {
            is_warm(&kueue.workloads)
                && is_warm(&kueue.local_queues)
                && is_warm(&kueue.cluster_queues)
                && is_warm(&kueue.flavors)
        })
    }

    pub fn queues(&self, kueue: &KueueCaches) -> Queues {
        let queues = self.empty_queues(kueue);
        queues.with_workloads(&kueue.workloads.state())
    }

    fn empty_queues(&self, kueue: &KueueCaches) -> Queues {
        let inventory = self.inventory();
        Queues::new(
            &kueue.local_queues.state(),
            kueue.cluster_queues.state(),
            kueue.flavors.state(),
            inventory.prices.clone(),
            inventory.shares(),
        )
    }

    /// As the API server has it, since a pod can come before the watch has shown its admission.
    pub async fn read_workload(&self, namespace: &str, name: &str) -> Result<Option<Workload>> {
        let found = readable::get(&Api::namespaced(self.client.clone(), namespace), name).await;
        found.with_context(|| format!("cannot read the Workload {namespace}/{name}"))
    }

    pub(super) async fn kueue_terms(&self, namespace: &str, pod: &Pod) -> Result<KueueTerms> {
        if is_queued_itself(pod) {
            let Some(kueue) = self.kueue() else {
                return Ok(KueueTerms::default());
            };
            let name = pod.labels().get(kueue::QUEUE_LABEL);
            let name = name.map_or("", String::as_str);
            let queue = self.queues(kueue).behind(namespace, name, None);
            let inventory = self.inventory();
            return Ok(KueueTerms::of_queue(queue, namespace, pod, &inventory));
        }
        let (Some(name), Some(kueue)) = (PodSetName::of(pod), &self.kueue) else {
            return Ok(KueueTerms::default());
        };
        let workload = self.read_workload(namespace, &name.workload).await?;
        let queues = self.empty_queues(kueue);
        let terms = workload.map(|it| KueueTerms::of_admission(&it.into(), &name.pod_set, &queues));
        Ok(terms.unwrap_or_default())
    }

    /// Absent for a Workload that is none of migfit's business, or whose pod sets cannot change now.
    /// `counted` is the version of it that is part of the queues' load.
    pub async fn price(
        &self,
        workload: &Workload,
        summary: &WorkloadSummary,
        queues: &Queues,
        counted: Option<&WorkloadSummary>,
    ) -> Result<Option<Pricing>> {
        ensure!(self.is_warm(), "migfit is still reading the cluster");
        let namespace = summary.namespace().unwrap_or_default();
        let mode = self.mode_of(&namespace);
        if !summary.can_be_priced(mode == Mode::Enforce) {
            return Ok(None);
        }
        let queue = queues.behind(&namespace, &summary.local_queue, counted);
        let now = Timestamp::now();
        let quotes = match pricing::check(summary, mode, queue, now) {
            Ok(queue) => match self.quotes(&namespace, workload, summary, &queue).await {
                Ok(quotes) => Ok((quotes, queue.most)),
                // Another try would end the same, and a requeued Workload would stay inactive.
                Err(error) if error.is::<Unreadable>() || error.is::<TooLarge>() => {
                    Err(NoRebate::CannotSize(error.to_string()))
                }
                Err(error) => return Err(error),
            },
            Err(cause) => Err(cause),
        };
        let prices = &self.inventory().prices;
        Ok(Some(Pricing::new(workload, summary, quotes, prices, now)))
    }

    /// For the webhook, which gets a Workload before any cache does.
    pub(super) async fn price_as_written(
        &self,
        workload: &Workload,
        summary: &WorkloadSummary,
    ) -> Result<Option<Pricing>> {
        let kueue = self.kueue();
        let kueue = kueue.context("migfit has not read Kueue's objects")?;
        let counted = kueue.workloads.get(&ObjectRef::from_obj(summary));
        self.price(workload, summary, &self.queues(kueue), counted.as_deref())
            .await
    }

    async fn quotes(
        &self,
        namespace: &str,
        workload: &Workload,
        summary: &WorkloadSummary,
        queue: &Queue,
    ) -> Result<Vec<Quote>> {
        let job = self.job_of(namespace, summary).await?;
        let mut quotes = Vec::new();
        let sets = workload.spec.pod_sets.iter();
        for set in sets.filter(|set| summary.pod_set(&set.name).is_some()) {
            let pod = pricing::expected_pod(set, summary, job.as_deref());
            let terms = KueueTerms::default();
            let cluster = self.snapshot_under(terms, namespace, &pod).await?;
            let mut quote = pricing::quote(&pod, summary.pods(), queue, cluster);
            quote.class_overhead = self.class_overhead(&pod).await?;
            quotes.push(quote);
        }
        Ok(quotes)
    }

    async fn class_overhead(&self, pod: &Pod) -> Result<ResourceList> {
        let name = (pod.spec.as_ref()).and_then(|spec| spec.runtime_class_name.as_deref());
        let Some(name) = name.filter(|name| is_subdomain_name(name)) else {
            return Ok(ResourceList::new());
        };
        let class = readable::get(&Api::<RuntimeClass>::all(self.client.clone()), name).await;
        let class = class.with_context(|| format!("cannot read the RuntimeClass {name}"))?;
        let overhead = class.and_then(|class| class.overhead?.pod_fixed);
        Ok(overhead.unwrap_or_default())
    }
}
