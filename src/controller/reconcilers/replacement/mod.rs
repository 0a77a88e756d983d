//! Replaces waiting pods whose answer has changed, since a pod's request is fixed.
//!
//! A pass finishes what was begun, looks at the first of each group of alike pods, and then works
//! through the groups whose answer has changed.

mod change;
mod decision;
mod groups;
mod resume;
mod round;
mod standby;
#[cfg(test)]
mod tests;
mod tries;
mod writes;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use kube::ResourceExt;
use kube::runtime::reflector::ObjectRef;

use self::groups::WaitingPod;
use self::round::Round;
pub use self::standby::stand_by;
use self::tries::Tries;
use self::writes::Outcome;
use super::rate::RateLimit;
use crate::api::admitted;
use crate::api::names::Mode;
use crate::cluster::inventory::Inventory;
use crate::cluster::no_such_gpu::NoSuchGpuCheck;
use crate::cluster::pod_summary::PodSummary;
use crate::cluster::replacement::{Obstacle, is_marked, is_rewritten, owners_obstacle};
use crate::cluster::turns::at_most_in_turns;
use crate::controller::caches::Caches;
use crate::controller::reconcile::{ReconcileContext, Reconciler};

/// A look reads one pod, and the ConfigMaps that it uses.
const LOOKS_PER_SECOND: f64 = 20.0;
/// Half of what the Job controller may ask of the API server by default.
const REPLACEMENTS_PER_SECOND: f64 = 10.0;
/// Of the marked pods or Jobs that one pass sees to, since anyone can write a mark.
const MOST_OF_A_NAMESPACE: usize = 20;

pub struct Replacer {
    /// By group.
    looked_at: HashMap<u64, Instant>,
    tries: Tries,
    /// The UIDs of the pods that have been replaced, or told why not. The cache can still show them.
    dealt_with: HashSet<String>,
    looks: RateLimit,
    replacements: RateLimit,
}

impl Default for Replacer {
    fn default() -> Self {
        let now = Instant::now();
        Self {
            looked_at: HashMap::new(),
            tries: Tries::default(),
            dealt_with: HashSet::new(),
            looks: RateLimit::new(LOOKS_PER_SECOND, now),
            replacements: RateLimit::new(REPLACEMENTS_PER_SECOND, now),
        }
    }
}

impl Reconciler for Replacer {
    const NAME: &str = "backlog";
    const MIN_PAUSE: Duration = Duration::from_millis(250);

    async fn pass(&mut self, context: &ReconcileContext) -> Vec<anyhow::Error> {
        let caches = &context.caches;
        let mut errors = finish_marked(context).await;
        errors.extend(resume::resume_jobs(caches).await);
        // Read before the successors are, so that none among them passes for a pod with no past.
        let mut pods = caches.pods.state_filter(PodSummary::is_waiting);
        let now = Instant::now();
        let uids: HashSet<_> = pods.iter().map(|pod| uid(pod)).collect();
        self.dealt_with.retain(|uid| uids.contains(uid.as_str()));
        self.tries.forget_old(|uid| uids.contains(uid), now);

        let mut just_placed = HashSet::new();
        for successor in caches.successors.all() {
            self.tries
                .pass_on(&successor.predecessor.uid, &successor.uid, now);
            if !successor.is_placed {
                errors.extend(writes::keep_place(caches, &successor).await.err());
                just_placed.insert(successor.uid);
            }
        }
        pods.retain(|pod| !just_placed.contains(uid(pod)) && !self.dealt_with.contains(uid(pod)));

        let inventory = caches.inventory();
        let read = |pod| self.waiting_pod(caches, &inventory, pod);
        let groups = groups::group(pods.into_iter().filter_map(read).collect());
        let keys: HashSet<_> = groups.iter().map(|group| group.key).collect();
        self.looked_at.retain(|key, _| keys.contains(key));
        let due = groups::due(groups, &self.looked_at, now);
        if !due.is_empty() {
            self.looks.refill(now);
            self.replacements.refill(now);
            let nodes = caches.nodes.state();
            let check = NoSuchGpuCheck::new(&inventory, &nodes);
            errors.extend(Round::new(self, context, check).run(due).await);
        }
        errors
    }
}

fn uid(pod: &PodSummary) -> &str {
    pod.metadata.uid.as_deref().unwrap_or_default()
}

/// After an error, or under an earlier leader.
async fn finish_marked(context: &ReconcileContext) -> Vec<anyhow::Error> {
    let caches = &context.caches;
    let is_unfinished =
        |pod: &PodSummary| is_marked(pod) && pod.metadata.deletion_timestamp.is_none();
    let mut errors = Vec::new();
    let marked = caches.pods.state_filter(is_unfinished);
    for pod in at_most_in_turns(MOST_OF_A_NAMESPACE, marked, |pod| pod.namespace()) {
        match writes::finish(&caches.client, &*pod).await {
            Ok(Outcome::Deleted) => _ = context.metrics.replacements.inc(),
            Ok(Outcome::NotDeleted | Outcome::Refused(_)) => {}
            Err(error) => errors.push(error),
        }
    }
    errors
}

impl Replacer {
    /// Absent if it is not worth a look.
    fn waiting_pod(
        &self,
        caches: &Caches,
        inventory: &Inventory,
        mut pod: Arc<PodSummary>,
    ) -> Option<WaitingPod> {
        let namespace = pod.namespace()?;
        // The scheduler may be about to bind any other.
        let is_turned_away = pod.is_unschedulable || pod.has_other_scheduler;
        let is_migfits = caches.mode_of(&namespace) == Mode::Enforce || is_rewritten(&*pod);
        if !is_turned_away || !is_migfits || is_marked(&*pod) {
            return None;
        }
        // A Job or ReplicaSet makes no other pod until it has seen this one, or is changed.
        let created = pod.creation_timestamp();
        if created.is_some_and(|time| caches.relists.may_be_unseen(time.0, Timestamp::now())) {
            return None;
        }
        let job = caches.cached_job(&namespace, &*pod);
        if owners_obstacle(&*pod, job.as_deref()) == Some(Obstacle::JobIsStopping) {
            return None;
        }
        let mut evidence = Vec::new();
        for record in admitted::records(&*pod).values() {
            let name = ObjectRef::new(&record.workload).within(&namespace);
            let workload = caches.workloads.get(&name);
            evidence.extend(workload.and_then(|workload| workload.resource_version()));
        }
        inventory.volumes.constrain(&mut pod);
        Some(WaitingPod {
            job,
            evidence,
            has_room: inventory.has_room_for(uid(&pod)),
            tries: self.tries.total(uid(&pod)),
            summary: pod,
        })
    }
}
