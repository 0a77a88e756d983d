//! Plays a trace's runs in time, and adds up what their tries cost.

use std::ops::Range;

use super::policies::{Policy, observed};
use crate::device::Profile;
use crate::simulation::card::Card;
use crate::simulation::trace::{Row, Trace};

pub struct Schedule<'a> {
    trace: &'a Trace,
    /// Workloads learn nothing from each other, so each is played through in turn.
    by_workload: Vec<Vec<Event>>,
}

#[derive(Clone, Copy)]
struct Event {
    row: usize,
    is_end: bool,
}

pub struct Score<'a> {
    /// As a share of what whole cards cost.
    pub cost: f64,
    /// Runs with a failed try.
    pub oom_runs: usize,
    tries: Vec<&'a Profile>,
    tries_by_row: Vec<Range<usize>>,
}

impl<'a> Score<'a> {
    pub fn tried(&self, row: usize) -> &[&'a Profile] {
        &self.tries[self.tries_by_row[row].clone()]
    }
}

impl<'a> Schedule<'a> {
    pub fn new(trace: &'a Trace) -> Self {
        let mut by_workload = vec![Vec::new(); trace.workloads.len()];
        for (row, Row { workload, .. }) in trace.rows.iter().enumerate() {
            by_workload[*workload].extend([false, true].map(|is_end| Event { row, is_end }));
        }
        // Without start times all keys are equal, and the stable sort leaves each run to follow the last.
        let key = |event: &Event| {
            let Row {
                start: Some(start),
                seconds,
                ..
            } = trace.rows[event.row]
            else {
                return (0.0, 0.0);
            };
            // At one instant, the runs that began earlier end before the next ones start.
            (if event.is_end { start + seconds } else { start }, start)
        };
        for events in &mut by_workload {
            events.sort_by(|a, b| {
                let (a, b) = (key(a), key(b));
                a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1))
            });
        }
        Self { trace, by_workload }
    }

    pub fn replay<'c, P: Policy>(&self, card: &Card<'c>) -> Score<'c> {
        let rows = &self.trace.rows;
        let mut score = Score {
            cost: 0.0,
            oom_runs: 0,
            tries: Vec::new(),
            tries_by_row: vec![0..0; rows.len()],
        };
        let (mut spent, mut seconds) = (0.0, 0.0);
        for events in &self.by_workload {
            let mut policy = P::default();
            for event in events {
                let row = &rows[event.row];
                if event.is_end {
                    score
                        .tried(event.row)
                        .iter()
                        .for_each(|slice| policy.learn(observed(row, slice)));
                    continue;
                }
                let tried = tries(&policy, row, card);
                spent += tried.iter().map(|slice| card.share_of(slice)).sum::<f64>() * row.seconds;
                seconds += row.seconds;
                score.oom_runs += usize::from(tried.iter().any(|slice| slice.memory < row.peak));
                score.tries_by_row[event.row] = score.tries.len()..score.tries.len() + tried.len();
                score.tries.extend(tried);
            }
        }
        Score {
            cost: spent / seconds,
            ..score
        }
    }
}

/// Until one fits, or the whole card has failed too.
fn tries<'c>(policy: &impl Policy, row: &Row, card: &Card<'c>) -> Vec<&'c Profile> {
    let mut tried = vec![card.slice_for(policy.first_try(row))];
    while tried
        .last()
        .is_some_and(|slice| slice.memory < row.peak.min(card.whole.memory))
    {
        tried.push(card.slice_for(policy.retry(row, &tried)));
    }
    tried
}
