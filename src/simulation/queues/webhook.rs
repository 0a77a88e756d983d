//! Sizes a simulated pod from what a cluster would know of its workload.

use std::collections::HashMap;
use std::time::Duration;

use crate::device::Profile;
use crate::policy::{Limits, Load};
use crate::simulation::card::MigCard;
use crate::simulation::history::{History, observed};
use crate::simulation::trace::Row;
use crate::sizing::{Run, Speeds};

pub struct Webhook<'a> {
    card: &'a MigCard<'a>,
    limits: &'a Limits,
    workloads: HashMap<usize, Workload>,
}

#[derive(Default)]
struct Workload {
    history: History,
    /// By size, until the next run ends. A waiting pod is asked about many times in between.
    speeds: HashMap<Option<u64>, Speeds>,
}

impl<'a> Webhook<'a> {
    pub fn new(card: &'a MigCard<'a>, limits: &'a Limits) -> Self {
        Self {
            card,
            limits,
            workloads: HashMap::new(),
        }
    }

    /// Reads only the row's workload and size.
    pub fn select(&mut self, row: &Row, load: &Load) -> &'a Profile {
        let workload = self.workloads.entry(row.workload).or_default();
        let requirement = workload.history.requirement(row.size);
        let speeds = workload.speeds.entry(row.size.map(f64::to_bits));
        let speeds = speeds.or_insert_with(|| self.card.speeds(&requirement));
        self.card
            .select_under(&requirement, speeds, Some(load), self.limits)
    }

    pub fn record(&mut self, row: &Row, slice: &Profile, time: Duration) {
        let workload = self.workloads.entry(row.workload).or_default();
        workload.speeds.clear();
        workload.history.add(Run {
            seconds: Some(time.as_secs_f64().round() as u32),
            sm_count: Some(slice.sm_count),
            ..observed(row, slice)
        });
    }
}
