//! The product's policy and planner, on seeded queues.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::device::catalog;
use crate::policy::Policy;
use crate::simulation::trace::{Row, SliceSpeeds, Trace};
use crate::units::Mib;

const CARDS: usize = 4;
const SHARES_WELL: [f64; 4] = [0.45, 0.6, 0.75, 0.85];
const SCALES_WELL: [f64; 4] = [0.143, 0.286, 0.429, 0.571];

/// Runs of four workloads, which arrive at random. A load of 1 is all that whole cards bear.
fn trace(speeds: [f64; 4], load: f64, seed: u64) -> Trace {
    let mut random = StdRng::seed_from_u64(seed);
    let mut now = 0.0;
    let rows = (0..300).map(|_| {
        let workload = random.random_range(0..4);
        now -= 1000.0 / (CARDS as f64 * load) * random.random_range(1e-9..1.0_f64).ln();
        Row {
            workload,
            size: None,
            peak: Mib([6000, 6000, 6000, 14000][workload]),
            seconds: [500.0, 1000.0, 1500.0, 1000.0][workload] * random.random_range(0.85..1.15),
            start: Some(now),
            speeds: SliceSpeeds(speeds.map(Some)),
        }
    });
    Trace {
        workloads: Vec::new(),
        rows: rows.collect(),
        notes: Vec::new(),
    }
}

struct Outcome {
    /// These two are over those of whole cards.
    turnaround: f64,
    work_done: f64,
    /// Each run's first start and profile.
    starts: Vec<(Duration, String)>,
}

fn simulate(trace: &Trace, limits: &Limits) -> Outcome {
    let model = catalog::model("a100-80gb").unwrap();
    let card = MigCard::new(&model).unwrap();
    let jobs = jobs(trace, &card, false).unwrap();
    let scenario = Scenario {
        model: &model,
        whole: card.whole,
        nodes: 2,
        cards_per_node: CARDS / 2,
        jobs: &jobs,
        slowdown: Slowdown::Measured,
    };
    let schedule = schedule(scenario, &card, limits).unwrap();
    assert_valid(scenario, &schedule);
    let whole = play(scenario, Fixed::new(vec![(card.whole, CARDS)], scenario)).unwrap();
    let first_tries = schedule.tries.iter().map(|tries| &tries[0]);
    Outcome {
        turnaround: ratio(schedule.score.mean_turnaround, whole.mean_turnaround),
        work_done: ratio(whole.completion, schedule.score.completion),
        starts: first_tries
            .map(|first| (first.start, first.profile.name.clone()))
            .collect(),
    }
}

/// Every run has a legal slice to itself, for as long as its speed there demands.
fn assert_valid(scenario: Scenario, schedule: &Schedule) {
    let mut held = Vec::new();
    for (job, tries) in scenario.jobs.iter().zip(&schedule.tries) {
        let mut earliest = job.arrival;
        for (index, attempt) in tries.iter().enumerate() {
            let profile = attempt.profile;
            assert!(profile.starts.contains(&attempt.slot) && attempt.card < CARDS);
            assert!(attempt.start >= earliest);
            earliest = attempt.end;
            assert_eq!(profile.memory >= job.row.peak, index == tries.len() - 1);
            let speeds = job.row.speeds.0;
            let speed = speeds.get(profile.compute_slices as usize - 1);
            let needed = job.row.seconds / speed.map_or(1.0, |speed| speed.unwrap());
            assert!(((attempt.end - attempt.start).as_secs_f64() - needed).abs() < 1e-3);
            for slot in attempt.slot..attempt.slot + profile.slots {
                held.push(((attempt.card, slot), attempt.start, attempt.end));
            }
        }
    }
    held.sort();
    assert!(held.is_sorted_by(|a, b| a.0 != b.0 || a.2 <= b.1));
}

fn balanced(speeds: [f64; 4], load: f64, seed: u64) -> Outcome {
    simulate(&trace(speeds, load, seed), &Limits::default())
}

#[test]
fn with_room_to_spare_jobs_end_as_soon_as_on_whole_cards() {
    for seed in 0..3 {
        let turnaround = balanced(SHARES_WELL, 0.3, seed).turnaround;
        assert!(turnaround < 1.03, "{turnaround}");
    }
    let smallest = Limits {
        policy: Policy::Smallest,
        ..Limits::default()
    };
    assert!(simulate(&trace(SHARES_WELL, 0.3, 0), &smallest).turnaround > 1.8);
}

#[test]
fn a_busy_cluster_ends_jobs_sooner_and_a_full_one_does_more_work() {
    for seed in 0..2 {
        let turnaround = balanced(SHARES_WELL, 0.9, seed).turnaround;
        assert!(turnaround < 0.95, "{turnaround}");
        let work_done = balanced(SHARES_WELL, 4.0, seed).work_done;
        assert!(work_done > 2.0, "{work_done}");
    }
}

#[test]
fn work_that_scales_well_loses_little_at_any_load() {
    for seed in 0..2 {
        for load in [0.3, 0.8] {
            let turnaround = balanced(SCALES_WELL, load, seed).turnaround;
            assert!(turnaround < 1.08, "{turnaround} at {load}");
        }
        let work_done = balanced(SCALES_WELL, 2.5, seed).work_done;
        assert!(work_done > 0.92, "{work_done}");
    }
}

#[test]
fn nothing_is_learned_from_a_run_before_it_ends() {
    let mut trace = trace(SHARES_WELL, 1.2, 0);
    let before = simulate(&trace, &Limits::default()).starts;
    // No run that starts from here on can end within 400 s.
    let moment = before[100].0;
    for (row, (start, _)) in trace.rows.iter_mut().zip(&before) {
        if *start >= moment {
            row.seconds *= 3.0;
            row.peak = Mib(70000);
            row.speeds = SliceSpeeds(SCALES_WELL.map(Some));
        }
    }
    let after = simulate(&trace, &Limits::default()).starts;
    assert_ne!(before, after);
    for (before, after) in before.iter().zip(&after) {
        if before.0.min(after.0) < moment + Duration::from_secs(400) {
            assert_eq!(before, after);
        }
    }
}
