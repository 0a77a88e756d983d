//! A simulation's scores, as tables or as JSON.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Map, Value, json};

use crate::cli::table::{count, table};
use crate::simulation::queues::{Comparison, QueueScore, Scenario};

pub struct SimulationReport<'a> {
    pub scenario: Scenario<'a>,
    pub does_not_fit: usize,
    pub no_slowdown: Comparison,
    pub sm_slowdown: Comparison,
}

impl Comparison {
    fn scores(&self) -> [(&'static str, QueueScore); 5] {
        [
            ("whole_cards", self.whole_cards),
            ("best_static", self.best_static),
            ("first_fit", self.first_fit),
            ("migfit", self.migfit),
            ("no_rules", self.no_rules),
        ]
    }

    fn over_no_rules(&self, score: QueueScore) -> f64 {
        let tick = Duration::from_nanos(1);
        score
            .completion
            .max(tick)
            .div_duration_f64(self.no_rules.completion.max(tick))
    }

    fn table(&self) -> String {
        let rows = self.scores().map(|(name, score)| {
            [
                name.replace('_', " "),
                time(score.completion),
                format!("{:.3}", self.over_no_rules(score)),
                time(score.mean_wait),
                time(score.longest_wait),
                score.layout_changes.to_string(),
            ]
        });
        let table = table(
            [
                "POLICY",
                "COMPLETION",
                "RATIO",
                "MEAN WAIT",
                "LONGEST WAIT",
                "RE-CARVES",
            ],
            rows,
        );
        let slices: Vec<_> = self
            .static_layout
            .iter()
            .map(|(name, count)| format!("{count} x {name}"))
            .collect();
        format!(
            "{table}The best static layout found: {}.\n",
            slices.join(", ")
        )
    }

    fn json(&self) -> Value {
        let policies = self.scores().into_iter().map(|(name, score)| {
            let figures = json!({
                "completion_s": score.completion.as_secs_f64(),
                "ratio": self.over_no_rules(score),
                "mean_wait_s": score.mean_wait.as_secs_f64(),
                "longest_wait_s": score.longest_wait.as_secs_f64(),
                "recarves": score.layout_changes,
            });
            (name.to_owned(), figures)
        });
        json!({"policies": policies.collect::<Map<_, _>>(), "static_layout": self.static_layout})
    }
}

impl SimulationReport<'_> {
    pub fn table(&self) -> String {
        let Scenario {
            model,
            nodes,
            cards_per_node,
            jobs,
            ..
        } = self.scenario;
        let mut text = format!(
            "{} on {} of {cards_per_node} x {}\n",
            count(jobs.len(), "run"),
            count(nodes, "node"),
            model.name
        );
        if self.does_not_fit > 0 {
            text += &format!(
                "Left out, as too large for the card: {}.\n",
                count(self.does_not_fit, "run")
            );
        }
        text += &format!("\nWith no slowdown:\n{}", self.no_slowdown.table());
        text += &format!(
            "\nSlowed in proportion to SMs:\n{}",
            self.sm_slowdown.table()
        );
        text + "\nRatio is completion time over that on cards with no placement rules. Carving takes no time here.\n"
    }

    pub fn json(&self) -> Result<String> {
        let document = json!({
            "gpu": self.scenario.model.name,
            "nodes": self.scenario.nodes,
            "cards": self.scenario.cards_per_node,
            "runs": self.scenario.jobs.len(),
            "does_not_fit": self.does_not_fit,
            "no_slowdown": self.no_slowdown.json(),
            "sm_slowdown": self.sm_slowdown.json(),
        });
        Ok(serde_json::to_string(&document)? + "\n")
    }
}

fn time(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds @ ..600.0 => format!("{seconds:.0} s"),
        seconds @ ..7200.0 => format!("{:.1} min", seconds / 60.0),
        seconds => format!("{:.1} h", seconds / 3600.0),
    }
}
