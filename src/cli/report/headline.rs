//! The answers that the report leads with, for the terminal and for the page.

use super::changes::Change;
use super::summary::Report;
use super::tally::{Saving, Tally};
use super::words::{duration, hours, moment, percent, runs};
use crate::api::names::MODE_LABEL;

/// A smaller ratio would be printed as 1.0.
const LEAST_GAIN: f64 = 1.05;
/// A smaller part would be printed as 0%.
const LEAST_PART: f64 = 0.005;

pub struct Answer {
    pub topic: &'static str,
    /// The figure alone, for large type. Absent if there is none to give.
    pub figure: Option<String>,
    pub sentence: String,
    pub details: Vec<String>,
}

/// Over which runs it counts.
pub fn scope(report: &Report) -> String {
    let place = match &report.namespace {
        Some(name) => format!("namespace {name}"),
        None => "all namespaces".into(),
    };
    let (total, period) = (&report.total, report.period);
    let latest = match total.running_runs {
        0 if !period.is_given() => total.last_ended,
        _ => Some(period.now),
    };
    let time = match (
        period.since.or(total.first_started),
        period.until.or(latest),
    ) {
        (Some(from), Some(to)) => format!(" from {} to {} UTC", moment(from), moment(to)),
        (None, Some(to)) => format!(" until {} UTC", moment(to)),
        _ => String::new(),
    };
    if report.namespaces.is_empty() {
        let hint = match (report.coverage.oldest, &report.namespace) {
            (Some(_), _) => "Without --since and --until it counts every run.".into(),
            (None, Some(_)) => {
                format!("A namespace needs the label {MODE_LABEL}, and -A looks in all.")
            }
            (None, None) => format!("A namespace needs the label {MODE_LABEL}."),
        };
        return format!("No run is recorded in {place}{time}. {hint}");
    }
    let running = match total.running_runs {
        0 => String::new(),
        running => format!(" ({running} still running)"),
    };
    format!(
        "GPU use in {place}{time}: {}{running}, and {} card-hours.",
        runs(total.runs),
        hours(total.card_hours)
    )
}

pub fn answers(total: &Tally) -> [Answer; 3] {
    [memory(total), work(total), waits(total)]
}

fn memory(total: &Tally) -> Answer {
    let mut answer = Answer::unknown("Memory", "No run showed how much memory it used.");
    if let (Some(share), Some(used), Some(held)) =
        (total.used_share(), total.mean_used(), total.mean_held())
    {
        answer.figure = Some(percent(share));
        answer.sentence = format!(
            "Pods used {} of the GPU memory that they held.",
            percent(share)
        );
        let mean = format!("On average they peaked at {used}, and held {held}.");
        answer.details.push(mean);
    }
    if total.reserved_runs > 0 {
        answer.details.push(format!(
            "That leaves out {} that reserved memory up front.",
            runs(total.reserved_runs)
        ));
    }
    answer
}

fn work(total: &Tally) -> Answer {
    let mut answer = Answer::unknown(
        "Work",
        "It is not yet known how much more the cards could do.",
    );

    match total.possible_work_ratio() {
        Some(ratio) if ratio >= LEAST_GAIN => {
            answer.figure = Some(format!("{ratio:.1}×"));
            answer.sentence =
                format!("On slices, the same cards could do {ratio:.1} times the work.");
            answer.details.push(basis(total.to_save));
        }
        Some(ratio) => {
            answer.figure = Some(format!("{ratio:.1}×"));
            answer.sentence = "Smaller slices would get little or no more work through.".into();
        }
        None => {}
    }
    if answer.figure.is_some() && total.unsized_card_hours > 0.0 {
        answer.details.push(format!(
            "It counts no gain for {} of the card-hours, whose need is not yet known.",
            percent(total.unsized_card_hours / total.card_hours)
        ));
    }
    let caveat = if total.saved.is_assumed {
        ", by partly assumed speeds"
    } else {
        ""
    };
    match total.achieved_work_ratio() {
        Some(ratio) if ratio >= LEAST_GAIN => answer.details.push(format!(
            "They already do {ratio:.1} times the work of a card for each run{caveat}."
        )),
        _ => {}
    }
    answer
}

/// What a gain rests on.
fn basis(saving: Saving) -> String {
    let timed = saving.hours - saving.assumed_hours - saving.server_hours;
    let mut parts = Vec::new();
    for (hours, basis) in [
        (timed, "on measured run times"),
        (
            saving.assumed_hours,
            "on an assumed speed, for slices that were not timed",
        ),
        (
            saving.server_hours,
            "on servers and notebooks being fast enough on a slice",
        ),
    ] {
        if hours >= saving.hours * LEAST_PART {
            parts.push((percent(hours / saving.hours), basis));
        }
    }
    if let [(_, basis)] = parts[..] {
        return format!("That rests {basis}.");
    }
    let parts: Vec<_> = parts
        .iter()
        .map(|(share, basis)| format!("{share} {basis}"))
        .collect();
    format!("The gain rests {}.", parts.join("; "))
}

fn waits(total: &Tally) -> Answer {
    let mut answer = Answer::unknown("Waits", "No wait is recorded.");
    let wait = |percent| total.waits.percentile(percent).map(duration);
    if let (Some(median), Some(most), Some(longest)) = (wait(50), wait(95), wait(100)) {
        answer.sentence = match total.waits.percentile(50) {
            Some(0) => "At least half of the pods got a GPU at once.".into(),
            _ => format!("Half of the pods got a GPU within {median}."),
        };
        answer.figure = Some(median);
        answer.details.push(if most == longest {
            format!("The longest wait was {longest}.")
        } else {
            format!("95% got one within {most}, and the longest wait was {longest}.")
        });
    }
    if let Some(turnaround) = total.turnarounds.percentile(50) {
        answer.details.push(format!(
            "Half of those that succeeded were done within {} of their creation.",
            duration(turnaround)
        ));
    }
    answer
}

impl Answer {
    fn unknown(topic: &'static str, sentence: &str) -> Self {
        Self {
            topic,
            figure: None,
            sentence: sentence.into(),
            details: Vec::new(),
        }
    }
}

pub fn gain(change: &Change, total: &Tally) -> String {
    let share = |hours: f64| percent(hours / total.card_hours);
    match change.gain() {
        Some(gain) => format!(
            "Frees {} card-hours, {} of the total.",
            hours(gain),
            share(gain)
        ),
        None => format!(
            "The gain is unknown; these runs held {} of the card-hours.",
            share(change.card_hours)
        ),
    }
}

/// What follows the list of changes, or stands for one that is empty.
pub fn beside_changes(report: &Report) -> Option<String> {
    let automatic = report.automatic_hours;
    if automatic > 0.0 {
        return Some(format!(
            "When pods queue, migfit frees {} card-hours with no change, {} of the total.",
            hours(automatic),
            percent(automatic / report.total.card_hours)
        ));
    }
    let nothing = "These runs show no change that would gain anything.";
    report.changes.is_empty().then(|| nothing.into())
}
