//! Which runs a full history can do without.

use std::cmp::Reverse;

use super::run::{Bound, Fact, Run, covers, facts};

/// The length to which a history is trimmed.
pub const MOST_RUNS: usize = 64;
/// The range of sizes is cut into this many bands, and each keeps its largest run.
const BANDS: usize = 16;
/// More than there are sizes of slice in any one cluster.
const MOST_FLOORS: usize = 16;
/// Two for each of a card's profiles, and a few for other cards.
const MOST_TIMINGS: usize = 16;
const TIMINGS_PER_DEVICE: usize = 2;

/// Indices of the runs that may be dropped, oldest first. Those that hold a need up, prove one, or
/// time a device, stay, and they never fill a history of `MOST_RUNS`.
pub fn forgettable(history: &[Run]) -> impl Iterator<Item = usize> {
    let facts = facts(history, None);
    let successes = || facts.iter().filter(|fact| fact.succeeded_on().is_some());
    let largest_input = successes().reduce(|a, b| {
        if (b.size, b.measured()) >= (a.size, a.measured()) {
            b
        } else {
            a
        }
    });
    let unfinished = facts
        .iter()
        .filter(|fact| matches!(fact.bound, Bound::AtLeast { .. }));
    let largest_unfinished = unfinished.max_by_key(|fact| fact.peak());
    let largest = largest_in_each_band(&facts)
        .into_iter()
        .chain([largest_input, largest_unfinished]);
    let kept: Vec<_> = largest
        .flatten()
        .chain(floors(&facts))
        .map(|fact| fact.index)
        .chain(latest_timings(history))
        .collect();
    (0..history.len()).filter(move |index| !kept.contains(index))
}

/// Without these, a long spell on one profile would wipe out what is known of the others' speed.
fn latest_timings(history: &[Run]) -> Vec<usize> {
    let device = |index: usize| (history[index].capacity, history[index].sm_count);
    let mut kept = Vec::new();
    for index in (0..history.len()).rev() {
        let alike = kept.iter().filter(|other| device(**other) == device(index));
        if history[index].is_timed() && alike.count() < TIMINGS_PER_DEVICE {
            kept.push(index);
        }
    }
    kept.truncate(MOST_TIMINGS);
    kept
}

/// The bands are of equal ratio. One more holds the runs without a size.
fn largest_in_each_band<'a>(facts: &'a [Fact]) -> [Option<&'a Fact<'a>>; BANDS + 1] {
    let successes = || facts.iter().filter(|fact| fact.succeeded_on().is_some());
    let sizes = || successes().filter_map(|fact| fact.size);
    let low = sizes().fold(f64::MAX, f64::min).ln();
    let high = sizes().fold(0.0, f64::max).ln();
    let width = ((high - low) / BANDS as f64).max(f64::EPSILON);
    let mut largest = [None::<&Fact>; BANDS + 1];
    for fact in successes() {
        let band = fact.size.map_or(BANDS, |size| {
            (((size.ln() - low) / width) as usize).min(BANDS - 1)
        });
        if largest[band].is_none_or(|other| fact.measured() >= other.measured()) {
            largest[band] = Some(fact);
        }
    }
    largest
}

/// The failures that no other implies, by being on as large a device with as small an input.
fn floors<'a>(facts: &'a [Fact]) -> impl Iterator<Item = &'a Fact<'a>> {
    let mut failures: Vec<_> = facts
        .iter()
        .filter(|fact| fact.ran_out_on().is_some())
        .collect();
    // Positive floats sort as their bits do.
    failures.sort_by_key(|fact| {
        (
            Reverse(fact.ran_out_on()),
            fact.size.map(f64::to_bits),
            Reverse(fact.index),
        )
    });
    failures.dedup_by(|fact, kept| covers(fact.size, kept.size));
    failures.into_iter().take(MOST_FLOORS)
}
