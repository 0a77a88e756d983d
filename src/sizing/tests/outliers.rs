//! When a high run stops counting.

use super::*;

fn usual(runs: usize) -> Vec<Run> {
    vec![ok(6000); runs]
}

/// A run that was out of memory, and its retry.
fn high() -> Vec<Run> {
    vec![oom(SMALL), ok(30000)]
}

fn is_small(parts: &[Vec<Run>]) -> bool {
    retried(&parts.concat(), None) <= SMALL
}

#[test]
fn one_high_run_in_twelve_stops_counting_after_three_lower_ones() {
    assert!(is_small(&[usual(8), high(), usual(3)]));
    assert!(is_small(&[vec![ok(30000)], usual(11)]));
    assert!(!is_small(&[usual(7), high(), usual(3)]), "too few runs");
    assert!(!is_small(&[usual(40), high(), usual(2)]), "too soon");
}

#[test]
fn a_pod_that_is_not_retried_allows_for_every_run() {
    let need = need(&[high(), usual(60)].concat(), &query(None, false));
    assert_eq!(need.memory, Some(Mib(34500)));
    assert_eq!(need.floor, Some(Mib(SMALL)));
}

#[test]
fn a_second_high_run_makes_both_count() {
    assert!(!is_small(&[usual(20), high(), usual(3), high(), usual(7)]));
    assert!(is_small(&[usual(20), high(), usual(3), high(), usual(8)]));
}

#[test]
fn a_floor_waits_for_the_retry_while_other_runs_end() {
    assert!(!is_small(&[usual(20), vec![oom(SMALL)], usual(23)]));
    assert!(is_small(&[usual(20), vec![oom(SMALL)], usual(24)]));
}

#[test]
fn a_run_that_did_not_finish_is_not_a_lower_one() {
    let failed = vec![run(Outcome::Failed, 2000, SMALL); 3];
    assert!(!is_small(&[usual(20), high(), failed]));
}

#[test]
fn smaller_inputs_say_nothing_against_a_high_run() {
    let mut history: Vec<_> = high().into_iter().map(|run| sized(16.0, run)).collect();
    history.extend(usual(40).into_iter().map(|run| sized(12.0, run)));
    assert!(retried(&history, Some(16.0)) > 30000);
    history.extend(usual(3).into_iter().map(|run| sized(16.0, run)));
    assert!(retried(&history, Some(16.0)) < SMALL);
}
