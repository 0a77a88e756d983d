//! From runs to a memory need, and to a speed on each device. No I/O, no clock, no Kubernetes types.

mod estimate;
mod evidence;
mod fit;
mod forget;
mod need;
mod outliers;
mod proof;
mod query;
mod related;
mod run;
mod speed;
mod speed_curve;
#[cfg(test)]
mod tests;
mod unexplained;

pub use evidence::Evidence;
pub use forget::{MOST_RUNS, forgettable};
pub use need::{Need, need};
pub use query::{CONTEXT_RESERVE, Query};
pub use related::{AGREEING_RUNS, RelatedRun, Settings, agreeing_runs, worth_comparing};
pub use run::{Outcome, Probed, Run, covers, parse_size};
pub use speed::Speeds;
pub use unexplained::UnexplainedFailures;
