//! What pods ask for and nodes offer.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, ContainerStatus, Node, Pod};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::names::{self, Resource};
use crate::layout::{Demand, Room};
use crate::units::{Mib, parse_quantity};

pub type Counts = BTreeMap<Resource, u32>;
type Amounts = BTreeMap<String, f64>;

/// More devices of one kind than any node has, so that an absurd request costs nothing to plan.
const MOST_DEVICES: u32 = 1024;

/// Init containers first, then the others.
pub fn containers(pod: &Pod) -> impl Iterator<Item = &Container> {
    pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten().chain(&spec.containers))
}

pub fn containers_mut(pod: &mut Pod) -> impl Iterator<Item = &mut Container> {
    pod.spec.iter_mut().flat_map(|spec| spec.init_containers.iter_mut().flatten().chain(&mut spec.containers))
}

pub fn gpu_containers(pod: &Pod) -> impl Iterator<Item = &Container> {
    containers(pod).filter(|container| !container_gpus(container).is_empty())
}

pub fn container_statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    let lists =
        pod.status.iter().flat_map(|status| [&status.init_container_statuses, &status.container_statuses]);
    lists.flatten().flatten()
}

pub fn node_name(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref().filter(|name| !name.is_empty())
}

pub fn is_finished(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    matches!(phase, Some("Succeeded" | "Failed"))
}

/// For the scheduler to find it GPUs.
pub fn is_waiting(pod: &Pod) -> bool {
    let gated = pod.spec.iter().any(|spec| spec.scheduling_gates.iter().flatten().next().is_some());
    node_name(pod).is_none()
        && !is_finished(pod)
        && pod.metadata.deletion_timestamp.is_none()
        && !gated
        && !pod_gpus(pod).is_empty()
}

fn amounts<'a>(quantities: impl IntoIterator<Item = (&'a String, &'a Quantity)>) -> Amounts {
    let parsed =
        quantities.into_iter().map(|(name, quantity)| Some((name.clone(), parse_quantity(&quantity.0)?)));
    parsed.flatten().collect()
}

/// A limit stands for a request that is left out.
fn requests(container: &Container) -> Amounts {
    let lists = container.resources.iter().flat_map(|resources| [&resources.limits, &resources.requests]);
    amounts(lists.flatten().flatten())
}

/// As the scheduler counts: sidecars add up with the containers, and other init containers take turns.
fn pod_requests(pod: &Pod) -> Amounts {
    let Some(spec) = &pod.spec else { return Amounts::new() };
    let combine = |into: &mut Amounts, from: Amounts, how: fn(f64, f64) -> f64| {
        for (name, amount) in from {
            let total = into.entry(name).or_default();
            *total = how(*total, amount);
        }
    };
    let add = |a, b| a + b;
    let (mut running, mut most_during_init) = (Amounts::new(), Amounts::new());
    for container in spec.init_containers.iter().flatten() {
        let mut now = running.clone();
        combine(&mut now, requests(container), add);
        if container.restart_policy.as_deref() == Some("Always") {
            running = now.clone();
        }
        combine(&mut most_during_init, now, f64::max);
    }
    for container in &spec.containers {
        combine(&mut running, requests(container), add);
    }
    combine(&mut running, most_during_init, f64::max);
    combine(&mut running, amounts(spec.overhead.iter().flatten()), add);
    running
}

fn gpus(amounts: &Amounts) -> Counts {
    let counts = amounts
        .iter()
        .filter_map(|(name, count)| Some((Resource::parse(name)?, (*count as u32).min(MOST_DEVICES))));
    counts.filter(|(_, count)| *count > 0).collect()
}

fn room(amounts: &Amounts) -> Room {
    let amount = |name: &str| amounts.get(name).copied().unwrap_or(0.0);
    Room {
        millicores: (amount("cpu") * 1000.0).round() as u64,
        memory: Mib::from_bytes(amount("memory") as u64),
        whole_cards: amount(&Resource::Card.to_string()) as u32,
    }
}

pub fn container_gpus(container: &Container) -> Counts {
    gpus(&requests(container))
}

pub fn memory_limit(container: &Container) -> Option<Mib> {
    container.resources.as_ref()?.limits.as_ref()?.get("memory")?.0.parse().ok()
}

pub fn pod_gpus(pod: &Pod) -> Counts {
    gpus(&pod_requests(pod))
}

pub fn demand(pod: &Pod) -> Demand {
    let requests = pod_requests(pod);
    Demand { profiles: profiles(&gpus(&requests)), room: room(&requests) }
}

/// One profile name for each slice.
pub fn profiles(counts: &Counts) -> Vec<String> {
    let slices = counts
        .iter()
        .filter_map(|(resource, count)| Some(vec![resource.profile()?.to_owned(); *count as usize]));
    slices.flatten().collect()
}

fn allocatable(node: &Node) -> Amounts {
    amounts(node.status.iter().flat_map(|status| status.allocatable.iter().flatten()))
}

/// The counts above zero.
pub fn node_gpus(node: &Node) -> Counts {
    gpus(&allocatable(node))
}

/// Unhealthy devices too, as all are while their plugin restarts.
pub fn node_gpu_capacity(node: &Node) -> Counts {
    gpus(&amounts(node.status.iter().flat_map(|status| status.capacity.iter().flatten())))
}

pub fn node_room(node: &Node) -> Room {
    room(&allocatable(node))
}

/// A merge patch of a Node's status that sets these counts.
pub fn counts_patch(counts: &Counts) -> serde_json::Value {
    let counts: BTreeMap<_, _> =
        counts.iter().map(|(resource, count)| (resource.to_string(), count.to_string())).collect();
    serde_json::json!({"status": {"capacity": counts, "allocatable": counts}})
}

/// Drops what no cache needs, which includes every value that could be a secret.
pub fn trim(pod: &mut Pod) {
    pod.metadata.managed_fields = None;
    if let Some(annotations) = &mut pod.metadata.annotations {
        annotations.retain(|name, _| name.starts_with(names::PREFIX));
    }
    if let Some(spec) = &mut pod.spec {
        spec.volumes = None;
        spec.ephemeral_containers = None;
    }
    for container in containers_mut(pod) {
        let Container { name, resources, restart_policy, .. } = std::mem::take(container);
        *container = Container { name, resources, restart_policy, ..Container::default() };
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn sidecars_add_up_and_init_containers_take_turns() {
        let asking = |name, limits| json!({"name": name, "resources": {"limits": limits}});
        let mut sidecar = asking("sidecar", json!({"nvidia.com/mig-1g.10gb": "1"}));
        sidecar["restartPolicy"] = json!("Always");
        let pod = serde_json::from_value(json!({"spec": {
            "initContainers": [asking("init", json!({"nvidia.com/mig-1g.10gb": "1", "nvidia.com/gpu": "1", "cpu": "2"})), sidecar],
            "containers": [asking("main", json!({"nvidia.com/mig-1g.10gb": "1", "cpu": "500m", "memory": "1Gi"}))],
        }}));
        let room = Room { millicores: 2000, memory: Mib(1024), whole_cards: 1 };
        assert_eq!(demand(&pod.unwrap()), Demand { profiles: vec!["1g.10gb".into(); 2], room });
    }
}
