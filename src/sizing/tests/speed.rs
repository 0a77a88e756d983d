//! What run times say of a workload's speed on each device.

use super::*;
use crate::device::{DeviceSize, catalog};

/// A profile of an A100, or a whole card of another model.
fn device(name: &str) -> DeviceSize {
    if let Some(other) = catalog::model(name) {
        return DeviceSize::of(&other, None);
    }
    let a100 = catalog::model("a100-80gb").unwrap();
    DeviceSize::of(&a100, Some(a100.profile(name).unwrap()))
}

fn timed(name: &str, seconds: u32) -> Run {
    Run {
        seconds: Some(seconds),
        sm_count: device(name).sm_count,
        ..run(Outcome::Succeeded, 5000, device(name).memory.0)
    }
}

fn speeds(history: &[Run], size: Option<f64>) -> Speeds {
    let names = ["1g.10gb", "2g.20gb", "3g.40gb", "7g.80gb", "l40s"];
    Speeds::of(history, size, &names.map(device))
}

fn slowdown(history: &[Run], name: &str) -> f64 {
    speeds(history, None).slowdown(&device(name))
}

/// Each of these times, so many times over.
fn repeated(times: &[(&str, u32)], count: usize) -> Vec<Run> {
    let times = times.repeat(count).into_iter();
    times.map(|(name, seconds)| timed(name, seconds)).collect()
}

#[track_caller]
fn assert_near(found: f64, expected: f64, share: f64) {
    let error = (found / expected - 1.0).abs();
    assert!(error <= share, "{found} is not {expected}");
}

const PRIOR_ON_1G: f64 = 3.83;

#[test]
fn the_prior_stands_until_two_devices_are_timed() {
    for history in [vec![], vec![timed("7g.80gb", 9)], vec![timed("1g.10gb", 9)]] {
        assert_near(slowdown(&history, "1g.10gb"), PRIOR_ON_1G, 0.01);
        assert_eq!(slowdown(&history, "7g.80gb"), 1.0);
    }
}

#[test]
fn one_slice_shows_the_curve_for_the_others() {
    // For a scaling of 0, 0.3 and 1.
    for (on_1g, on_2g) in [(100, 1.0), (243, 1.47), (747, 3.73)] {
        let history = repeated(&[("7g.80gb", 100), ("1g.10gb", on_1g)], 3);
        assert_near(slowdown(&history, "2g.20gb"), on_2g, 0.04);
    }
}

#[test]
fn a_device_off_the_curve_is_believed_as_its_runs_agree() {
    let times = [("7g.80gb", 100), ("1g.10gb", 243), ("3g.40gb", 200)];
    let [once, often] = [1, 20].map(|count| slowdown(&repeated(&times, count), "3g.40gb"));
    assert!(once < 1.6, "{once}");
    assert_near(often, 2.0, 0.06);
}

#[test]
fn no_slice_is_faster_than_its_card() {
    let history = repeated(&[("7g.80gb", 100), ("1g.10gb", 50)], 5);
    assert_eq!(slowdown(&history, "1g.10gb"), 1.0);
}

#[test]
fn times_are_compared_only_within_one_size() {
    let on_1g = |size| {
        let runs = [(10.0, "7g.80gb"), (size, "1g.10gb")];
        slowdown(
            &runs.map(|(size, on)| sized(size, timed(on, 100))),
            "1g.10gb",
        )
    };
    assert_near(on_1g(1.0), PRIOR_ON_1G, 0.01);
    assert!(on_1g(10.0) < 1.2);
}

#[test]
fn a_run_that_failed_spilled_or_had_an_unknown_device_teaches_nothing() {
    let quick = || timed("1g.10gb", 100);
    for other in [
        Run {
            outcome: Outcome::Failed,
            ..quick()
        },
        Run {
            unified: true,
            ..quick()
        },
        timed("t4", 100),
    ] {
        let history = [timed("7g.80gb", 100), other];
        assert_near(slowdown(&history, "1g.10gb"), PRIOR_ON_1G, 0.01);
        assert!(speeds(&history, None).awaits_a_trial());
    }
}

#[test]
fn a_trial_is_awaited_only_where_it_could_be_compared() {
    let mut history = vec![sized(10.0, timed("7g.80gb", 100))];
    assert!(speeds(&history, Some(10.0)).awaits_a_trial());
    assert!(!speeds(&history, Some(20.0)).awaits_a_trial());
    history.push(sized(10.0, timed("3g.40gb", 120)));
    assert!(!speeds(&history, Some(10.0)).awaits_a_trial());
}

#[test]
fn another_cards_time_counts_for_that_card_alone() {
    let history = repeated(&[("7g.80gb", 100), ("l40s", 300)], 20);
    assert_near(slowdown(&history, "l40s"), 3.0, 0.1);
    assert_near(slowdown(&history, "1g.10gb"), PRIOR_ON_1G, 0.01);
}

#[test]
fn the_longest_time_allows_for_the_steepest_curve_until_a_slice_is_timed() {
    let small = device("1g.10gb");
    let mut history = vec![timed("7g.80gb", 100)];
    let times = |history: &[Run]| {
        let speeds = speeds(history, None);
        let times = [speeds.typical_time(&small), speeds.longest_time(&small)];
        times.map(|time| time.map(|time| time.as_secs_f64().round()))
    };
    assert_eq!(times(&[]), [None, None]);
    assert_eq!(times(&history), [Some(383.0), Some(747.0)]);
    history.push(timed("1g.10gb", 200));
    assert!(matches!(times(&history)[1], Some(200.0..300.0)));
}

#[test]
fn a_long_spell_on_one_slice_does_not_wipe_out_the_curve() {
    let mut history = vec![timed("7g.80gb", 100)];
    for _ in 0..3 * MOST_RUNS {
        record(&mut history, timed("1g.10gb", 700));
    }
    assert_near(slowdown(&history, "1g.10gb"), 7.0, 0.05);
}
