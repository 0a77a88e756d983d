//! Prices again the Workloads that hold no quota, and tells of each price in an Event.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;
use kube::ResourceExt;

use crate::admission::pricing::Pricing;
use crate::api::names::Mode;
use crate::api::pricing::PricingRecord;
use crate::cluster::kueue::{Queues, WorkloadSummary};
use crate::cluster::turns::in_turns;
use crate::controller::caches::Caches;
use crate::controller::events::{Event, is_recent, with_owner};
use crate::controller::reconcile::{ReconcileContext, Reconciler};
use crate::controller::reconcilers::rate::RateLimit;

/// A look reads one Workload, and the ConfigMaps that it uses.
const LOOKS_PER_SECOND: f64 = 20.0;
/// For the inputs that call for no look when they change, such as nodes and flavors.
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(60);

pub struct Pricer {
    /// By UID: when, and a hash of what its price then rested on.
    looked_at: HashMap<String, (Instant, u64)>,
    hasher: RandomState,
    looks: RateLimit,
}

impl Default for Pricer {
    fn default() -> Self {
        Self {
            looked_at: HashMap::new(),
            hasher: RandomState::new(),
            looks: RateLimit::new(LOOKS_PER_SECOND, Instant::now()),
        }
    }
}

impl Reconciler for Pricer {
    const NAME: &str = "pricer";
    const MIN_PAUSE: Duration = Duration::from_millis(100);

    async fn pass(&mut self, context: &ReconcileContext) -> Vec<anyhow::Error> {
        let caches = &context.caches;
        let Some(kueue) = caches.kueue() else {
            return Vec::new();
        };
        let mut workloads = kueue.workloads.state();
        for workload in workloads.iter().filter(|workload| is_recent(&***workload)) {
            announce(context, workload);
        }
        workloads.retain(|workload| workload.can_be_priced(is_enforced(caches, workload)));
        let queues = caches.queues(kueue);
        let mut errors = Vec::new();
        self.looks.refill(Instant::now());
        for (workload, inputs) in self.due(caches, &queues, workloads) {
            if !self.looks.take() {
                break;
            }
            let outcome = reprice(context, &queues, &workload).await;
            // One that keeps failing must not use up the looks, unless it is out of the queue until this succeeds.
            if *outcome.as_ref().unwrap_or(&!workload.is_requeuing()) {
                let uid = workload.uid().unwrap_or_default();
                self.looked_at.insert(uid, (Instant::now(), inputs));
            }
            errors.extend(outcome.err());
        }
        errors
    }
}

fn is_enforced(caches: &Caches, workload: &WorkloadSummary) -> bool {
    caches.mode_of(&workload.namespace().unwrap_or_default()) == Mode::Enforce
}

impl Pricer {
    /// Those that Kueue would admit next come first, each with a hash of what its price rests on.
    fn due(
        &mut self,
        caches: &Caches,
        queues: &Queues,
        mut workloads: Vec<Arc<WorkloadSummary>>,
    ) -> Vec<(Arc<WorkloadSummary>, u64)> {
        workloads.sort_by_key(|it| (Reverse(it.priority), it.creation_timestamp()));
        let now = Timestamp::now();
        let mut of_queues = HashMap::new();
        let mut last_looks = std::mem::take(&mut self.looked_at);
        let mut due = Vec::new();
        for workload in in_turns(workloads, |workload| workload.namespace()) {
            let queue = (workload.namespace(), workload.local_queue.clone());
            let shared = *of_queues
                .entry(queue)
                .or_insert_with(|| self.inputs_of_its_queue(caches, queues, &workload));
            let own = (
                workload.metadata.generation,
                workload.lacked_transformation(now).is_some(),
            );
            let inputs = self.hasher.hash_one((shared, own));
            let last = workload.uid().and_then(|uid| last_looks.remove_entry(&uid));
            let look = last.as_ref().map(|(_, look)| *look);
            self.looked_at.extend(last);
            let has_changed = look.is_none_or(|(_, before)| before != inputs);
            if has_changed || look.is_some_and(|(at, _)| at.elapsed() > LOOK_AGAIN_AFTER) {
                due.push(((!workload.is_requeuing(), !has_changed), workload, inputs));
            }
        }
        due.sort_by_key(|(urgency, ..)| *urgency);
        let due = due.into_iter();
        due.map(|(_, workload, inputs)| (workload, inputs))
            .collect()
    }

    /// Related work is evidence too, so any run in the namespace counts.
    fn inputs_of_its_queue(&self, caches: &Caches, queues: &Queues, of: &WorkloadSummary) -> u64 {
        let namespace = of.namespace().unwrap_or_default();
        let histories = caches.workloads_in(&namespace);
        let versions: Vec<_> = histories.iter().map(|it| it.resource_version()).collect();
        let queue = queues.behind(&namespace, &of.local_queue, None);
        let load = queue.map(|queue| queue.load.rounded());
        let load = load.map_err(|unsuitable| unsuitable.to_string());
        (self.hasher).hash_one((is_enforced(caches, of), versions, load))
    }
}

/// Returns false if the Workload changed meanwhile.
async fn reprice(
    context: &ReconcileContext,
    queues: &Queues,
    cached: &WorkloadSummary,
) -> Result<bool> {
    let caches = &context.caches;
    let namespace = cached.namespace().unwrap_or_default();
    let Some(workload) = caches.read_workload(&namespace, &cached.name_any()).await? else {
        return Ok(true);
    };
    let summary = WorkloadSummary::from(&workload);
    let pricing = caches.price(&workload, &summary, queues, Some(cached));
    let Some(pricing) = pricing.await?.filter(|it| it.changes(&workload, &summary)) else {
        return Ok(true);
    };
    let operations = pricing.patch(&workload, &summary);
    let is_written = super::patch(&caches.client, &summary, operations).await?;
    if is_written {
        let Pricing {
            sentence, record, ..
        } = pricing;
        tracing::debug!(namespace, workload = summary.name_any(), sentence, "priced");
        let event = price_event(sentence, Some(&record));
        context.events.try_publish(with_owner(&summary), &event);
    }
    Ok(is_written)
}

/// The webhook writes no Event.
fn announce(context: &ReconcileContext, workload: &WorkloadSummary) {
    let was_missed = || {
        workload.admitted_by.is_some()
            && workload.is_from_templates()
            && !workload.pod_sets.is_empty()
            && is_enforced(&context.caches, workload)
    };
    let sentence = match &workload.sentence {
        Some(sentence) => sentence,
        None if was_missed() => "Full price, since Kueue admitted it before migfit had priced it.",
        None => return,
    };
    let event = price_event(sentence.into(), workload.record.as_ref());
    context.events.try_publish(with_owner(workload), &event);
}

fn price_event(sentence: String, record: Option<&PricingRecord>) -> Event {
    if record.is_some_and(|record| record.exceeds_quota) {
        Event::warning("ExceedsQuota", sentence)
    } else {
        Event::normal("Priced", sentence)
    }
}
