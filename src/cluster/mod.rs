//! Readers of pods, owners, nodes and quotas, and watches.

pub mod card_models;
pub mod config_maps;
pub mod failures;
pub mod history;
pub mod inventory;
pub mod kueue;
pub mod limit_range;
pub mod namespace;
pub mod no_such_gpu;
mod node_sets;
mod other_schedulers;
pub mod owner;
pub mod owner_name;
pub mod planner_input;
pub mod pod_summary;
pub mod pods;
pub mod quota;
mod quota_scopes;
pub mod readable;
pub mod related;
pub mod relists;
pub mod replacement;
pub mod scheduling;
pub mod supervisor;
pub mod trim;
pub mod turns;
pub mod unreadable;
pub mod volumes;
pub mod watch;

/// The object is gone, or has changed since it was read. Its watch will show that soon.
pub fn is_gone_or_changed(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.is_not_found() || status.is_conflict())
}
