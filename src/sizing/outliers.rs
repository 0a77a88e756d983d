//! The high runs that a pod with a retry need not allow for.

use super::run::{Fact, covers};
use crate::units::Mib;

/// A need is rare if at most one of this many latest runs had it.
const RECENT: usize = 12;
/// This many lower runs in a row show that a high one was not the start of a trend.
const LOWER_SINCE: usize = 3;
/// The same for a run that did not finish and has not been measured since: its retry may be yet to come.
const LOWER_SINCE_UNFINISHED: usize = 2 * RECENT;

/// Leaves out each run whose need is rare, and which later inputs that were as large did not have.
pub(super) fn without_outliers<'a>(facts: &[Fact<'a>]) -> Vec<Fact<'a>> {
    // An OOM is counted through its retry.
    let tries = facts.iter().filter(|fact| fact.ran_out_on().is_none());
    let recent: Vec<_> = tries.rev().take(RECENT).collect();
    let mut kept = Vec::with_capacity(facts.len());
    for (place, fact) in facts.iter().enumerate() {
        if recent.len() < RECENT || !is_outlier(fact, &facts[place + 1..], &recent) {
            kept.push(*fact);
        }
    }
    kept
}

fn is_outlier(fact: &Fact, later: &[Fact], recent: &[&Fact]) -> bool {
    let Some(level) = fact.ran_out_on().or(fact.peak().map(|(peak, _)| peak)) else {
        return false;
    };
    // Any other end could hide a need as high.
    let is_lower = |other: &Fact| other.measured().is_some_and(|peak| peak < level);
    if recent.iter().filter(|other| !is_lower(other)).count() > 1 {
        return false;
    }
    let as_large = later.iter().filter(|other| {
        other.size.is_some() == fact.size.is_some() && covers(other.size, fact.size)
    });
    let lower_since = as_large.rev().take_while(|other| is_lower(other)).count();
    if fact.measured().is_some() || was_measured_above(level, fact.size, later) {
        lower_since >= LOWER_SINCE
    } else {
        lower_since >= LOWER_SINCE_UNFINISHED
    }
}

fn was_measured_above(level: Mib, size: Option<f64>, facts: &[Fact]) -> bool {
    facts
        .iter()
        .any(|fact| fact.size == size && fact.measured() > Some(level))
}
