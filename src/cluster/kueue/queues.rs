//! Which ClusterQueues count shares, and how full they are.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use kube::ResourceExt;

use super::load::{Demand, QueueLoad};
use super::quota::QueueQuota;
use super::workload::WorkloadSummary;
use crate::api::kueue::{
    ClusterQueue, LocalQueue, ResourceFlavor, ResourceFlavorSpec, ResourceQuota, StopPolicy,
};
use crate::api::names::GPU_SHARES;
use crate::device::{Prices, Resource, Shares};
use crate::text::one_line;

/// All of a cluster's, at one moment.
pub struct Queues {
    /// By namespace, and then by name.
    local: HashMap<String, HashMap<String, Arc<LocalQueue>>>,
    cluster: HashMap<String, Arc<ClusterQueue>>,
    flavors: HashMap<String, Arc<ResourceFlavor>>,
    demand: HashMap<LoadOf<String>, Demand>,
    quotas: HashMap<String, QueueQuota>,
    prices: Arc<Prices>,
}

/// Where a Workload counts as load.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum LoadOf<Name> {
    ClusterQueue(Name),
    /// A namespace and a LocalQueue. What waits in a stopped queue competes with no other queue's Workloads.
    Stopped(Name, Name),
}

impl LoadOf<&str> {
    fn owned(self) -> LoadOf<String> {
        match self {
            Self::ClusterQueue(name) => LoadOf::ClusterQueue(name.into()),
            Self::Stopped(namespace, name) => LoadOf::Stopped(namespace.into(), name.into()),
        }
    }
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
            of_namespace.insert(queue.name_any(), queue.clone());
        }
        queues
    }

    pub fn with_workloads(mut self, workloads: &[Arc<WorkloadSummary>]) -> Self {
        let mut demand = HashMap::<_, Demand>::new();
        for workload in workloads {
            if let Some((queue, own)) = self.demand_of(workload) {
                let sum = demand.entry(queue).or_default();
                *sum = sum.plus(own);
            }
        }
        let owned = demand.into_iter().map(|(name, sum)| (name.owned(), sum));
        self.demand = owned.collect();
        self
    }

    fn local(&self, namespace: &str, name: &str) -> Option<&LocalQueue> {
        Some(self.local.get(namespace)?.get(name)?)
    }

    fn is_stopped(&self, local: &LocalQueue) -> bool {
        let behind = self.cluster.get(&local.spec.cluster_queue);
        local.spec.stop_policy == StopPolicy::Stopped
            || behind.is_some_and(|queue| queue.spec.stop_policy == StopPolicy::Stopped)
    }

    fn demand_of<'a>(&'a self, workload: &'a WorkloadSummary) -> Option<(LoadOf<&'a str>, Demand)> {
        if !workload.is_in_line() {
            return None;
        }
        let demand = Demand::of(workload, &self.prices);
        if let Some(queue) = &workload.admitted_by {
            return Some((LoadOf::ClusterQueue(queue), demand));
        }
        let namespace = workload.metadata.namespace.as_deref()?;
        let local = self.local(namespace, &workload.local_queue)?;
        let queue = local.spec.cluster_queue.as_str();
        let load_of = if self.is_stopped(local) {
            LoadOf::Stopped(namespace, &workload.local_queue)
        } else {
            LoadOf::ClusterQueue(queue)
        };
        // One that is too large for the quota competes with nobody.
        (demand.least <= self.most_of(queue)).then_some((load_of, demand))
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
        let local = self.local(namespace, local_queue);
        let queue = local.and_then(|local| self.cluster.get(&local.spec.cluster_queue));
        let queue = queue.ok_or_else(|| Unsuitable::Missing(one_line(local_queue, 63)))?;
        self.check(queue)?;
        let own = own.and_then(|own| self.demand_of(own));
        let mut demand = Demand::default();
        let members = self.sharing_quota_with(queue).into_iter();
        let members = members.map(LoadOf::ClusterQueue);
        for load_of in members.chain([LoadOf::Stopped(namespace, local_queue)]) {
            let mut theirs = (self.demand.get(&load_of.owned()).copied()).unwrap_or_default();
            if let Some((_, own)) = own.filter(|(of, _)| *of == load_of) {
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

    /// Whether a rebate is safe in it.
    pub fn check(&self, queue: &ClusterQueue) -> Result<(), Unsuitable> {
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

    /// The names of its cohort, unless it may borrow only so much.
    fn sharing_quota_with<'a>(&'a self, queue: &'a ClusterQueue) -> Vec<&'a str> {
        let cohort = &queue.spec.cohort_name;
        let is_limited = shares_quotas(queue).any(|(_, quota)| quota.borrowing_limit.is_some());
        if cohort.is_empty() || is_limited {
            return Vec::from_iter(queue.metadata.name.as_deref());
        }
        let all = self.cluster.iter();
        let members = all.filter(|(_, other)| other.spec.cohort_name == *cohort);
        members.map(|(name, _)| name.as_str()).collect()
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
