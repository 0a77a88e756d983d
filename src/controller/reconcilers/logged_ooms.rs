//! Finds the servers that logged an OOM and stayed up. Their pods' statuses show nothing of it.

use std::sync::Arc;

use kube::ResourceExt;
use kube::runtime::reflector::ObjectRef;

use crate::api::admitted;
use crate::api::decision::SizedBy;
use crate::api::gpu_workload::{GpuWorkload, RunRecord};
use crate::cluster::failures::{Failure, Restart};
use crate::cluster::pod_summary::PodSummary;
use crate::controller::caches::Caches;

pub fn servers_with_ooms(caches: &Caches) -> Vec<(Arc<PodSummary>, Failure)> {
    let mut found = Vec::new();
    let has_one = |workload: &GpuWorkload| logged_ooms(workload).next().is_some();
    for workload in caches.workloads.state_filter(has_one) {
        let namespace = workload.namespace().unwrap_or_default();
        for record in logged_ooms(&workload) {
            let name = ObjectRef::new(&record.pod).within(&namespace);
            if let Some(pod) = caches.pods.get(&name)
                && still_runs_in(record, &pod)
            {
                let oom = Failure {
                    container: record.container.clone(),
                    workload: workload.name_any(),
                    run: record.run.clone(),
                    was_shrunk: true,
                    is_servers_first: false,
                    // It keeps its device, however long it runs.
                    restart: Restart::Pending,
                };
                found.push((pod, oom));
            }
        }
    }
    found
}

/// Only on a device that migfit chose from history. A declared size may be a notebook's, where an OOM
/// costs one cell and an eviction all of its state.
fn logged_ooms(workload: &GpuWorkload) -> impl Iterator<Item = &RunRecord> {
    let records = workload.status.iter().flat_map(|status| &status.history);
    records.filter(|record| {
        record.run.carried_on
            && record.setup.is_server
            && record.setup.is_shrunk
            && record.sized_by() == SizedBy::History
    })
}

/// A StatefulSet's next pod has the same name.
fn still_runs_in(record: &RunRecord, pod: &PodSummary) -> bool {
    let created = pod.creation_timestamp().map(|time| time.0);
    let admitted = admitted::with_gpus(pod).remove(&record.container);
    !pod.is_finished
        && pod.metadata.deletion_timestamp.is_none()
        && created <= record.ended
        && admitted.is_some_and(|admitted| admitted.setup.device == record.setup.device)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::api::names;

    fn record(changes: Value) -> Value {
        let mut record = json!({
            "container": "main", "outcome": "OutOfMemory", "carriedOn": true, "ended": "2030-01-01T01:00:00Z",
            "decision": "Chose a slice: 1 earlier run peaked at 6.0 GiB.",
            "setup": {"isServer": true, "isShrunk": true, "device": "9728Mi"},
        });
        json_patch::merge(&mut record, &changes);
        record
    }

    #[test]
    fn only_a_server_that_migfit_shrank_from_history_is_found() {
        let declared = "Chose a slice: it declares 8.0 GiB in migfit.io/memory.";
        for (changes, expected) in [
            (json!({}), 1),
            (json!({"carriedOn": false}), 0),
            (json!({"setup": {"isServer": false}}), 0),
            (json!({"setup": {"isShrunk": false}}), 0),
            (json!({"decision": declared}), 0),
        ] {
            let status = json!({"history": [record(changes.clone())]});
            let workload = from_value(json!({"metadata": {}, "spec": {}, "status": status}));
            assert_eq!(
                logged_ooms(&workload.unwrap()).count(),
                expected,
                "{changes}"
            );
        }
    }

    #[test]
    fn a_successor_of_the_same_name_is_left_alone() {
        for (created, device, expected) in [
            ("00:00", "9728Mi", true),
            ("01:01", "9728Mi", false),
            ("00:59", "19968Mi", false),
        ] {
            let admitted = json!({"main": {"workload": "w", "setup": {"device": device}}});
            let pod = json!({"metadata": {
                "creationTimestamp": format!("2030-01-01T{created}:00Z"),
                "annotations": {names::ADMITTED: admitted.to_string()},
            }});
            let record = from_value(record(json!({}))).unwrap();
            assert_eq!(still_runs_in(&record, &from_value(pod).unwrap()), expected);
        }
    }
}
