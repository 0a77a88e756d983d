use serde_json::{Value, json};

use super::*;
use crate::agent::metering::observation::DeviceReading;
use crate::api::admitted::Setup;

struct Saw(u64);

impl RunObserver for Saw {
    fn observation(&self, _: &str) -> Option<Observation> {
        let reading = DeviceReading {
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
    let mut tracker = RunTracker::default();
    let done = pod(ended(0, "Completed", ""), json!({}));
    tracker.see(&pod(running(), json!({})), &Saw(100));
    assert!(tracker.finished().is_empty());
    tracker.see(&done, &Saw(6000));
    tracker.see(&done, &Saw(6000));
    let [run] = tracker.finished() else {
        panic!("{tracker:?}")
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
    tracker.forget(&["a".repeat(16)]);
    tracker.see(&done, &Saw(6000));
    assert!(tracker.finished().is_empty());
    tracker.keep_pods(|_| false, &Saw(0));
    assert_eq!(tracker, RunTracker::default());
}

#[test]
fn a_restart_in_place_is_another_run() {
    let mut tracker = RunTracker::default();
    let status = json!({"name": "main", "containerID": id("b"), "state": running(), "lastState": ended(1, "Error", "")});
    tracker.see(
        &pod(
            running(),
            json!({"status": {"containerStatuses": [status]}}),
        ),
        &Saw(1),
    );
    tracker.keep_pods(|_| false, &Saw(1));
    let outcomes: Vec<_> = tracker
        .finished()
        .iter()
        .map(|run| run.record.run.outcome)
        .collect();
    assert_eq!(outcomes, [Outcome::Failed, Outcome::CutShort]);
}

#[test]
fn an_exit_code_of_zero_is_a_success_only_if_nothing_stopped_the_pod() {
    let deleted =
        |at: &str| json!({"metadata": {"deletionTimestamp": at, "deletionGracePeriodSeconds": 30}});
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
        let mut tracker = RunTracker::default();
        tracker.see(&pod(state.clone(), extra), &Saw(1));
        assert_eq!(
            tracker.finished()[0].record.run.outcome,
            expected,
            "{state}"
        );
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
        let mut tracker = RunTracker::default();
        tracker.see(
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
            tracker.absorb(&Saw(peak));
            tracker.note_steady_servers(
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
            tracker.finished().iter().map(of).collect::<Vec<_>>(),
            expected
        );
    }
}

#[test]
fn a_run_that_spans_a_restart_of_the_agent_keeps_its_peak_and_is_marked() {
    let mut tracker = RunTracker::default();
    tracker.see(&pod(running(), json!({})), &Saw(0));
    tracker.absorb(&Saw(7000));
    tracker.mark_gap();
    tracker.see(&pod(ended(0, "Completed", ""), json!({})), &Saw(10));
    let run = &tracker.finished()[0].record.run;
    assert_eq!((run.peak, run.partly_watched), (Some(Mib(7000)), true));
}

#[test]
fn a_run_names_its_owner_and_only_the_first_of_a_container_has_waited() {
    let runs_after = |restarts: i32| {
        let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "serve-5d8f", "uid": "o", "controller": true});
        let status = json!({"name": "main", "containerID": id("b"), "restartCount": restarts, "state": running(), "lastState": ended(1, "Error", "")});
        let mut pod = pod(
            running(),
            json!({
                "metadata": {"creationTimestamp": "2030-01-01T00:00:10Z", "ownerReferences": [owner], "labels": {"pod-template-hash": "5d8f"}},
                "status": {"startTime": "2030-01-01T00:00:55Z", "containerStatuses": [status]},
            }),
        );
        crate::cluster::trim::pod(&mut pod);
        let mut tracker = RunTracker::default();
        tracker.see(&pod, &Saw(1));
        tracker.keep_pods(|_| false, &Saw(1));
        let records = tracker.finished().iter().map(|run| &run.record);
        let facts =
            records.map(|record| json!([record.owner, record.created, record.wait_seconds]));
        facts.collect::<Vec<_>>()
    };
    let first = json!(["Deployment/serve", "2030-01-01T00:00:10Z", 45]);
    let restart = json!(["Deployment/serve", null, null]);
    assert_eq!(runs_after(1), [first, restart.clone()]);
    assert_eq!(runs_after(2), [restart.clone(), restart]);
}
