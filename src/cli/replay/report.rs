//! A replay's scores, as a table or as JSON.

use anyhow::Result;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::cli::table::{count, table};
use crate::simulation::card::MigCard;
use crate::simulation::replay::score::ReplayScore;
use crate::simulation::trace::Trace;

pub struct ReplayReport<'a> {
    pub card: &'a MigCard<'a>,
    pub trace: &'a Trace,
    pub whole_card: ReplayScore<'a>,
    pub vpa: ReplayScore<'a>,
    pub largest_seen: ReplayScore<'a>,
    pub migfit: ReplayScore<'a>,
    pub floor: ReplayScore<'a>,
}

#[derive(Serialize)]
struct Document<'a> {
    gpu: &'a str,
    policies: Map<String, Value>,
    does_not_fit: usize,
    runs: Vec<ReplayedRun<'a>>,
}

#[derive(Serialize)]
struct ReplayedRun<'a> {
    workload: &'a str,
    size: Option<f64>,
    peak_mib: u64,
    tried: Vec<&'a str>,
}

impl ReplayReport<'_> {
    fn scores(&self) -> [(&'static str, &ReplayScore<'_>); 5] {
        [
            ("whole_card", &self.whole_card),
            ("vpa", &self.vpa),
            ("largest_seen", &self.largest_seen),
            ("migfit", &self.migfit),
            ("floor", &self.floor),
        ]
    }

    fn waste(&self, score: &ReplayScore) -> f64 {
        score.cost - self.floor.cost
    }

    fn oom(&self, score: &ReplayScore) -> f64 {
        score.oom_runs as f64 / self.trace.rows.len() as f64
    }

    pub fn table(&self) -> String {
        let rows = self.scores().map(|(name, score)| {
            [
                name.replace('_', " "),
                format!("{:.3}", score.cost),
                format!("{:.3}", self.waste(score)),
                format!("{:.2}%", 100.0 * self.oom(score)),
                score.oom_runs.to_string(),
            ]
        });
        let table = table(["POLICY", "COST", "WASTE", "OOM", "OOM RUNS"], rows);
        let runs = count(self.trace.rows.len(), "run");
        let workloads = count(self.trace.workloads.len(), "workload");
        let mut text = format!(
            "{runs} of {workloads} on {}\n\n{table}\n",
            self.card.model.name
        );
        text += "Cost is a share of what whole cards cost, and waste is cost less the floor's.\n";
        text += "A smaller slice also runs slower, which a replay cannot show.\n";
        if self.whole_card.oom_runs > 0 {
            text += &format!(
                "The whole card is too small for {}.\n",
                count(self.whole_card.oom_runs, "run")
            );
        }
        text
    }

    pub fn json(&self) -> Result<String> {
        let policies = self.scores().into_iter().map(|(name, score)| {
            let waste = self.waste(score);
            let oom = self.oom(score);
            (
                name.to_owned(),
                json!({"cost": score.cost, "waste": waste, "oom": oom, "oom_runs": score.oom_runs}),
            )
        });
        let runs = self
            .trace
            .rows
            .iter()
            .enumerate()
            .map(|(index, row)| ReplayedRun {
                workload: &self.trace.workloads[row.workload],
                size: row.size,
                peak_mib: row.peak.0,
                tried: self
                    .migfit
                    .tried(index)
                    .iter()
                    .map(|slice| slice.name.as_str())
                    .collect(),
            });
        let document = Document {
            gpu: &self.card.model.name,
            policies: policies.collect(),
            does_not_fit: self.whole_card.oom_runs,
            runs: runs.collect(),
        };
        Ok(serde_json::to_string(&document)? + "\n")
    }
}
