//! What pods ask for and nodes offer.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{
    Container, ContainerStatus, Node, Pod, PodCondition, Volume, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use crate::api::names;
use crate::device::Resource;
use crate::planner::{Demand, Resources};
use crate::units::{Mib, parse_quantity};

pub type Counts = BTreeMap<Resource, u32>;

/// More devices of one kind than any node has, so that an absurd request costs nothing to plan.
const MOST_DEVICES: u32 = 1024;
const MOST_KINDS_OF_DEVICE: usize = 64;
const MOST_CONTAINERS: usize = 64;
const MOST_VOLUMES: usize = 1024;

/// A pod that would take so long to size that other pods would wait for the webhook.
#[derive(Debug, thiserror::Error)]
#[error("it has more than {most} {what}")]
pub struct TooLarge {
    most: usize,
    what: &'static str,
}

impl TooLarge {
    pub fn check(count: usize, most: usize, what: &'static str) -> Result<(), Self> {
        (count <= most).then_some(()).ok_or(Self { most, what })
    }
}

/// Sizing compares containers and their mounts in pairs.
pub fn check_size(pod: &Pod) -> Result<(), TooLarge> {
    TooLarge::check(containers(pod).count(), MOST_CONTAINERS, "containers")?;
    let volumes = pod.spec.iter().flat_map(|spec| &spec.volumes).flatten();
    TooLarge::check(volumes.count(), MOST_VOLUMES, "volumes")?;
    let mounts = containers(pod).flat_map(|container| &container.volume_mounts);
    TooLarge::check(mounts.flatten().count(), MOST_VOLUMES, "volume mounts")
}

/// Init containers first, then the others.
pub fn containers(pod: &Pod) -> impl Iterator<Item = &Container> {
    pod.spec.iter().flat_map(|spec| {
        let init = spec.init_containers.iter().flatten();
        init.chain(&spec.containers)
    })
}

/// Whether the kubelet may start it again after a failure, in this pod and so on the same device.
pub fn restarts_in_place(pod: &Pod, container: &Container) -> bool {
    let pod_policy = pod
        .spec
        .as_ref()
        .and_then(|spec| spec.restart_policy.as_deref());
    let has_rule_for_it = |other: &Container| {
        let mut rules = other.restart_policy_rules.iter().flatten();
        rules.any(|rule| other.name == container.name || rule.action == "RestartAllContainers")
    };
    container.restart_policy.as_deref().or(pod_policy) != Some("Never")
        || containers(pod).any(has_rule_for_it)
}

/// An init container that runs beside the others, until they have ended.
pub fn is_sidecar(pod: &Pod, name: &str) -> bool {
    let mut init = pod
        .spec
        .iter()
        .flat_map(|spec| spec.init_containers.iter().flatten());
    init.any(|init| init.name == name && init.restart_policy.as_deref() == Some("Always"))
}

pub fn containers_mut(pod: &mut Pod) -> impl Iterator<Item = &mut Container> {
    pod.spec.iter_mut().flat_map(|spec| {
        let init = spec.init_containers.iter_mut().flatten();
        init.chain(&mut spec.containers)
    })
}

pub fn gpu_containers(pod: &Pod) -> impl Iterator<Item = &Container> {
    containers(pod).filter(|container| !container_gpus(container).is_empty())
}

pub fn volume<'a>(pod: &'a Pod, mount: &VolumeMount) -> Option<&'a Volume> {
    let volumes = pod.spec.as_ref()?.volumes.as_ref()?;
    volumes.iter().find(|volume| volume.name == mount.name)
}

pub fn share_a_volume(a: &Container, b: &Container) -> bool {
    let is_in_b = |name: &str| {
        b.volume_mounts
            .iter()
            .flatten()
            .any(|mount| mount.name == name)
    };
    let mut names = a.volume_mounts.iter().flatten().map(|mount| &mount.name);
    // The API server mounts its token in every container.
    names.any(|name| !name.starts_with("kube-api-access") && is_in_b(name))
}

/// Those that share a volume with the container, or with a later one of these. In the pod's order.
pub fn feeding_init_containers<'a>(pod: &'a Pod, container: &Container) -> Vec<&'a Container> {
    let all = pod
        .spec
        .iter()
        .flat_map(|spec| spec.init_containers.iter().flatten());
    let mut feeding: Vec<&Container> = Vec::new();
    for init in all.rev() {
        if share_a_volume(init, container)
            || feeding.iter().any(|later| share_a_volume(init, later))
        {
            feeding.insert(0, init);
        }
    }
    feeding
}

pub fn container_statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    let lists = pod
        .status
        .iter()
        .flat_map(|status| [&status.init_container_statuses, &status.container_statuses]);
    lists.flatten().flatten()
}

pub fn node_name(pod: &Pod) -> Option<&str> {
    pod.spec
        .as_ref()?
        .node_name
        .as_deref()
        .filter(|name| !name.is_empty())
}

/// Other charts use the label too, so it names a part of migfit only in migfit's namespace.
pub fn component(pod: &Pod) -> Option<&str> {
    pod.metadata
        .labels
        .as_ref()?
        .get(names::COMPONENT_LABEL)
        .map(String::as_str)
}

pub fn is_agent(pod: &Pod) -> bool {
    component(pod) == Some("agent")
}

pub fn is_finished(pod: &Pod) -> bool {
    let phase = pod
        .status
        .as_ref()
        .and_then(|status| status.phase.as_deref());
    matches!(phase, Some("Succeeded" | "Failed"))
}

/// For the scheduler to find it GPUs.
pub fn is_waiting(pod: &Pod) -> bool {
    let gates = pod
        .spec
        .as_ref()
        .and_then(|spec| spec.scheduling_gates.as_ref());
    node_name(pod).is_none()
        && !is_finished(pod)
        && pod.metadata.deletion_timestamp.is_none()
        && gates.is_none_or(Vec::is_empty)
        && !pod_gpus(pod).is_empty()
}

pub fn has_gate(pod: &Pod, name: &str) -> bool {
    let gates = pod.spec.iter().flat_map(|spec| &spec.scheduling_gates);
    gates.flatten().any(|gate| gate.name == name)
}

pub fn conditions(pod: &Pod) -> impl Iterator<Item = &PodCondition> {
    let statuses = pod.status.iter();
    statuses.flat_map(|status| status.conditions.iter().flatten())
}

/// Absent for the default one.
pub fn other_scheduler(pod: &Pod) -> Option<&str> {
    let name = pod.spec.as_ref()?.scheduler_name.as_deref();
    name.filter(|name| *name != "default-scheduler")
}

/// The scheduler is making room for it.
pub fn is_nominated(pod: &Pod) -> bool {
    let status = pod.status.as_ref();
    status.is_some_and(|status| status.nominated_node_name.is_some())
}

/// When the first of the pods that it replaces joined the queue.
pub fn queued(pod: &Pod) -> Option<Timestamp> {
    let queued = conditions(pod).find(|condition| condition.type_ == names::QUEUED)?;
    Some(queued.last_transition_time.as_ref()?.0)
}

/// When it joined the queue.
pub fn waiting_since(pod: &Pod) -> Option<Timestamp> {
    queued(pod).or(pod.metadata.creation_timestamp.as_ref().map(|time| time.0))
}

/// From then until a node took it, so without the time to pull its image. Absent while it waits.
pub fn wait_seconds(pod: &Pod) -> Option<u32> {
    let taken = pod.status.as_ref()?.start_time.as_ref()?.0;
    // The kubelet's clock may be behind the API server's.
    let seconds = taken.duration_since(waiting_since(pod)?).as_secs().max(0);
    seconds.try_into().ok()
}

/// Of the resources that migfit plans with.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ResourceTotals {
    pub millicores: u64,
    pub memory: Mib,
    /// The counts above zero.
    pub gpus: Counts,
}

impl ResourceTotals {
    fn of(amounts: &Amounts) -> Self {
        let amount = |name| amounts.get(name).copied().unwrap_or(0.0);
        let mut gpus = Counts::new();
        for (name, amount) in amounts {
            let count = (*amount as u32).min(MOST_DEVICES);
            if count > 0
                && gpus.len() < MOST_KINDS_OF_DEVICE
                && let Some(resource) = Resource::parse(name)
            {
                gpus.insert(resource, count);
            }
        }
        Self {
            millicores: (amount("cpu") * 1000.0).round() as u64,
            memory: Mib::from_bytes(amount("memory") as u64),
            gpus,
        }
    }

    pub fn demand(&self) -> Demand {
        let resources = Resources {
            millicores: self.millicores,
            memory: self.memory,
            whole_cards: self.gpus.get(&Resource::Card).copied().unwrap_or(0),
        };
        Demand {
            profiles: profiles(&self.gpus),
            resources,
        }
    }
}

/// By resource name, in cores, bytes and devices.
type Amounts<'a> = BTreeMap<&'a str, f64>;

fn amounts(quantities: Option<&BTreeMap<String, Quantity>>) -> Amounts<'_> {
    let mut amounts = Amounts::new();
    for (name, quantity) in quantities.into_iter().flatten() {
        if let Some(amount) = parse_quantity(&quantity.0) {
            amounts.insert(name, amount);
        }
    }
    amounts
}

fn add<'a>(total: &mut Amounts<'a>, other: Amounts<'a>) {
    for (name, amount) in other {
        *total.entry(name).or_default() += amount;
    }
}

fn raise_to<'a>(total: &mut Amounts<'a>, other: Amounts<'a>) {
    for (name, amount) in other {
        let total = total.entry(name).or_default();
        *total = total.max(amount);
    }
}

/// A limit stands for a request that is left out.
fn container_requests(container: &Container) -> Amounts<'_> {
    let Some(resources) = &container.resources else {
        return Amounts::new();
    };
    let mut requests = amounts(resources.limits.as_ref());
    requests.extend(amounts(resources.requests.as_ref()));
    requests
}

/// As the scheduler counts: sidecars add up with the containers, and other init containers take
/// turns. A request of the pod as a whole stands for its containers'. Overhead comes on top.
pub fn requests(pod: &Pod) -> ResourceTotals {
    let Some(spec) = &pod.spec else {
        return ResourceTotals::default();
    };
    let mut total = Amounts::new();
    let mut most_during_init = Amounts::new();
    for container in spec.init_containers.iter().flatten() {
        let mut with_sidecars = container_requests(container);
        for (name, amount) in &mut with_sidecars {
            *amount += total.get(name).unwrap_or(&0.0);
        }
        if container.restart_policy.as_deref() == Some("Always") {
            total.extend(with_sidecars.clone());
        }
        raise_to(&mut most_during_init, with_sidecars);
    }
    for container in &spec.containers {
        add(&mut total, container_requests(container));
    }
    raise_to(&mut total, most_during_init);
    if let Some(resources) = &spec.resources {
        total.extend(amounts(resources.requests.as_ref()));
    }
    add(&mut total, amounts(spec.overhead.as_ref()));
    ResourceTotals::of(&total)
}

pub fn container_gpus(container: &Container) -> Counts {
    ResourceTotals::of(&container_requests(container)).gpus
}

/// The first, if the named container asks for several kinds.
pub fn gpu_resource(pod: &Pod, container: &str) -> Option<Resource> {
    let container = containers(pod).find(|other| other.name == container)?;
    container_gpus(container).into_keys().next()
}

pub fn memory_limit(container: &Container) -> Option<Mib> {
    let limits = container.resources.as_ref()?.limits.as_ref()?;
    limits.get("memory")?.0.parse().ok()
}

pub fn pod_gpus(pod: &Pod) -> Counts {
    requests(pod).gpus
}

pub fn demand(pod: &Pod) -> Demand {
    requests(pod).demand()
}

/// One profile name for each slice, in order of name.
pub fn profiles(counts: &Counts) -> Vec<String> {
    let mut profiles = Vec::new();
    for (resource, count) in counts {
        if let Some(profile) = resource.profile() {
            // Each profile shows, so that a pod which asks for too much is not taken for one that fits.
            let room = (MOST_DEVICES as usize)
                .saturating_sub(profiles.len())
                .max(1);
            let count = room.min(*count as usize);
            profiles.extend(std::iter::repeat_n(profile.to_owned(), count));
        }
    }
    profiles
}

fn allocatable(node: &Node) -> ResourceTotals {
    let status = node.status.as_ref();
    ResourceTotals::of(&amounts(
        status.and_then(|status| status.allocatable.as_ref()),
    ))
}

/// The counts above zero.
pub fn node_gpus(node: &Node) -> Counts {
    allocatable(node).gpus
}

/// Unhealthy devices too, as all are while their plugin restarts.
pub fn node_gpu_capacity(node: &Node) -> Counts {
    let status = node.status.as_ref();
    ResourceTotals::of(&amounts(status.and_then(|status| status.capacity.as_ref()))).gpus
}

pub fn node_resources(node: &Node) -> Resources {
    allocatable(node).demand().resources
}

/// A merge patch of a Node's status that sets these counts.
pub fn counts_patch(counts: &Counts) -> serde_json::Value {
    let counts: BTreeMap<_, _> = counts
        .iter()
        .map(|(resource, count)| (resource.to_string(), count.to_string()))
        .collect();
    serde_json::json!({"status": {"capacity": counts, "allocatable": counts}})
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
        let resources = Resources {
            millicores: 2000,
            memory: Mib(1024),
            whole_cards: 1,
        };
        assert_eq!(
            demand(&pod.unwrap()),
            Demand {
                profiles: vec!["1g.10gb".into(); 2],
                resources
            }
        );
    }

    #[test]
    fn a_request_of_the_whole_pod_stands_for_its_containers() {
        let pod = serde_json::from_value(json!({"spec": {
            "containers": [{"name": "main", "resources": {"limits": {"nvidia.com/gpu": "1", "cpu": "1", "memory": "1Gi"}}}],
            "resources": {"requests": {"cpu": "4"}},
            "overhead": {"cpu": "250m"},
        }}));
        assert_eq!(
            demand(&pod.unwrap()).resources,
            Resources {
                millicores: 4250,
                memory: Mib(1024),
                whole_cards: 1
            }
        );
    }
}
