//! Which Workloads pay in full, whatever their pods need.

use std::fmt;

use jiff::Timestamp;

use crate::api::names::{Mode, REBATE};
use crate::cluster::kueue::{Queue, Unsuitable, WorkloadSummary};
use crate::text::one_line;

/// Kueue stops and restarts these without a loss of retries, and names the Workload in their pods.
const PRICED_KINDS: [(&str, &str); 3] = [
    ("batch/", "Job"),
    ("jobset.x-k8s.io/", "JobSet"),
    ("ray.io/", "RayJob"),
];

#[derive(Debug)]
pub enum NoRebate {
    NotEnforced,
    Kind(String),
    Elastic,
    NoTransformation,
    Queue(Unsuitable),
    CannotSize(String),
}

/// The queue in which it can have a rebate.
pub fn check(
    workload: &WorkloadSummary,
    mode: Mode,
    queue: Result<Queue, Unsuitable>,
    now: Timestamp,
) -> Result<Queue, NoRebate> {
    let (version, kind) = workload
        .owner()
        .map_or(("", ""), |owner| (&owner.api_version, &owner.kind));
    let is_it = |(group, priced): &(&str, &str)| version.starts_with(group) && kind == *priced;
    if mode != Mode::Enforce {
        Err(NoRebate::NotEnforced)
    } else if !PRICED_KINDS.iter().any(is_it) {
        Err(NoRebate::Kind(one_line(kind, 63)))
    } else if workload.is_elastic {
        Err(NoRebate::Elastic)
    } else if workload.lacked_transformation(now).is_some() {
        Err(NoRebate::NoTransformation)
    } else {
        queue.map_err(NoRebate::Queue)
    }
}

/// Follows "since".
impl fmt::Display for NoRebate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotEnforced => f.write_str("its namespace is not in enforce mode"),
            Self::Kind(kind) => {
                write!(
                    f,
                    "migfit prices only Jobs, JobSets and RayJobs, and its owner is a {kind}"
                )
            }
            Self::Elastic => f.write_str("it is elastic, so its pods outlast their admission"),
            Self::NoTransformation => {
                write!(
                    f,
                    "Kueue's configuration had no transformation for {REBATE}"
                )
            }
            Self::Queue(unsuitable) => unsuitable.fmt(f),
            Self::CannotSize(why) => {
                write!(f, "migfit cannot size its pods: {}", one_line(why, 400))
            }
        }
    }
}
