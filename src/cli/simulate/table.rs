//! A simulation's scores, as a table.

use std::time::Duration;

use super::SimulationReport;
use crate::cli::table::{count, paragraph, table};

const HEADER: [&str; 6] = [
    "POLICY",
    "TURNAROUND",
    "WORK DONE",
    "P95 SLOWDOWN",
    "MEAN WAIT",
    "LONGEST WAIT",
];

impl SimulationReport<'_> {
    pub fn table(&self) -> String {
        let scenario = self.scenario;
        let rows = self.scores().map(|(name, score)| {
            let ratio = self.turnaround_ratio(score);
            [
                match name {
                    "migfit" => format!("migfit, {}", self.limits.policy),
                    _ => name.replace('_', " "),
                },
                format!("{ratio:.2} ({})", time(score.mean_turnaround)),
                format!("{:.2}", self.work_done(score)),
                format!("{:.1}", score.p95_slowdown),
                time(score.mean_wait),
                time(score.longest_wait),
            ]
        });
        let notes = self.notes();
        let notes: String = notes.iter().map(|note| paragraph(note, "")).collect();
        format!(
            "{} on {} of {} x {}\n\n{}\n{notes}",
            count(scenario.jobs.len(), "run"),
            count(scenario.nodes, "node"),
            scenario.cards_per_node,
            scenario.model.name,
            table(HEADER, rows),
        )
    }

    fn notes(&self) -> Vec<String> {
        let slices = self.baselines.static_layout.iter();
        let slices: Vec<_> = slices
            .map(|(name, count)| format!("{count} x {name}"))
            .collect();
        let mut notes = vec![
            "Turnaround (arrival to end) and work done (per hour) are ratios to whole cards."
                .into(),
            format!("The best static layout found: {}.", slices.join(", ")),
        ];
        for (runs, what) in [
            (self.does_not_fit(), "Left out, as too large for the card"),
            (self.oom_runs(), "Retried after running out of memory"),
            (
                self.runs_without_speeds(),
                "Taken to gain nothing from sharing, as the columns speed_1g to speed_4g give no speed",
            ),
        ] {
            if runs > 0 {
                notes.push(format!("{what}: {}.", count(runs, "run")));
            }
        }
        notes
    }
}

fn time(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds @ ..600.0 => format!("{seconds:.0} s"),
        seconds @ ..7200.0 => format!("{:.1} min", seconds / 60.0),
        seconds => format!("{:.1} h", seconds / 3600.0),
    }
}
