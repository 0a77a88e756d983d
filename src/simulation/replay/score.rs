//! Plays a trace's runs in time, and adds up what their tries cost.

use super::rules::SizingRule;
use crate::device::Profile;
use crate::simulation::card::MigCard;
use crate::simulation::history::observed;
use crate::simulation::trace::{Row, Trace};

pub struct Schedule<'a> {
    trace: &'a Trace,
    /// Workloads learn nothing from each other, so each is played through in turn.
    by_workload: Vec<Vec<Step>>,
}

/// Each holds the index of a row.
#[derive(Clone, Copy)]
enum Step {
    Start(usize),
    End(usize),
}

pub struct ReplayScore<'a> {
    /// As a share of what whole cards cost.
    pub cost: f64,
    /// Runs with a failed try.
    pub oom_runs: usize,
    tries_by_row: Vec<Vec<&'a Profile>>,
}

impl<'a> ReplayScore<'a> {
    pub fn tried(&self, row: usize) -> &[&'a Profile] {
        &self.tries_by_row[row]
    }
}

impl Step {
    /// Its time, and then its run's start: at one instant, the runs that began earlier end before
    /// the next ones start. Without start times all steps are equal.
    fn order(self, rows: &[Row]) -> (f64, f64) {
        let (Self::Start(index) | Self::End(index)) = self;
        match (self, rows[index].start) {
            (_, None) => (0.0, 0.0),
            (Self::Start(_), Some(start)) => (start, start),
            (Self::End(_), Some(start)) => (start + rows[index].seconds, start),
        }
    }
}

impl<'a> Schedule<'a> {
    pub fn new(trace: &'a Trace) -> Self {
        let mut by_workload = vec![Vec::new(); trace.workloads.len()];
        for (index, row) in trace.rows.iter().enumerate() {
            by_workload[row.workload].extend([Step::Start(index), Step::End(index)]);
        }
        // The sort is stable, so without start times each run follows the last.
        for steps in &mut by_workload {
            steps.sort_by(|a, b| {
                let (a, b) = (a.order(&trace.rows), b.order(&trace.rows));
                a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1))
            });
        }
        Self { trace, by_workload }
    }

    pub fn replay<'c, R: SizingRule>(&self, card: &MigCard<'c>) -> ReplayScore<'c> {
        let rows = &self.trace.rows;
        let mut tries_by_row = vec![Vec::new(); rows.len()];
        let mut oom_runs = 0;
        let mut spent = 0.0;
        let mut seconds = 0.0;
        for steps in &self.by_workload {
            let mut rule = R::default();
            for step in steps {
                match *step {
                    Step::Start(index) => {
                        let row = &rows[index];
                        let tried = tries(&rule, row, card);
                        spent += tried.iter().map(|slice| card.share_of(slice)).sum::<f64>()
                            * row.seconds;
                        seconds += row.seconds;
                        oom_runs += usize::from(tried.iter().any(|slice| slice.memory < row.peak));
                        tries_by_row[index] = tried;
                    }
                    Step::End(index) => {
                        for slice in &tries_by_row[index] {
                            rule.learn(observed(&rows[index], slice));
                        }
                    }
                }
            }
        }
        ReplayScore {
            cost: spent / seconds,
            oom_runs,
            tries_by_row,
        }
    }
}

/// Until one fits, or the whole card has failed too.
fn tries<'c>(rule: &impl SizingRule, row: &Row, card: &MigCard<'c>) -> Vec<&'c Profile> {
    let enough = row.peak.min(card.whole.memory);
    let mut tried = vec![rule.first_try(row, card)];
    while tried.last().is_some_and(|slice| slice.memory < enough) {
        tried.push(rule.retry(row, &tried, card));
    }
    tried
}
