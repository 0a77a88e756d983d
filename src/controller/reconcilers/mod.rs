//! What the leader does.

mod advice;
pub(super) mod agent_watchdog;
#[cfg(test)]
mod any_object;
mod event_publisher;
mod eviction;
mod history;
mod kueue;
mod logged_ooms;
mod node_events;
mod planning;
mod pod_events;
mod pod_usage;
mod rate;
mod recording;
mod replacement;
mod run_event;

use std::sync::Arc;

use super::caches::Caches;
use super::metrics::Metrics;
use super::reconcile::Reconcilers;
use crate::cluster::supervisor::Supervisor;

pub fn all(supervisor: &mut Supervisor, caches: Arc<Caches>, metrics: Metrics) -> Reconcilers {
    // This one runs whether the replica leads or not.
    supervisor.spawn("replacement standby", replacement::stand_by(caches.clone()));
    let has_kueue = caches.kueue.is_some();
    let mut all = Reconcilers::new(caches, metrics);
    all.add::<agent_watchdog::AgentWatchdog>(supervisor);
    all.add::<planning::LayoutReconciler>(supervisor);
    all.add::<recording::Recorder>(supervisor);
    all.add::<event_publisher::EventPublisher>(supervisor);
    all.add::<replacement::Replacer>(supervisor);
    all.add::<eviction::Evictor>(supervisor);
    all.add::<advice::Adviser>(supervisor);
    all.add::<history::Expiry>(supervisor);
    if has_kueue {
        all.add::<kueue::Pricer>(supervisor);
        all.add::<kueue::Requeuer>(supervisor);
    }
    all
}
