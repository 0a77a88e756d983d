//! A row for each workload, with the fields that it has in JSON.

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use super::json;
use super::summary::{Report, Workload};

pub fn report(report: &Report) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(fields("", &Workload::default()).keys())?;
    for namespace in &report.namespaces {
        for workload in &namespace.workloads {
            writer.write_record(fields(&namespace.name, workload).values().map(cell))?;
        }
    }
    Ok(String::from_utf8(
        writer.into_inner().context("cannot write CSV")?,
    )?)
}

fn fields(namespace: &str, workload: &Workload) -> Map<String, Value> {
    let mut fields = json::workload(workload);
    fields.shift_insert(0, "namespace".into(), namespace.into());
    fields
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => inert(text),
        number => number.to_string(),
    }
}

/// A spreadsheet runs a cell that starts like a formula, and in many languages it starts a cell at each semicolon.
pub fn inert(text: &str) -> String {
    let guarded = |part: &str| {
        let start = part.trim_start_matches(|c: char| c.is_whitespace() || c == '"');
        format!(
            "{}{part}",
            if start.starts_with(['=', '+', '-', '@']) {
                "'"
            } else {
                ""
            }
        )
    };
    crate::text::one_line(text, usize::MAX)
        .split(';')
        .map(guarded)
        .collect::<Vec<_>>()
        .join(";")
}
