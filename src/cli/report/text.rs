//! The report for a terminal, or the body of a mail.

use super::summary::{Fit, Report};
use super::tally::Tally;
use super::{headline, notes, rows};
use crate::cli::table::{paragraph, table};
use crate::text::one_line;

pub fn report(report: &Report) -> String {
    let mut text = paragraph(&headline::scope(report), "");
    for note in notes::on_coverage(&report.coverage, report.period) {
        text += &paragraph(&note, "");
    }
    if report.namespaces.is_empty() {
        return text;
    }
    text.push('\n');
    for answer in headline::answers(&report.total) {
        let sentences = [vec![answer.sentence], answer.details].concat();
        text += &item(&format!("{:8}", answer.topic), &sentences.join(" "));
    }
    text += &format!("\n{}\n{}\n", changes(report), workloads(report));
    for note in notes::on_figures(report) {
        text += &item("- ", &note);
    }
    text
}

/// A paragraph that hangs from its label.
fn item(label: &str, text: &str) -> String {
    let indent = " ".repeat(label.len());
    paragraph(text, &indent).replacen(&indent, label, 1)
}

fn changes(report: &Report) -> String {
    let mut text = String::new();
    if !report.changes.is_empty() {
        text += "What would gain most:\n";
    }
    for (index, change) in report.changes.iter().enumerate() {
        let gain = headline::gain(change, &report.total);
        text += &item(
            &format!("{}. ", index + 1),
            &format!("{} {gain}", change.text()),
        );
        if let Some(command) = change.command() {
            text += &format!("     {command}\n");
        }
    }
    if let Some(rest) = headline::beside_changes(report) {
        text += &paragraph(&rest, "");
    }
    text
}

fn workloads(report: &Report) -> String {
    let mut rows = Vec::new();
    for namespace in &report.namespaces {
        rows.push(row(&namespace.name, String::new(), &namespace.total, &[]));
        for workload in &namespace.workloads {
            let name = format!("  {}", workload.name);
            let owner = rows::owner(workload, 40);
            rows.push(row(&name, owner, &workload.tally, &workload.fits));
        }
    }
    if report.namespaces.len() > 1 {
        rows.push(row("ALL", String::new(), &report.total, &[]));
    }
    let [a, b, c, d, e, f, g] = rows::FIGURES;
    let header = ["Workload", "Owner", a, b, c, d, e, f, g].map(str::to_uppercase);
    table(header.each_ref().map(String::as_str), rows)
}

fn row(name: &str, owner: String, tally: &Tally, fits: &[Fit]) -> [String; 9] {
    let [a, b, c, d, e, f, g] = rows::figures(tally, fits);
    [one_line(name, 70), owner, a, b, c, d, e, f, g]
}
