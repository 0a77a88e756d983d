//! What a reader must know to trust the figures. Only the notes that bear on a report are given.

use super::period::Period;
use super::records::Coverage;
use super::summary::Report;
use super::words::{hours, moment, runs};
use crate::cli::table::count;

/// Where the records fall short of the period.
pub fn on_coverage(coverage: &Coverage, period: Period) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some((oldest, since)) = coverage.oldest.zip(period.since)
        && oldest > since
    {
        notes.push(format!(
            "The records do not cover the whole period: the oldest is from {} UTC.",
            moment(oldest)
        ));
    }
    if coverage.cut_workloads > 0 {
        let complete = coverage
            .complete_since
            .map(|since| format!(" No run that ended after {} UTC is missing.", moment(since)));
        notes.push(format!(
            "The totals may be too low: older runs of {} are no longer kept.{}",
            count(coverage.cut_workloads, "workload"),
            complete.unwrap_or_default()
        ));
    }
    notes
}

pub fn on_figures(report: &Report) -> Vec<String> {
    let total = &report.total;
    let mut notes = vec![
        "Held is a device's memory, and used a run's peak, both averaged over time. Wait is the median. To save \
         is in card-hours, on the slices that migfit gives when pods queue; a run takes longer there."
            .to_owned(),
    ];
    if total.to_save.is_assumed {
        notes.push(
            "~ marks a figure that rests on an assumed speed. Work that keeps a whole card busy gains nothing \
             from slices, and light work gains more. One run on the slice shows which it is."
                .into(),
        );
    }
    let mut workloads = report.namespaces.iter().flat_map(|it| &it.workloads);
    if workloads.any(|workload| workload.owners > 1) {
        notes.push(
            "An owner is the latest run's, and the number after it counts the others.".into(),
        );
    }
    if total.running_runs > 0 {
        notes.push("A pod that still runs counts with its time and its peak so far.".into());
    }
    if total.saved.server_hours + total.to_save.server_hours > 0.0 {
        notes.push(
            "A server or notebook is taken to hold a slice for as long as a card. It may answer more slowly there."
                .into(),
        );
    }
    if total.oom_runs > 0 {
        notes.push(format!("{} ran out of memory.", runs(total.oom_runs)));
    }
    if total.lost_hours > 0.0 {
        notes.push(format!(
            "Some workloads took {} card-hours more on slices than they would have on full cards.",
            hours(total.lost_hours)
        ));
    }
    if total.untimed_runs > 0 {
        let untimed = runs(total.untimed_runs);
        notes.push(format!(
            "Counted with no hours, as their time is unknown: {untimed}."
        ));
    }
    if report.coverage.uncounted_runs > 0 {
        let uncounted = runs(report.coverage.uncounted_runs);
        notes.push(format!(
            "Not counted, for want of a known GPU or a known end: {uncounted}."
        ));
    }
    if !report.has_running_pods {
        notes.push("You may not list pods, so those that still run are not counted.".into());
    }
    if !report.cards_from_cluster {
        notes.push(
            "You may not list GpuNodes, so the cards were looked up in migfit's own table.".into(),
        );
    }
    notes
}
