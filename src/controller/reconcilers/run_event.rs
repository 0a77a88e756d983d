//! The Event that tells of a recorded run.

use crate::api::decision::SizedBy;
use crate::api::gpu_workload::RunRecord;
use crate::api::names;
use crate::controller::events::Event;
use crate::policy::Candidates;
use crate::sizing::{Outcome, Probed};

pub fn run_event(record: &RunRecord, pod: &str, candidates: &Candidates) -> Event {
    let RunRecord { run, container, .. } = record;
    let ending = match run.outcome {
        Outcome::Succeeded => "succeeded",
        Outcome::Steady => "has run steadily",
        Outcome::OutOfMemory if run.carried_on => "carried on after it ran out of GPU memory",
        Outcome::OutOfMemory => "ran out of GPU memory",
        Outcome::Failed => "failed",
        Outcome::CutShort => "was cut short",
    };
    let summary = format!("{pod} {ending}{}", usage(record).unwrap_or_default());
    let allocation = run
        .failed_allocation
        .map(|size| format!(". An allocation of {size} failed"))
        .unwrap_or_default();
    let had_the_largest = run
        .capacity
        .is_some_and(|capacity| candidates.has_none_above(capacity));
    let event = match run.outcome {
        Outcome::OutOfMemory if had_the_largest && run.carried_on => Event::warning(
            "OutOfGpuMemory",
            format!(
                "{summary}{allocation}. The cluster has no larger device. Unless it was searching for a batch size, check that it skipped no work"
            ),
        ),
        Outcome::OutOfMemory if had_the_largest => Event::warning(
            "DoesNotFit",
            format!(
                "{summary}{allocation}. It does not fit: the cluster has no larger device. Give it a smaller batch or input"
            ),
        ),
        Outcome::OutOfMemory => Event::warning(
            "OutOfGpuMemory",
            format!("{summary}{allocation}. {}", after_oom(record)),
        ),
        Outcome::Failed
            if record.setup.is_shrunk
                && run.peak.is_some()
                && record.sized_by() != SizedBy::WorkloadSpec =>
        {
            Event::normal(
                "Measured",
                format!("{summary}. In case memory was the cause, the next pod gets a full card"),
            )
        }
        _ if run.peak.is_some() => Event::normal("Measured", summary),
        _ if record.fell_back_to_cpu => {
            let remedy = match record.setup.fraction {
                Some(_) => {
                    "Its script may set the other fraction variable, so later pods are given neither"
                }
                None => "Look in its log for a Jax plugin configuration error",
            };
            Event::warning(
                "CpuFallback",
                format!(
                    "{summary} without using its GPU: JAX in {container} seems to have run on the CPU. {remedy}"
                ),
            )
        }
        _ => Event::warning(
            "NotMeasured",
            format!("{summary}, and no process of container {container} was seen on a GPU"),
        ),
    };
    event.with_key(&record.id)
}

/// What the next pod gets, and what it takes to change that.
fn after_oom(record: &RunRecord) -> String {
    let larger =
        "The next pod of this workload gets a larger device, if a node that it may use has one";
    let unless = |remedy| format!("The next pod may get the same device, unless you {remedy}");
    match record.sized_by() {
        SizedBy::Request => unless("name a larger profile"),
        _ if !record.was_enforced() => {
            "migfit did not choose this device, and will not change the next pod's request".into()
        }
        SizedBy::Declaration(_) => format!("{larger}. Raise its {}", names::MEMORY),
        SizedBy::NamespaceDefault => format!("{larger}. State its need in {}", names::MEMORY),
        SizedBy::MissingDeclaration => unless("state its need in migfit.io/memory"),
        SizedBy::WorkloadSpec => unless("raise its GpuWorkload's profile or maxMemory"),
        _ => larger.into(),
    }
}

fn usage(RunRecord { run, slice, .. }: &RunRecord) -> Option<String> {
    let used = if run.reserved {
        "reserved"
    } else {
        "peaked at"
    };
    let inside = run.probed.map(
        |Probed {
             live_peak,
             pool,
             fragmentation,
             ..
         }| {
            let gap = match run.outcome {
                // That room was too little for the allocation that failed, so it was no waste.
                Outcome::OutOfMemory => String::new(),
                _ if run.reserved => format!(", and {fragmentation} was unused"),
                _ => format!(", and {fragmentation} was fragmentation"),
            };
            format!("; its pool of {pool} held {live_peak} of live data{gap}")
        },
    );
    Some(format!(
        " on {}, and {used} {} of {}{}",
        slice.as_ref()?,
        run.peak?,
        run.capacity?,
        inside.unwrap_or_default()
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::device::catalog;

    fn oom(capacity: &str, decision: &str) -> String {
        let record = json!({
            "outcome": "OutOfMemory", "slice": "gpu0/1g.10gb@6", "peak": "9Gi", "capacity": capacity,
            "reserved": true, "failedAllocation": "25Gi", "decision": decision,
            "probed": {"livePeak": "512Mi", "pool": "8704Mi", "fragmentation": "8Gi"},
        });
        let candidates = Candidates::all_of(&catalog::model("a100-80gb").unwrap());
        run_event(&from_value(record).unwrap(), "fit", &candidates).message
    }

    #[test]
    fn an_oom_names_the_allocation_that_failed_and_what_follows() {
        assert_eq!(
            oom("9728Mi", "Chose a slice: 2 earlier runs peaked at 6.0 GiB."),
            "fit ran out of GPU memory on gpu0/1g.10gb@6, and reserved 9.0 GiB of 9.5 GiB; its pool of \
             8.5 GiB held 512 MiB of live data. An allocation of 25.0 GiB failed. The next pod of this \
             workload gets a larger device, if a node that it may use has one"
        );
        for (capacity, decision, ending) in [
            (
                "9728Mi",
                "Chose a slice: it declares 8.0 GiB in migfit.io/memory.",
                "has one. Raise its migfit.io/memory",
            ),
            (
                "9728Mi",
                "Kept a slice: it names that profile.",
                "unless you name a larger profile",
            ),
            (
                "40Gi",
                "Kept nvidia.com/gpu in measure mode.",
                "will not change the next pod's request",
            ),
            (
                "80Gi",
                "Chose a full card.",
                "25.0 GiB failed. It does not fit: the cluster has no larger device. Give it a smaller batch or input",
            ),
        ] {
            let message = oom(capacity, decision);
            assert!(message.ends_with(ending), "{message}");
        }
    }

    #[test]
    fn a_program_that_carried_on_on_the_largest_card_is_not_told_that_it_does_not_fit() {
        let record = json!({"outcome": "OutOfMemory", "carriedOn": true, "capacity": "80Gi"});
        let candidates = Candidates::all_of(&catalog::model("a100-80gb").unwrap());
        let event = run_event(&from_value(record).unwrap(), "fit", &candidates);
        assert_eq!(event.reason, "OutOfGpuMemory");
        assert!(event.message.ends_with("check that it skipped no work"));
    }
}
