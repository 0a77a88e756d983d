//! A simulation's scores and schedule, as JSON.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::SimulationReport;
use crate::simulation::queues::{self, QueueScore, Scenario, Slowdown};

impl SimulationReport<'_> {
    pub fn json(&self) -> Result<String> {
        let scenario = self.scenario;
        let with = |slowdown| Scenario {
            slowdown,
            ..scenario
        };
        let mut document = json!({
            "gpu": scenario.model.name,
            "nodes": scenario.nodes,
            "cards": scenario.cards_per_node,
            "runs": scenario.jobs.len(),
            "does_not_fit": self.does_not_fit(),
            "measured": self.measured(),
            "no_slowdown": planner_alone(with(Slowdown::None))?,
            "sm_slowdown": planner_alone(with(Slowdown::BySms))?,
        });
        document["measured"]["runs"] = self.runs();
        Ok(serde_json::to_string(&document)? + "\n")
    }

    fn measured(&self) -> Value {
        let policies = self.scores().into_iter().map(|(name, score)| {
            let mut figures = figures(score);
            figures["turnaround_s"] = score.mean_turnaround.as_secs_f64().into();
            figures["turnaround_ratio"] = self.turnaround_ratio(score).into();
            figures["work_done"] = self.work_done(score).into();
            figures["p95_slowdown"] = score.p95_slowdown.into();
            (name.to_owned(), figures)
        });
        json!({
            "policy": self.limits.policy.to_string(),
            "max_slowdown": self.limits.max_slowdown,
            "policies": policies.collect::<Map<_, _>>(),
            "static_layout": self.baselines.static_layout,
            "oom_runs": self.oom_runs(),
            "replacements": self.schedule.replacements,
            "runs_without_speeds": self.runs_without_speeds(),
        })
    }

    /// In the trace's order, and on its clock. A run that is too large for the card has no tries.
    fn runs(&self) -> Value {
        let rows = self.trace.rows.iter();
        let mut runs: Vec<_> = rows
            .map(|row| json!({"workload": self.trace.workloads[row.workload], "tries": []}))
            .collect();
        for (job, tries) in self.scenario.jobs.iter().zip(&self.schedule.tries) {
            let clock = |time: Duration| job.submitted + (time - job.arrival).as_secs_f64();
            let tries = tries.iter().map(|attempt| {
                json!({
                    "profile": attempt.profile.name,
                    "card": attempt.card,
                    "slot": attempt.slot,
                    "start_s": clock(attempt.start),
                    "end_s": clock(attempt.end),
                })
            });
            runs[job.index]["tries"] = tries.collect();
        }
        runs.into()
    }
}

fn planner_alone(scenario: Scenario) -> Result<Value> {
    let baselines = queues::baselines(scenario)?;
    let placements = queues::placements(scenario)?;
    let scores = [
        ("whole_cards", baselines.whole_cards),
        ("best_static", baselines.best_static),
        ("first_fit", placements.first_fit),
        ("migfit", placements.migfit),
        ("no_rules", placements.no_rules),
    ];
    let policies = scores.into_iter().map(|(name, score)| {
        let mut figures = figures(score);
        figures["ratio"] = queues::ratio(score.completion, placements.no_rules.completion).into();
        (name.to_owned(), figures)
    });
    Ok(json!({
        "policies": policies.collect::<Map<_, _>>(),
        "static_layout": baselines.static_layout,
    }))
}

fn figures(score: QueueScore) -> Value {
    json!({
        "completion_s": score.completion.as_secs_f64(),
        "mean_wait_s": score.mean_wait.as_secs_f64(),
        "longest_wait_s": score.longest_wait.as_secs_f64(),
        "recarves": score.layout_changes,
    })
}
