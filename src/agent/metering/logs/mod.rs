//! Looks in containers' logs on the node for a GPU's OOM. It keeps the fact and the size, never the text.

mod cri;
mod files;
mod reader;

use std::path::PathBuf;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};

use anyhow::Result;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use kube::ResourceExt;

use self::reader::LogReader;
use super::cgroup::{RunId, run_id};
use super::checkpoint::Checkpoint;
use crate::agent::threads::spawn_supervised;
use crate::cluster::supervisor::Supervisor;
use crate::cluster::watch::Trigger;
use crate::frameworks::Oom;

const READ_EVERY: Duration = Duration::from_secs(1);
/// However much is logged, reading it takes at most a quarter of a core.
const REST_PER_WORK: u32 = 3;

pub struct WantedLog {
    pub run: RunId,
    /// Within the kubelet's folder.
    pub path: PathBuf,
    pub has_ended: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct LogFinding {
    pub oom: Option<Oom>,
    /// No part of the log was missed.
    pub is_whole: bool,
    /// The run has ended, and no more will be read.
    pub is_final: bool,
}

/// Of the container's latest run, or of the one before.
pub fn log_path(pod: &Pod, status: &ContainerStatus, run: &str) -> PathBuf {
    let latest = status.container_id.as_deref().and_then(run_id);
    let is_earlier = latest.is_some_and(|latest| latest != run);
    let restarts = status
        .restart_count
        .saturating_sub(is_earlier.into())
        .max(0);
    let namespace = pod.namespace().unwrap_or_default();
    let (name, uid) = (pod.name_any(), pod.uid().unwrap_or_default());
    format!("{namespace}_{name}_{uid}/{}/{restarts}.log", status.name).into()
}

/// Starts the next pass early.
pub struct LogWaker(SyncSender<()>);

impl LogWaker {
    pub fn wake(&self) {
        // If the channel is full, a pass is due already.
        let _ = self.0.try_send(());
    }
}

/// On a thread of its own, so that a slow disk delays neither the samples nor the device plugin.
pub fn follow(
    supervisor: &mut Supervisor,
    folder: Option<PathBuf>,
    runs: Checkpoint,
    trigger: Trigger,
) -> Result<LogWaker> {
    let (sender, woken) = sync_channel(1);
    let waker = LogWaker(sender.clone());
    spawn_supervised(supervisor, "logs", move || {
        // With no sender left, the wait below would return at once.
        let _sender = sender;
        let mut reader = LogReader::new(folder);
        loop {
            let wanted = runs.wanted_logs();
            let started = Instant::now();
            let findings = reader.pass(&wanted, started);
            let worked = started.elapsed();
            if runs.note_logs(&findings) {
                trigger.notify();
            }
            std::thread::sleep((worked * REST_PER_WORK).min(READ_EVERY * 5));
            if !reader.is_behind() {
                let _ = woken.recv_timeout(READ_EVERY);
            }
        }
    })?;
    Ok(waker)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn each_restart_has_its_own_log() {
        let pod = json!({"metadata": {"namespace": "lab", "name": "p", "uid": "u"}});
        let id = format!("containerd://{}", "b".repeat(64));
        let status = json!({"name": "main", "containerID": id, "restartCount": 3});
        let (pod, status) = (from_value(pod).unwrap(), from_value(status).unwrap());
        for (run, expected) in [("b", "lab_p_u/main/3.log"), ("a", "lab_p_u/main/2.log")] {
            let path = log_path(&pod, &status, &run.repeat(16));
            assert_eq!(path, PathBuf::from(expected));
        }
    }
}
