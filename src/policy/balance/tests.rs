use super::*;
use crate::device::catalog;
use crate::policy::{Candidates, Current, FreeDevice};
use crate::sizing::{Outcome, Run};

/// Seconds on a profile.
type Times<'a> = &'a [(&'a str, u32)];

const UNTIMED: Times = &[];
const FLAT: Times = &[("7g.80gb", 100), ("1g.10gb", 105)];
const MIDDLING: Times = &[("7g.80gb", 100), ("1g.10gb", 300)];
const IN_PROPORTION: Times = &[("7g.80gb", 100), ("3g.40gb", 233), ("1g.10gb", 700)];

fn a100() -> Candidates {
    Candidates::slices_of(&catalog::model("a100-80gb").unwrap())
}

fn slice(profile: &str) -> Candidate {
    let model = catalog::model("a100-80gb").unwrap();
    Candidate::slice(&model, model.profile(profile).unwrap())
}

/// Of eight cards.
fn load(share: f64) -> Load {
    Load {
        is_assumed: false,
        ..Load::assumed(&a100(), 8, share)
    }
}

fn waiting_for(profile: &str, has_room: bool, load: Load) -> Load {
    let Candidate {
        resource, memory, ..
    } = slice(profile);
    Load {
        current: Some(Current {
            resource,
            memory,
            has_room,
        }),
        ..load
    }
}

fn name(device: Option<&Candidate>) -> String {
    device.unwrap().resource.profile().unwrap().into()
}

/// After three runs of each time.
fn choice(times: Times, load: &Load) -> String {
    let runs = times.repeat(3).into_iter().map(|(profile, seconds)| Run {
        outcome: Outcome::Succeeded,
        capacity: Some(slice(profile).memory),
        sm_count: slice(profile).size.sm_count,
        seconds: Some(seconds),
        ..Run::default()
    });
    let candidates = a100();
    let speeds = candidates.speeds(&runs.collect::<Vec<_>>(), None);
    name(balanced(&candidates.slices(), &speeds, load))
}

#[test]
fn the_device_shrinks_as_the_load_grows() {
    let shares: Vec<_> = (0..100)
        .map(|tenths| slice(&choice(MIDDLING, &load(f64::from(tenths) / 10.0))))
        .map(|device| device.size.card_share)
        .collect();
    assert!(shares.is_sorted_by(|a, b| a >= b), "{shares:?}");
    assert_eq!([shares[5], shares[99]], [1.0, 1.0 / 7.0]);
}

#[test]
fn the_better_work_scales_the_more_of_a_card_it_keeps_in_a_queue() {
    for (times, expected) in [
        (FLAT, "1g.10gb"),
        (MIDDLING, "2g.20gb"),
        (IN_PROPORTION, "7g.80gb"),
    ] {
        assert_eq!(choice(times, &load(1.8)), expected, "{times:?}");
    }
}

#[test]
fn a_small_gain_is_taken_only_where_other_slices_would_fill_the_card() {
    let small_gain = &[("7g.80gb", 100), ("3g.40gb", 210), ("1g.10gb", 560)];
    let mut load = load(10.0);
    assert_eq!(choice(small_gain, &load), "1g.10gb");
    load.pools[0].sliced = 0.0;
    assert_eq!(choice(small_gain, &load), "7g.80gb");
}

#[test]
fn work_that_was_timed_only_on_a_full_card_tries_half_a_card_first() {
    assert_eq!(choice(&FLAT[..1], &load(10.0)), "3g.40gb");
    let tried = &[("7g.80gb", 100), ("3g.40gb", 110)];
    assert_eq!(choice(tried, &load(10.0)), "1g.10gb");

    // No trial would teach anything here.
    assert_eq!(choice(UNTIMED, &load(10.0)), "1g.10gb");
    let assumed = Load::assumed(&a100(), 8, 10.0);
    assert_eq!(choice(&FLAT[..1], &assumed), "1g.10gb");
}

#[test]
fn a_free_slice_is_taken_unless_it_is_much_worse_than_the_wait() {
    let with_free = |profile| {
        let mut load = load(1.2);
        load.free.push(FreeDevice {
            device: slice(profile).request(),
            is_on_empty_card: false,
        });
        load
    };
    assert_eq!(choice(MIDDLING, &load(1.2)), "3g.40gb");
    assert_eq!(choice(MIDDLING, &with_free("2g.20gb")), "2g.20gb");
    assert_eq!(choice(IN_PROPORTION, &with_free("1g.10gb")), "7g.80gb");
}

#[test]
fn no_pod_waits_beside_an_empty_card() {
    let mut load = load(10.0);
    load.free.push(FreeDevice {
        device: slice("7g.80gb").request(),
        is_on_empty_card: true,
    });
    assert_eq!(choice(FLAT, &load), "7g.80gb");
    assert_eq!(name(smallest(&a100().slices(), &load)), "7g.80gb");
}

#[test]
fn a_pod_whose_cpu_and_memory_fill_a_card_gets_the_card() {
    let load = Load {
        least_share: 1.0,
        ..load(10.0)
    };
    assert_eq!(choice(MIDDLING, &load), "7g.80gb");
}

#[test]
fn a_waiting_pod_changes_only_for_a_clear_gain_and_never_once_it_has_room() {
    assert_eq!(choice(UNTIMED, &load(4.0)), "1g.10gb");
    for (current, has_room, expected) in [
        ("2g.20gb", false, "2g.20gb"),
        ("7g.80gb", false, "1g.10gb"),
        ("7g.80gb", true, "7g.80gb"),
    ] {
        let load = waiting_for(current, has_room, load(4.0));
        assert_eq!(choice(UNTIMED, &load), expected, "{current}");
    }
}

#[test]
fn a_pod_that_was_just_admitted_keeps_its_request() {
    for times in [UNTIMED, FLAT, MIDDLING, IN_PROPORTION] {
        for tenths in 10..60 {
            let mut load = load(f64::from(tenths) / 10.0);
            let chosen = choice(times, &load);
            let size = slice(&chosen).size;
            load.pools[0].busy += size.card_share;
            if !size.is_full_card() {
                load.pools[0].sliced += size.card_share;
            }
            let again = choice(times, &waiting_for(&chosen, false, load));
            assert_eq!(again, chosen, "{times:?} at {tenths}");
        }
    }
}
