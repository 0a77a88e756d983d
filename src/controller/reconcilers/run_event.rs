//! The Event that tells of a recorded run.

use crate::api::gpu_workload::RunRecord;
use crate::controller::events::Event;
use crate::policy::Candidates;
use crate::sizing::{Outcome, Probed};

pub fn run_event(record: &RunRecord, pod: &str, candidates: &Candidates) -> Event {
    let RunRecord { run, container, .. } = record;
    let ending = match run.outcome {
        Outcome::Succeeded => "succeeded",
        Outcome::Steady => "has run steadily",
        Outcome::OutOfMemory => "ran out of GPU memory",
        Outcome::Failed => "failed",
        Outcome::CutShort => "was cut short",
    };
    let summary = format!("{pod} {ending}{}", usage(record).unwrap_or_default());
    let event = match run.outcome {
        Outcome::OutOfMemory
            if run
                .capacity
                .is_some_and(|capacity| candidates.has_none_above(capacity)) =>
        {
            Event::warning(
                "DoesNotFit",
                format!("{summary}. It does not fit: the cluster has no larger device"),
            )
        }
        Outcome::OutOfMemory => Event::warning("OutOfGpuMemory", summary),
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
            let gap = if run.reserved {
                "unused"
            } else {
                "fragmentation"
            };
            format!(
                "; its pool of {pool} held {live_peak} of live data, and {fragmentation} was {gap}"
            )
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
