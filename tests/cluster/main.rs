//! The real binary and chart on a real Kubernetes, with only the GPU simulated. `make test` runs these.

mod bench;
mod carving;
mod cdi;
mod chaos;
mod chaos_jobs;
mod chaos_jumps;
mod chaos_tenants;
mod chaos_watch;
mod chart;
mod choosing;
mod doctor;
mod frameworks;
mod harness;
mod health;
mod kueue;
mod learning;
mod lifecycle;
#[path = "../support/manual.rs"]
mod manual;
mod neighbours;
mod priority;
mod quotas;
mod recording;
mod replacing;
mod restarts;
mod rival;
mod scale;
mod sweep;
mod tenants;
mod upgrade;
mod viewing;
mod webhook;

use std::process::Command;
use std::time::Instant;

#[test]
#[ignore = "needs root"]
fn the_demo_shows_the_whole_loop_and_cleans_up() {
    let _room = harness::wait_for_room();
    let started = Instant::now();
    let state = harness::state_folder("demo");
    let output = harness::command(Command::new(harness::repo().join("tests/demo")), &state)
        .output()
        .unwrap();
    harness::print_time(started);
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success(),
        "{text}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    assert!(!state.exists());

    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let sections: Vec<_> = words.split("$ kubectl describe ").skip(1).collect();
    let [first_pod, node, pod, workload, gpu_node] = sections[..] else {
        panic!("{text}")
    };
    let why = "Chose nvidia.com/mig-1g.10gb (9.5 GiB) for a need of 7.4 GiB: 9 earlier runs peaked at up to 6.4 GiB.";
    for decision in [
        "the card is free; it fits 1g.10gb when pods wait",
        "that gets the most work through",
    ] {
        assert!(words.contains(decision), "{text}");
    }
    for (section, expected) in [
        (
            first_pod,
            &[
                "nvidia.com/mig-7g.80gb: 1",
                "XLA_PYTHON_CLIENT_PREALLOCATE: false",
                "migfit.io/peak: 6592Mi",
            ][..],
        ),
        (
            node,
            &[
                "nvidia.com/mig-1g.10gb 7 7",
                "holds gpu0/1g.10gb@",
                why,
                "peaked at 6.4 GiB of 79.0 GiB",
            ],
        ),
        (
            pod,
            &[
                "migfit.io/slice: gpu0/1g.10gb@",
                "migfit.io/peak: 6340Mi",
                why,
            ],
        ),
        (
            pod,
            &[
                "PREALLOCATE: false",
                "XLA_PYTHON_CLIENT_MEM_FRACTION: 0.89",
                "CUDA_VISIBLE_DEVICES: 0",
            ],
        ),
        (
            workload,
            &[
                "Resource: nvidia.com/mig-1g.10gb",
                "Peak: 6592Mi",
                "Slice: gpu0/7g.80gb@0",
            ],
        ),
        (
            gpu_node,
            &[
                "Busy: 7/7",
                "Peak: 6340Mi Pod: fit-",
                "Slice: 1g.10gb@6",
                why,
            ],
        ),
    ] {
        for part in expected {
            assert!(section.contains(part), "{part:?} is not in {section}");
        }
    }
}
