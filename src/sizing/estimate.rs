//! The memory that a run will probably need, from a fit of peak against size.

use super::evidence::Evidence;
use super::fit::{Curve, Point};
use super::query::Query;
use super::run::Fact;
use crate::units::Mib;

/// Real curves have steps and plateaus, so only sizes within this factor are fitted.
const NEAR: f64 = 2.0;
/// Beyond the largest size, the fit takes at least this many runs, however far they are.
const FEWEST_TO_EXTRAPOLATE: usize = 4;
/// The margin covers this many standard deviations around the fit.
const DEVIATIONS: f64 = 2.0;
/// The share added for a single run, and again for each doubling between this size and the nearest seen.
/// More runs divide it.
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

    let curve = Curve::fit(&points)?;
    let lowest = points.iter().map(|point| point.mib).reduce(f64::min)?;
    let expected = curve.at(size).max(lowest);
    // The curve is lifted until no run lies above it.
    let lift = curve.residuals(&points).fold(0.0, f64::max);
    let peak = expected + lift;
    let margin = match query.margin {
        Some(share) => peak * share,
        None => {
            let distances = sizes(&points).map(|other| distance(other, size));
            let doublings = distances.reduce(f64::min)?.log2();
            let doubt = DOUBT * (1.0 + doublings) / points.len() as f64;
            (DEVIATIONS * curve.deviation(&points) - lift).max(0.0) + doubt * expected
        }
    };

    let mib = |value: f64| Mib(value.round() as u64);
    let seen_at_size = Evidence::of_peaks(
        alike().filter(|fact| place(fact.size) == size && fact.measured().is_some()),
    );
    let evidence = seen_at_size.unwrap_or(Evidence::Estimate {
        peak: mib(expected),
        runs: points.len(),
    });
    Some((query.room_for(mib(peak), mib(margin)), evidence))
}

fn sizes(points: &[Point]) -> impl Iterator<Item = f64> {
    points.iter().map(|point| point.size)
}

/// The factor between two sizes, which is at least 1.
fn distance(a: f64, b: f64) -> f64 {
    (a / b).max(b / a)
}

/// Keeps the near sizes and the nearest on each side. Beyond the largest, it keeps those near that one.
fn keep_near(points: &mut Vec<Point>, size: f64) {
    let below = sizes(points).filter(|other| *other <= size);
    let below = below.reduce(f64::max).unwrap_or(size);
    let above = sizes(points).filter(|other| *other >= size);
    let (low, high) = match above.reduce(f64::min) {
        Some(above) => (below.min(size / NEAR), above.max(size * NEAR)),
        None => {
            let mut largest: Vec<_> = sizes(points).collect();
            largest.sort_by(|a, b| b.total_cmp(a));
            largest.truncate(FEWEST_TO_EXTRAPOLATE);
            (largest.into_iter().fold(below / NEAR, f64::min), below)
        }
    };
    points.retain(|point| (low..=high).contains(&point.size));
}
