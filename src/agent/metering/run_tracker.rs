//! Follows each run from its start until the controller has recorded it.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::cgroup::{RunId, run_id};
use super::sampler::Observation;
use crate::api::admitted::{self, Admitted};
use crate::api::device_label::DeviceLabels;
use crate::api::gpu_node::FinishedRun;
use crate::api::gpu_workload::RunRecord;
use crate::cluster::{failures, pods};
use crate::frameworks::{Framework, hides_the_cause, says_no_gpu};
use crate::sizing::{Outcome, Probed, Run};
use crate::units::Mib;

/// A program that is stopped sooner may only have been loading its data.
const LONGEST_START_SECONDS: u32 = 600;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RunTracker {
    /// Each as it would be reported if its pod vanished now.
    open: BTreeMap<RunId, FinishedRun>,
    /// Oldest first.
    finished: Vec<FinishedRun>,
    /// With its pod's UID. A finished pod goes on showing its run, which must not be reported again.
    closed: BTreeMap<RunId, String>,
    /// Each server's peak, and since when it has stood. No time means that it has been reported.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    peaks: BTreeMap<RunId, (Mib, Option<Timestamp>)>,
}

pub trait Observer {
    fn observation(&self, run: &str) -> Option<Observation>;
    /// When sampling began.
    fn since(&self) -> Timestamp;
}

impl RunTracker {
    pub fn finished(&self) -> &[FinishedRun] {
        &self.finished
    }

    pub fn see(&mut self, pod: &Pod, observer: &impl Observer) {
        let record = admitted::with_gpus(pod);
        for status in pods::container_statuses(pod) {
            let Some(admitted) = record.get(&status.name) else {
                continue;
            };
            for (id, started, ended) in runs_of(status) {
                if self.closed.contains_key(&id) {
                    continue;
                }
                let run = self
                    .open
                    .entry(id.clone())
                    .or_insert_with(|| new_run(id.clone(), pod, &status.name, admitted));
                let measured = &mut run.record.run;
                measured.partly_watched |= started
                    .is_some_and(|started| started.as_second() < observer.since().as_second());
                if let Some(ended) = ended {
                    let at = ended.finished_at.as_ref().map(|time| time.0);
                    measured.outcome = outcome(pod, ended, at);
                    if let Some(failure) = failures::out_of_memory(ended, admitted) {
                        (measured.outcome, measured.failed_allocation) =
                            (failure.outcome, failure.failed_allocation);
                        measured.capacity = measured.capacity.or(failure.capacity);
                    }
                    measured.seconds = started.zip(at).and_then(|(started, at)| {
                        (at.as_second() - started.as_second()).try_into().ok()
                    });
                    run.record.ended = at;
                    absorb(&mut run.record, observer);
                    run.record.fell_back_to_cpu = fell_back(&run.record, ended);
                    run.record.cause_is_hidden = run.record.run.outcome == Outcome::Failed
                        && ended.reason.as_deref() != Some("OOMKilled")
                        && hides_the_cause(ended.message.as_deref().unwrap_or_default());
                    self.close(&id, observer);
                }
            }
        }
        if pods::is_finished(pod) {
            self.close_where(
                |run| Some(&run.pod_uid) == pod.metadata.uid.as_ref(),
                observer,
            );
        }
    }

    /// Runs of the other pods were cut short.
    pub fn keep_pods(&mut self, exists: impl Fn(&str) -> bool, observer: &impl Observer) {
        self.close_where(|run| !exists(&run.pod_uid), observer);
        self.closed.retain(|_, pod_uid| exists(pod_uid));
    }

    /// Takes in the peaks so far, so that they outlive the agent.
    pub fn absorb(&mut self, observer: &impl Observer) {
        self.open
            .values_mut()
            .for_each(|run| absorb(&mut run.record, observer));
    }

    /// A server never ends, so a peak that has stood for long is reported as a run of its own.
    pub fn note_steady_servers(&mut self, now: Timestamp, after: SignedDuration) {
        self.peaks.retain(|id, _| self.open.contains_key(id));
        for (id, run) in self
            .open
            .iter()
            .filter(|(_, run)| run.record.setup.is_server)
        {
            let Some(peak) = run
                .record
                .run
                .probed
                .map(Probed::demand)
                .or(run.record.run.peak)
            else {
                continue;
            };
            let (known, since) = self.peaks.entry(id.clone()).or_insert((peak, Some(now)));
            if peak > *known {
                (*known, *since) = (peak, Some(now));
            } else if since
                .take_if(|since| now.duration_since(*since) >= after)
                .is_some()
            {
                let mut steady = run.clone();
                (steady.record.id, steady.record.ended) = (format!("{id}-{}", peak.0), Some(now));
                // A pool keeps its size, so an old gap in the samples hides nothing.
                (steady.record.run.outcome, steady.record.run.partly_watched) =
                    (Outcome::Steady, false);
                self.finished.push(steady);
            }
        }
    }

    pub fn forget(&mut self, recorded: &[String]) {
        self.finished
            .retain(|run| !recorded.contains(&run.record.id));
    }

    /// For a ledger that an earlier agent left.
    pub fn mark_gap(&mut self) {
        self.open
            .values_mut()
            .for_each(|run| run.record.run.partly_watched = true);
        self.peaks.retain(|_, (_, since)| since.is_none());
    }

    fn close_where(&mut self, ended: impl Fn(&FinishedRun) -> bool, observer: &impl Observer) {
        let ids: Vec<_> = self
            .open
            .iter()
            .filter(|(_, run)| ended(run))
            .map(|(id, _)| id.clone())
            .collect();
        ids.iter().for_each(|id| self.close(id, observer));
    }

    fn close(&mut self, id: &str, observer: &impl Observer) {
        if let Some((id, mut run)) = self.open.remove_entry(id) {
            absorb(&mut run.record, observer);
            self.closed.insert(id, run.pod_uid.clone());
            self.finished.push(run);
        }
    }
}

/// The run before the last restart, and the current one: each with its start and its end.
fn runs_of(
    status: &ContainerStatus,
) -> impl Iterator<Item = (RunId, Option<Timestamp>, Option<&ContainerStateTerminated>)> {
    [&status.last_state, &status.state]
        .into_iter()
        .flatten()
        .filter_map(|state| {
            let (id, started) = match (&state.terminated, &state.running) {
                (Some(ended), _) => (&ended.container_id, &ended.started_at),
                (None, Some(running)) => (&status.container_id, &running.started_at),
                (None, None) => return None,
            };
            // A container that could not be started is dated 1970.
            let started = started
                .as_ref()
                .map(|time| time.0)
                .filter(|time| time.as_second() > 0);
            Some((run_id(id.as_ref()?)?, started, state.terminated.as_ref()))
        })
}

fn new_run(id: RunId, pod: &Pod, container: &str, admitted: &Admitted) -> FinishedRun {
    FinishedRun {
        namespace: pod.namespace().unwrap_or_default(),
        workload: admitted.workload.clone(),
        pod_uid: pod.uid().unwrap_or_default(),
        record: RunRecord {
            id,
            pod: pod.name_any(),
            container: container.to_owned(),
            node: pods::node_name(pod).unwrap_or_default().to_owned(),
            decision: admitted::decision(pod),
            setup: admitted.setup.clone(),
            run: Run {
                size: admitted.size,
                ..Run::default()
            },
            ..RunRecord::default()
        },
    }
}

fn absorb(record: &mut RunRecord, observer: &impl Observer) {
    let Some(observation) = observer.observation(&record.id) else {
        return;
    };
    let Some(largest) = observation
        .devices
        .values()
        .max_by_key(|reading| reading.peak)
    else {
        return;
    };
    record.slice = Some(DeviceLabels::join(observation.devices.keys()));
    let allocator_stats = observation.allocator_stats(record.run.outcome == Outcome::Succeeded);
    record.seen = record.seen.and(observation.seen).and(
        allocator_stats
            .map(|allocator_stats| allocator_stats.seen)
            .unwrap_or_default(),
    );
    record.python_path = observation
        .python_path
        .clone()
        .filter(|_| !record.setup.hides_python_path);
    let run = &mut record.run;
    run.probed = allocator_stats.map(|allocator_stats| allocator_stats.probed);
    run.unified |= observation.unified;
    run.peak = run.peak.max(Some(largest.peak));
    (run.capacity, run.sm_count) = (Some(largest.capacity), largest.sm_count);
    run.reserved |= observation.reserved;
    run.partly_watched |= observation.partly_watched;
}

/// JAX says so only in its log, which shows only after a failure. But it takes the GPU at its first array.
fn fell_back(record: &RunRecord, ended: &ContainerStateTerminated) -> bool {
    let run = &record.run;
    let did_work = run.outcome == Outcome::Succeeded || run.seconds > Some(LONGEST_START_SECONDS);
    let is_unseen =
        record.setup.framework.is_some_and(Framework::is_jax) && did_work && !run.partly_watched;
    run.peak.is_none() && (is_unseen || says_no_gpu(ended.message.as_deref().unwrap_or_default()))
}

fn outcome(pod: &Pod, ended: &ContainerStateTerminated, at: Option<Timestamp>) -> Outcome {
    match ended.exit_code {
        // A program that is told to stop may well exit with 0, before it has reached its peak.
        _ if was_stopped(pod, at) => Outcome::CutShort,
        0 => Outcome::Succeeded,
        _ => Outcome::Failed,
    }
}

fn was_stopped(pod: &Pod, ended: Option<Timestamp>) -> bool {
    let grace = SignedDuration::from_secs(pod.metadata.deletion_grace_period_seconds.unwrap_or(0));
    let deleted = pod
        .metadata
        .deletion_timestamp
        .as_ref()
        .and_then(|time| time.0.checked_sub(grace).ok());
    let by_the_kubelet = pod.status.as_ref().is_some_and(|status| {
        let mut conditions = status.conditions.iter().flatten();
        status.reason.is_some()
            || conditions.any(|condition| {
                condition.type_ == "DisruptionTarget" && condition.status == "True"
            })
    });
    by_the_kubelet || deleted.is_some_and(|deleted| ended.is_none_or(|ended| deleted <= ended))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::agent::metering::sampler::Reading;
    use crate::api::admitted::Setup;

    struct Saw(u64);

    impl Observer for Saw {
        fn observation(&self, _: &str) -> Option<Observation> {
            let reading = Reading {
                peak: Mib(self.0),
                capacity: Mib(9728),
                sm_count: Some(14),
            };
            Some(Observation {
                devices: [("gpu0/1g.10gb@6".into(), reading)].into(),
                ..Observation::default()
            })
        }

        fn since(&self) -> Timestamp {
            "2030-01-01T00:00:00Z".parse().unwrap()
        }
    }

    fn id(digit: &str) -> String {
        format!("containerd://{}", digit.repeat(64))
    }

    fn running() -> Value {
        json!({"running": {"startedAt": "2030-01-01T00:01:00Z"}})
    }

    fn ended(code: i32, reason: &str, message: &str) -> Value {
        json!({"terminated": {"containerID": id("a"), "exitCode": code, "reason": reason, "message": message,
            "startedAt": "2030-01-01T00:01:00Z", "finishedAt": "2030-01-01T00:01:30Z"}})
    }

    fn pod(state: Value, extra: Value) -> Pod {
        let mut pod = json!({
            "metadata": {"name": "p", "uid": "u", "annotations": {"migfit.io/admitted": r#"{"main": {"workload": "w"}}"#}},
            "status": {"containerStatuses": [{"name": "main", "containerID": id("a"), "state": state}]},
        });
        json_patch::merge(&mut pod, &extra);
        serde_json::from_value(pod).unwrap()
    }

    #[test]
    fn a_run_is_reported_once_however_often_its_pod_is_seen() {
        let mut ledger = RunTracker::default();
        let done = pod(ended(0, "Completed", ""), json!({}));
        ledger.see(&pod(running(), json!({})), &Saw(100));
        assert!(ledger.finished().is_empty());
        ledger.see(&done, &Saw(6000));
        ledger.see(&done, &Saw(6000));
        let [run] = ledger.finished() else {
            panic!("{ledger:?}")
        };
        let expected = Run {
            outcome: Outcome::Succeeded,
            peak: Some(Mib(6000)),
            capacity: Some(Mib(9728)),
            seconds: Some(30),
            sm_count: Some(14),
            ..Run::default()
        };
        assert_eq!(run.record.run, expected);
        ledger.forget(&["a".repeat(16)]);
        ledger.see(&done, &Saw(6000));
        assert!(ledger.finished().is_empty());
        ledger.keep_pods(|_| false, &Saw(0));
        assert_eq!(ledger, RunTracker::default());
    }

    #[test]
    fn a_restart_in_place_is_another_run() {
        let mut ledger = RunTracker::default();
        let status = json!({"name": "main", "containerID": id("b"), "state": running(), "lastState": ended(1, "Error", "")});
        ledger.see(
            &pod(
                running(),
                json!({"status": {"containerStatuses": [status]}}),
            ),
            &Saw(1),
        );
        ledger.keep_pods(|_| false, &Saw(1));
        let outcomes: Vec<_> = ledger
            .finished()
            .iter()
            .map(|run| run.record.run.outcome)
            .collect();
        assert_eq!(outcomes, [Outcome::Failed, Outcome::CutShort]);
    }

    #[test]
    fn an_exit_code_of_zero_is_a_success_only_if_nothing_stopped_the_pod() {
        let deleted = |at: &str| json!({"metadata": {"deletionTimestamp": at, "deletionGracePeriodSeconds": 30}});
        let oom = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes.";
        for (state, extra, expected) in [
            (
                ended(0, "Completed", ""),
                deleted("2030-01-01T00:02:01Z"),
                Outcome::Succeeded,
            ),
            (
                ended(0, "Completed", ""),
                deleted("2030-01-01T00:01:59Z"),
                Outcome::CutShort,
            ),
            (
                ended(0, "Completed", ""),
                json!({"status": {"reason": "DeadlineExceeded"}}),
                Outcome::CutShort,
            ),
            (ended(0, "Completed", oom), json!({}), Outcome::Succeeded),
            (ended(1, "Error", oom), json!({}), Outcome::OutOfMemory),
            (ended(137, "OOMKilled", oom), json!({}), Outcome::Failed),
        ] {
            let mut ledger = RunTracker::default();
            ledger.see(&pod(state.clone(), extra), &Saw(1));
            assert_eq!(ledger.finished()[0].record.run.outcome, expected, "{state}");
        }
    }

    #[test]
    fn jax_that_worked_without_the_gpu_fell_back_and_one_that_crashed_at_once_did_not() {
        let jax = Setup {
            framework: Some(Framework::Jax),
            ..Setup::default()
        };
        let conflict = "ValueError: XLA_CLIENT_MEM_FRACTION is specified together with";
        for (setup, outcome, peak, message, expected) in [
            (&jax, Outcome::Succeeded, None, "", true),
            (&jax, Outcome::Succeeded, Some(Mib(1)), "", false),
            (&jax, Outcome::Failed, None, "No such file", false),
            (&Setup::default(), Outcome::Succeeded, None, "", false),
            (&Setup::default(), Outcome::Failed, None, conflict, true),
        ] {
            let record = RunRecord {
                setup: setup.clone(),
                run: Run {
                    outcome,
                    peak,
                    ..Run::default()
                },
                ..RunRecord::default()
            };
            let ended = ContainerStateTerminated {
                message: Some(message.into()),
                ..Default::default()
            };
            assert_eq!(fell_back(&record, &ended), expected, "{record:?}");
        }
    }

    #[test]
    fn a_servers_peak_is_reported_once_it_has_stood_for_a_day_and_a_jobs_never() {
        for (is_server, expected) in [(true, &[(54, 200), (100, 300)][..]), (false, &[])] {
            let record =
                json!({"main": {"workload": "w", "setup": {"isServer": is_server}}}).to_string();
            let mut ledger = RunTracker::default();
            ledger.see(
                &pod(
                    running(),
                    json!({"metadata": {"annotations": {"migfit.io/admitted": record}}}),
                ),
                &Saw(0),
            );
            for (hour, peak) in [
                (0, 100),
                (23, 100),
                (30, 200),
                (53, 200),
                (54, 200),
                (70, 200),
                (71, 300),
                (100, 300),
            ] {
                ledger.absorb(&Saw(peak));
                ledger.note_steady_servers(
                    Timestamp::UNIX_EPOCH + SignedDuration::from_hours(hour),
                    SignedDuration::from_hours(24),
                );
            }
            let of = |run: &FinishedRun| {
                (
                    run.record.ended.unwrap().as_second() / 3600,
                    run.record.run.peak.unwrap().0,
                )
            };
            assert_eq!(
                ledger.finished().iter().map(of).collect::<Vec<_>>(),
                expected
            );
        }
    }

    #[test]
    fn a_run_that_spans_a_restart_of_the_agent_keeps_its_peak_and_is_marked() {
        let mut ledger = RunTracker::default();
        ledger.see(&pod(running(), json!({})), &Saw(0));
        ledger.absorb(&Saw(7000));
        ledger.mark_gap();
        ledger.see(&pod(ended(0, "Completed", ""), json!({})), &Saw(10));
        let run = &ledger.finished()[0].record.run;
        assert_eq!((run.peak, run.partly_watched), (Some(Mib(7000)), true));
    }
}
