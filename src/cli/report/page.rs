//! The report as one page that loads nothing and runs nothing.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::tally::{Saving, Tally};
use super::{Report, Workload, chart, text};
use crate::cli::table::count;
use crate::text::one_line;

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
                p.quiet { (text::scope(report)) }
                @if !report.namespaces.is_empty() {
                    (headline(&report.total))
                    (table(report))
                    ul.quiet { @for note in text::notes(report) { li { (note) } } }
                    h2 { "Memory against the slice sizes" }
                    (chart::legend())
                    div.workloads {
                        @for (outer, namespace) in report.namespaces.iter().enumerate() {
                            @for (inner, workload) in namespace.workloads.iter().enumerate() {
                                section id=(anchor(outer, inner)) { (details(&namespace.namespace, workload)) }
                            }
                        }
                    }
                }
            }
        }
    }
}

fn anchor(namespace: usize, workload: usize) -> String {
    format!("workload-{namespace}-{workload}")
}

fn headline(total: &Tally) -> Markup {
    let saving = |label: &str, saving: Option<Saving>| {
        html! {
            div {
                b { (saving.map_or("unknown".into(), |saving| text::hours(saving.hours))) } (label)
                @if let Some(saving) = saving.filter(|saving| saving.is_assumed) {
                    small { (text::hours(saving.unslowed_hours)) " if slices are no slower" }
                }
            }
        }
    };
    html! {
        div.headline {
            @if let Some((used, held)) = total.used.memory().zip(total.mean_held()) {
                div {
                    b { (format!("{:.0}%", 100.0 * used.0 as f64 / held.0.max(1) as f64)) }
                    "of held memory was used"
                    small { (used) " of " (held) }
                }
            }
            div { b { (text::hours(total.card_hours)) } "card-hours held" }
            (saving("card-hours saved", Some(total.saved)))
            (saving("card-hours still to save", total.known_to_save()))
        }
    }
}

fn table(report: &Report) -> Markup {
    let cells = |cells: &[String]| html! { @for cell in cells { td { (cell) } } };
    html! {
        div.scrolls { table {
            thead { tr { @for title in text::HEADER { th scope="col" { (title) } } } }
            @for (outer, namespace) in report.namespaces.iter().enumerate() {
                tbody {
                    @let [name, figures @ ..] = text::row(&namespace.namespace, None, &namespace.total);
                    tr.namespace { th scope="row" { (name) } (cells(&figures)) }
                    @for (inner, workload) in namespace.workloads.iter().enumerate() {
                        @let Workload { workload: name, fits, tally, .. } = workload;
                        @let [name, figures @ ..] = text::row(name, fits.as_deref(), tally);
                        tr {
                            th scope="row" { a href={ "#" (anchor(outer, inner)) } { (name) } }
                            (cells(&figures))
                        }
                    }
                }
            }
        } }
    }
}

fn details(namespace: &str, workload: &Workload) -> Markup {
    let facts = [
        workload.framework.map(|framework| framework.to_string()),
        Some(count(workload.tally.runs as usize, "run")),
        (workload.tally.oom_runs > 0).then(|| format!("{} out of memory", workload.tally.oom_runs)),
        workload
            .fits
            .as_ref()
            .map(|profile| format!("the latest fits {profile}")),
    ];
    html! {
        h3 { span { (one_line(namespace, 70)) " / " } (one_line(&workload.workload, 253)) }
        p.quiet { (one_line(&facts.into_iter().flatten().collect::<Vec<_>>().join(" · "), 200)) }
        (chart::memory(&workload.history, &workload.profiles))
        @if let Some(decision) = &workload.decision {
            p.quiet { "Latest decision: " (one_line(decision, 700)) }
        }
    }
}
