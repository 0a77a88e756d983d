//! The report's figures, by namespace and workload, before any format.

use std::collections::BTreeSet;

use super::changes::{Action, Change, Changes};
use super::hardware::Hardware;
use super::period::Period;
use super::records::{Coverage, Records, WorkloadRecords};
use super::savings::{Account, Entry};
use super::tally::Tally;
use crate::api::decision::SizedBy;
use crate::api::gpu_workload::RunRecord;
use crate::device::{Profile, Resource};
use crate::frameworks::Framework;
use crate::policy::{self, Candidates};
use crate::sizing::Run;
use crate::units::Mib;

pub struct Report {
    /// Absent for all.
    pub namespace: Option<String>,
    pub period: Period,
    pub coverage: Coverage,
    /// If not, each run's card was looked up in the built-in table.
    pub cards_from_cluster: bool,
    pub has_running_pods: bool,
    pub total: Tally,
    pub changes: Vec<Change>,
    /// Of the card-hours to save, those that take no change.
    pub automatic_hours: f64,
    pub namespaces: Vec<Namespace>,
}

pub struct Namespace {
    pub name: String,
    pub total: Tally,
    /// Those that held the most come first.
    pub workloads: Vec<Workload>,
}

#[derive(Default)]
pub struct Workload {
    pub name: String,
    /// The other workloads of its sweep, which this row stands for too.
    pub related: Vec<String>,
    /// The latest run's.
    pub owner: String,
    pub owners: usize,
    pub framework: Option<Framework>,
    /// The least device for each of its sizes whose need is proved, the least need first.
    pub fits: Vec<Fit>,
    pub tally: Tally,
    pub action: Option<Action>,
    pub decision: Option<String>,
    pub runs: Vec<RunRecord>,
    /// Of the latest run's card.
    pub profiles: Vec<Profile>,
}

pub struct Fit {
    pub size: Option<f64>,
    pub need: Mib,
    pub resource: Resource,
}

impl Report {
    pub fn new(records: &Records, period: Period) -> Self {
        let hardware = &records.hardware;
        let mut changes = Changes::new(&records.workloads);
        let mut namespaces = Vec::new();
        for alike in records
            .workloads
            .chunk_by(|a, b| a.namespace == b.namespace)
        {
            let mut workloads: Vec<_> = alike
                .iter()
                .filter_map(|workload| Workload::new(workload, hardware, period, &mut changes))
                .collect();
            workloads.sort_by(|a, b| b.tally.card_hours.total_cmp(&a.tally.card_hours));
            if !workloads.is_empty() {
                namespaces.push(Namespace {
                    name: alike[0].namespace.clone(),
                    total: workloads.iter().map(|workload| &workload.tally).sum(),
                    workloads,
                });
            }
        }
        Self {
            namespace: records.namespace.clone(),
            period,
            coverage: records.coverage(period),
            cards_from_cluster: hardware.devices.is_some(),
            has_running_pods: records.has_running_pods,
            total: namespaces.iter().map(|namespace| &namespace.total).sum(),
            automatic_hours: changes.automatic_hours,
            changes: changes.that_gain_most(),
            namespaces,
        }
    }
}

impl Workload {
    /// Absent if it has no run in the period.
    fn new(
        workload: &WorkloadRecords,
        hardware: &Hardware,
        period: Period,
        changes: &mut Changes,
    ) -> Option<Self> {
        let (runs, uncounted) = workload.runs(hardware, period);
        if runs.is_empty() && (uncounted == 0 || period.is_given()) {
            return None;
        }
        let account = Account::new(workload, &runs);
        let entries: Vec<_> = runs.iter().map(|run| account.entry(run)).collect();
        let mut tally: Tally = entries.iter().map(|entry| &entry.tally).sum();
        tally.total_runs = workload.status.total_runs;
        tally.set_losses_apart();
        let latest = runs.last();
        let owners: BTreeSet<_> = runs.iter().map(|run| run.owner()).collect();
        let newest_first = || runs.iter().rev().map(|run| run.record);
        let profiles = latest.iter().map(|run| run.device.model);
        Some(Self {
            name: workload.name.clone(),
            related: workload.related.clone(),
            owner: latest.map(|run| run.owner()).unwrap_or_default(),
            owners: owners.len(),
            framework: (workload.status.framework)
                .or(latest.and_then(|run| run.record.seen.framework)),
            fits: fits(workload, &account.evidence, &entries, hardware),
            tally,
            action: changes.add(workload, &entries),
            decision: newest_first().find_map(|record| record.decision.clone()),
            runs: runs.iter().map(|run| run.record.clone()).collect(),
            profiles: profiles
                .flat_map(|model| model.plain_profiles())
                .cloned()
                .collect(),
        })
    }
}

fn fits(
    workload: &WorkloadRecords,
    evidence: &[Run],
    entries: &[Entry],
    hardware: &Hardware,
) -> Vec<Fit> {
    let mut fits = Vec::<Fit>::new();
    for entry in entries.iter().rev() {
        let (run, limits) = (entry.run, &workload.limits);
        let size = run.record.run.size;
        let Some(need) = entry.need else { continue };
        if run.device.count > 1
            || run.record.sized_by() == SizedBy::NeedOfFullCard
            || fits.iter().any(|fit| fit.size == size)
        {
            continue;
        }
        let among = |devices| policy::advise(evidence, limits.query(size), devices, limits);
        let own_card = Candidates::all_of(run.device.model);
        let resource = match &hardware.devices {
            Some(devices) => among(devices),
            // The controller knew the cluster's cards.
            None => recorded_advice(workload, size),
        };
        if let Some(resource) = resource.or_else(|| among(&own_card)) {
            fits.push(Fit {
                size,
                need,
                resource,
            });
        }
    }
    let size = |fit: &Fit| fit.size.unwrap_or_default();
    fits.sort_by(|a, b| a.need.cmp(&b.need).then(size(a).total_cmp(&size(b))));
    fits
}

fn recorded_advice(workload: &WorkloadRecords, size: Option<f64>) -> Option<Resource> {
    let mut sizes = workload.status.sizes.iter();
    let advice = &sizes.find(|status| status.size == size)?.advice;
    Resource::parse(advice.need.and(advice.resource.as_ref())?)
}

impl Fit {
    /// `whole` is a card with MIG off, as in a GpuWorkload's times.
    pub fn profile(&self) -> &str {
        self.resource.profile().unwrap_or("whole")
    }
}
