//! The rules that hold for any history.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const SLICES: [u64; 4] = [SMALL, 19968, 40192, FULL];

/// Sizes repeat, as batches do, or do not, as token counts do.
fn any_size() -> impl Strategy<Value = Option<f64>> {
    prop::option::weighted(
        0.8,
        prop_oneof![(1..6).prop_map(|power| 2f64.powi(power)), 1.0..40.0],
    )
}

fn any_run() -> impl Strategy<Value = Run> {
    use Outcome::*;
    let outcome = prop::sample::select(vec![
        Succeeded,
        Succeeded,
        Succeeded,
        OutOfMemory,
        Failed,
        CutShort,
    ]);
    let flags = prop::array::uniform3(prop::bool::weighted(0.15));
    let allocation = prop::option::of((1..30000u64).prop_map(Mib));
    (
        outcome,
        prop::sample::select(&SLICES),
        0.0..1.0,
        any_size(),
        flags,
        allocation,
    )
        .prop_map(
            |(
                outcome,
                capacity,
                share,
                size,
                [reserved, partly_watched, unified],
                failed_allocation,
            )| Run {
                size,
                reserved,
                partly_watched,
                unified,
                failed_allocation,
                ..run(outcome, (capacity as f64 * share) as u64, capacity)
            },
        )
}

fn any_query() -> impl Strategy<Value = Query> {
    (
        any_size(),
        prop_oneof![Just(1.0), 0.3..1.0],
        any::<bool>(),
        prop::option::weighted(0.2, 0.0..1.0),
    )
        .prop_map(|(size, pool_share, is_retried, margin)| Query {
            size,
            pool_share,
            is_retried,
            margin,
        })
}

fn any_history(most: usize) -> impl Strategy<Value = Vec<Run>> {
    prop::collection::vec(any_run(), 0..most)
}

fn slice_for(need: Need) -> u64 {
    SLICES
        .into_iter()
        .find(|slice| need.memory.is_some_and(|memory| memory.0 <= *slice))
        .unwrap_or(FULL)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn never_at_or_under_a_floor(runs in prop_oneof![4 => any_history(12), 1 => any_history(150)], query in any_query()) {
        let mut history = Vec::new();
        for run in &runs { record(&mut history, run.clone()); }
        let failures = runs.iter().filter(|run| run.outcome == Outcome::OutOfMemory);
        let standing = failures.filter(|run| query.size.is_none() || run.size <= query.size);
        let floor = standing.filter_map(|run| run.capacity).max();
        let need = need(&history, &query);
        prop_assert_eq!(need.floor, floor);
        prop_assert!(need.memory.is_none() || need.memory > floor);
    }

    /// Histories of mostly low successes, in which runs do stop counting.
    #[test]
    fn a_high_run_counts_until_three_later_inputs_as_large_have_needed_less(
        runs in prop::collection::vec(
            prop_oneof![1 => any_run(), 12 => (any_size(), 1000..9000u64).prop_map(|(size, peak)| Run { size, ..ok(peak) })],
            0..MOST_RUNS,
        ),
        query in any_query(),
    ) {
        let Some(memory) = need(&runs, &query).memory else { return Ok(()) };
        for (index, run) in runs.iter().enumerate().filter(|(_, run)| run.size == query.size) {
            let is_oom = run.outcome == Outcome::OutOfMemory;
            let level = if is_oom { run.capacity } else { run.used() };
            let is_lower = |later: &&Run| {
                later.outcome == Outcome::Succeeded && later.size >= run.size && later.peak < level
            };
            if !query.is_retried || runs[index..].iter().filter(is_lower).count() < 3 {
                prop_assert!(Some(memory) > level || !is_oom && Some(memory) == level);
            }
        }
    }

    #[test]
    fn never_under_a_peak_of_the_same_size(history in any_history(12), query in any_query()) {
        let Some(memory) = need(&history, &query).memory else { return Ok(()) };
        for run in history.iter().filter(|run| run.size == query.size && !run.reserved && !run.unified) {
            prop_assert!(run.outcome == Outcome::OutOfMemory || Some(memory) >= run.peak);
        }
    }

    #[test]
    fn a_retry_always_gets_more_than_the_slice_that_failed(mut history in any_history(12), query in any_query()) {
        let query = Query { is_retried: true, ..query };
        let failed = slice_for(need(&history, &query));
        history.push(Run { size: query.size, ..oom(failed) });
        prop_assert!(need(&history, &query).memory > Some(Mib(failed)));
    }

    #[test]
    fn successes_at_one_size_never_cause_growth(
        query in any_query(),
        first in 0.0..0.5,
        shares in prop::collection::vec(prop_oneof![Just(1.0), 0.0..1.0], 1..80),
    ) {
        let (mut history, mut slice) = (Vec::new(), FULL);
        for share in [first].into_iter().chain(shares) {
            let success = run(Outcome::Succeeded, (slice as f64 * share) as u64, slice);
            record(&mut history, Run { size: query.size, ..success });
            let next = slice_for(need(&history, &query));
            prop_assert!(next <= slice);
            slice = next;
        }
    }

    #[test]
    fn a_pod_that_is_not_retried_gets_only_a_proved_size(history in any_history(12), query in any_query()) {
        let need = need(&history, &Query { is_retried: false, ..query });
        let proves = |run: &Run| {
            let shown = if run.reserved { run.capacity } else { run.peak };
            run.outcome == Outcome::Succeeded
                && !run.unified
                && (run.reserved || !run.partly_watched)
                && run.size.is_some() == query.size.is_some()
                && run.size >= query.size
                && shown <= need.memory
        };
        prop_assert!(need.memory.is_none() || history.iter().any(proves));
        let is_estimate = matches!(need.evidence, Evidence::Estimate { .. });
        prop_assert!(!is_estimate);
    }

    #[test]
    fn any_number_may_be_a_size_or_a_margin(numbers in prop::array::uniform6(prop::num::f64::ANY)) {
        let [size, margin, sizes @ ..] = numbers;
        let mut history = sizes.map(|size| sized(size, ok(5000))).to_vec();
        history.push(oom(SMALL));
        for margin in [None, Some(margin)] {
            let memory = need(&history, &Query { margin, ..query(Some(size), true) }).memory;
            prop_assert!(memory.is_none_or(|memory| memory > Mib(SMALL)));
        }
        prop_assert!(forgettable(&history).all(|index| index < sizes.len()));
    }
}
