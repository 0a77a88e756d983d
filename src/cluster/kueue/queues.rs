//! Which ClusterQueues count shares, and how full they are.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use kube::ResourceExt;

use super::load::{Demand, QueueLoad};
use super::quota::QueueQuota;
use super::workload::WorkloadSummary;
use crate::api::kueue::{
    ClusterQueue, LocalQueue, ResourceFlavor, ResourceFlavorSpec, ResourceQuota,
};
use crate::api::names::GPU_SHARES;
use crate::device::{Prices, Resource, Shares};
use crate::text::one_line;

/// All of a cluster's, at one moment.
pub struct Queues {
    /// The name of each LocalQueue's ClusterQueue, by its namespace and then its name.
    local: HashMap<String, HashMap<String, String>>,
    cluster: HashMap<String, Arc<ClusterQueue>>,
    flavors: HashMap<String, Arc<ResourceFlavor>>,
    /// By ClusterQueue.
    demand: HashMap<String, Demand>,
    quotas: HashMap<String, QueueQuota>,
    prices: Arc<Prices>,
}

/// A ClusterQueue in which a rebate is safe.
#[derive(Clone, Debug)]
pub struct Queue {
    /// Those that have shares.
    pub flavors: Vec<ResourceFlavorSpec>,
    /// The most that it could admit of one flavor.
    pub most: Shares,
    pub load: QueueLoad,
}

/// Why a queue gets no rebates.
#[derive(Clone, Debug, PartialEq)]
pub enum Unsuitable {
    Missing(String),
    NoShares { queue: String, covers_slices: bool },
    Topology(String),
    AdmissionChecks(String),
}

impl Queues {
    /// `capacity` is that of all cards.
    pub fn new(
        local: &[Arc<LocalQueue>],
        cluster: Vec<Arc<ClusterQueue>>,
        flavors: Vec<Arc<ResourceFlavor>>,
        prices: Arc<Prices>,
        capacity: Shares,
    ) -> Self {
        let mut queues = Self {
            local: HashMap::new(),
            quotas: QueueQuota::of_all(&cluster, capacity),
            cluster: by_name(cluster),
            flavors: by_name(flavors),
            demand: HashMap::new(),
            prices,
        };
        for queue in local {
            let namespace = queue.namespace().unwrap_or_default();
            let of_namespace = queues.local.entry(namespace).or_default();
            of_namespace.insert(queue.name_any(), queue.spec.cluster_queue.clone());
        }
        queues
    }

    pub fn with_workloads(mut self, workloads: &[Arc<WorkloadSummary>]) -> Self {
        let mut demand = HashMap::<&str, Demand>::new();
        for workload in workloads {
            if let Some((queue, own)) = self.demand_of(workload) {
                let sum = demand.entry(queue).or_default();
                *sum = sum.plus(own);
            }
        }
        let owned = demand.into_iter().map(|(name, sum)| (name.into(), sum));
        self.demand = owned.collect();
        self
    }

    fn name_behind(&self, namespace: &str, local_queue: &str) -> Option<&str> {
        Some(self.local.get(namespace)?.get(local_queue)?)
    }

    /// With the name of its ClusterQueue.
    fn demand_of<'a>(&'a self, workload: &'a WorkloadSummary) -> Option<(&'a str, Demand)> {
        let namespace = workload.metadata.namespace.as_deref()?;
        let queue = (workload.admitted_by.as_deref())
            .or_else(|| self.name_behind(namespace, &workload.local_queue))
            .filter(|_| workload.is_in_line())?;
        let demand = Demand::of(workload, &self.prices);
        // One that is too large for the quota competes with nobody.
        (workload.admitted_by.is_some() || demand.least <= self.most_of(queue))
            .then_some((queue, demand))
    }

    /// The most that this ClusterQueue could admit of one flavor.
    pub fn most_of(&self, queue: &str) -> Shares {
        self.quotas.get(queue).map_or(Shares(0), |quota| quota.most)
    }

    /// `own` is left out of the load, if it was among the Workloads.
    pub fn behind(
        &self,
        namespace: &str,
        local_queue: &str,
        own: Option<&WorkloadSummary>,
    ) -> Result<Queue, Unsuitable> {
        let name = self.name_behind(namespace, local_queue);
        let queue = name.and_then(|name| self.cluster.get(name));
        let queue = queue.ok_or_else(|| Unsuitable::Missing(one_line(local_queue, 63)))?;
        self.read(queue, own)
    }

    pub fn read(
        &self,
        queue: &ClusterQueue,
        own: Option<&WorkloadSummary>,
    ) -> Result<Queue, Unsuitable> {
        self.check(queue)?;
        let own = own.and_then(|own| self.demand_of(own));
        let mut demand = Demand::default();
        for member in self.sharing_quota_with(queue) {
            let name = member.name_any();
            let mut theirs = self.demand.get(&name).copied().unwrap_or_default();
            if let Some((_, own)) = own.filter(|(queue, _)| *queue == name) {
                theirs = theirs.less(own);
            }
            demand = demand.plus(theirs);
        }
        let flavors = shares_quotas(queue).filter_map(|(name, _)| self.flavors.get(name));
        let quota = self.quotas.get(&queue.name_any());
        let quota = quota.copied().unwrap_or_default();
        Ok(Queue {
            flavors: flavors.map(|flavor| flavor.spec.clone()).collect(),
            most: quota.most,
            load: QueueLoad::new(quota, demand),
        })
    }

    fn check(&self, queue: &ClusterQueue) -> Result<(), Unsuitable> {
        let groups = queue.spec.resource_groups.iter();
        let mut flavors = groups.flat_map(|group| &group.flavors);
        let has_topology = |name| {
            let flavor = self.flavors.get(name);
            flavor.is_some_and(|flavor| flavor.spec.topology_name.is_some())
        };
        let checks = &queue.spec.admission_checks_strategy.admission_checks;
        if flavors.any(|flavor| has_topology(&flavor.name)) {
            Err(Unsuitable::Topology(queue.name_any()))
        } else if !queue.covers(GPU_SHARES) {
            let mut devices = queue.covered().filter_map(|name| Resource::parse(name));
            Err(Unsuitable::NoShares {
                queue: queue.name_any(),
                covers_slices: devices.any(|device| device != Resource::Card),
            })
        } else if !checks.is_empty() {
            Err(Unsuitable::AdmissionChecks(queue.name_any()))
        } else {
            Ok(())
        }
    }

    /// Its cohort, unless it may borrow only so much.
    fn sharing_quota_with<'a>(&'a self, queue: &'a ClusterQueue) -> Vec<&'a ClusterQueue> {
        let cohort = &queue.spec.cohort_name;
        let is_limited = shares_quotas(queue).any(|(_, quota)| quota.borrowing_limit.is_some());
        if cohort.is_empty() || is_limited {
            return vec![queue];
        }
        let all = self.cluster.values().map(Arc::as_ref);
        all.filter(|other| other.spec.cohort_name == *cohort)
            .collect()
    }
}

fn by_name<K: ResourceExt>(objects: Vec<Arc<K>>) -> HashMap<String, Arc<K>> {
    let named = objects.into_iter().map(|it| (it.name_any(), it));
    named.collect()
}

/// With the name of each one's flavor.
fn shares_quotas(queue: &ClusterQueue) -> impl Iterator<Item = (&str, &ResourceQuota)> {
    queue.quotas().filter(|(_, quota)| quota.name == GPU_SHARES)
}

/// Follows "since".
impl fmt::Display for Unsuitable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing(queue) => write!(f, "no ClusterQueue is behind the LocalQueue {queue:?}"),
            Self::NoShares { queue, .. } => {
                write!(f, "ClusterQueue {queue} does not cover {GPU_SHARES}")
            }
            Self::Topology(queue) => write!(
                f,
                "ClusterQueue {queue} uses topology-aware scheduling, which places pods by their requests as written"
            ),
            Self::AdmissionChecks(queue) => write!(
                f,
                "ClusterQueue {queue} has admission checks, which may copy the Workload to where a rebate is unknown"
            ),
        }
    }
}
