//! From runs to a memory need, and from a need to a slice. No I/O, no clock, no Kubernetes types.

mod choose;
mod need;
mod run;

pub use choose::{Candidate, Limits, choose};
pub use need::{CONTEXT_RESERVE, Evidence, Need, forgettable, need, work_in_sm_seconds};
pub use run::{Outcome, Probed, Run};
