//! Keeps the tracked runs on the node's disk, so that a restart neither loses a run nor reports one twice.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::runtime::reflector::Store;
use kube::runtime::watcher::Event;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use super::cgroup::RunId;
use super::logs::{LogFinding, WantedLog};
use super::observation::Observation;
use super::run_tracker::{RunObserver, RunTracker};
use super::sampler::Sampler;
use crate::agent::files;
use crate::api::gpu_node::FinishedRun;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct CheckpointFile<T> {
    format: u32,
    #[serde(rename = "ledger")]
    tracker: T,
}

#[derive(Clone)]
pub struct Checkpoint {
    path: PathBuf,
    sampler: Sampler,
    since: Timestamp,
    state: Arc<Mutex<CheckpointState>>,
}

struct CheckpointState {
    tracker: RunTracker,
    /// What the file holds.
    saved: RunTracker,
}

impl RunObserver for Checkpoint {
    fn observation(&self, run: &str) -> Option<Observation> {
        self.sampler.observation(run)
    }

    fn since(&self) -> Timestamp {
        self.since
    }
}

impl Checkpoint {
    pub fn open(folder: &Path, sampler: Sampler) -> Result<Self> {
        fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
        let path = folder.join("runs.json");
        let saved = match fs::read(&path) {
            Ok(bytes) => parse(&bytes).unwrap_or_else(|error| set_aside(&path, &error)),
            Err(error) if error.kind() == ErrorKind::NotFound => RunTracker::default(),
            Err(error) => {
                return Err(error).with_context(|| format!("cannot read {}", path.display()));
            }
        };
        let mut tracker = saved.clone();
        tracker.mark_gap();
        tracker.drop_long_texts();
        Ok(Self {
            path,
            sampler,
            since: Timestamp::now(),
            state: Arc::new(Mutex::new(CheckpointState { tracker, saved })),
        })
    }

    /// A pod that is deleted as it ends shows its outcome in one event only, so each event is read.
    pub fn on_pod_event(&self, event: &Event<Pod>, pods: &Store<Pod>) {
        let has_uid = |pod: &Pod, uid: &str| pod.uid().as_deref() == Some(uid);
        match event {
            Event::Apply(pod) | Event::InitApply(pod) => self.see(pod),
            Event::Delete(pod) => {
                self.see(pod);
                self.keep_pods(|uid| !has_uid(pod, uid));
            }
            Event::InitDone => self.keep_pods(|uid| pods.find(|pod| has_uid(pod, uid)).is_some()),
            Event::Init => {}
        }
    }

    fn see(&self, pod: &Pod) {
        self.change(|tracker| tracker.see(pod, self));
    }

    fn keep_pods(&self, exists: impl Fn(&str) -> bool) {
        self.change(|tracker| tracker.keep_pods(exists, self));
    }

    pub fn save_peaks(&self) {
        self.change(|tracker| tracker.absorb(self));
    }

    pub fn note_steady_servers(&self, after: SignedDuration) {
        self.change(|tracker| tracker.note_steady_servers(Timestamp::now(), after));
    }

    pub fn wanted_logs(&self) -> Vec<WantedLog> {
        self.state.lock().tracker.wanted_logs()
    }

    /// Returns whether there are more runs to report.
    pub fn note_logs(&self, findings: &[(RunId, LogFinding)]) -> bool {
        self.change(|tracker| {
            let before = tracker.reportable().count();
            for (id, finding) in findings {
                tracker.note_log(id, *finding, Timestamp::now(), self);
            }
            tracker.reportable().count() > before
        })
    }

    /// The runs to report, once the recorded ones are forgotten.
    pub fn unrecorded(&self, recorded: &[String]) -> Vec<FinishedRun> {
        self.change(|tracker| {
            tracker.forget(recorded);
            tracker.to_report()
        })
    }

    /// The disk, or another caller that waits for it, must hold up no thread that answers the kubelet.
    fn change<T>(&self, change: impl FnOnce(&mut RunTracker) -> T) -> T {
        block_in_place(|| self.change_and_save(change))
    }

    /// A full disk must not stop the agent: the next change tries again.
    fn change_and_save<T>(&self, change: impl FnOnce(&mut RunTracker) -> T) -> T {
        let CheckpointState { tracker, saved } = &mut *self.state.lock();
        let result = change(tracker);
        tracker.drop_surplus();
        if tracker != saved {
            match save(&self.path, tracker) {
                Ok(()) => saved.clone_from(tracker),
                Err(error) => {
                    tracing::warn!(%error, path = %self.path.display(), "cannot save the runs")
                }
            }
        }
        result
    }
}

fn parse(bytes: &[u8]) -> Result<RunTracker> {
    let stored: CheckpointFile<serde_json::Value> = serde_json::from_slice(bytes)?;
    if stored.format != FORMAT {
        bail!(
            "its format is {}, and this release reads {FORMAT}",
            stored.format
        );
    }
    Ok(serde_json::from_value(stored.tracker)?)
}

fn set_aside(path: &Path, error: &anyhow::Error) -> RunTracker {
    let aside = path.with_extension(format!("unreadable-{}.json", Timestamp::now().as_second()));
    // On a read-only disk it stays where it is.
    let kept_as = fs::rename(path, &aside).map_or(path, |()| &aside);
    tracing::error!(%error, kept_as = %kept_as.display(), "cannot read the saved runs; starting without them");
    RunTracker::default()
}

fn save(path: &Path, tracker: &RunTracker) -> std::io::Result<()> {
    let file = CheckpointFile {
        format: FORMAT,
        tracker,
    };
    files::replace(path, &serde_json::to_vec(&file)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::Mib;

    fn open_with(contents: &str) -> (tempfile::TempDir, Checkpoint) {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("runs.json"), contents).unwrap();
        let runs = Checkpoint::open(folder.path(), Sampler::default()).unwrap();
        (folder, runs)
    }

    #[test]
    fn format_1_opens_whole_and_changes_are_saved() {
        let stored = include_str!("../../../tests/stored/runs-format-1.json");
        let tracker = parse(stored.as_bytes()).unwrap();
        let written = serde_json::to_value(CheckpointFile {
            format: FORMAT,
            tracker,
        })
        .unwrap();
        assert_eq!(
            written,
            serde_json::from_str::<serde_json::Value>(stored).unwrap()
        );

        let (folder, runs) = open_with(stored);
        runs.keep_pods(|_| false);
        let recorded = runs.unrecorded(&[])[0].record.id.clone();
        runs.unrecorded(&[recorded]);
        let left = Checkpoint::open(folder.path(), Sampler::default())
            .unwrap()
            .unrecorded(&[]);
        let left: Vec<_> = left
            .iter()
            .map(|run| (run.record.run.peak, run.record.run.partly_watched))
            .collect();
        assert_eq!(left, [(Some(Mib(6340)), true)]);
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn a_disk_that_hangs_holds_up_no_other_task() {
        let (folder, runs) = open_with(include_str!("../../../tests/stored/runs-format-1.json"));
        // Opening it waits for a reader.
        let pipe = folder.path().join("runs.json.new");
        rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RWXU).unwrap();
        let (sender, progress) = std::sync::mpsc::channel();
        let saving = sender.clone();
        tokio::spawn(async move {
            saving.send(()).unwrap();
            runs.keep_pods(|_| false)
        });
        progress.recv().unwrap();
        tokio::spawn(async move { sender.send(()) });
        let other_task = progress.recv_timeout(std::time::Duration::from_secs(20));
        fs::read(pipe).unwrap();
        assert_eq!(other_task, Ok(()));
    }

    #[test]
    fn a_file_that_cannot_be_read_is_kept() {
        for contents in ["{\"format\": 1, \"led", r#"{"format": 2, "ledger": {}}"#] {
            let (folder, runs) = open_with(contents);
            assert!(runs.unrecorded(&[]).is_empty());
            let kept = fs::read_dir(folder.path())
                .unwrap()
                .next()
                .unwrap()
                .unwrap()
                .path();
            assert!(kept.to_string_lossy().contains("unreadable"));
            assert_eq!(fs::read_to_string(kept).unwrap(), contents);
        }
    }
}
