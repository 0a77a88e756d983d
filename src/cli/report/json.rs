//! The report as data. A workload's fields are also the CSV's columns, so new ones go last.

use serde_json::{Map, Value, json};

use super::changes::Change;
use super::notes;
use super::summary::{Fit, Namespace, Report, Workload};
use super::tally::Tally;

pub fn report(report: &Report) -> Value {
    json!({
        "namespace": report.namespace,
        "cards_from_cluster": report.cards_from_cluster,
        "since": report.period.since,
        "until": report.period.until,
        "warnings": notes::on_coverage(&report.coverage, report.period),
        "total": total(&report.total),
        "changes": Value::from_iter(report.changes.iter().map(change)),
        "namespaces": Value::from_iter(report.namespaces.iter().map(namespace)),
    })
}

fn namespace(namespace: &Namespace) -> Value {
    let with_sizes = |one: &Workload| {
        let size =
            |fit: &Fit| json!({"size": fit.size, "need_mib": fit.need.0, "fits": fit.profile()});
        let mut fields = workload(one);
        fields.insert("sizes".into(), one.fits.iter().map(size).collect());
        fields
    };
    json!({
        "namespace": namespace.name,
        "total": total(&namespace.total),
        "workloads": Value::from_iter(namespace.workloads.iter().map(with_sizes)),
    })
}

fn change(change: &Change) -> Value {
    json!({
        "action": change.action.to_string(),
        "namespace": change.namespace,
        "workloads": change.workloads,
        "text": change.text(),
        "command": change.command(),
        "card_hours": rounded(change.card_hours),
        "to_save_hours": change.gain().map(rounded),
    })
}

/// None of these is a list or an object.
pub fn workload(workload: &Workload) -> Map<String, Value> {
    joined([
        json!({
            "workload": workload.name,
            "framework": workload.framework,
            "fits": workload.fits.last().map(Fit::profile),
        }),
        memory_and_hours(&workload.tally),
        json!({"decision": workload.decision}),
        ratios_and_times(&workload.tally),
        json!({
            "owner": (workload.owners > 0).then_some(&workload.owner),
            "owners": workload.owners,
            "related": workload.related,
            "least_fits": workload.fits.first().map(Fit::profile),
            "action": workload.action.map(|action| action.to_string()),
        }),
    ])
}

fn total(tally: &Tally) -> Map<String, Value> {
    joined([memory_and_hours(tally), ratios_and_times(tally)])
}

fn memory_and_hours(tally: &Tally) -> Value {
    json!({
        "runs": tally.runs,
        "total_runs": tally.total_runs,
        "untimed_runs": tally.untimed_runs,
        "oom_runs": tally.oom_runs,
        "reserved_runs": tally.reserved_runs,
        "first_ended": tally.first_ended,
        "last_ended": tally.last_ended,
        "held_mib": tally.mean_held().map(|memory| memory.0),
        "used_mib": tally.mean_used().map(|memory| memory.0),
        "card_hours": rounded(tally.card_hours),
        "saved_hours": rounded(tally.saved.hours),
        "saved_hours_unslowed": rounded(tally.saved.unslowed_hours),
        "to_save_hours": rounded(tally.to_save.hours),
        "to_save_hours_unslowed": rounded(tally.to_save.unslowed_hours),
        "unsized_hours": rounded(tally.unsized_card_hours),
        "slowdown": tally.slowdown(),
    })
}

fn ratios_and_times(tally: &Tally) -> Value {
    let hundredths = |figure: f64| (figure * 100.0).round() / 100.0;
    json!({
        "running_runs": tally.running_runs,
        "used_percent": tally.used_share().map(|share| hundredths(share * 100.0)),
        "possible_work_ratio": tally.possible_work_ratio().map(hundredths),
        "achieved_work_ratio": tally.achieved_work_ratio().map(hundredths),
        "to_save_hours_assumed": rounded(tally.to_save.assumed_hours),
        "lost_hours": rounded(tally.lost_hours),
        "median_wait_seconds": tally.waits.percentile(50),
        "p95_wait_seconds": tally.waits.percentile(95),
        "longest_wait_seconds": tally.waits.percentile(100),
        "median_turnaround_seconds": tally.turnarounds.percentile(50),
    })
}

fn joined<const N: usize>(objects: [Value; N]) -> Map<String, Value> {
    let mut fields = Map::new();
    for object in objects {
        if let Value::Object(more) = object {
            fields.extend(more);
        }
    }
    fields
}

/// Adding zero turns -0 into 0.
fn rounded(hours: f64) -> f64 {
    (hours * 1e6).round() / 1e6 + 0.0
}
