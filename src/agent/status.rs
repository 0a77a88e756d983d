//! Puts GpuNode.status together.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::device_id::DeviceId;
use super::device_plugin::node_port::DeviceAllocation;
use super::metering::cgroup::run_id;
use super::metering::observation::Observation;
use super::partition::modes::{ModeGoal, ModeGoals};
use super::partition::reconciler::NodeSnapshot;
use super::partition::role::AgentRole;
use crate::api::admitted;
use crate::api::card_problem::Problem;
use crate::api::gpu_node::{
    CardStatus, DeviceStatus, FinishedRun, GpuNodeStatus, Holder, NodeProblem, Role, Summary,
    device_label,
};
use crate::api::names::{MigPolicy, WHOLE_CARDS_LABEL};
use crate::api::size::fits_in;
use crate::cluster::pods;
use crate::cluster::turns::in_turns;
use crate::device::Model;
use crate::nvml::{NvmlCard, NvmlDevice};

/// In bytes, of all cards together.
const ROOM_FOR_HOLDERS: usize = 256 << 10;

pub fn status(
    snapshot: &NodeSnapshot,
    reported: &[CardStatus],
    pods: &[Arc<Pod>],
    observe: &dyn Fn(&str) -> Option<Observation>,
    finished_runs: Vec<FinishedRun>,
) -> GpuNodeStatus {
    let containers = live_containers(pods, observe);
    let mut cards: Vec<_> = snapshot
        .cards
        .iter()
        .map(|card| card_status(snapshot, card, &containers))
        .collect();
    limit_holders(&mut cards);
    cards.extend(unreadable(&cards, reported, &snapshot.problems));
    cards.sort_by_key(|card| card.index);
    GpuNodeStatus {
        role: match snapshot.role {
            AgentRole::Serve(_) => Role::Serving,
            AgentRole::Restore | AgentRole::Measure(_) => Role::Measuring,
        },
        message: message(snapshot, &cards),
        problem: snapshot.cards.is_empty().then_some(NodeProblem::NoCard),
        agent: None,
        summary: summary(&cards),
        models: models(&snapshot.cards),
        cards,
        finished_runs,
    }
}

/// Any number of containers can reach a GPU without asking for one. The namespaces share the room.
fn limit_holders(cards: &mut [CardStatus]) {
    let mut devices: Vec<_> = cards
        .iter_mut()
        .flat_map(|card| &mut card.devices)
        .collect();
    let mut holders = Vec::new();
    for (index, device) in devices.iter_mut().enumerate() {
        holders.extend(device.holders.drain(..).map(|holder| (index, holder)));
    }
    let holders = in_turns(holders, |(_, holder)| holder.namespace.clone());
    for (index, holder) in holders.into_iter().filter(fits_in(ROOM_FOR_HOLDERS)) {
        devices[index].holders.push(holder);
    }
    // The turns must not show: a change on one device would reorder the holders of another.
    for device in devices {
        device.holders.sort_by(|a, b| a.namespace.cmp(&b.namespace));
    }
}

fn message(snapshot: &NodeSnapshot, cards: &[CardStatus]) -> String {
    match &snapshot.role {
        _ if snapshot.cards.is_empty() => match snapshot.problems.values().next() {
            Some(problem) => format!("no card can be read: {}", problem.text),
            None => "the driver shows no card".into(),
        },
        AgentRole::Serve(_) if snapshot.goals == ModeGoals::WholeCardsLabelIsNoNumber => {
            format!("MIG mode stays as found: the label {WHOLE_CARDS_LABEL} is no number")
        }
        AgentRole::Serve(MigPolicy::Keep) => "MIG mode stays as found".into(),
        AgentRole::Serve(MigPolicy::Enable) => "MIG is turned on for idle cards".into(),
        AgentRole::Serve(MigPolicy::Auto) => {
            "idle cards that need no reset switch their MIG mode on demand".into()
        }
        AgentRole::Restore if cards.iter().any(|card| card.found.is_some()) => {
            "each card goes back to how it was found, once nothing busy is in the way".into()
        }
        AgentRole::Restore => "the cards are as they were found".into(),
        AgentRole::Measure(reason) => reason.clone(),
    }
}

fn card_status(
    snapshot: &NodeSnapshot,
    card: &NvmlCard,
    containers: &[LiveContainer],
) -> CardStatus {
    let problem = snapshot.problems.get(&card.index).cloned();
    let fault = snapshot.health.of_card(&card.uuid);
    CardStatus {
        index: card.index,
        uuid: card.uuid.clone(),
        model: card.model.name.clone(),
        mig_enabled: card.mig_mode.is_on(),
        switchable: snapshot.goals.of(card) == ModeGoal::OnDemand && problem.is_none(),
        unhealthy_cause: fault.as_ref().and_then(|fault| fault.cause),
        unhealthy: fault.map(|fault| fault.text),
        problem_cause: problem.as_ref().and_then(|problem| problem.cause),
        problem: problem.map(|problem| problem.text),
        found: snapshot.originals.of(card).cloned(),
        devices: card
            .devices
            .iter()
            .map(|device| device_status(snapshot, card, device, containers))
            .collect(),
    }
}

fn device_status(
    snapshot: &NodeSnapshot,
    card: &NvmlCard,
    device: &NvmlDevice,
    containers: &[LiveContainer],
) -> DeviceStatus {
    let id = DeviceId::of(card, device);
    let label = device_label(card.index, device.slice.as_ref());
    let of_device = snapshot.allocations.iter().filter(|(held, _)| *held == id);
    let allocations: Vec<_> = of_device.map(|(_, allocation)| allocation).collect();
    let fault = snapshot.health.of_device(&id);
    DeviceStatus {
        slice: device.slice.clone(),
        uuid: device.uuid().map(String::from),
        memory: device.memory,
        busy: snapshot.busy.contains(&id),
        unhealthy_cause: fault.as_ref().and_then(|fault| fault.cause),
        unhealthy: fault.map(|fault| fault.text),
        holders: containers
            .iter()
            .filter_map(|container| container.as_holder(&label, &allocations))
            .collect(),
    }
}

/// Cards that an earlier agent knew and this one cannot read. How they were found must not be lost.
fn unreadable(
    read: &[CardStatus],
    reported: &[CardStatus],
    problems: &BTreeMap<u32, Problem>,
) -> Vec<CardStatus> {
    let is_missing = |old: &&CardStatus| {
        read.iter()
            .all(|card| card.uuid != old.uuid && card.index != old.index)
    };
    let kept = reported.iter().filter(is_missing).filter_map(|old| {
        let problem = problems.get(&old.index)?;
        // Its devices are left out, so a slice's fault passes to the card.
        let of_slices = old
            .devices
            .iter()
            .map(|it| (&it.unhealthy, it.unhealthy_cause));
        let mut faults = [(&old.unhealthy, old.unhealthy_cause)]
            .into_iter()
            .chain(of_slices);
        let (unhealthy, unhealthy_cause) = match faults.find(|(text, _)| text.is_some()) {
            Some((text, cause)) => (text.clone(), cause),
            None => (Some("a failure to read it".into()), problem.cause),
        };
        Some(CardStatus {
            problem: Some(problem.text.clone()),
            problem_cause: problem.cause,
            unhealthy,
            unhealthy_cause,
            switchable: false,
            devices: Vec::new(),
            ..old.clone()
        })
    });
    kept.collect()
}

/// A container of a pod that is not finished.
struct LiveContainer<'a> {
    pod: &'a Pod,
    name: &'a str,
    running: bool,
    observation: Option<Observation>,
}

fn live_containers<'a>(
    pods: &'a [Arc<Pod>],
    observe: &dyn Fn(&str) -> Option<Observation>,
) -> Vec<LiveContainer<'a>> {
    let mut containers = Vec::new();
    for pod in pods.iter().filter(|pod| !pods::is_finished(pod)) {
        let statuses = pods::container_statuses(pod).map(|status| (&status.name, status));
        let statuses: BTreeMap<_, _> = statuses.collect();
        for container in pods::containers(pod) {
            let status = statuses.get(&container.name);
            let running = status
                .and_then(|status| status.state.as_ref())
                .is_some_and(|state| state.running.is_some());
            let observation =
                status.and_then(|status| observe(&run_id(status.container_id.as_ref()?)?));
            containers.push(LiveContainer {
                pod,
                name: &container.name,
                running,
                observation,
            });
        }
    }
    containers.sort_by_key(|container| {
        (
            &container.pod.metadata.namespace,
            &container.pod.metadata.name,
            container.name,
        )
    });
    containers
}

impl LiveContainer<'_> {
    /// The kubelet's list leaves out init containers, and those that reach a GPU without asking for one.
    fn as_holder(&self, label: &str, allocations: &[&DeviceAllocation]) -> Option<Holder> {
        let namespace = self.pod.namespace()?;
        let pod = self.pod.name_any();
        let reading = self
            .observation
            .as_ref()
            .and_then(|observation| observation.devices.get(label));
        let allocated = allocations
            .iter()
            .any(|a| a.namespace == namespace && a.pod == pod && a.container == self.name);
        (allocated || self.running && reading.is_some()).then(|| Holder {
            namespace,
            pod,
            pod_uid: self.pod.uid().unwrap_or_default(),
            container: self.name.to_owned(),
            peak: reading.map(|reading| reading.peak),
            decision: admitted::decision(self.pod),
        })
    }
}

/// A card with MIG off may list no profiles, so the fullest description of each model is taken.
fn models(cards: &[NvmlCard]) -> Vec<Model> {
    let mut models: Vec<_> = cards.iter().map(|card| &card.model).collect();
    models.sort_by_key(|model| model.profiles.len());
    let by_name: BTreeMap<_, _> = models
        .into_iter()
        .map(|model| (&model.name, model))
        .collect();
    by_name.into_values().cloned().collect()
}

fn summary(cards: &[CardStatus]) -> Summary {
    let devices = || cards.iter().flat_map(|card| &card.devices);
    Summary {
        cards: tally(cards.iter().map(|card| card.model.as_str())),
        layout: tally(devices().map(|device| {
            device
                .slice
                .as_ref()
                .map_or("whole", |slice| &slice.profile)
        })),
        busy: format!(
            "{}/{}",
            devices().filter(|device| device.busy).count(),
            devices().count()
        ),
    }
}

fn tally<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let mut counts = BTreeMap::<_, u32>::new();
    for name in names {
        *counts.entry(name).or_default() += 1;
    }
    counts
        .iter()
        .map(|(name, count)| format!("{count} x {name}"))
        .collect::<Vec<_>>()
        .join(", ")
}

/// Whether two statuses differ in nothing but the peaks of running containers.
pub fn same_but_for_peaks(a: &GpuNodeStatus, b: &GpuNodeStatus) -> bool {
    let without_peaks = |status: &GpuNodeStatus| {
        let mut status = status.clone();
        let devices = status.cards.iter_mut().flat_map(|card| &mut card.devices);
        for holder in devices.flat_map(|device| &mut device.holders) {
            holder.peak = None;
        }
        status
    };
    without_peaks(a) == without_peaks(b)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::card_problem::CardProblem;
    use crate::api::size::stored_size;

    #[test]
    fn thousands_of_holders_in_one_namespace_leave_room_for_anothers() {
        let device = |namespace: &str, count| {
            let holder = Holder {
                namespace: namespace.into(),
                decision: Some("<".repeat(600)),
                ..Holder::default()
            };
            DeviceStatus {
                holders: vec![holder; count],
                ..DeviceStatus::default()
            }
        };
        let mut cards = [CardStatus {
            devices: vec![device("noisy", 2000), device("quiet", 7)],
            ..CardStatus::default()
        }];
        limit_holders(&mut cards);
        assert!(stored_size(&cards) < ROOM_FOR_HOLDERS + 1024);
        assert_eq!(cards[0].devices[1], device("quiet", 7));
    }

    #[test]
    fn a_card_that_cannot_be_read_stays_in_the_status_and_one_that_is_gone_does_not() {
        let card = |index: u32| CardStatus {
            index,
            uuid: index.to_string(),
            found: Some(Default::default()),
            ..CardStatus::default()
        };
        let kept = unreadable(
            &[card(0)],
            &[card(0), card(1), card(2)],
            &[0, 1]
                .map(|index| (index, Problem::new(CardProblem::Lost, "lost")))
                .into(),
        );
        let kept: Vec<_> = kept
            .iter()
            .map(|card| (card.index, card.found.is_some(), card.unhealthy.is_some()))
            .collect();
        assert_eq!(kept, [(1, true, true)]);
    }
}
