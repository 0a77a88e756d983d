//! The report in words and columns, for the terminal and for the page.

use super::Report;
use super::tally::{Saving, Tally};
use crate::api::names::MODE_LABEL;
use crate::cli::table::{count, paragraph, table};
use crate::text::one_line;
use crate::units::Mib;

pub const HEADER: [&str; 9] = [
    "Workload", "Runs", "Held", "Used", "Fits", "Card-h", "Saved", "To save", "Slowdown",
];

pub fn report(report: &Report) -> String {
    let scope = paragraph(&scope(report), "");
    if report.namespaces.is_empty() {
        return scope;
    }
    let mut rows = Vec::new();
    for namespace in &report.namespaces {
        rows.push(row(&namespace.namespace, None, &namespace.total));
        for workload in &namespace.workloads {
            rows.push(row(
                &format!("  {}", workload.workload),
                workload.fits.as_deref(),
                &workload.tally,
            ));
        }
    }
    rows.extend((report.namespaces.len() > 1).then(|| row("ALL", None, &report.total)));
    let header = HEADER.map(str::to_uppercase);
    let item = |note: &String| paragraph(note, "  ").replacen(' ', "-", 1);
    let notes: String = notes(report).iter().map(item).collect();
    format!(
        "{scope}\n{}\n{notes}",
        table(header.each_ref().map(String::as_str), rows)
    )
}

pub fn row(name: &str, fits: Option<&str>, tally: &Tally) -> [String; 9] {
    let memory = |memory: Option<Mib>| memory.map(|memory| memory.to_string());
    let dash = || "-".to_owned();
    [
        one_line(name, 70),
        tally.runs.to_string(),
        memory(tally.mean_held()).unwrap_or_else(dash),
        memory(tally.used.memory())
            .or((tally.reserved_runs > 0).then(|| "reserved".into()))
            .unwrap_or_else(dash),
        fits.map_or_else(dash, |profile| one_line(profile, 20)),
        hours(tally.card_hours),
        saving(tally.saved),
        tally.known_to_save().map_or("unknown".into(), saving),
        tally.slowdown().map_or_else(dash, String::from),
    ]
}

pub fn hours(hours: f64) -> String {
    match hours.abs() {
        ..0.00005 => "0.00".into(),
        0.00005..0.01 => format!("{hours:.4}"),
        0.01..0.1 => format!("{hours:.3}"),
        0.1..10.0 => format!("{hours:.2}"),
        10.0..1000.0 => format!("{hours:.1}"),
        _ => format!("{hours:.0}"),
    }
}

fn saving(saving: Saving) -> String {
    let counted = hours(saving.hours);
    let unslowed = hours(saving.unslowed_hours);
    if counted == unslowed {
        counted
    } else {
        format!("{counted} ({unslowed})")
    }
}

/// Over which runs it counts.
pub fn scope(report: &Report) -> String {
    let place = report
        .namespace
        .as_ref()
        .map_or("all namespaces".into(), |name| format!("namespace {name}"));
    if report.namespaces.is_empty() {
        let others = if report.namespace.is_some() {
            ", and -A looks in all"
        } else {
            ""
        };
        return format!(
            "No run is recorded in {place}. A namespace needs the label {MODE_LABEL}{others}."
        );
    }
    let Tally {
        runs,
        total_runs,
        first_ended,
        last_ended,
        ..
    } = report.total;
    let period = first_ended.zip(last_ended).map(|(first, last)| {
        format!(
            ", which ended from {} to {} UTC",
            first.strftime("%F %R"),
            last.strftime("%F %R")
        )
    });
    let others = match total_runs.saturating_sub(runs) {
        0 => String::new(),
        others => format!(
            " Not counted: {others} more, dropped from the histories or seen on no known GPU."
        ),
    };
    format!(
        "Over {} in {place}{}.{others}",
        count(runs as usize, "run"),
        period.unwrap_or_default()
    )
}

/// Only those that bear on this report.
pub fn notes(report: &Report) -> Vec<String> {
    let total = &report.total;
    let runs = |number| count(number as usize, "run");
    let notes = [
        Some(
            "Held and used are a device's memory and a run's peak, averaged over time. Saved is in card-hours, \
             against a full card for each run; to save is what the slice that fits would add."
                .into(),
        ),
        (total.saved + total.to_save).is_assumed.then(|| {
            "An assumed slowdown is in proportion to SMs, for want of run times on both devices. That leaves \
             little or nothing saved; the figure in brackets holds if the slice is no slower."
                .into()
        }),
        (total.oom_runs > 0)
            .then(|| format!("Out of memory: {}. On a slice, such a run counts as a loss.", runs(total.oom_runs))),
        (total.reserved_runs > 0).then(|| {
            format!(
                "Reserved memory up front, which hides the need: {}. {MODE_LABEL}=measure switches JAX's \
                 preallocation off.",
                runs(total.reserved_runs)
            )
        }),
        (total.unsized_card_hours > 0.0).then(|| {
            format!("No slice is proved yet for {} card-hours, which may hold more to save.",
 hours(total.unsized_card_hours))
        }),
        (total.untimed_runs > 0).then(|| {
            format!("Counted with no hours, as a server that still runs is: {}.", runs(total.untimed_runs))
        }),
        (!report.cards_from_cluster)
            .then(|| "You may not list GpuNodes, so the cards were looked up in migfit's own table.".into()),
    ];
    notes.into_iter().flatten().collect()
}
