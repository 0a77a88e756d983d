//! How much computing a run takes.

use super::run::{Outcome, Run};

/// The most work that a successful run up to the proving size did, if time grows as SMs shrink.
pub fn work_in_sm_seconds(
    history: &[Run],
    size: Option<f64>,
    unknown_sm_count: u32,
) -> Option<u64> {
    let succeeded = || {
        history
            .iter()
            .filter(|run| run.outcome == Outcome::Succeeded)
    };
    let larger = succeeded()
        .filter_map(|run| run.size)
        .filter(|other| Some(*other) >= size);
    let limit = larger.reduce(f64::min).filter(|_| size.is_some());
    succeeded()
        .filter(|run| limit.is_none() || run.size <= limit)
        .filter_map(|run| {
            Some(u64::from(run.seconds?) * u64::from(run.sm_count.unwrap_or(unknown_sm_count)))
        })
        .max()
}
