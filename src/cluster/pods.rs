//! What pods ask for and nodes offer.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, ContainerStatus, Node, Pod};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use smallvec::SmallVec;

use crate::api::names;
use crate::device::{NVIDIA_PREFIX, Resource};
use crate::planner::{Demand, Room};
use crate::units::{Mib, parse_quantity};

pub type Counts = BTreeMap<Resource, u32>;

/// More devices of one kind than any node has, so that an absurd request costs nothing to plan.
const MOST_DEVICES: u32 = 1024;

/// Init containers first, then the others.
pub fn containers(pod: &Pod) -> impl Iterator<Item = &Container> {
    pod.spec.iter().flat_map(|spec| {
        spec.init_containers
            .iter()
            .flatten()
            .chain(&spec.containers)
    })
}

pub fn containers_mut(pod: &mut Pod) -> impl Iterator<Item = &mut Container> {
    pod.spec.iter_mut().flat_map(|spec| {
        spec.init_containers
            .iter_mut()
            .flatten()
            .chain(&mut spec.containers)
    })
}

pub fn gpu_containers(pod: &Pod) -> impl Iterator<Item = &Container> {
    containers(pod).filter(|container| !container_gpus(container).is_empty())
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
    let gated = pod
        .spec
        .iter()
        .any(|spec| spec.scheduling_gates.iter().flatten().next().is_some());
    node_name(pod).is_none()
        && !is_finished(pod)
        && pod.metadata.deletion_timestamp.is_none()
        && !gated
        && !pod_gpus(pod).is_empty()
}

/// Of the resources that migfit plans with. The planner reads every pod in each pass, so names are borrowed.
#[derive(Clone, Default)]
struct Amounts<'a> {
    cores: f64,
    memory_bytes: f64,
    gpus: SmallVec<[(&'a str, f64); 2]>,
}

impl<'a> Amounts<'a> {
    fn of(quantities: impl IntoIterator<Item = (&'a String, &'a Quantity)>) -> Self {
        let mut amounts = Self::default();
        amounts.replace(quantities);
        amounts
    }

    fn replace(&mut self, quantities: impl IntoIterator<Item = (&'a String, &'a Quantity)>) {
        for (name, quantity) in quantities {
            if let Some(place) = self.place(name) {
                *place = parse_quantity(&quantity.0).unwrap_or(*place);
            }
        }
    }

    fn named(self) -> impl Iterator<Item = (&'a str, f64)> {
        [("cpu", self.cores), ("memory", self.memory_bytes)]
            .into_iter()
            .chain(self.gpus)
    }

    fn place(&mut self, name: &'a str) -> Option<&mut f64> {
        match name {
            "cpu" => Some(&mut self.cores),
            "memory" => Some(&mut self.memory_bytes),
            _ if name.starts_with(NVIDIA_PREFIX) => {
                if self.gpus.iter().all(|(known, _)| *known != name) {
                    self.gpus.push((name, 0.0));
                }
                self.gpus
                    .iter_mut()
                    .find(|(known, _)| *known == name)
                    .map(|(_, count)| count)
            }
            _ => None,
        }
    }

    fn combine(&mut self, other: Self, how: fn(f64, f64) -> f64) {
        for (name, amount) in other.named() {
            self.place(name)
                .into_iter()
                .for_each(|total| *total = how(*total, amount));
        }
    }

    fn counts(&self) -> impl Iterator<Item = (Resource, u32)> {
        let counts = self
            .gpus
            .iter()
            .map(|(name, count)| (name, (*count as u32).min(MOST_DEVICES)));
        counts
            .filter(|(_, count)| *count > 0)
            .filter_map(|(name, count)| Some((Resource::parse(name)?, count)))
    }

    fn demand(&self) -> Demand {
        let (millicores, memory) = (
            (self.cores * 1000.0).round() as u64,
            Mib::from_bytes(self.memory_bytes as u64),
        );
        let mut demand = Demand {
            profiles: Vec::new(),
            room: Room {
                millicores,
                memory,
                whole_cards: 0,
            },
        };
        for (resource, count) in self.counts() {
            match resource {
                Resource::Card => demand.room.whole_cards = count,
                Resource::Slice(profile) => demand
                    .profiles
                    .extend(std::iter::repeat_n(profile, count as usize)),
            }
        }
        demand.profiles.sort_unstable();
        demand
    }
}

/// A limit stands for a request that is left out.
fn requests(container: &Container) -> Amounts<'_> {
    let lists = container
        .resources
        .iter()
        .flat_map(|resources| [&resources.limits, &resources.requests]);
    Amounts::of(lists.flatten().flatten())
}

/// As the scheduler counts: sidecars add up with the containers, and other init containers take turns.
/// A request of the pod as a whole stands for its containers'.
fn pod_requests(pod: &Pod) -> Amounts<'_> {
    let Some(spec) = &pod.spec else {
        return Amounts::default();
    };
    let add = |a, b| a + b;
    let (mut running, mut most_during_init) = (Amounts::default(), Amounts::default());
    for container in spec.init_containers.iter().flatten() {
        let mut now = running.clone();
        now.combine(requests(container), add);
        if container.restart_policy.as_deref() == Some("Always") {
            running = now.clone();
        }
        most_during_init.combine(now, f64::max);
    }
    for container in &spec.containers {
        running.combine(requests(container), add);
    }
    running.combine(most_during_init, f64::max);
    running.replace(
        spec.resources
            .iter()
            .flat_map(|resources| resources.requests.iter().flatten()),
    );
    running.combine(Amounts::of(spec.overhead.iter().flatten()), add);
    running
}

/// Of the resources that migfit plans with, overhead included.
pub fn total_requests(pod: &Pod) -> BTreeMap<String, Quantity> {
    let amounts = pod_requests(pod)
        .named()
        .filter(|(_, amount)| *amount > 0.0);
    amounts
        .map(|(name, amount)| (name.to_owned(), Quantity(amount.to_string())))
        .collect()
}

pub fn container_gpus(container: &Container) -> Counts {
    requests(container).counts().collect()
}

pub fn memory_limit(container: &Container) -> Option<Mib> {
    container
        .resources
        .as_ref()?
        .limits
        .as_ref()?
        .get("memory")?
        .0
        .parse()
        .ok()
}

pub fn pod_gpus(pod: &Pod) -> Counts {
    pod_requests(pod).counts().collect()
}

pub fn demand(pod: &Pod) -> Demand {
    pod_requests(pod).demand()
}

/// One profile name for each slice.
pub fn profiles(counts: &Counts) -> Vec<String> {
    let slices = counts.iter().filter_map(|(resource, count)| {
        Some(vec![resource.profile()?.to_owned(); *count as usize])
    });
    slices.flatten().collect()
}

fn allocatable(node: &Node) -> Amounts<'_> {
    Amounts::of(
        node.status
            .iter()
            .flat_map(|status| status.allocatable.iter().flatten()),
    )
}

/// The counts above zero.
pub fn node_gpus(node: &Node) -> Counts {
    allocatable(node).counts().collect()
}

/// Unhealthy devices too, as all are while their plugin restarts.
pub fn node_gpu_capacity(node: &Node) -> Counts {
    Amounts::of(
        node.status
            .iter()
            .flat_map(|status| status.capacity.iter().flatten()),
    )
    .counts()
    .collect()
}

pub fn node_room(node: &Node) -> Room {
    allocatable(node).demand().room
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
        let room = Room {
            millicores: 2000,
            memory: Mib(1024),
            whole_cards: 1,
        };
        assert_eq!(
            demand(&pod.unwrap()),
            Demand {
                profiles: vec!["1g.10gb".into(); 2],
                room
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
            demand(&pod.unwrap()).room,
            Room {
                millicores: 4250,
                memory: Mib(1024),
                whole_cards: 1
            }
        );
    }
}
