//! From a pod to the policy's input, and from the decision to the changed pod. No I/O.

mod affinity;
mod annotations;
pub mod assumed;
mod changes;
mod container;
mod decide;
mod environment;
mod identity;
mod jax_cache;
mod kueue;
mod mounted;
mod namespace_limits;
mod other_plugins;
mod patch;
pub mod pricing;
mod program;
mod related;
mod review;
mod selection;
mod snapshot;
mod undo;
mod warnings;

pub use annotations::BadInput;
pub use changes::ContainerDecision;
pub use decide::{Decision, decide};
pub use review::{admit, concerns_gpus, read_object, read_pod};
pub use snapshot::ClusterSnapshot;
