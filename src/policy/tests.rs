//! The choice and its reason, with no pod. The webhook's tests cover the way from a pod to here.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::reason::SpeedLimit;
use super::*;
use crate::device::{Resource, catalog};
use crate::sizing::{Evidence, Outcome, Query, Run, Speeds};
use crate::units::Mib;

fn slice(profile: &str) -> Resource {
    Resource::Slice(profile.into())
}

/// Of 100 seconds, on a full A100.
fn run(outcome: Outcome, peak: u64) -> Run {
    Run {
        outcome,
        peak: Some(Mib(peak)),
        capacity: Some(Mib(80896)),
        seconds: Some(100),
        sm_count: Some(98),
        ..Run::default()
    }
}

fn on_an_a100(requirement: &Requirement, limits: &Limits) -> (Option<Resource>, Reason) {
    let candidates = Candidates::slices_of(&catalog::model("a100-80gb").unwrap());
    let speeds = candidates.speeds(requirement.runs, None);
    let (assignment, reason) = select(requirement, &speeds, &candidates, None, limits);
    (
        assignment.device().map(|device| device.resource.clone()),
        reason,
    )
}

#[test]
fn a_success_stored_with_its_cards_total_memory_still_fits_that_card() {
    let mut h100 = catalog::model("h100-80gb").unwrap();
    (h100.memory, h100.reserved) = (Mib(81101), Some(Mib(458)));
    let cards = [h100, catalog::model("h200-141gb").unwrap()];
    let candidates: Candidates = cards.iter().map(Candidate::whole_card).collect();
    let runs = [Run {
        capacity: Some(Mib(81559)),
        ..run(Outcome::Succeeded, 79000)
    }];
    let requirement = Requirement::from_runs(&runs, Query::plain(None));
    let (assignment, _) = select(
        &requirement,
        &Speeds::default(),
        &candidates,
        None,
        &Limits::default(),
    );
    assert_eq!(assignment.device().unwrap().memory, Mib(81101));
}

#[test]
fn the_history_gives_the_device_and_the_reason() {
    let after = |runs: &[Run]| {
        on_an_a100(
            &Requirement::from_runs(runs, Query::plain(None)),
            &Limits::default(),
        )
    };
    let full = || Some(slice("7g.80gb"));
    let on = Mib(80896);
    let success = run(Outcome::Succeeded, 6000);
    let failure = run(Outcome::OutOfMemory, 80000);

    let measuring = Reason::Measuring {
        evidence: Evidence::NoRuns,
        published: None,
    };
    assert_eq!(after(&[]), (full(), measuring));
    let measured = Reason::Measured(Evidence::Peak {
        peak: Mib(6000),
        runs: 1,
    });
    assert_eq!(
        after(std::slice::from_ref(&success)),
        (Some(slice("1g.10gb")), measured)
    );
    assert_eq!(
        after(&[success.clone(), failure.clone()]),
        (full(), Reason::DoesNotFit { on })
    );
    assert_eq!(
        after(&[failure, success]),
        (full(), Reason::SometimesOutOfMemory { on })
    );
}

#[test]
fn a_guess_above_the_largest_card_is_not_stated_as_a_need() {
    let sized = |size, run| Run {
        size: Some(size),
        ..run
    };
    let small = sized(8.0, run(Outcome::Succeeded, 9000));
    let failure = Run {
        capacity: Some(Mib(40192)),
        failed_allocation: Some(Mib(50000)),
        ..sized(800.0, run(Outcome::OutOfMemory, 2000))
    };
    let query = Query {
        is_retried: true,
        ..Query::plain(Some(800.0))
    };
    for (runs, evidence) in [
        ([small], Evidence::NoSuccessAtSize),
        ([failure], Evidence::OutOfMemory { on: Mib(40192) }),
    ] {
        let mut requirement = Requirement::from_runs(&runs, query);
        let published = None;
        let measuring = Reason::Measuring {
            evidence,
            published,
        };
        assert_eq!(
            on_an_a100(&requirement, &Limits::default()),
            (Some(slice("7g.80gb")), measuring)
        );
        let doubt = Doubt::MovingTag;
        requirement.eligibility = Eligibility::AdviceOnly(doubt);
        assert_eq!(
            on_an_a100(&requirement, &Limits::default()).1,
            Reason::NoAdviceYet { doubt, published }
        );
    }
}

#[test]
fn only_a_limit_that_changes_the_choice_is_given_as_a_reason() {
    let runs = [run(Outcome::Succeeded, 6000)];
    let limits = Limits {
        min_compute_slices: Some(2),
        max_slowdown: Some(3.5),
        deadline: Some(Duration::from_secs(190)),
        ..Limits::default()
    };
    let mut expected = Reason::Measured(Evidence::Peak {
        peak: Mib(6000),
        runs: 1,
    });
    for limit in [SpeedLimit::MinCompute, SpeedLimit::Deadline] {
        expected = Reason::TooSlowOnLess(expected.into(), limit);
    }
    let found = on_an_a100(&Requirement::from_runs(&runs, Query::plain(None)), &limits);
    assert_eq!(found, (Some(slice("4g.40gb")), expected));
}

#[test]
fn a_quota_that_counts_only_cards_leaves_the_request_alone() {
    let quota = Quota {
        name: "q".into(),
        hard: [(Resource::Card, 2.0)].into(),
        ..Quota::default()
    };
    let limits = Limits {
        quotas: vec![quota],
        ..Limits::default()
    };
    let objection = QuotaObjection::CountsOnlyCards {
        quota: "q".into(),
        slice: slice("1g.10gb"),
    };
    assert_eq!(
        on_an_a100(&Requirement::declared(Mib(8000)), &limits),
        (None, Reason::Quota(objection))
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_declared_need_gets_the_least_memory_that_holds_it(
        (_, model) in prop::sample::select(catalog::models()),
        need in (1..200_000u64).prop_map(Mib),
    ) {
        let candidates = Candidates::all_of(&model);
        let (assignment, _) = select(&Requirement::declared(need), &Speeds::default(), &candidates, None, &Limits::default());
        let sizes = model.plain_profiles().map(|profile| profile.memory).chain([model.memory]);
        match sizes.filter(|memory| *memory >= need).min() {
            Some(least) => prop_assert_eq!(assignment.device().map(|device| device.memory), Some(least)),
            None => prop_assert!(matches!(assignment, Assignment::FullCard(_))),
        }
    }
}
