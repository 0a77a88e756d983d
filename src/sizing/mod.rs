//! From runs to a memory need, and from a need to a slice. No I/O, no clock, no Kubernetes types.

mod choose;
mod estimate;
mod evidence;
mod fit;
mod forget;
mod need;
mod proof;
mod query;
mod run;
#[cfg(test)]
mod tests;
mod work;

pub use choose::{Candidate, Limits, choose};
pub use evidence::Evidence;
pub use forget::{MOST_RUNS, forgettable};
pub use need::{Need, need};
pub use query::{CONTEXT_RESERVE, Query};
pub use run::{Outcome, Probed, Run, parse_size};
pub use work::work_in_sm_seconds;
