//! The recorded runs as a trace, for `simulate` and `replay`.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;

use super::csv::inert;
use super::hardware::Hardware;
use super::period::Period;
use super::records::{CountedRun, Records, WorkloadRecords, never_ends};
use super::words;
use crate::api::decision::SizedBy;
use crate::device::{DeviceSize, Model, catalog};
use crate::policy::Candidates;
use crate::simulation::trace::COLUMNS;
use crate::sizing::{self, Outcome, Speeds};
use crate::units::Mib;

const COMPUTE_SLICES: [u32; 4] = [1, 2, 3, 4];
/// Speeds are given for its slices, where no card with MIG is known.
const USUAL_CARD: &str = "a100-80gb";

pub struct Trace {
    pub csv: String,
    pub notes: Vec<String>,
}

struct Row {
    workload: String,
    size: Option<f64>,
    peak: Mib,
    /// On a full card.
    seconds: f64,
    created: Timestamp,
    speeds: [f64; 4],
    /// Its workload was timed on one kind of device at most.
    has_prior_speeds: bool,
}

pub fn of(records: &Records, period: Period) -> Result<Trace> {
    let usual_card = catalog::model(USUAL_CARD).unwrap_or_default();
    let (mut rows, mut all) = (Vec::new(), 0);
    for workload in &records.workloads {
        let (runs, uncounted) = workload.runs(&records.hardware, period);
        all += runs.len() as u64 + uncounted;
        let card = mig_card(&runs, &records.hardware).unwrap_or(&usual_card);
        rows.extend(rows_of(workload, &runs, card));
    }
    rows.sort_by_key(|row| row.created);

    let kinds =
        "a trace takes runs that succeeded on one GPU, showed their peak, and may have a slice";
    ensure!(all > 0, "no run is recorded there, so there is no trace");
    ensure!(
        !rows.is_empty(),
        "{kinds}, and of {} none did",
        words::runs(all)
    );
    let mut notes = Vec::new();
    if let left_out @ 1.. = all - rows.len() as u64 {
        notes.push(format!(
            "Left out {} of {all}: {kinds}.",
            words::runs(left_out)
        ));
    }
    if let assumed @ 1.. = rows.iter().filter(|row| row.has_prior_speeds).count() {
        notes.push(format!(
            "The speeds of {} of {} are assumed, as their workloads were timed on one kind of device only.",
            words::runs(assumed as u64),
            rows.len()
        ));
    }
    let csv = write(&rows).context("cannot write the trace")?;
    Ok(Trace { csv, notes })
}

fn mig_card<'a>(runs: &[CountedRun<'a>], hardware: &'a Hardware) -> Option<&'a Model> {
    let mut models = runs.iter().rev().map(|run| run.device.model);
    let own = models.find(|model| !model.profiles.is_empty());
    own.or(hardware.mig_model())
}

fn rows_of(workload: &WorkloadRecords, runs: &[CountedRun], card: &Model) -> Vec<Row> {
    let evidence = workload.evidence();
    let of_card = Candidates::all_of(card);
    let of_card = [of_card.slices(), of_card.whole_cards()].concat();
    let mut devices: Vec<_> = of_card.iter().map(|device| device.size).collect();
    devices.extend(runs.iter().map(|run| run.device.size));
    let speeds = Speeds::of(&evidence, None, &devices);
    let full_card = speeds.slowdown(&DeviceSize::of(card, None));
    let speed = |compute_slices| {
        let slice = speeds.slowdown(&slice_of(card, compute_slices));
        // Runs of very unlike length can suggest a speed that no trace may have.
        (full_card / slice).clamp(0.001, 1.0)
    };
    let timed = || {
        devices
            .iter()
            .filter(|device| speeds.timed_runs(device) > 0)
    };
    let has_prior_speeds = timed().all(|a| timed().all(|b| a.speed_share == b.speed_share));

    let row = |counted: &CountedRun| {
        let (record, run) = (counted.record, &counted.record.run);
        if run.outcome != Outcome::Succeeded
            || counted.device.count > 1
            || never_ends(record)
            || record.sized_by() == SizedBy::NeedOfFullCard
        {
            return None;
        }
        // A run that reserved its memory used what its like were measured to.
        let of_its_like = || {
            let need = sizing::need(&evidence, &workload.limits.query(run.size));
            need.evidence.measured_peak()
        };
        let slowdown = speeds.slowdown(&counted.device.size) / full_card;
        Some(Row {
            workload: format!("{}/{}", workload.namespace, workload.name),
            size: run.size.filter(|size| size.is_finite() && *size > 0.0),
            peak: run.used().or_else(of_its_like)?,
            seconds: f64::from(run.seconds?.max(1)) / slowdown,
            created: record.created.or(counted.started)?,
            speeds: COMPUTE_SLICES.map(speed),
            has_prior_speeds,
        })
    };
    runs.iter().filter_map(row).collect()
}

/// The one with the least memory. A card that has none with so many compute slices gives its next smaller.
fn slice_of(card: &Model, compute_slices: u32) -> DeviceSize {
    let profiles = card.plain_profiles();
    let profile = profiles
        .filter(|profile| profile.compute_slices <= compute_slices)
        .min_by_key(|profile| (compute_slices - profile.compute_slices, profile.memory));
    DeviceSize::of(card, profile)
}

fn write(rows: &[Row]) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    let speed_columns = COMPUTE_SLICES.map(|slices| format!("speed_{slices}g"));
    writer.write_record(COLUMNS.map(String::from).iter().chain(&speed_columns))?;
    for row in rows {
        // Three decimals would read as thousands in some spreadsheets.
        let speeds = row.speeds.map(|speed| format!("{speed:.4}"));
        let cells = [
            inert(&row.workload),
            row.size.map(|size| size.to_string()).unwrap_or_default(),
            row.peak.0.to_string(),
            format!("{:.2}", row.seconds),
            (row.created.as_second() - rows[0].created.as_second()).to_string(),
        ];
        writer.write_record(cells.iter().chain(&speeds))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}
