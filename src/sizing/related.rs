//! What the runs of related work say of a pod. Related work is one program with other arguments,
//! variables, tags or indexes, none of which is known to drive memory.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::query::CONTEXT_RESERVE;
use super::run::{Outcome, Run};
use crate::units::Mib;

/// So many of the latest runs must agree.
pub const AGREEING_RUNS: usize = 3;
/// Peaks agree if they differ by at most this share of the larger, or by a CUDA context.
const AGREE_WITHIN: f64 = 0.15;
/// Times the median peak.
const FAR_ABOVE: f64 = 1.5;
/// Runs are compared in pairs, so only the latest count, and the largest of the others.
const LATEST_RUNS: usize = 24;
const LARGEST_RUNS: usize = 8;

/// The value of each argument or variable by its name. Any text that stands for them will do.
pub type Settings<'a> = BTreeMap<&'a str, &'a str>;

pub struct RelatedRun<'a> {
    pub settings: Settings<'a>,
    pub run: &'a Run,
}

/// Which of these runs, oldest first, are worth comparing.
pub fn worth_comparing(runs: &[&Run]) -> Vec<usize> {
    let latest = runs.len().saturating_sub(LATEST_RUNS);
    let mut kept: Vec<_> = (0..latest).collect();
    kept.sort_by_key(|index| {
        Reverse((
            runs[*index].outcome == Outcome::OutOfMemory,
            runs[*index].peak,
        ))
    });
    kept.truncate(LARGEST_RUNS);
    kept.sort_unstable();
    kept.extend(latest..runs.len());
    kept
}

/// The runs that can stand for a pod with these settings: those that share each setting that has been
/// seen to drive memory. Empty unless the latest of them agree. Both lists are oldest first.
pub fn agreeing_runs(related: &[RelatedRun], own: &Settings) -> Vec<Run> {
    let drivers = seen_to_drive_memory(related);
    let mut runs = Vec::new();
    for other in related {
        if drivers
            .iter()
            .all(|name| other.settings.get(name) == own.get(name))
        {
            runs.push(other.run);
        }
    }
    let latest = runs.iter().rev().filter(|run| is_conclusive(run));
    let latest: Vec<_> = latest.take(AGREEING_RUNS).collect();
    let agrees_with_all = |run: &&&Run| {
        run.outcome.is_success() && latest.iter().all(|other| agree(run, other) != Some(false))
    };
    if latest.len() < AGREEING_RUNS || !latest.iter().all(agrees_with_all) {
        return Vec::new();
    }
    runs.into_iter().cloned().collect()
}

fn is_conclusive(run: &Run) -> bool {
    run.outcome == Outcome::OutOfMemory
        || run.outcome.is_success() && run.peak.is_some() && !run.partly_watched && !run.unified
}

/// Where two runs disagree, the blame goes to the settings in which they differ, less those in which
/// agreeing runs differ too. If that leaves none, all are blamed, but only for a run far above most.
fn seen_to_drive_memory<'a>(related: &[RelatedRun<'a>]) -> BTreeSet<&'a str> {
    let mut peaks: Vec<_> = related.iter().filter_map(|other| other.run.peak).collect();
    peaks.sort_unstable();
    let far_above = peaks
        .get(peaks.len() / 2)
        .map(|median| median.times(FAR_ABOVE));
    let is_far_above = |run: &Run| run.outcome == Outcome::OutOfMemory || run.peak > far_above;
    let mut agreeing = Vec::new();
    let mut suspects = BTreeSet::new();
    for (index, a) in related.iter().enumerate() {
        for b in &related[..index] {
            match agree(a.run, b.run) {
                Some(true) => agreeing.push((&a.settings, &b.settings)),
                Some(false) => {
                    let names = differences(&a.settings, &b.settings);
                    suspects.insert((
                        names.len(),
                        names,
                        is_far_above(a.run) || is_far_above(b.run),
                    ));
                }
                None => {}
            }
        }
    }
    let mut drivers = BTreeSet::new();
    // The fewest differences first, since they say the most.
    for (_, names, is_far_above) in suspects {
        if names.is_disjoint(&drivers) {
            let mut blamed = names.clone();
            blamed.retain(|name| agreeing.iter().all(|(a, b)| a.get(name) == b.get(name)));
            drivers.extend(if blamed.is_empty() && is_far_above {
                names
            } else {
                blamed
            });
        }
    }
    drivers
}

fn differences<'a>(a: &Settings<'a>, b: &Settings<'a>) -> BTreeSet<&'a str> {
    let names = a.keys().chain(b.keys()).copied();
    names.filter(|name| a.get(name) != b.get(name)).collect()
}

/// Absent where the two cannot be compared.
fn agree(a: &Run, b: &Run) -> Option<bool> {
    if !is_conclusive(a) || !is_conclusive(b) {
        return None;
    }
    for (failed, other) in [(a, b), (b, a)] {
        if failed.outcome == Outcome::OutOfMemory {
            let demand = other.probed.map(|probed| probed.demand()).or(other.peak)?;
            let would_have_fitted =
                other.outcome.is_success() && demand.plus(CONTEXT_RESERVE) <= failed.capacity?;
            return would_have_fitted.then_some(false);
        }
    }
    let (a, b): (Mib, Mib) = match (a.probed, b.probed) {
        (Some(a), Some(b)) => (a.demand(), b.demand()),
        _ if a.reserved || b.reserved => return None,
        _ => (a.peak?, b.peak?),
    };
    Some(a.max(b).less(a.min(b)) <= a.max(b).times(AGREE_WITHIN).max(CONTEXT_RESERVE))
}

#[cfg(test)]
mod tests {
    use super::*;

    const OOM: u64 = 0;

    fn settings(text: &str) -> Settings<'_> {
        text.split(' ')
            .filter_map(|word| word.split_once('='))
            .collect()
    }

    /// The peaks, in GiB, of the runs that stand for a pod. An OOM is on a device of 10.
    fn standing_for(own: &str, history: &[(&str, u64)]) -> Vec<u64> {
        let run = |(_, peak): &(_, u64)| Run {
            outcome: if *peak == OOM {
                Outcome::OutOfMemory
            } else {
                Outcome::Succeeded
            },
            peak: Some(Mib(peak * 1024)),
            capacity: Some(Mib(if *peak == OOM { 10240 } else { 80896 })),
            ..Run::default()
        };
        let runs: Vec<_> = history.iter().map(run).collect();
        let related = history
            .iter()
            .zip(&runs)
            .map(|((text, _), run)| RelatedRun {
                settings: settings(text),
                run,
            });
        let found = agreeing_runs(&related.collect::<Vec<_>>(), &settings(own));
        found.iter().map(|run| run.peak.unwrap().0 / 1024).collect()
    }

    const SWEEP: [(&str, u64); 3] = [("seed=1 w=1", 6), ("seed=2 w=1", 7), ("seed=3 w=1", 6)];

    #[test]
    fn it_takes_three_runs_that_agree() {
        assert_eq!(standing_for("seed=4 w=1", &SWEEP), [6, 7, 6]);
        assert_eq!(standing_for("seed=4 w=1", &SWEEP[..2]), [0; 0]);
        assert_eq!(standing_for("", &[("", 6), ("", 6), ("", 9)]), [0; 0]);
        assert_eq!(
            standing_for("", &[("", 6), ("", 6), ("", 6), ("", OOM)]),
            [0; 0]
        );
    }

    #[test]
    fn an_earlier_high_run_of_the_same_settings_still_counts() {
        assert_eq!(
            standing_for("", &[("", 30), ("", 6), ("", 6), ("", 6)]),
            [30, 6, 6, 6]
        );
    }

    #[test]
    fn a_setting_that_has_driven_memory_is_remembered() {
        for outlier in [30, OOM] {
            let mut history = [&SWEEP[..], &[("seed=4 w=2", outlier)]].concat();
            assert_eq!(standing_for("seed=5 w=1", &history), [6, 7, 6]);
            for own in ["seed=5 w=2", "seed=5 w=3", "seed=5"] {
                assert_eq!(standing_for(own, &history), [0; 0], "{own}");
            }
            history.extend([("seed=5 w=2", 30), ("seed=6 w=2", 31), ("seed=7 w=2", 30)]);
            assert_eq!(standing_for("seed=8 w=2", &history), [outlier, 30, 31, 30]);
            assert_eq!(standing_for("seed=8 w=3", &history), [0; 0]);
        }
    }

    #[test]
    fn where_only_a_harmless_setting_differs_it_is_harmless_no_longer() {
        let history = [&[("seed=0 w=1", 30)], &SWEEP[..]].concat();
        assert_eq!(standing_for("seed=5 w=1", &history), [0; 0]);
    }

    #[test]
    fn one_run_that_ended_early_or_was_a_little_high_blames_nothing() {
        for odd in [1, 8] {
            let history = [&[("seed=0 w=1", odd)], &SWEEP[..]].concat();
            assert_eq!(standing_for("seed=5 w=1", &history), [odd, 6, 7, 6]);
        }
    }

    #[test]
    fn an_old_outlier_is_still_compared() {
        let run = |index| Run {
            peak: Some(Mib(if index == 3 { 30000 } else { 6000 })),
            ..Run::default()
        };
        let runs: Vec<_> = (0..1000).map(run).collect();
        let kept = worth_comparing(&runs.iter().collect::<Vec<_>>());
        assert!(kept.contains(&3) && kept.is_sorted());
        assert_eq!((kept.len(), kept.last()), (32, Some(&999)));
    }
}
