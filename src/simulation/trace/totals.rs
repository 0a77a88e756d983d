//! The row of totals that a spreadsheet can put under the runs.

use super::{Row, Trace};
use crate::text::one_line;

const LABELS: [&str; 11] = [
    "total", "totals", "totale", "totales", "totali", "subtotal", "sum", "sums", "summe", "summa",
    "suma",
];

/// As in `Total` or `Grand total:`, and not `summarize` or `total-segmentator`.
pub fn is_label(name: &str) -> bool {
    let name = name.to_lowercase();
    let mut words = name.split_whitespace();
    words.any(|word| LABELS.contains(&word.trim_matches(|c: char| !c.is_alphanumeric())))
}

/// Such a row is a total whatever its figures, which may have been added up before some runs were.
pub fn is_only_a_label(name: &str) -> bool {
    let name = name.to_lowercase();
    LABELS.contains(&name.trim_start_matches("grand "))
}

/// Takes off a last row that is called a total and adds up like one. A note says what was made of it.
pub fn take_off(trace: &mut Trace) {
    let Some((last, others)) = trace.rows.split_last() else {
        return;
    };
    let name = &trace.workloads[last.workload];
    let lower = name.to_lowercase();
    let adds_up = |figure: fn(&Row) -> f64, rounding: f64| {
        (figure(last) - others.iter().map(figure).sum::<f64>()).abs() < rounding
    };
    let may_be_total = (lower.contains("total") || lower.starts_with("sum"))
        && others.len() > 1
        && others.iter().all(|row| row.workload != last.workload)
        && adds_up(|row| row.seconds, 1.0);
    if !may_be_total {
        return;
    }
    let shown = one_line(name, 40);
    // Each peak was rounded up.
    if is_label(name) || adds_up(|row| row.peak.0 as f64, others.len() as f64) {
        trace.notes.push(format!(
            "the last row, {shown:?}, is left out as a row of totals; if it is a run, rename it"
        ));
        trace.rows.pop();
        trace.workloads.pop();
    } else {
        trace.notes.push(format!(
            "the last row, {shown:?}, counts as a run; if it is a row of totals, call it Total"
        ));
    }
}
