//! What a run's log changes in its record.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{RunObserver, RunTracker, absorb};
use crate::agent::metering::logs::{LogFinding, WantedLog};
use crate::api::gpu_node::FinishedRun;
use crate::api::gpu_workload::RunRecord;
use crate::frameworks::Oom;
use crate::sizing::Outcome;

/// A log that is still being read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct TrackedLog {
    pub path: PathBuf,
    pub oom: Option<Oom>,
    /// The OOM has a record of its own, since the container went on running.
    pub is_reported: bool,
    pub is_whole: bool,
}

impl RunTracker {
    pub fn wanted_logs(&self) -> Vec<WantedLog> {
        let wanted = self.logs.iter().map(|(id, log)| WantedLog {
            run: id.clone(),
            path: log.path.clone(),
            has_ended: !self.open.contains_key(id),
        });
        wanted.collect()
    }

    /// The finished runs whose logs have been read, oldest first.
    pub fn reportable(&self) -> impl Iterator<Item = &FinishedRun> {
        let finished = self.finished().iter();
        finished.filter(|run| !self.logs.contains_key(&run.record.id))
    }

    pub fn note_log(
        &mut self,
        id: &str,
        finding: LogFinding,
        now: Timestamp,
        observer: &impl RunObserver,
    ) {
        let Some(log) = self.logs.get_mut(id) else {
            return;
        };
        log.oom = log.oom.max(finding.oom);
        log.is_whole = finding.is_whole;
        if let Some(run) = self.open.get(id) {
            // A server may never end, and until then it keeps its device.
            if let Some(oom) = log.oom
                && run.record.setup.is_server
                && !log.is_reported
            {
                log.is_reported = true;
                let mut run = run.clone();
                absorb(&mut run.record, observer);
                mark_as_oom(&mut run.record, oom);
                run.record.id = format!("{id}-oom");
                run.record.ended = Some(now);
                // Its end will tell of its wait.
                run.record.wait_seconds = None;
                self.finished.push(run);
            }
        } else if finding.is_final {
            if let Some(run) = self.finished.iter_mut().find(|run| run.record.id == id) {
                amend(&mut run.record, log);
            }
            self.logs.remove(id);
        }
    }
}

impl TrackedLog {
    /// Where an OOM could have gone unseen, a success proves nothing.
    pub fn may_hide_oom(&self, record: &RunRecord) -> bool {
        record.setup.swallows_oom && !self.is_whole
    }
}

fn amend(record: &mut RunRecord, log: &TrackedLog) {
    match log.oom {
        None => record.run.partly_watched |= log.may_hide_oom(record),
        // It is not counted twice.
        Some(_) if log.is_reported => {
            if record.run.outcome == Outcome::Succeeded {
                record.run.outcome = Outcome::CutShort;
            }
        }
        Some(oom) => mark_as_oom(record, oom),
    }
}

fn mark_as_oom(record: &mut RunRecord, oom: Oom) {
    let run = &mut record.run;
    run.carried_on = matches!(run.outcome, Outcome::Succeeded | Outcome::CutShort);
    run.outcome = Outcome::OutOfMemory;
    run.failed_allocation = run.failed_allocation.max(oom.failed_allocation);
    run.capacity = run.capacity.or(record.setup.device);
    record.cause_is_hidden = false;
    record.fell_back_to_cpu = false;
}
