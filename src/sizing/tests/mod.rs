mod outliers;
mod properties;
mod speed;

use super::*;
use crate::units::Mib;

const FULL: u64 = 80896;
const SMALL: u64 = 9728;

fn run(outcome: Outcome, peak: u64, capacity: u64) -> Run {
    Run {
        outcome,
        peak: Some(Mib(peak)),
        capacity: Some(Mib(capacity)),
        ..Run::default()
    }
}

fn ok(peak: u64) -> Run {
    run(Outcome::Succeeded, peak, FULL)
}

fn sized(size: f64, run: Run) -> Run {
    Run {
        size: Some(size),
        ..run
    }
}

fn oom(capacity: u64) -> Run {
    run(Outcome::OutOfMemory, 1000, capacity)
}

fn query(size: Option<f64>, is_retried: bool) -> Query {
    Query {
        size,
        pool_share: 1.0,
        is_retried,
        margin: None,
    }
}

/// For a pod that will not be retried.
fn mib(history: &[Run], size: Option<f64>) -> Option<u64> {
    need(history, &query(size, false))
        .memory
        .map(|memory| memory.0)
}

fn retried(history: &[Run], size: Option<f64>) -> u64 {
    need(history, &query(size, true)).memory.unwrap().0
}

fn curve(sizes: &[f64], peak: impl Fn(f64) -> f64) -> Vec<Run> {
    sizes
        .iter()
        .map(|size| sized(*size, ok(peak(*size) as u64)))
        .collect()
}

fn record(history: &mut Vec<Run>, run: Run) {
    history.push(run);
    if history.len() > MOST_RUNS {
        let oldest = forgettable(history).next().unwrap();
        history.remove(oldest);
    }
}

#[test]
fn the_need_is_the_largest_peak_plus_a_margin() {
    assert_eq!(mib(&[ok(10000), ok(20000), ok(5000)], None), Some(23000));
    assert_eq!(
        mib(&[ok(2000)], None),
        Some(3024),
        "the margin covers the context"
    );
}

#[test]
fn a_pool_that_filled_its_slice_is_no_reason_to_grow() {
    let history = [ok(6000), run(Outcome::Succeeded, 9700, SMALL)];
    assert_eq!(mib(&history, None), Some(SMALL));
}

#[test]
fn only_a_fully_watched_success_justifies_shrinking() {
    let unseen = Run {
        peak: None,
        ..ok(0)
    };
    let partly = Run {
        partly_watched: true,
        ..ok(2000)
    };
    for weak in [
        unseen,
        partly,
        run(Outcome::Failed, 2000, FULL),
        run(Outcome::CutShort, 2000, FULL),
    ] {
        assert_eq!(mib(&[weak], None), None);
    }
}

#[test]
fn a_failed_run_can_still_raise_the_need() {
    assert_eq!(
        mib(&[ok(2000), run(Outcome::Failed, 20000, FULL)], None),
        Some(23000)
    );
}

#[test]
fn a_reservation_is_never_mixed_in_with_peaks() {
    let reserved = Run {
        reserved: true,
        ..ok(60000)
    };
    assert_eq!(mib(std::slice::from_ref(&reserved), None), Some(FULL));
    assert_eq!(mib(&[reserved, ok(2000)], None), Some(3024));
}

#[test]
fn running_out_of_memory_calls_for_a_new_measurement() {
    let mut history = vec![ok(6000), run(Outcome::OutOfMemory, 2000, SMALL)];
    assert_eq!(
        need(&history, &query(None, false)).evidence,
        Evidence::OutOfMemory { on: Mib(SMALL) }
    );
    assert_eq!(mib(&history, None), None);
    history.push(ok(20000));
    assert_eq!(mib(&history, None), Some(23000));
}

#[test]
fn a_size_is_proved_by_the_nearest_one_at_or_above_it() {
    let history = [
        sized(8.0, ok(10000)),
        sized(16.0, ok(9000)),
        sized(64.0, ok(40000)),
    ];
    assert_eq!(mib(&history, Some(4.0)), Some(11500));
    assert_eq!(
        mib(&history, Some(16.0)),
        Some(11500),
        "the curve is not monotonic"
    );
    assert_eq!(mib(&history, Some(17.0)), Some(46000));
    assert_eq!(mib(&history, Some(65.0)), None);
    assert_eq!(mib(&history, None), None);
    assert_eq!(mib(&[ok(2000)], Some(1.0)), None);
}

#[test]
fn a_pool_capped_by_the_program_needs_a_larger_slice() {
    let halved = Query {
        pool_share: 0.5,
        ..query(None, true)
    };
    assert_eq!(
        need(&[ok(3000), ok(6000)], &halved).memory,
        Some(Mib(12000)),
        "the largest peak, not the mean"
    );
    assert_eq!(
        need(
            &[ok(6000)],
            &Query {
                pool_share: 0.5,
                ..query(None, false)
            }
        )
        .memory,
        Some(Mib(12000))
    );
    assert_eq!(
        need(
            &[ok(6000)],
            &Query {
                pool_share: 0.5,
                ..query(None, true)
            }
        )
        .memory,
        Some(Mib(12000))
    );
}

#[test]
fn the_largest_peak_and_floor_are_not_forgotten() {
    let history = [
        ok(9000),
        run(Outcome::OutOfMemory, 1, SMALL),
        ok(1000),
        ok(2000),
    ];
    assert_eq!(forgettable(&history).collect::<Vec<_>>(), [2, 3]);
}

fn probed(live: u64, pool: u64) -> Run {
    Run {
        probed: Some(Probed::new(Mib(live), Mib(pool), Mib(pool + 400))),
        ..ok(pool + 400)
    }
}

#[test]
fn the_probe_explains_a_pool_as_large_as_its_own_and_no_larger() {
    assert_eq!(mib(&[ok(10700), probed(5500, 10240)], None), Some(6924));
    assert_eq!(mib(&[ok(20000), probed(5500, 10240)], None), Some(23000));
    assert_eq!(
        mib(
            &[sized(9.0, ok(10000)), sized(8.0, probed(5500, 10240))],
            Some(9.0)
        ),
        Some(11500)
    );
    assert_eq!(
        forgettable(&[ok(10700), probed(5500, 10240)]).collect::<Vec<_>>(),
        [0]
    );
}

#[test]
fn a_probed_run_of_a_larger_input_takes_nothing_from_a_smaller_one() {
    let small = sized(256.0, ok(1000));
    let history = [small.clone(), sized(3000.0, probed(29000, 30000))];
    for is_retried in [false, true] {
        let query = query(Some(256.0), is_retried);
        assert_eq!(
            need(&history, &query),
            need(std::slice::from_ref(&small), &query)
        );
    }
    assert!(retried(&history, Some(300.0)) < SMALL);
    assert_eq!(forgettable(&history).count(), 0);
}

#[test]
fn a_smaller_inputs_pool_does_not_hold_up_a_probed_size() {
    let history = [
        sized(1.0, ok(10000)),
        sized(2.0, ok(20000)),
        sized(3.0, probed(5500, 20000)),
    ];
    assert_eq!(
        [1.0, 2.0, 3.0].map(|size| mib(&history, Some(size))),
        [11500, 23000, 6924].map(Some)
    );
}

#[test]
fn the_probe_sees_through_preallocation_but_a_preallocated_pool_explains_no_other() {
    let preallocated = Run {
        reserved: true,
        ..probed(5500, 70000)
    };
    assert_eq!(mib(std::slice::from_ref(&preallocated), None), Some(6924));
    assert_eq!(mib(&[ok(20000), preallocated], None), Some(23000));
}

#[test]
fn a_run_that_could_spill_proves_nothing() {
    assert_eq!(
        mib(
            &[Run {
                reserved: true,
                unified: true,
                ..ok(80000)
            }],
            None
        ),
        None
    );
}

#[test]
fn one_run_is_enough_to_shrink() {
    for (size, is_retried) in [
        (None, false),
        (None, true),
        (Some(8.0), false),
        (Some(8.0), true),
    ] {
        let need = need(&[Run { size, ..ok(6592) }], &query(size, is_retried));
        assert_eq!(need.memory, Some(Mib(7616)));
        assert_eq!(need.evidence.to_string(), "1 earlier run peaked at 6.4 GiB");
    }
}

#[test]
fn a_steady_workload_earns_a_thin_margin_and_a_noisy_one_does_not() {
    assert_eq!(retried(&[ok(30000)], None), 33000);
    assert_eq!(retried(&vec![ok(30000); 10], None), 31024);
    let noisy = [ok(30000), ok(22000), ok(29000), ok(21000)];
    assert_eq!(
        retried(&noisy, None),
        34500,
        "as much as a pod that is not retried"
    );
}

#[test]
fn the_owners_margin_replaces_the_learned_one() {
    for is_retried in [false, true] {
        let with = |margin| {
            need(
                &[ok(10000), ok(20000)],
                &Query {
                    margin: Some(margin),
                    ..query(None, is_retried)
                },
            )
        };
        assert_eq!(with(0.5).memory, Some(Mib(30000)));
        assert_eq!(
            with(0.0).memory,
            Some(Mib(21024)),
            "the context still needs its room"
        );
    }
}

#[test]
fn a_fit_follows_a_line_or_a_parabola_and_is_called_an_estimate() {
    let line = curve(&[100.0, 200.0], |size| 2000.0 + 40.0 * size);
    let parabola = curve(&[1000.0, 1500.0, 2000.0], |size| {
        4000.0 + size * size / 500.0
    });
    for (history, size, peak) in [
        (&line, 400.0, 18000),
        (&parabola, 1250.0, 7125),
        (&parabola, 4000.0, 36000),
    ] {
        let need = need(history, &query(Some(size), true));
        assert_eq!(
            need.evidence,
            Evidence::Estimate {
                peak: Mib(peak),
                runs: history.len()
            }
        );
        assert!(need.evidence.to_string().contains("estimate"));
        assert!(
            (peak + 1024..=peak * 6 / 5).contains(&need.memory.unwrap().0),
            "{need:?}"
        );
    }
    assert_eq!(mib(&line, Some(400.0)), None);
}

#[test]
fn the_margin_widens_with_the_distance_from_what_was_seen() {
    let flat = curve(&[1.0, 2.0, 3.0, 4.0], |_| 30000.0);
    assert_eq!(
        [4.0, 8.0, 64.0].map(|size| retried(&flat, Some(size))),
        [31024, 31500, 33750]
    );
}

fn estimated(history: &[Run], size: f64) -> u64 {
    match need(history, &query(Some(size), true)).evidence {
        Evidence::Estimate { peak, .. } => peak.0,
        other => panic!("{other:?}"),
    }
}

#[test]
fn with_one_size_seen_half_of_the_peak_is_taken_to_grow() {
    let history = [sized(8.0, ok(5000))];
    assert_eq!(estimated(&history, 16.0), 7500);
    assert_eq!(estimated(&history, 80.0), 27500);
    assert_eq!(retried(&history, Some(16.0)), 9000);
    assert_eq!(retried(&history, Some(2.0)), 6024, "but not to shrink");
}

#[test]
fn close_sizes_show_no_slope_whatever_their_peaks() {
    for peaks in [[6000, 6000], [5900, 6100], [4000, 8000], [8000, 4000]] {
        let history = [sized(100.0, ok(peaks[0])), sized(101.0, ok(peaks[1]))];
        assert_eq!(estimated(&history, 202.0), 9000, "{peaks:?}");
    }
}

#[test]
fn a_size_that_explains_nothing_scales_nothing() {
    let history = [(1.0, 5900), (2.0, 6100), (3.0, 5800), (4.0, 6200)]
        .map(|(size, peak)| sized(size, ok(peak)));
    assert_eq!(estimated(&history, 400.0), 6000);
    assert!(retried(&history, Some(400.0)) < SMALL);
}

#[test]
fn a_curve_that_levels_off_is_not_followed_as_a_line() {
    let history = curve(&[1.0, 2.0, 4.0, 8.0], |size| 4000.0 + 3000.0 * size.log2());
    assert_eq!(estimated(&history, 64.0), 22000);
}

#[test]
fn a_falling_curve_is_not_followed_beyond_what_was_seen() {
    let falling = curve(&[4.0, 8.0], |size| 30000.0 - 1000.0 * size);
    assert!(retried(&falling, Some(32.0)) > 22000);
    assert!(retried(&falling, Some(4.0)) > 26000);
}

#[test]
fn a_hump_far_from_this_size_costs_a_retried_pod_nothing() {
    let history = curve(&[10.0, 100.0, 110.0, 120.0], |size| {
        if size < 50.0 { 50000.0 } else { 8000.0 }
    });
    assert_eq!(retried(&history, Some(105.0)), 9024);
    assert_eq!(mib(&history, Some(105.0)), Some(57500));
}

#[test]
fn a_failed_run_raises_an_estimate_too() {
    assert_eq!(
        retried(&[ok(2000), run(Outcome::Failed, 20000, FULL)], None),
        23000
    );
    assert_eq!(
        retried(&[oom(SMALL), run(Outcome::Failed, 20000, FULL)], None),
        23000
    );
}

#[test]
fn a_retry_gets_room_for_the_allocation_that_failed() {
    let failed = Run {
        failed_allocation: Some(Mib(15000)),
        peak: None,
        ..oom(SMALL)
    };
    assert_eq!(retried(&[ok(6000), oom(SMALL)], None), SMALL + 1024);
    let mut history = vec![ok(6000), failed];
    let expected = Need {
        memory: Some(Mib(SMALL + 15000)),
        floor: Some(Mib(SMALL)),
        evidence: Evidence::OutOfMemory { on: Mib(SMALL) },
    };
    assert_eq!(need(&history, &query(None, true)), expected);
    assert_eq!(need(&history[1..], &query(None, true)), expected);
    assert_eq!(
        need(&history, &query(None, false)),
        Need {
            memory: None,
            ..expected
        }
    );
    history.push(ok(16000));
    assert_eq!(
        retried(&history, None),
        18400,
        "a measurement outranks the guess"
    );
}

#[test]
fn a_margin_on_an_easier_run_does_not_answer_a_failure() {
    assert_eq!(mib(&[ok(9000), oom(SMALL)], None), None);
    assert_eq!(mib(&[oom(SMALL), ok(9000)], None), Some(10350));
}

#[test]
fn a_floor_stands_for_its_size_and_larger_ones() {
    let history = [sized(4.0, ok(5000)), sized(8.0, oom(FULL))];
    let floors = [Some(4.0), Some(8.0), Some(9.0), None]
        .map(|size| need(&history, &query(size, true)).floor);
    assert_eq!(
        floors,
        [None, Some(Mib(FULL)), Some(Mib(FULL)), Some(Mib(FULL))]
    );
    assert_eq!(retried(&history, Some(4.0)), 6024);
}

#[test]
fn a_flood_of_one_size_leaves_the_other_sizes_and_the_floors() {
    let mut history = curve(&[1.0, 10.0, 100.0, 1000.0], |size| 2000.0 + 30.0 * size);
    history.extend([sized(300.0, oom(SMALL)), sized(900.0, oom(19968))]);
    let old = history.clone();
    history.push(sized(10.0, ok(1)));
    for _ in 0..200 {
        record(&mut history, sized(10.0, ok(2000)));
    }
    assert_eq!(history.len(), MOST_RUNS);
    assert_eq!(history[..old.len()], old);
    assert!(
        history[old.len()..]
            .iter()
            .all(|run| run.peak == Some(Mib(2000)))
    );
}
