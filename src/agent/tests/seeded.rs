//! Pods, layouts, faults, failing calls and restarts in a random order.

use std::ops::Range;

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{RngExt, SeedableRng};

use super::model::{ModelState, PodStage, SMALL, TestNode, pass_ms};
use crate::device::Slice;

const SEEDS: Range<u64> = 0..40;
const STEPS: u32 = 60;
const LARGE: &str = "2g.20gb";
const START: &str = "1g.10gb@0 1g.10gb@1 2g.20gb@2 1g.10gb@6";

/// How often the runs met what they are there for.
#[derive(Debug, Default)]
struct Coverage {
    pods_run: u32,
    slices_destroyed: usize,
    runs_with_a_restored_count: u32,
}

#[test]
fn no_order_of_events_refuses_a_pod_or_destroys_its_slice() {
    let mut coverage = Coverage::default();
    for seed in SEEDS {
        // Shown if the run fails.
        println!("seed {seed}");
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_time().start_paused(true).build().unwrap();
        runtime.block_on(run(seed, &mut coverage));
    }
    println!("{coverage:?}");
    let runs = SEEDS.count();
    assert!(coverage.pods_run as usize > 10 * runs);
    assert!(coverage.slices_destroyed > 2 * runs);
    assert!(coverage.runs_with_a_restored_count as usize > runs / 2);
}

async fn run(seed: u64, coverage: &mut Coverage) {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut node = TestNode::serving(rng.random(), START).await;
    // A kubelet posts every ten seconds. This one races the agent more often.
    tokio::spawn(node.model.clone().post_statuses(500..=4000));
    node.model
        .with(|state| state.failure_rate = *[0.0, 0.02].choose(&mut rng).unwrap());
    for _ in 0..STEPS {
        step(&mut node, &mut rng).await;
        pass_ms(rng.random_range(0..1000)).await;
    }
    node.assert_safe();

    // Left in peace, the agent makes the wanted layout, and every pod gets its turn.
    node.model.with(|state| state.failure_rate = 0.0);
    node.want(START, "");
    while node.is(|state| !state.pods.is_empty()) {
        node.until("a pod's turn", |state| !admitted(state).is_empty())
            .await;
        for name in node.model.with(|state| admitted(state)) {
            node.end_pod(&name);
        }
    }
    node.until("the layout", |state| state.has(START) && state.offers_all())
        .await;
    node.assert_safe();
    node.model.with(|state| {
        coverage.pods_run += state.pods_made;
        coverage.slices_destroyed += state.destroy_calls.len();
        coverage.runs_with_a_restored_count += u32::from(state.restored_at.is_some());
    });
}

fn admitted(state: &ModelState) -> Vec<String> {
    let admitted = state
        .pods
        .iter()
        .filter(|pod| matches!(pod.stage, PodStage::Admitted(_)));
    admitted.map(|pod| pod.name.clone()).collect()
}

async fn step(node: &mut TestNode, rng: &mut StdRng) {
    match rng.random_range(0..100) {
        0..30 => {
            let name = node.submit([SMALL, SMALL, LARGE].choose(rng).unwrap());
            let is_init_only = rng.random_bool(0.1);
            node.model
                .with(|state| state.pod(&name).unwrap().is_init_only = is_init_only);
        }
        30..65 => {
            if let Some(name) = node.model.with(|state| admitted(state)).choose(rng) {
                node.end_pod(name);
            }
        }
        65..92 => replan(node, rng),
        92..93 => {
            if let Some(slice) = node
                .model
                .with(|state| state.slices.clone())
                .iter()
                .choose(rng)
            {
                node.fault(slice);
            }
        }
        93..97 => {
            node.stop_kubelet();
            pass_ms(rng.random_range(0..2000)).await;
            // Layouts and pods go on changing while it is away.
            replan(node, rng);
            node.start_kubelet(rng.random_range(1000..4000)).await;
        }
        _ => {
            node.stop_agent().await;
            pass_ms(rng.random_range(0..2000)).await;
            node.start_agent();
        }
    }
}

/// Changes two slots, with no regard to what is busy: the controller's view can be stale.
fn replan(node: &TestNode, rng: &mut StdRng) {
    let start = *[0, 2, 4].choose(rng).unwrap();
    let present = node.model.with(|state| state.slices.clone());
    let kept = present
        .iter()
        .filter(|slice| !(start..start + 2).contains(&slice.start));
    let mut layout: Vec<_> = kept.map(Slice::to_string).collect();
    match rng.random_range(0..4) {
        0 => layout.push(format!("{LARGE}@{start}")),
        1 => layout.push(format!("{SMALL}@{start}")),
        2 => layout.push(format!("{SMALL}@{start} {SMALL}@{}", start + 1)),
        _ => {}
    }
    let draining = present.iter().filter(|_| rng.random_bool(0.15));
    let draining: Vec<_> = draining.map(Slice::to_string).collect();
    node.want(&layout.join(" "), &draining.join(" "));
}
