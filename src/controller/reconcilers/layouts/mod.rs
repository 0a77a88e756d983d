//! One pass of the planner: from the cached objects to the layouts that must change.

#[cfg(test)]
mod bench;
mod budgets;
mod cards;
mod patience;
mod pools;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use self::budgets::Budgets;
use self::cards::{History, Known};
use self::patience::Patience;
use self::pools::Pools;
use crate::api::gpu_node::{DeviceStatus, GpuNode, WantedCard};
use crate::cluster::pod_summary::PodSummary;
use crate::cluster::pods;
use crate::device::Model;
use crate::planner::{self, Card, Drain, Host, Outcome, Rank, Room, Waiting};

/// What one pass leaves for the next. A new leader starts without it, which only restarts the clocks.
#[derive(Default)]
pub struct Memory {
    /// By pod UID.
    waits: HashMap<String, Wait>,
    cards: History,
    budgets: Budgets,
    /// What has outlasted a drain, by [`occupant`].
    lasting: HashSet<String>,
}

struct Wait {
    since: Instant,
    patience: Patience,
    /// With its node's name, since a host's index holds for one pass only.
    drain: Option<(String, Drain)>,
}

/// A node that migfit serves.
struct Site<'a> {
    name: &'a str,
    node: &'a Node,
    gpu_node: &'a GpuNode,
    cards: Vec<Known<'a>>,
    /// What its bound pods leave of its CPU and memory.
    room: Room,
    held_cards: u32,
    held_profiles: Vec<String>,
    /// The UIDs of pods that are started again whenever they end.
    servers: Vec<&'a str>,
    /// The hindmost rank of the pods that hold its GPUs.
    last_admitted: Option<Rank>,
}

pub fn changed_layouts<'a>(
    nodes: &'a [(Arc<Node>, Arc<GpuNode>)],
    pods: &'a [Arc<PodSummary>],
    memory: &mut Memory,
    now: Instant,
) -> Vec<(&'a GpuNode, Vec<WantedCard>)> {
    let mut models = Vec::new();
    let mut sites: Vec<_> = nodes
        .iter()
        .filter_map(|(node, gpu_node)| Site::new(node, gpu_node, &mut models))
        .collect();
    let by_name: HashMap<_, _> = sites
        .iter()
        .enumerate()
        .map(|(index, site)| (site.name, index))
        .collect();
    let mut queue = Vec::new();
    for pod in pods.iter().filter(|pod| !pod.is_finished) {
        if let Some(index) = pod.node_name.as_deref().and_then(|name| by_name.get(name)) {
            sites[*index].admit(pod);
        } else if let (Some(uid), Some(constraints)) = (pod.uid(), &pod.constraints) {
            queue.push((uid, pod, constraints));
        }
    }
    // The cache has no order, and pods of one second must fall the same way each time.
    queue.sort_unstable_by(|a, b| a.0.cmp(&b.0));

    memory.forget_ended(&sites);
    let mut hosts: Vec<_> = sites.iter().map(|site| site.host(memory, now)).collect();
    let were_whole: Vec<_> = hosts
        .iter()
        .flat_map(|host| &host.cards)
        .map(|card| card.is_whole)
        .collect();
    let mut pools = Pools::new(sites.iter().map(|site| site.node).collect());
    let (mut waits, mut waiting, mut last_by_pool) = (Vec::new(), Vec::new(), HashMap::new());
    for (uid, pod, constraints) in queue {
        let new = || Wait {
            since: now,
            patience: Patience::default(),
            drain: None,
        };
        let mut wait = memory.waits.remove(&uid).unwrap_or_else(new);
        let pool = pools.of(constraints);
        let last_in_pool = || {
            pools.all[pool]
                .ones()
                .filter_map(|index| sites[index].last_admitted)
                .max()
        };
        waiting.push(Waiting {
            rank: rank(pod),
            last_admitted: *last_by_pool.entry(pool).or_insert_with(last_in_pool),
            waited: now - wait.since,
            demand: pod.requests.demand(),
            pool,
            passed_over: wait
                .patience
                .passed_over()
                .filter_map(|name| by_name.get(name).copied())
                .collect(),
            drain: wait.drain.take().and_then(|(name, mut drain)| {
                drain.host = *by_name.get(name.as_str())?;
                Some(drain)
            }),
        });
        waits.push((uid, wait));
    }

    let outcomes = planner::plan(&mut hosts, &pools.all, &waiting);

    for ((_, wait), outcome) in waits.iter_mut().zip(outcomes) {
        let served = if let Outcome::Served(index) = outcome {
            Some(sites[index].name)
        } else {
            None
        };
        wait.patience.note(served, now);
        match outcome {
            Outcome::Draining(drain) => wait.drain = Some((sites[drain.host].name.into(), drain)),
            Outcome::GaveUp(index) => memory
                .lasting
                .extend(sites[index].draining_occupants(&hosts[index])),
            Outcome::Served(_) | Outcome::Waits => {}
        }
    }
    memory.waits = waits.into_iter().collect();
    let cards = sites
        .iter()
        .zip(&hosts)
        .flat_map(|(site, host)| site.cards.iter().zip(&host.cards));
    for ((known, _), _) in cards
        .zip(were_whole)
        .filter(|((_, card), was_whole)| card.is_whole != *was_whole)
    {
        memory.cards.note_switch(*known, now);
    }
    memory.cards.forget_old(now);
    memory
        .budgets
        .note(sites.iter().map(|site| site.name).zip(&hosts), now);

    let layouts = sites.iter().zip(&hosts).map(|(site, host)| {
        let cards = site
            .cards
            .iter()
            .zip(&host.cards)
            .filter_map(|(known, card)| known.next_plan(card));
        (site.gpu_node, cards.collect::<Vec<_>>())
    });
    // An old plan must not be carried out when the node is handed over again.
    let handed_back = nodes.iter().filter(|(node, _)| {
        !by_name.contains_key(node.metadata.name.as_deref().unwrap_or_default())
    });
    let layouts = layouts.chain(handed_back.map(|(_, gpu_node)| (&**gpu_node, Vec::new())));
    layouts
        .filter(|(gpu_node, cards)| gpu_node.spec.cards != *cards)
        .collect()
}

/// Every node has its own copy of a model. Planning from one keeps it in the processor's cache.
fn shared<'a>(model: &'a Model, seen: &mut Vec<&'a Model>) -> &'a Model {
    seen.iter()
        .copied()
        .find(|other| *other == model)
        .unwrap_or_else(|| {
            seen.push(model);
            model
        })
}

fn rank(pod: &PodSummary) -> Rank {
    Rank {
        priority: Reverse(pod.priority),
        created_second: pod
            .creation_timestamp()
            .map_or(0, |time| time.0.as_second()),
    }
}

/// Names what is on a busy slice: its pod, or for a process outside any pod, the slice itself.
fn occupant(device: &DeviceStatus) -> Option<&str> {
    let pod = device.holders.first().map(|holder| holder.pod_uid.as_str());
    pod.or(device.uuid.as_deref()).filter(|_| device.busy)
}

impl Memory {
    fn forget_ended(&mut self, sites: &[Site]) {
        if !self.lasting.is_empty() {
            let devices = sites
                .iter()
                .flat_map(|site| &site.cards)
                .flat_map(|card| &card.status.devices);
            self.lasting = devices
                .filter_map(|device| self.lasting.take(occupant(device)?))
                .collect();
        }
    }
}

impl<'a> Site<'a> {
    fn new(node: &'a Node, gpu_node: &'a GpuNode, models: &mut Vec<&'a Model>) -> Option<Self> {
        let status = gpu_node
            .status
            .as_ref()
            .filter(|status| status.is_served(node))?;
        let own: Vec<_> = status
            .models
            .iter()
            .map(|model| shared(model, models))
            .collect();
        let cards = status.cards.iter().filter_map(|status| {
            let model = own.iter().find(|model| model.name == status.model)?;
            Some(Known {
                status,
                model,
                wanted: gpu_node
                    .spec
                    .cards
                    .iter()
                    .find(|card| card.uuid == status.uuid),
            })
        });
        let name = node.metadata.name.as_deref()?;
        Some(Self {
            name,
            node,
            gpu_node,
            cards: cards.collect(),
            room: pods::node_room(node),
            held_cards: 0,
            held_profiles: Vec::new(),
            servers: Vec::new(),
            last_admitted: None,
        })
    }

    fn admit(&mut self, pod: &'a PodSummary) {
        let demand = pod.requests.demand();
        self.room = self.room.less(demand.room);
        self.held_cards = self.held_cards.saturating_add(demand.room.whole_cards);
        if !demand.profiles.is_empty() || demand.room.whole_cards > 0 {
            self.last_admitted = self.last_admitted.max(Some(rank(pod)));
        }
        self.held_profiles.extend(demand.profiles);
        if pod.restarts_always {
            self.servers.extend(pod.metadata.uid.as_deref());
        }
    }

    fn host(&self, memory: &mut Memory, now: Instant) -> Host<'a> {
        let is_lasting = |device: &DeviceStatus| {
            occupant(device)
                .is_some_and(|name| self.servers.contains(&name) || memory.lasting.contains(name))
        };
        let cards: Vec<_> = self
            .cards
            .iter()
            .map(|known| memory.cards.starting_point(*known, is_lasting, now))
            .collect();
        // The Node's own count lags behind a switch of mode.
        let is_usable = |(known, card): &(&Known, &Card)| {
            card.is_whole && !card.is_closed && known.is_healthy()
        };
        let usable = self.cards.iter().zip(&cards).filter(is_usable).count() as u32;
        let room = Room {
            whole_cards: usable.saturating_sub(self.held_cards),
            ..self.room
        };
        let mut host = Host {
            cards,
            room,
            is_resting: memory.budgets.is_spent(self.name, now),
        };
        host.honour(&self.held_profiles);
        host
    }

    fn draining_occupants(&self, host: &Host) -> Vec<String> {
        let on_card = |(known, card): (&Known<'a>, &Card)| {
            let draining = card.draining();
            let devices = known.status.devices.iter();
            devices.filter(move |device| {
                device
                    .slice
                    .as_ref()
                    .is_some_and(|slice| draining.contains(slice))
            })
        };
        self.cards
            .iter()
            .zip(&host.cards)
            .flat_map(on_card)
            .filter_map(occupant)
            .map(String::from)
            .collect()
    }
}
