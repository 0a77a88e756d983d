//! Pods that are meant for another GPU plugin, such as HAMi, under NVIDIA's resource name.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::api::names::PREFIX;
use crate::cluster::pods;
use crate::device::Resource;
use crate::units::parse_quantity;

/// Parts of their resources' names, as in `nvidia.com/gpumem` or `volcano.sh/vgpu-memory`.
const RESOURCES: [&str; 3] = ["gpu", "vcuda", "nvidia.com/priority"];
const ANNOTATIONS: [&str; 5] = [
    "nvidia.com/use-gputype",
    "nvidia.com/nouse-gputype",
    "nvidia.com/use-gpuuuid",
    "nvidia.com/nouse-gpuuuid",
    "nvidia.com/vgpu-mode",
];
const SCHEDULERS: [&str; 1] = ["hami-scheduler"];

/// One container's request ties the whole pod to that plugin's nodes.
pub fn is_for_another_plugin(pod: &Pod) -> bool {
    let resources = pods::containers(pod).flat_map(|container| &container.resources);
    let mut requests = resources
        .flat_map(|resources| [&resources.limits, &resources.requests])
        .flatten()
        .flatten();
    let is_theirs = |name: &str| {
        let (_, short_name) = name.split_once('/').unwrap_or_default();
        let has = |part: &&str| short_name.contains(part) || name == *part;
        Resource::parse(name).is_none() && !name.starts_with(PREFIX) && RESOURCES.iter().any(has)
    };
    let scheduler = pod
        .spec
        .as_ref()
        .and_then(|spec| spec.scheduler_name.as_deref());
    requests.any(|(name, amount)| is_theirs(name) && parse_quantity(&amount.0) != Some(0.0))
        || ANNOTATIONS
            .iter()
            .any(|key| pod.annotations().contains_key(*key))
        || scheduler.is_some_and(|name| SCHEDULERS.contains(&name))
}
