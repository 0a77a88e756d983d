//! The runs of a trace file.

mod number;
mod sheet;

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, ensure};
use csv::StringRecord;

use self::number::Marks;
use self::sheet::{Sheet, cell};
use crate::text::one_line;
use crate::units::Mib;

const COLUMNS: [&str; 5] = ["workload", "size", "peak_mib", "seconds", "start_s"];

pub struct Trace {
    pub workloads: Vec<String>,
    /// In file order. There is at least one, and together they take some time.
    pub rows: Vec<Row>,
}

pub struct Row {
    /// An index into the trace's workloads.
    pub workload: usize,
    pub size: Option<f64>,
    pub peak: Mib,
    pub seconds: f64,
    /// In seconds. Either every row has one, or none.
    pub start: Option<f64>,
}

pub fn parse(bytes: &[u8]) -> Result<Trace> {
    let sheet = Sheet::new(bytes, &COLUMNS)?;
    let workload = sheet.required_column("workload")?;
    let (size, start) = (sheet.column("size")?, sheet.column("start_s")?);
    let (peak, seconds) = (
        Some(sheet.required_column("peak_mib")?),
        Some(sheet.required_column("seconds")?),
    );

    let mut marks = Marks::default();
    sheet.for_each_row(|row| {
        [size, peak, seconds, start]
            .into_iter()
            .flatten()
            .for_each(|column| marks.note(cell(row, column)));
        Ok(())
    })?;
    let number = |row: &StringRecord, name: &str, column: Option<usize>| {
        let text = column
            .map(|column| cell(row, column))
            .filter(|text| !text.is_empty());
        let value = text.map(|text| {
            let value = marks.parse(text, sheet.delimiter).and_then(not_negative);
            value.map_err(|why| anyhow!("{name} {:?} {why}", one_line(text, 40)))
        });
        value.transpose()
    };

    let (mut trace, mut known) = (
        Trace {
            workloads: Vec::new(),
            rows: Vec::new(),
        },
        HashMap::new(),
    );
    sheet.for_each_row(|row| {
        let name = cell(row, workload);
        ensure!(!name.is_empty(), "workload is empty");
        let workload = known.get(name).copied().unwrap_or_else(|| {
            known.insert(name.to_owned(), trace.workloads.len());
            trace.workloads.push(name.to_owned());
            trace.workloads.len() - 1
        });
        let row = Row {
            workload,
            size: number(row, "size", size)?,
            peak: Mib(number(row, "peak_mib", peak)?
                .context("peak_mib is empty")?
                .ceil() as u64),
            seconds: number(row, "seconds", seconds)?.context("seconds is empty")?,
            start: number(row, "start_s", start)?,
        };
        ensure!(
            row.size != Some(0.0),
            "size is 0: give a positive number, or leave it empty"
        );
        let is_like_first = trace
            .rows
            .first()
            .is_none_or(|first| first.start.is_some() == row.start.is_some());
        ensure!(
            is_like_first,
            "start_s must be given for every run or for none"
        );
        trace.rows.push(row);
        Ok(())
    })?;
    drop_total(&mut trace);
    ensure!(!trace.rows.is_empty(), "it has no runs under its header");
    let total: f64 = trace.rows.iter().map(|row| row.seconds).sum();
    ensure!(
        total.is_normal(),
        "its runs take {total} seconds in all, so there is no cost to compare"
    );
    Ok(trace)
}

/// A last row that is called a total, and adds up like one, is no run.
fn drop_total(trace: &mut Trace) {
    let Some((last, others)) = trace.rows.split_last() else {
        return;
    };
    let name = trace.workloads[last.workload].to_lowercase();
    let sum: f64 = others.iter().map(|row| row.seconds).sum();
    if (name.contains("total") || name.starts_with("sum"))
        && others.iter().all(|row| row.workload != last.workload)
        && (last.seconds - sum).abs() < 1.0
        && others.len() > 1
    {
        trace.rows.pop();
        trace.workloads.pop();
    }
}

fn not_negative(value: f64) -> Result<f64> {
    ensure!(value >= 0.0, "is negative");
    // This turns -0 into 0, so that they sort as one.
    Ok(value.abs())
}
