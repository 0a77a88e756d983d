//! The memory that a run will probably need, from a fit of peak against size.

use super::evidence::Evidence;
use super::fit::{Fit, Point, fit};
use super::query::Query;
use super::run::Fact;
use crate::units::Mib;

/// Real curves have steps and plateaus, so only sizes within this factor are fitted.
const NEAR: f64 = 2.0;
/// Sizes within this factor of each other show no slope that could be told from noise.
const ALIKE: f64 = 1.25;
/// The margin covers this many standard deviations around the fit.
const DEVIATIONS: f64 = 2.0;
/// The share added for a single run, and for each doubling between this size and the nearest seen.
const DOUBT: f64 = 0.1;

pub(super) fn estimate(facts: &[Fact], query: &Query) -> Option<(Mib, Evidence)> {
    // Runs without a size are all of one size.
    let place = |size: Option<f64>| size.unwrap_or(1.0);
    let alike = || {
        facts
            .iter()
            .filter(|fact| fact.size.is_some() == query.size.is_some())
    };
    let mut points = Vec::with_capacity(facts.len());
    points.extend(alike().filter_map(|fact| {
        Some(Point {
            size: place(fact.size),
            mib: fact.measured()?.0 as f64,
        })
    }));
    // Nothing shows how much a smaller input saves.
    let size = place(query.size).max(sizes(&points).reduce(f64::min)?);
    keep_near(&mut points, size);

    let fit = read_curve(&points, size)?;
    let mib = |value: f64| Mib(value.round() as u64);
    // The curve is lifted until no run lies above it.
    let peak = fit.mib + fit.worst;
    let margin = query
        .margin
        .map_or_else(|| learned_margin(&fit, &points, size), |share| peak * share);
    let seen_at_size = Evidence::of_peaks(
        alike().filter(|fact| place(fact.size) == size && fact.measured().is_some()),
    );
    let evidence = seen_at_size.unwrap_or(Evidence::Estimate {
        peak: mib(fit.mib),
        runs: points.len(),
    });
    Some((query.room_for(mib(peak), mib(margin)), evidence))
}

fn sizes(points: &[Point]) -> impl Iterator<Item = f64> {
    points.iter().map(|point| point.size)
}

/// Keeps the near sizes, and always the nearest on each side or, beyond the largest, the three largest.
fn keep_near(points: &mut Vec<Point>, size: f64) {
    let under = |limit: f64| {
        sizes(points)
            .filter(|other| *other < limit)
            .reduce(f64::max)
            .unwrap_or(limit)
    };
    let (low, high) = match sizes(points)
        .filter(|other| *other >= size)
        .reduce(f64::min)
    {
        Some(above) if above == size => (size / NEAR, size * NEAR),
        Some(above) => (under(size).min(size / NEAR), above.max(size * NEAR)),
        None => {
            let largest = under(size);
            (under(under(largest)).min(largest / NEAR), largest)
        }
    };
    points.retain(|point| (low..=high).contains(&point.size));
}

/// The fit at this size, held to what is plausible.
fn read_curve(points: &[Point], size: f64) -> Option<Fit> {
    let smallest = sizes(points).reduce(f64::min)?;
    let largest = sizes(points).reduce(f64::max)?;
    let has_slope = largest >= smallest * ALIKE;
    let fit = fit(points, if has_slope { 2 } else { 0 }, size)?;
    let growth = size / largest;
    let mib = if growth <= 1.0 {
        fit.mib
            .max(points.iter().map(|point| point.mib).reduce(f64::min)?)
    } else {
        // A larger input needs no less than the largest seen, and no more than the square of its growth.
        let last = points
            .iter()
            .filter(|point| point.size == largest)
            .map(|point| point.mib)
            .reduce(f64::max)?;
        let guess = if has_slope { fit.mib } else { fit.mib * growth };
        guess.max(last).min(last * growth * growth)
    };
    Some(Fit { mib, ..fit })
}

/// What is added to the lifted curve.
fn learned_margin(fit: &Fit, points: &[Point], size: f64) -> f64 {
    let nearest = sizes(points)
        .map(|other| (other / size).max(size / other))
        .fold(f64::MAX, f64::min);
    let doubt = DOUBT * (1.0 / points.len() as f64 + nearest.log2());
    (DEVIATIONS * fit.error - fit.worst).max(0.0) + doubt * fit.mib
}
