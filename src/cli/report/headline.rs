//! The answers that the report leads with, for the terminal and for the page.

use super::changes::Change;
use super::summary::Report;
use super::tally::Tally;
use super::words::{duration, hours, moment, percent, runs};
use crate::api::names::MODE_LABEL;

/// A smaller ratio would be printed as 1.0.
const LEAST_GAIN: f64 = 1.05;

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
    let to_save = total.to_save;
    match total.possible_work_ratio() {
        Some(ratio) if ratio >= LEAST_GAIN => {
            answer.figure = Some(format!("{ratio:.1}×"));
            answer.sentence =
                format!("On slices, the same cards could do {ratio:.1} times the work.");
            if to_save.is_assumed {
                answer.details.push(format!(
                    "Of that gain, {} rests on an assumed speed, as those slices have not been timed.",
                    percent(to_save.assumed_hours / to_save.hours)
                ));
            } else if to_save.is_measured {
                answer
                    .details
                    .push("That rests on measured run times.".into());
            }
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
    let basis = if total.saved.is_assumed {
        ", partly by assumed speeds"
    } else {
        ""
    };
    match total.achieved_work_ratio() {
        Some(ratio) if ratio >= LEAST_GAIN => answer.details.push(format!(
            "They already do {ratio:.1} times the work of a card for each run{basis}."
        )),
        _ => {}
    }
    answer
}

fn waits(total: &Tally) -> Answer {
    let mut answer = Answer::unknown("Waits", "No wait is recorded.");
    let wait = |percent| total.waits.percentile(percent).map(duration);
    if let (Some(median), Some(most), Some(longest)) = (wait(50), wait(95), wait(100)) {
        answer.sentence = format!("Half of the pods waited {median} or less for a GPU.");
        answer.figure = Some(median);
        answer.details.push(if most == longest {
            format!("The longest wait was {longest}.")
        } else {
            format!("95% waited {most} or less, and the longest wait was {longest}.")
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
        Some(gain) => format!("Frees {} of the card-hours ({}).", share(gain), hours(gain)),
        None => format!(
            "The gain is unknown; these runs held {} of the card-hours.",
            share(change.card_hours)
        ),
    }
}

/// In place of a list of changes that is empty.
pub fn no_changes(total: &Tally) -> &'static str {
    if total.to_save.hours > 0.0 {
        "Nothing needs changing: migfit gives these runs smaller slices when pods queue."
    } else {
        "These runs show no change that would gain anything."
    }
}
