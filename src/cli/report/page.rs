//! The report as one page that loads nothing and runs nothing.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::summary::{Fit, Report, Workload};
use super::tally::Tally;
use super::{chart, headline, notes, rows, words};
use crate::text::one_line;

/// Of the workloads that held the most. The others' charts are folded away.
const OPEN_CHARTS: usize = 6;

pub fn report(report: &Report) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy"
                    content="default-src 'none'; style-src 'unsafe-inline'";
                title { "migfit report" }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "migfit report" }
                p.quiet { (headline::scope(report)) }
                @for note in notes::on_coverage(&report.coverage, report.period) { p.warning { (note) } }
                @if !report.namespaces.is_empty() {
                    (answers(&report.total))
                    h2 { "What would gain most" }
                    (changes(report))
                    h2 { "Workloads" }
                    (table(report))
                    ul.quiet { @for note in notes::on_figures(report) { li { (note) } } }
                    h2 { "Memory against the slice sizes" }
                    (chart::legend())
                    (charts(report))
                }
            }
        }
    }
}

fn anchor(namespace: usize, workload: usize) -> String {
    format!("workload-{namespace}-{workload}")
}

fn answers(total: &Tally) -> Markup {
    html! {
        div.headline {
            @for answer in headline::answers(total) {
                div {
                    small { (answer.topic) }
                    b { (answer.figure.as_deref().unwrap_or("unknown")) }
                    p { (answer.sentence) }
                    small { (answer.details.join(" ")) }
                }
            }
        }
    }
}

fn changes(report: &Report) -> Markup {
    html! {
        @if !report.changes.is_empty() {
            ol.changes {
                @for change in &report.changes {
                    li {
                        span { (change.text()) }
                        strong { (headline::gain(change, &report.total)) }
                        @if let Some(command) = change.command() { code { (command) } }
                    }
                }
            }
        }
        @if let Some(rest) = headline::beside_changes(report) { p { (rest) } }
    }
}

fn table(report: &Report) -> Markup {
    html! {
        div.scrolls { table {
            thead { tr {
                th scope="col" { "Owner and workload" }
                @for title in rows::FIGURES { th scope="col" { (title) } }
            } }
            @for (outer, namespace) in report.namespaces.iter().enumerate() {
                tbody {
                    tr.namespace {
                        th scope="row" { (one_line(&namespace.name, 70)) }
                        (cells(&namespace.total, &[]))
                    }
                    @for (inner, workload) in namespace.workloads.iter().enumerate() {
                        tr {
                            th scope="row" {
                                a href={ "#" (anchor(outer, inner)) } { (rows::owner(workload, 80)) }
                                small { (one_line(&workload.name, 70)) }
                            }
                            (cells(&workload.tally, &workload.fits))
                        }
                    }
                }
            }
        } }
    }
}

/// On a narrow screen there is no header, and each cell shows its own title.
fn cells(tally: &Tally, fits: &[Fit]) -> Markup {
    html! {
        @for (title, cell) in rows::FIGURES.iter().zip(rows::figures(tally, fits)) {
            td data-title=(title) {
                (cell)
                @if let Some(share) = tally.used_share().filter(|_| *title == "Used") {
                    span.bar { span style={ "width:" (format!("{:.0}", share.min(1.0) * 100.0)) "%" } {} }
                }
            }
        }
    }
}

fn charts(report: &Report) -> Markup {
    let mut all = Vec::new();
    for (outer, namespace) in report.namespaces.iter().enumerate() {
        for (inner, workload) in namespace.workloads.iter().enumerate() {
            let section = html! { section id=(anchor(outer, inner)) { (details(&namespace.name, workload)) } };
            all.push((workload.tally.card_hours, section));
        }
    }
    all.sort_by(|a, b| b.0.total_cmp(&a.0));
    let (open, folded) = all.split_at(all.len().min(OPEN_CHARTS));
    let grid = |sections: &[(f64, Markup)]| {
        html! { div.workloads { @for (_, section) in sections { (section) } } }
    };
    html! {
        (grid(open))
        @if !folded.is_empty() {
            details { summary { (folded.len()) " more" } (grid(folded)) }
        }
    }
}

fn details(namespace: &str, workload: &Workload) -> Markup {
    let tally = &workload.tally;
    let facts = [
        Some(one_line(&workload.name, 70)),
        workload.framework.map(|framework| framework.to_string()),
        Some(words::runs(tally.runs)),
        (tally.running_runs > 0).then(|| format!("{} still running", tally.running_runs)),
        (tally.oom_runs > 0).then(|| format!("{} out of memory", tally.oom_runs)),
        rows::range(&workload.fits).map(|range| format!("fits {range}")),
    ];
    html! {
        h3 { span { (one_line(namespace, 70)) " / " } (rows::owner(workload, 80)) }
        p.quiet { (facts.into_iter().flatten().collect::<Vec<_>>().join(" · ")) }
        (chart::memory(&workload.runs, &workload.profiles))
        @if let Some(decision) = &workload.decision {
            p.quiet { "Latest decision: " (one_line(decision, 700)) }
        }
    }
}
