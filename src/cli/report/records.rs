//! Joins histories and running pods, so that each run of a period counts once.

use std::collections::{BTreeMap, HashSet};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;

use super::hardware::{Device, Hardware};
use super::period::Period;
use super::running::{RunningPod, RunningRun};
use crate::api::decision::SizedBy;
use crate::api::gpu_node::GpuNode;
use crate::api::gpu_workload::{GpuWorkload, GpuWorkloadStatus, RunRecord};
use crate::api::names::{self, Mode};
use crate::cluster::namespace::NamespaceDefaults;
use crate::policy::Limits;
use crate::sizing::{Outcome, Run};

/// All that a report is made from.
pub struct Records {
    /// Absent for all.
    pub namespace: Option<String>,
    /// In order of namespace and name.
    pub workloads: Vec<WorkloadRecords>,
    pub hardware: Hardware,
    pub has_running_pods: bool,
}

#[derive(Default)]
pub struct WorkloadRecords {
    pub namespace: String,
    pub name: String,
    /// Its namespace's today, if the user may see that.
    pub mode: Option<Mode>,
    /// The names of related workloads whose runs are among its own.
    pub related: Vec<String>,
    pub limits: Limits,
    has_spec: bool,
    pub status: GpuWorkloadStatus,
    running: Vec<RunningRun>,
}

/// A run that was seen on a GPU within the period.
pub struct CountedRun<'a> {
    pub record: &'a RunRecord,
    pub device: Device<'a>,
    /// Those within the period. Absent if its start or its end is unknown.
    pub seconds: Option<u32>,
    pub started: Option<Timestamp>,
    pub is_running: bool,
}

/// How far the kept records go.
#[derive(Debug, Default)]
pub struct Coverage {
    /// When the oldest of them started.
    pub oldest: Option<Timestamp>,
    /// Those that may have dropped runs of the period.
    pub cut_workloads: usize,
    /// Since when none of those has dropped a run, if that is known.
    pub complete_since: Option<Timestamp>,
    /// Running, or kept and within the period, but on no known device or with no known end.
    pub uncounted_runs: u64,
}

impl Records {
    pub fn new(
        namespace: Option<&str>,
        gpu_workloads: Vec<GpuWorkload>,
        pods: Option<Vec<RunningPod>>,
        gpu_nodes: Option<&[GpuNode]>,
        namespaces: &[Namespace],
    ) -> Self {
        let hardware = Hardware::new(gpu_nodes);
        let has_running_pods = pods.is_some();
        let mut by_name = BTreeMap::new();
        for workload in gpu_workloads {
            let key = (
                workload.namespace().unwrap_or_default(),
                workload.name_any(),
            );
            let records = WorkloadRecords {
                limits: workload.spec.limits(),
                has_spec: workload.spec != Default::default(),
                status: workload.status.unwrap_or_default(),
                ..WorkloadRecords::default()
            };
            by_name.insert(key, records);
        }
        for pod in pods.unwrap_or_default() {
            let namespace = pod.namespace().unwrap_or_default();
            for run in pod.runs {
                let key = (namespace.clone(), run.workload.clone());
                by_name.entry(key).or_default().add_running(run, &hardware);
            }
        }
        let namespaces: BTreeMap<_, _> = namespaces.iter().map(|it| (it.name_any(), it)).collect();
        let mut workloads = Vec::new();
        for ((namespace, name), mut workload) in by_name {
            if let Some(namespace) = namespaces.get(&namespace) {
                workload.follow(namespace);
            }
            workloads.push(WorkloadRecords {
                namespace,
                name,
                ..workload
            });
        }
        Self {
            namespace: namespace.map(String::from),
            workloads: join_related(workloads),
            hardware,
            has_running_pods,
        }
    }

    pub fn coverage(&self, period: Period) -> Coverage {
        let mut coverage = Coverage::default();
        let mut drops = Vec::new();
        for workload in &self.workloads {
            let status = &workload.status;
            let starts = status.history.iter().filter_map(start_of);
            let running = workload.running.iter().map(|run| run.started);
            coverage.oldest = starts.chain(running).chain(coverage.oldest).min();
            let has_dropped = status.total_runs > status.history.len() as u64;
            let only_earlier = status.dropped_until.zip(period.since);
            if has_dropped && only_earlier.is_none_or(|(dropped, since)| dropped > since) {
                drops.push(status.dropped_until);
            }
            coverage.uncounted_runs += workload.runs(&self.hardware, period).1;
        }
        coverage.cut_workloads = drops.len();
        if !drops.contains(&None) {
            coverage.complete_since = drops.into_iter().flatten().max();
        }
        coverage
    }
}

/// The workloads of a sweep become one, under the first name.
fn join_related(workloads: Vec<WorkloadRecords>) -> Vec<WorkloadRecords> {
    let mut joined = Vec::<WorkloadRecords>::new();
    let mut places = BTreeMap::new();
    for workload in workloads {
        let place = match workload.shared_with_related() {
            Some(shared) => *places
                .entry((workload.namespace.clone(), shared))
                .or_insert(joined.len()),
            None => joined.len(),
        };
        match joined.get_mut(place) {
            Some(first) => first.join(workload),
            None => joined.push(workload),
        }
    }
    for workload in joined
        .iter_mut()
        .filter(|workload| !workload.related.is_empty())
    {
        workload.status.history.sort_by_key(|record| record.ended);
    }
    joined
}

impl WorkloadRecords {
    /// Absent for one with limits of its own.
    fn shared_with_related(&self) -> Option<String> {
        let running = self.running.iter().map(|running| &running.record);
        let latest = self.status.history.iter().chain(running).next_back()?;
        let relation = latest.setup.relation.as_ref().filter(|_| !self.has_spec)?;
        Some(relation.shared.clone())
    }

    fn join(&mut self, other: Self) {
        self.related.push(other.name);
        self.running.extend(other.running);
        self.status.history.extend(other.status.history);
        self.status.total_runs += other.status.total_runs;
        self.status.dropped_until = self.status.dropped_until.max(other.status.dropped_until);
        self.status.framework = self.status.framework.or(other.status.framework);
    }

    fn follow(&mut self, namespace: &Namespace) {
        let label = namespace.labels().get(names::MODE_LABEL);
        let mode = label.and_then(|value| Mode::from_label(value));
        self.mode = Some(mode.unwrap_or(Mode::Off));
        let default = NamespaceDefaults::of(namespace).max_slowdown;
        self.limits.max_slowdown = self.limits.max_slowdown.or(default);
    }

    fn add_running(&mut self, mut running: RunningRun, hardware: &Hardware) {
        let history = || self.status.history.iter().rev();
        let record = &mut running.record;
        if history().any(|ended| ended.id == record.id) {
            return;
        }
        let on_its_device =
            history().find(|other| other.node == record.node && other.slice == record.slice);
        record.run.capacity = hardware
            .memory_of(record)
            .or(on_its_device.and_then(|other| other.run.capacity))
            .or(record.setup.device);
        record.run.peak = record.run.peak.min(record.run.capacity);
        // The agent saw into the process, where the pod shows only its spec.
        if let Some(steady) = history().find(|other| container_id(other) == record.id) {
            record.run.reserved = steady.run.reserved;
            record.run.probed = steady.run.probed;
        }
        if never_ends(record) {
            record.run.outcome = Outcome::Steady;
        }
        self.running.push(running);
    }

    /// What its need is taken from, oldest first. A server's peak so far counts, as it has no other.
    pub fn evidence(&self) -> Vec<Run> {
        let mut runs = self.status.runs();
        let running = self.running.iter().map(|running| &running.record.run);
        runs.extend(running.filter(|run| run.outcome.is_success()).cloned());
        runs
    }

    /// Oldest first, with the number of those that cannot be counted.
    pub fn runs<'a>(
        &'a self,
        hardware: &'a Hardware,
        period: Period,
    ) -> (Vec<CountedRun<'a>>, u64) {
        let running = self.running.iter();
        let running = running.map(|run| (&run.record, Some(run.started.min(period.now)), true));
        let ended = self.status.history.iter();
        let ended = ended.map(|record| (record, start_of(record), false));

        let mut later = HashSet::new();
        let (mut counted, mut uncounted) = (Vec::new(), 0);
        for (record, started, is_running) in ended.chain(running).rev() {
            // Each steady peak of a server is recorded, and then its end.
            let is_repeated = !later.insert(container_id(record)) && !record.id.is_empty();
            if is_repeated && record.run.outcome == Outcome::Steady {
                continue;
            }
            let end = record.ended.or(is_running.then_some(period.now));
            let seconds = match started.zip(end) {
                Some((start, end)) => match period.seconds_of(start, end) {
                    Some(seconds) => Some(seconds),
                    None => continue,
                },
                None if period.is_given() => {
                    uncounted += 1;
                    continue;
                }
                None => record.run.seconds,
            };
            match hardware.device_of(record) {
                Some(device) => counted.push(CountedRun {
                    record,
                    device,
                    seconds: seconds.filter(|_| is_running || record.run.seconds.is_some()),
                    started,
                    is_running,
                }),
                None => uncounted += 1,
            }
        }
        counted.reverse();
        (counted, uncounted)
    }
}

impl CountedRun<'_> {
    /// Summed over its devices.
    pub fn hours(&self) -> f64 {
        f64::from(self.seconds.unwrap_or(0)) * self.device.count as f64 / 3600.0
    }

    pub fn card_hours(&self) -> f64 {
        self.hours() * self.device.size.card_share
    }

    pub fn owner(&self) -> String {
        let pod = || format!("Pod/{}", self.record.pod);
        self.record.owner.clone().unwrap_or_else(pod)
    }
}

/// A server, a notebook or the like, which holds a smaller device for no longer.
pub fn never_ends(record: &RunRecord) -> bool {
    record.setup.is_server
        || matches!(
            record.sized_by(),
            SizedBy::MissingDeclaration | SizedBy::NamespaceDefault
        )
}

fn container_id(record: &RunRecord) -> &str {
    record.id.split('-').next().unwrap_or_default()
}

fn start_of(record: &RunRecord) -> Option<Timestamp> {
    let length = SignedDuration::from_secs(record.run.seconds.unwrap_or(0).into());
    record.ended?.checked_sub(length).ok()
}
