//! The runs of a trace file.

mod encoding;
mod number;
mod sheet;
mod speeds;
mod totals;

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, ensure};
use csv::StringRecord;
use encoding_rs::{UTF_8, WINDOWS_1252};

use self::number::Marks;
use self::sheet::{Sheet, cell};
pub use self::speeds::{PLAUSIBLE_SPEEDS, SPEED_COLUMNS, SliceSpeeds};
use crate::text::one_line;
use crate::units::Mib;

pub const COLUMNS: [&str; 5] = ["workload", "size", "peak_mib", "seconds", "start_s"];

pub struct Trace {
    pub workloads: Vec<String>,
    /// In file order. There is at least one, and together they take some time.
    pub rows: Vec<Row>,
    /// What had to be assumed in reading it, for the user to check.
    pub notes: Vec<String>,
}

pub struct Row {
    /// An index into the trace's workloads.
    pub workload: usize,
    pub size: Option<f64>,
    pub peak: Mib,
    /// On a full card.
    pub seconds: f64,
    /// In seconds. Either every row has one, or none.
    pub start: Option<f64>,
    pub speeds: SliceSpeeds,
}

pub fn parse(bytes: &[u8]) -> Result<Trace> {
    let sheet = Sheet::new(bytes, &COLUMNS)?;
    ensure!(
        sheet.column("seconds")?.is_some() || sheet.column("to_save_hours")?.is_none(),
        "it is a report, with a row for each workload: `migfit report -o trace` prints the runs"
    );
    let mut trace = read_rows(&sheet)?;
    totals::take_off(&mut trace);
    trace.notes.extend(note_on_like_names(&trace.workloads));
    ensure!(!trace.rows.is_empty(), "it has no runs under its header");
    let total: f64 = trace.rows.iter().map(|row| row.seconds).sum();
    ensure!(
        total.is_normal(),
        "its runs take {total} seconds in all, so there is no cost to compare"
    );
    Ok(trace)
}

/// Such names may be a slip in typing, but only the file's author knows.
fn note_on_like_names(workloads: &[String]) -> Option<String> {
    let mut by_folded_name = HashMap::new();
    for name in workloads {
        let folded = name.trim_end_matches('.').to_lowercase();
        if let Some(earlier) = by_folded_name.insert(folded, name) {
            return Some(format!(
                "{:?} and {:?} count as two workloads: spell them alike if they are one",
                one_line(earlier, 40),
                one_line(name, 40)
            ));
        }
    }
    None
}

/// Whether the file will still be a trace with a run of this workload added, as [`COLUMNS`] in UTF-8.
/// Any further columns stay empty.
pub fn check_room_for(workload: &str, bytes: &[u8]) -> Result<()> {
    let sheet = Sheet::new(bytes, &COLUMNS);
    let wrong_header = || format!("its first line is not {}", COLUMNS.join(","));
    let sheet = sheet.with_context(wrong_header)?;
    ensure!(sheet.starts_with(&COLUMNS), wrong_header());
    ensure!(
        sheet.encoding == UTF_8 || sheet.encoding == WINDOWS_1252 && workload.is_ascii(),
        "it is in {}: save it as CSV in UTF-8",
        sheet.encoding.name()
    );
    let mut trace = read_rows(&sheet)?;
    let row_count = trace.rows.len();
    let is_labelled = trace
        .rows
        .last()
        .is_some_and(|row| totals::is_only_a_label(&trace.workloads[row.workload]));
    totals::take_off(&mut trace);
    ensure!(
        !is_labelled && trace.rows.len() == row_count,
        "it ends in a row of totals, which would then pass for a run"
    );
    Ok(())
}

/// Where each column lies, and how its numbers are written.
struct Columns {
    workload: usize,
    size: Option<usize>,
    peak: usize,
    seconds: usize,
    start: Option<usize>,
    speeds: [Option<usize>; 4],
    marks: Marks,
    delimiter: u8,
}

impl Columns {
    fn of(sheet: &Sheet) -> Result<Self> {
        let mut columns = Self {
            workload: sheet.required_column("workload")?,
            size: sheet.column("size")?,
            start: sheet.column("start_s")?,
            peak: sheet.required_column("peak_mib")?,
            seconds: sheet.required_column("seconds")?,
            speeds: [None; 4],
            marks: Marks::default(),
            delimiter: sheet.delimiter,
        };
        for (column, name) in columns.speeds.iter_mut().zip(SPEED_COLUMNS) {
            *column = sheet.column(name)?;
        }
        let numeric = [
            columns.size,
            Some(columns.peak),
            Some(columns.seconds),
            columns.start,
        ];
        sheet.for_each_row(|record| {
            for column in numeric.into_iter().chain(columns.speeds).flatten() {
                columns.marks.note(cell(record, column));
            }
            Ok(())
        })?;
        Ok(columns)
    }

    fn row(&self, record: &StringRecord, workload: usize) -> Result<Row> {
        let optional = |name, column: Option<usize>| match column {
            Some(column) => self.number(name, cell(record, column)),
            None => Ok(None),
        };
        let required = |name, column| {
            optional(name, Some(column))?.with_context(|| format!("{name} is empty"))
        };
        let row = Row {
            workload,
            size: optional("size", self.size)?,
            peak: Mib(required("peak_mib", self.peak)?.ceil() as u64),
            seconds: required("seconds", self.seconds)?,
            start: optional("start_s", self.start)?,
            speeds: match self.speeds(record) {
                // A row of totals adds up the speeds too.
                Err(_) if totals::is_label(cell(record, self.workload)) => SliceSpeeds::default(),
                speeds => speeds?,
            },
        };
        ensure!(
            row.size != Some(0.0),
            "size is 0: give a positive number, or leave it empty"
        );
        Ok(row)
    }

    fn speeds(&self, record: &StringRecord) -> Result<SliceSpeeds> {
        let mut speeds = SliceSpeeds::default();
        for (index, name) in SPEED_COLUMNS.into_iter().enumerate() {
            let text = self.speeds[index].map_or("", |column| cell(record, column));
            let speed = match text.strip_suffix('%').filter(|number| !number.is_empty()) {
                Some(number) => self.number(name, number.trim_end())?.map(|n| n / 100.0),
                None => self.number(name, text)?,
            };
            ensure!(
                speed.is_none_or(|speed| PLAUSIBLE_SPEEDS.contains(&speed)),
                "{name} {:?} is not between {} and {}: give a share of a full card's speed, such as 0.4, or leave it empty",
                one_line(text, 40),
                PLAUSIBLE_SPEEDS.start(),
                PLAUSIBLE_SPEEDS.end()
            );
            speeds.0[index] = speed;
        }
        Ok(speeds)
    }

    fn number(&self, name: &str, text: &str) -> Result<Option<f64>> {
        if text.is_empty() {
            return Ok(None);
        }
        match self
            .marks
            .parse(text, self.delimiter)
            .and_then(not_negative)
        {
            Ok(value) => Ok(Some(value)),
            Err(why) => Err(anyhow!("{name} {:?} {why}", one_line(text, 40))),
        }
    }
}

fn read_rows(sheet: &Sheet) -> Result<Trace> {
    let columns = Columns::of(sheet)?;
    let mut trace = Trace {
        workloads: Vec::new(),
        rows: Vec::new(),
        notes: Vec::new(),
    };
    let mut indexes = HashMap::new();
    sheet.for_each_row(|record| {
        let name = cell(record, columns.workload);
        ensure!(!name.is_empty(), "workload is empty");
        if !indexes.contains_key(name) {
            encoding::check_name(name, sheet.encoding)?;
            indexes.insert(name.to_owned(), trace.workloads.len());
            trace.workloads.push(name.to_owned());
        }
        let row = columns.row(record, indexes[name])?;
        if let Some(first) = trace.rows.first() {
            ensure!(
                first.start.is_some() == row.start.is_some(),
                "start_s must be given for every run or for none"
            );
        }
        trace.rows.push(row);
        Ok(())
    })?;
    // No rule can tell Windows-1252 from the code pages of its neighbours.
    if sheet.encoding == WINDOWS_1252
        && let Some(name) = trace.workloads.iter().find(|name| !name.is_ascii())
    {
        trace.notes.push(format!(
            "it is read as Windows-1252; if {:?} is wrong, save it as CSV in UTF-8",
            one_line(name, 40)
        ));
    }
    Ok(trace)
}

fn not_negative(value: f64) -> Result<f64> {
    ensure!(value >= 0.0, "is negative");
    // This turns -0 into 0, so that they sort as one.
    Ok(value.abs())
}
