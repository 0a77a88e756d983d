//! What a history says that the next run needs.

use super::estimate::estimate;
use super::evidence::Evidence;
use super::outliers::without_outliers;
use super::proof::proof;
use super::query::{CONTEXT_RESERVE, Query};
use super::run::{Bound, Fact, Run, facts, floor, usable_size};
use crate::units::Mib;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Need {
    /// Absent where nothing shows that less than a full card will do. Always above the floor.
    pub memory: Option<Mib>,
    /// The largest device on which this size, or a smaller one, ran out of memory.
    pub floor: Option<Mib>,
    pub evidence: Evidence,
}

/// A pod gets what a success has proved. One that is retried gets an estimate, where that is less,
/// and does not allow for a rare high run.
///
/// The history is oldest first.
pub fn need(history: &[Run], query: &Query) -> Need {
    let query = &Query {
        size: usable_size(query.size),
        ..*query
    };
    let mut facts = facts(history, query.size);
    if query.is_retried {
        facts = without_outliers(&facts);
    }
    let floor = floor(&facts, query.size).map(|(on, _)| on);
    let mut found = if history.is_empty() {
        Err(Evidence::NoRuns)
    } else {
        proof(&facts, query)
    };
    if query.is_retried
        && let Some((guessed, evidence)) = guess(&facts, query, floor)
        && !found.is_ok_and(|(proved, _)| proved <= guessed)
    {
        found = Ok((guessed, evidence));
    }
    match found {
        Ok((memory, evidence)) => Need {
            memory: Some(memory),
            floor,
            evidence,
        },
        Err(evidence) => Need {
            memory: None,
            floor,
            evidence: floor.map_or(evidence, |on| Evidence::OutOfMemory { on }),
        },
    }
}

/// The estimate or the retry's size, raised above all that failed runs have shown.
fn guess(facts: &[Fact], query: &Query, floor: Option<Mib>) -> Option<(Mib, Evidence)> {
    // The device may have been full when the allocation failed, so the retry gets room for both.
    let retry = facts
        .iter()
        .filter(|fact| fact.size == query.size)
        .filter_map(|fact| {
            Some(
                fact.ran_out_on()?
                    .plus(query.device_for(fact.run.failed_allocation.unwrap_or_default())),
            )
        });
    let retry = retry.max();
    let estimate = estimate(facts, query);
    if estimate.is_none() && retry.is_none() {
        return None;
    }
    let above_floor = floor.map(|on| {
        (
            on.plus(CONTEXT_RESERVE).max(retry.unwrap_or_default()),
            Evidence::OutOfMemory { on },
        )
    });
    let unfinished = || {
        facts
            .iter()
            .filter(|fact| matches!(fact.bound, Bound::AtLeast { .. }) && fact.bears_on(query.size))
    };
    let least = unfinished()
        .filter_map(Fact::peak)
        .map(|seen| query.room_for_seen(seen))
        .max();
    let above_unfinished = least.zip(Evidence::of_peaks(unfinished()));
    [above_floor, above_unfinished, estimate]
        .into_iter()
        .flatten()
        .max_by_key(|(memory, _)| *memory)
}
