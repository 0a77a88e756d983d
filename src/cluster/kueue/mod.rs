//! Readers of Kueue's Workloads and queues.

mod load;
mod queues;
mod quota;
mod terms;
mod workload;

pub use load::QueueLoad;
pub use queues::{Queue, Queues, Unsuitable};
pub use terms::{Charge, KueueTerms, PodSetName, is_placed_by_topology, is_queued_itself};
pub use workload::{PodSetSummary, WorkloadSummary, template_pod};
