//! Runs that have not ended, from what migfit has written on their pods.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, Pod};
use kube::ResourceExt;
use kube::api::ObjectMeta;
use serde::Deserialize;

use crate::agent::metering::cgroup::run_id;
use crate::api::admitted::{self, AdmissionRecord};
use crate::api::device_label::DeviceLabels;
use crate::api::gpu_workload::RunRecord;
use crate::api::names;
use crate::cluster::owner_name::owner_name;
use crate::cluster::pods;
use crate::frameworks::{DetectedFramework, Env};
use crate::sizing::Run;

/// It is listed in place of a [`Pod`], of which a cluster may have too many to keep.
#[derive(Clone, Debug, Deserialize, kube::Resource)]
#[resource(inherit = Pod)]
#[serde(from = "Pod")]
pub struct RunningPod {
    /// With only the namespace.
    pub metadata: ObjectMeta,
    pub runs: Vec<RunningRun>,
}

#[derive(Clone, Debug)]
pub struct RunningRun {
    pub workload: String,
    pub started: Timestamp,
    /// A pod does not show its device's memory, so this has no capacity.
    pub record: RunRecord,
}

impl From<Pod> for RunningPod {
    fn from(pod: Pod) -> Self {
        let admitted = admitted::with_gpus(&pod);
        let runs = pods::containers(&pod).filter_map(|container| {
            let own = admitted.get(&container.name)?;
            running_run(&pod, container, own, admitted.len() > 1)
        });
        Self {
            runs: runs.collect(),
            metadata: ObjectMeta {
                namespace: pod.namespace(),
                ..ObjectMeta::default()
            },
        }
    }
}

/// Absent unless the container is running, and has been seen on a device.
fn running_run(
    pod: &Pod,
    container: &Container,
    admitted: &AdmissionRecord,
    is_one_of_several: bool,
) -> Option<RunningRun> {
    let status = pods::container_statuses(pod).find(|status| status.name == container.name)?;
    let running = status.state.as_ref()?.running.as_ref()?;
    let annotation = |key: &str| {
        let text = pod.annotations().get(key)?;
        if !is_one_of_several {
            return Some(text.as_str());
        }
        let mut pairs = text.split(", ").filter_map(|pair| pair.split_once('='));
        pairs.find_map(|(name, value)| (name == container.name).then_some(value))
    };
    let seen = DetectedFramework {
        framework: admitted.setup.framework,
        ..DetectedFramework::default()
    };
    let env = literal_env(container);
    // Only a container's first run has waited.
    let is_first = status.restart_count == 0;
    Some(RunningRun {
        workload: admitted.workload.clone(),
        started: running.started_at.as_ref()?.0,
        record: RunRecord {
            id: run_id(status.container_id.as_ref()?)?,
            pod: pod.name_any(),
            container: container.name.clone(),
            node: pods::node_name(pod)?.into(),
            owner: owner_name(pod),
            created: pods::waiting_since(pod).filter(|_| is_first),
            wait_seconds: pods::wait_seconds(pod).filter(|_| is_first),
            slice: Some(DeviceLabels::join([&annotation(names::SLICE)?.into()])),
            decision: admitted::decision(pod),
            setup: admitted.setup.clone(),
            seen,
            run: Run {
                peak: annotation(names::PEAK).and_then(|peak| peak.parse().ok()),
                size: admitted.size,
                reserved: seen.reserves(&env),
                unified: seen.spills(&env),
                ..Run::default()
            },
            ..RunRecord::default()
        },
    })
}

fn literal_env(container: &Container) -> Env {
    let variables = container.env.iter().flatten();
    variables
        .filter_map(|variable| Some((variable.name.clone(), variable.value.clone()?)))
        .collect()
}
