//! What the caches tell one decision.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::runtime::reflector::ObjectRef;
use kube::{Api, ResourceExt};

use super::Caches;
use crate::admission::pricing::Pricing;
use crate::admission::{self, ClusterSnapshot, Decision};
use crate::api::gpu_workload::GpuWorkload;
use crate::api::kueue::Workload;
use crate::api::names::MODE_LABEL;
use crate::cluster::failures::Failure;
use crate::cluster::history::History;
use crate::cluster::kueue::{KueueTerms, WorkloadSummary};
use crate::cluster::limit_range::LimitRanges;
use crate::cluster::owner::{self, Owner};
use crate::cluster::pod_summary::PodSummary;
use crate::cluster::pods::TooLarge;
use crate::cluster::readable::{self, Unreadable};
use crate::cluster::replacement::{self, Obstacle};
use crate::cluster::{config_maps, quota, volumes};
use crate::controller::webhook::server::Source;
use crate::policy::Quota;

impl Caches {
    fn quotas_of(&self, namespace: &str, pod: &Pod) -> Vec<Quota> {
        let found = self.quota_index.within(namespace, &self.quotas);
        let mut quotas = quota::for_pod(found.iter().map(Arc::as_ref), pod);
        for quota in &mut quotas {
            for (resource, count) in self.inventory.just_admitted(namespace) {
                quota.add_used(&resource, count.into());
            }
        }
        quotas
    }

    /// The API server calls only for namespaces with the label, so a copy without it is behind.
    async fn namespace(&self, name: &str) -> Result<Arc<Namespace>> {
        match self.namespaces.get(&ObjectRef::new(name)) {
            Some(namespace) if namespace.labels().contains_key(MODE_LABEL) => Ok(namespace),
            _ => {
                let found = readable::get(&Api::all(self.client.clone()), name).await;
                let found = found.context("cannot read the namespace")?;
                Ok(Arc::new(found.context("the namespace is gone")?))
            }
        }
    }

    /// A Job's first pod can arrive before the Job does.
    pub(super) async fn job_of(
        &self,
        namespace: &str,
        pod: &impl ResourceExt,
    ) -> Result<Option<Arc<Job>>> {
        let Some(owner) = owner::controller(pod, &["Job"]) else {
            return Ok(None);
        };
        let is_owner = |job: &Arc<Job>| job.metadata.uid.as_ref() == Some(&owner.uid);
        if let Some(job) = self.cached_job(namespace, pod) {
            return Ok(Some(job));
        }
        let api = Api::<Job>::namespaced(self.client.clone(), namespace);
        let job = readable::get(&api, &owner.name).await;
        Ok(job
            .context("cannot read the pod's Job")?
            .map(Arc::new)
            .filter(is_owner))
    }

    /// Oldest first, each with whether it did the work that this pod will do. A retry can come before the
    /// agent has reported the failure, which the failed pod itself shows.
    pub(super) fn failures_of(&self, job: Option<&Job>, pod: &Pod) -> Vec<(Failure, bool)> {
        let Some(job) = job.filter(|job| owner::has_failed_pods(job)) else {
            return Vec::new();
        };
        let namespace = job.namespace().unwrap_or_default();
        let mut failed = self.failure_index.within(&namespace, &self.pods);
        failed.retain(|failed| {
            let owner = owner::controller(&**failed, &["Job"]);
            owner.is_some_and(|owner| job.metadata.uid.as_ref() == Some(&owner.uid))
        });
        failed.sort_by_key(|failed| failed.creation_timestamp());
        let index = pod.annotations().get(owner::COMPLETION_INDEX);
        let mut failures = Vec::new();
        for failed in failed {
            let is_same_work = owner::is_retry_of(
                job,
                index,
                failed.annotations().get(owner::COMPLETION_INDEX),
            );
            failures.extend(
                failed
                    .failures
                    .iter()
                    .map(|failure| (failure.clone(), is_same_work)),
            );
        }
        failures
    }

    /// What the webhook would make of this pod now, were it not yet bound. Absent if it is gone or has bad input.
    pub async fn decide_again(
        &self,
        cached: &PodSummary,
    ) -> Result<Option<(Pod, Owner, Decision)>> {
        match self.read_and_decide(cached).await {
            Err(error) if error.is::<Unreadable>() || error.is::<TooLarge>() => Ok(None),
            decided => decided,
        }
    }

    async fn read_and_decide(&self, cached: &PodSummary) -> Result<Option<(Pod, Owner, Decision)>> {
        let namespace = cached.namespace().unwrap_or_default();
        let api = Api::<Pod>::namespaced(self.client.clone(), &namespace);
        let pod = readable::get(&api, &cached.name_any())
            .await
            .with_context(|| format!("cannot read the pod {namespace}/{}", cached.name_any()))?;
        let Some(pod) = pod.filter(|pod| pod.metadata.uid == cached.metadata.uid) else {
            return Ok(None);
        };
        let mut unbound = pod.clone();
        if let Some(spec) = &mut unbound.spec {
            spec.node_name = None;
        }
        let cluster = self.snapshot(&namespace, &unbound).await?;
        Ok(admission::decide(&unbound, &cluster)
            .ok()
            .map(|decision| (pod, cluster.owner, decision)))
    }

    /// Why migfit does not replace this pod of this Job.
    pub fn obstacle(&self, pod: &Pod, job: Option<&Job>) -> Option<Obstacle> {
        match self.kueue {
            Some(_) => replacement::obstacle_beside_kueue(pod, job),
            None => replacement::obstacle(pod, job),
        }
    }

    /// A Job without `completions` makes no more pods once one has succeeded.
    fn stays_replaceable(&self, pod: &Pod, job: Option<&Job>) -> bool {
        let spec = job.and_then(|job| job.spec.as_ref());
        self.obstacle(pod, job).is_none() && spec.is_none_or(|spec| spec.completions.is_some())
    }

    pub(super) async fn snapshot_under(
        &self,
        kueue: KueueTerms,
        namespace: &str,
        pod: &Pod,
    ) -> Result<ClusterSnapshot> {
        ensure!(self.is_warm(), "migfit is still reading the cluster");
        let found = self.namespace(namespace).await?;
        let job = self.job_of(namespace, pod).await?;
        let failures = self.failures_of(job.as_deref(), pod);
        let workloads = self.workloads.clone();
        let index = self.workload_index.clone();
        let within = namespace.to_owned();
        let unreadable = self.unreadable.clone();
        Ok(ClusterSnapshot {
            jax_cache: volumes::read_jax_cache(&self.client, &found).await?,
            namespace: found,
            config_maps: config_maps::read(&self.client, namespace, pod).await?,
            owner: Owner::of(pod, job.as_deref(), jiff::Timestamp::now()),
            kueue,
            inventory: self.inventory(),
            default_policy: self.default_policy,
            quotas: self.quotas_of(namespace, pod),
            limit_ranges: LimitRanges::read(
                self.limit_ranges_of(namespace).iter().map(Arc::as_ref),
            ),
            is_replaceable: self.stays_replaceable(pod, job.as_deref()),
            histories: Box::new(move |key| {
                // Asked twice, since the watch may be moving it from one place to the other.
                let is_unreadable = || unreadable.contains::<GpuWorkload>(&within, key.workload);
                let was_unreadable = is_unreadable();
                let own = workloads.get(&ObjectRef::new(key.workload).within(&within));
                let mut history = History::of(own.as_deref(), key.origin, key.size, || {
                    index.within(&within, &workloads)
                });
                history.is_unreadable = was_unreadable || is_unreadable();
                for (failure, is_same_work) in &failures {
                    if failure.workload == key.workload {
                        history.add_failure(failure, *is_same_work);
                    }
                }
                history
            }),
        })
    }
}

impl Source for Caches {
    fn own_namespace(&self) -> &str {
        &self.own_namespace
    }

    fn note_admitted(&self, pod: &Pod) {
        self.inventory.note_admitted(pod.into(), Instant::now());
    }

    fn inherited_annotations(&self, pod: &Pod) -> BTreeMap<String, String> {
        self.successors.failure_counts(pod)
    }

    async fn snapshot(&self, namespace: &str, pod: &Pod) -> Result<ClusterSnapshot> {
        let terms = self.kueue_terms(namespace, pod).await?;
        self.snapshot_under(terms, namespace, pod).await
    }

    async fn pricing(
        &self,
        workload: &Workload,
        summary: &WorkloadSummary,
    ) -> Result<Option<Pricing>> {
        self.price_as_written(workload, summary).await
    }
}
