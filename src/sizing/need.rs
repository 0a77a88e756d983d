//! What a history says that the next run needs.

use std::fmt;

use super::run::{Bound, Outcome, Probed, Run};
use crate::units::Mib;

/// Room outside a framework's pool, for the CUDA context and libraries (0.3 to 1 GiB in public reports).
pub const CONTEXT_RESERVE: Mib = Mib(1024);
const MARGIN: f64 = 0.15;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Need {
    /// Absent where nothing proves that less than a full card will do.
    pub memory: Option<Mib>,
    pub evidence: Evidence,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Evidence {
    NoRuns,
    NoSuccess,
    NoSuccessAtSize,
    OutOfMemory { on: Mib },
    Reserved { on: Mib },
    Peak { peak: Mib, runs: usize },
    Probed(Probed),
}

/// The largest peak plus a margin. `pool_share` is the part of a slice that the program will let itself use.
pub fn need(history: &[Run], size: Option<f64>, pool_share: f64) -> Need {
    let standing: Vec<_> = history.iter().filter(|run| !run.is_superseded(history)).cloned().collect();
    let history = &standing[..];
    let unproved = |evidence| Need { memory: None, evidence };
    let Some((proofs, smaller)) = relevant(history, size) else {
        return unproved(match history {
            [] => Evidence::NoRuns,
            _ if history.iter().any(is_proof) => Evidence::NoSuccessAtSize,
            _ => Evidence::NoSuccess,
        });
    };
    // A pool fills the slice that it is given, so a peak never argues for more than that slice.
    let with_margin = |peak: Mib, capacity: Mib| {
        let margin = peak.times(MARGIN).max(CONTEXT_RESERVE);
        peak.plus(margin).max(peak.times(1.0 / pool_share)).min(capacity)
    };
    let (mut peaks, mut floor) = (Vec::new(), None);
    for bound in proofs.iter().chain(&smaller) {
        match *bound {
            Bound::AtMost { peak, capacity } | Bound::AtLeast { peak, capacity } => {
                peaks.push((with_margin(peak, capacity), peak));
            }
            Bound::Above(capacity) => floor = floor.max(Some(capacity)),
            Bound::Enough(_) => {}
        }
    }
    let (mut measured, mut enough) = (None, None);
    for bound in &proofs {
        match *bound {
            Bound::AtMost { peak, capacity } => measured = measured.max(Some(with_margin(peak, capacity))),
            Bound::Enough(capacity) => enough = enough.max(Some(capacity)),
            Bound::AtLeast { .. } | Bound::Above(_) => {}
        }
    }
    let (from_peaks, peak) = peaks.iter().copied().max().unwrap_or_default();
    let (proved, evidence) = match (measured, enough) {
        (Some(measured), _) => {
            let probed = history.iter().filter_map(|run| run.probed).find(|probed| probed.demand() == peak);
            (measured, probed.map_or(Evidence::Peak { peak, runs: peaks.len() }, Evidence::Probed))
        }
        (None, Some(on)) => (on, Evidence::Reserved { on }),
        (None, None) => return unproved(Evidence::NoSuccess),
    };
    match floor {
        // The successes were easier than the run that failed, so they no longer prove anything.
        Some(on) if proved <= on => unproved(Evidence::OutOfMemory { on }),
        _ => Need { memory: Some(proved.max(from_peaks)), evidence },
    }
}

fn is_proof(run: &Run) -> bool {
    matches!(run.bound(), Some(Bound::AtMost { .. } | Bound::Enough(_)))
}

/// The bounds of runs that stand for this size, and of those that can only raise the need.
///
/// The nearest size at or above that succeeded stands for it. Smaller inputs count too, since real curves
/// are not always monotonic.
fn relevant(history: &[Run], size: Option<f64>) -> Option<(Vec<Bound>, Vec<Bound>)> {
    let proved = history.iter().filter(|run| is_proof(run)).map(|run| run.size);
    let stand_in = proved
        .filter(|other| other.is_some() == size.is_some() && *other >= size)
        .reduce(|a, b| if b < a { b } else { a })?;
    let bounds = |keep: &dyn Fn(Option<f64>) -> bool| {
        let runs = history.iter().filter(|run| keep(run.size));
        runs.filter_map(Run::bound).collect()
    };
    Some((
        bounds(&|other| other == stand_in),
        bounds(&|other| other != stand_in && (size.is_none() || other < stand_in)),
    ))
}

/// The most work that a successful run up to the proving size did, if time grows as SMs shrink.
pub fn work_in_sm_seconds(history: &[Run], size: Option<f64>, unknown_sm_count: u32) -> Option<u64> {
    let succeeded = || history.iter().filter(|run| run.outcome == Outcome::Succeeded);
    let larger = succeeded().filter_map(|run| run.size).filter(|other| Some(*other) >= size);
    let limit = larger.reduce(f64::min).filter(|_| size.is_some());
    succeeded()
        .filter(|run| limit.is_none() || run.size <= limit)
        .filter_map(|run| Some(u64::from(run.seconds?) * u64::from(run.sm_count.unwrap_or(unknown_sm_count))))
        .max()
}

/// Indices of the runs that may be dropped, oldest first. Those that hold the need up, or prove it, stay.
pub fn forgettable(history: &[Run]) -> impl Iterator<Item = usize> {
    let largest = |key: fn(Bound) -> Option<Mib>| {
        let keyed = history.iter().enumerate().filter(|(_, run)| !run.is_superseded(history));
        let keyed = keyed.filter_map(|(index, run)| Some((key(run.bound()?)?, index)));
        keyed.max().map(|(_, index)| index)
    };
    let kept = [
        largest(|bound| match bound {
            Bound::AtMost { peak, .. } => Some(peak),
            _ => None,
        }),
        largest(|bound| match bound {
            Bound::AtLeast { peak, .. } => Some(peak),
            _ => None,
        }),
        largest(|bound| match bound {
            Bound::Above(capacity) => Some(capacity),
            _ => None,
        }),
    ];
    (0..history.len()).filter(move |index| !kept.contains(&Some(*index)))
}

impl fmt::Display for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::NoRuns => write!(f, "it has no history"),
            Self::NoSuccess => write!(f, "no run has yet been measured from start to a successful end"),
            Self::NoSuccessAtSize => write!(f, "no measured run had an input known to be as large"),
            Self::OutOfMemory { on } => write!(f, "a run ran out of memory on {on}"),
            Self::Reserved { on } => {
                write!(f, "earlier runs reserved memory up front, and show only that {on} is enough")
            }
            Self::Probed(Probed { live_peak, outside_pool, .. }) => {
                write!(
                    f,
                    "the probe saw up to {live_peak} of live data, with {outside_pool} outside the pool"
                )
            }
            Self::Peak { peak, runs: 1 } => write!(f, "1 earlier run peaked at {peak}"),
            Self::Peak { peak, runs } => write!(f, "{runs} earlier runs peaked at up to {peak}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const FULL: u64 = 80896;
    const SMALL: u64 = 9728;

    fn run(outcome: Outcome, peak: u64, capacity: u64) -> Run {
        Run { outcome, peak: Some(Mib(peak)), capacity: Some(Mib(capacity)), ..Run::default() }
    }

    fn ok(peak: u64) -> Run {
        run(Outcome::Succeeded, peak, FULL)
    }

    fn sized(size: f64, run: Run) -> Run {
        Run { size: Some(size), ..run }
    }

    fn mib(history: &[Run], size: Option<f64>) -> Option<u64> {
        need(history, size, 1.0).memory.map(|memory| memory.0)
    }

    #[test]
    fn the_need_is_the_largest_peak_plus_a_margin() {
        assert_eq!(mib(&[ok(10000), ok(20000), ok(5000)], None), Some(23000));
        assert_eq!(mib(&[ok(2000)], None), Some(3024), "the margin covers the context");
    }

    #[test]
    fn a_pool_that_filled_its_slice_is_no_reason_to_grow() {
        let history = [ok(6000), run(Outcome::Succeeded, 9700, SMALL)];
        assert_eq!(mib(&history, None), Some(SMALL));
    }

    #[test]
    fn only_a_fully_watched_success_justifies_shrinking() {
        let unseen = Run { peak: None, ..ok(0) };
        let partly = Run { partly_watched: true, ..ok(2000) };
        for weak in [unseen, partly, run(Outcome::Failed, 2000, FULL), run(Outcome::CutShort, 2000, FULL)] {
            assert_eq!(mib(&[weak], None), None);
        }
    }

    #[test]
    fn a_failed_run_can_still_raise_the_need() {
        assert_eq!(mib(&[ok(2000), run(Outcome::Failed, 20000, FULL)], None), Some(23000));
    }

    #[test]
    fn a_reservation_is_never_mixed_in_with_peaks() {
        let reserved = Run { reserved: true, ..ok(60000) };
        assert_eq!(mib(std::slice::from_ref(&reserved), None), Some(FULL));
        assert_eq!(mib(&[reserved, ok(2000)], None), Some(3024));
    }

    #[test]
    fn running_out_of_memory_calls_for_a_new_measurement() {
        let mut history = vec![ok(6000), run(Outcome::OutOfMemory, 2000, SMALL)];
        assert_eq!(need(&history, None, 1.0).evidence, Evidence::OutOfMemory { on: Mib(SMALL) });
        assert_eq!(mib(&history, None), None);
        history.push(ok(20000));
        assert_eq!(mib(&history, None), Some(23000));
    }

    #[test]
    fn a_size_is_proved_by_the_nearest_one_at_or_above_it() {
        let history = [sized(8.0, ok(10000)), sized(16.0, ok(9000)), sized(64.0, ok(40000))];
        assert_eq!(mib(&history, Some(4.0)), Some(11500));
        assert_eq!(mib(&history, Some(16.0)), Some(11500), "the curve is not monotonic");
        assert_eq!(mib(&history, Some(17.0)), Some(46000));
        assert_eq!(mib(&history, Some(65.0)), None);
        assert_eq!(mib(&history, None), None);
        assert_eq!(mib(&[ok(2000)], Some(1.0)), None);
    }

    #[test]
    fn a_pool_capped_by_the_program_needs_a_larger_slice() {
        assert_eq!(need(&[ok(6000)], None, 0.5).memory, Some(Mib(12000)));
    }

    #[test]
    fn the_largest_peak_and_floor_are_not_forgotten() {
        let history = [ok(9000), run(Outcome::OutOfMemory, 1, SMALL), ok(1000), ok(2000)];
        assert_eq!(forgettable(&history).collect::<Vec<_>>(), [2, 3]);
    }

    fn probed(live: u64, pool: u64) -> Run {
        Run { probed: Some(Probed::new(Mib(live), Mib(pool), Mib(pool + 400))), ..ok(pool + 400) }
    }

    #[test]
    fn the_probe_explains_a_pool_as_large_as_its_own_and_no_larger() {
        assert_eq!(mib(&[ok(10700), probed(5500, 10240)], None), Some(6924));
        assert_eq!(mib(&[ok(20000), probed(5500, 10240)], None), Some(23000));
        assert_eq!(mib(&[sized(9.0, ok(10000)), sized(8.0, probed(5500, 10240))], Some(9.0)), Some(11500));
        assert_eq!(forgettable(&[ok(10700), probed(5500, 10240)]).collect::<Vec<_>>(), [0]);
    }

    #[test]
    fn the_probe_sees_through_preallocation_but_a_preallocated_pool_explains_no_other() {
        let preallocated = Run { reserved: true, ..probed(5500, 70000) };
        assert_eq!(mib(std::slice::from_ref(&preallocated), None), Some(6924));
        assert_eq!(mib(&[ok(20000), preallocated], None), Some(23000));
    }

    #[test]
    fn a_run_that_could_spill_proves_nothing() {
        assert_eq!(mib(&[Run { reserved: true, unified: true, ..ok(80000) }], None), None);
    }

    fn any_run() -> impl Strategy<Value = Run> {
        use Outcome::*;
        let outcome = prop::sample::select(vec![Succeeded, OutOfMemory, Failed, CutShort]);
        let capacity = prop::sample::select(vec![SMALL, 19968, FULL]);
        (outcome, capacity, 0.0..1.0, any::<bool>()).prop_map(|(outcome, capacity, share, reserved)| Run {
            reserved,
            ..run(outcome, (capacity as f64 * share) as u64, capacity)
        })
    }

    proptest! {
        #[test]
        fn a_need_is_above_every_floor_and_every_peak(history in prop::collection::vec(any_run(), 0..8)) {
            let Some(memory) = need(&history, None, 1.0).memory else { return Ok(()) };
            for run in &history {
                if run.outcome == Outcome::OutOfMemory {
                    prop_assert!(Some(memory) > run.capacity);
                } else if !run.reserved {
                    prop_assert!(Some(memory) >= run.peak);
                }
            }
        }
    }
}
