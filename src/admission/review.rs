//! One admission: the pod as it came, the pod as it should be, and what its creator is told.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::annotations::BadInput;
use super::decide::{Decision, decide};
use super::patch;
use super::snapshot::ClusterSnapshot;
use crate::api::admitted::{self, AdmissionRecord};
use crate::cluster::pods;
use crate::device::Resource;
use crate::text::one_line;
use crate::units::parse_quantity;

/// The library's own message would quote the value, which may be a secret.
pub fn read_object<'a, T: Deserialize<'a>>(json: impl Deserializer<'a>) -> Result<T> {
    let path = |error: serde_path_to_error::Error<_>| one_line(&error.path().to_string(), 120);
    serde_path_to_error::deserialize(json)
        .map_err(|error| anyhow::anyhow!("{} has the wrong type", path(error)))
}

/// The pod, and a warning for any fields in it that this release does not know.
pub fn read_pod(json: &Value) -> Result<(Pod, Option<String>)> {
    let mut unknown = Vec::new();
    let mut note = |path: serde_ignored::Path| unknown.push(path.to_string().replace(".?", ""));
    let pod = read_object(serde_ignored::Deserializer::new(json, &mut note));
    let warning = (!unknown.is_empty()).then(|| {
        format!(
            "unknown fields were left as they are: {}",
            one_line(&unknown.join(", "), 160)
        )
    });
    let pod = pod.context("cannot read the pod")?;
    check_counts(&pod)?;
    Ok((pod, warning))
}

/// A count that cannot be read would otherwise pass for no request at all.
fn check_counts(pod: &Pod) -> Result<()> {
    for container in pods::containers(pod) {
        let lists = container
            .resources
            .iter()
            .flat_map(|resources| [&resources.limits, &resources.requests]);
        for (name, count) in lists
            .flatten()
            .flatten()
            .filter(|(name, _)| Resource::parse(name).is_some())
        {
            let is_whole = parse_quantity(&count.0).is_some_and(|count| count.fract() == 0.0);
            ensure!(
                is_whole,
                "container {:?} asks for {:?} of {name:?}, which is no whole number",
                container.name,
                count.0
            );
        }
    }
    Ok(())
}

/// Whether it asks for a GPU, or is a copy of a pod whose request was dropped.
pub fn concerns_gpus(pod: &Pod) -> bool {
    !pods::pod_gpus(pod).is_empty()
        || admitted::records(pod)
            .values()
            .any(AdmissionRecord::dropped_request)
}

/// The pod as it should be, and the decision behind that.
pub fn admit(
    json: &Value,
    pod: &Pod,
    cluster: &ClusterSnapshot,
) -> Result<(Value, Decision), BadInput> {
    let decision = decide(pod, cluster)?;
    let mut changed = json.clone();
    patch::apply(&mut changed, &decision);
    Ok((changed, decision))
}
