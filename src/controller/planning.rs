//! Turns waiting pods into GpuNode.spec.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::caches::Caches;
use super::events::{Events, News, pod_and_owner};
use super::patience::Patience;
use super::{Reconciler, first_error, guard};
use crate::api::gpu_node::{CardStatus, GpuNode, WantedCard};
use crate::api::names::{self, Resource};
use crate::api::{pods, refusal, scheduling};
use crate::layout::{self, Card, Host, Model, Slice, Waiting};
use crate::webhook::offers::Offers;

pub struct Planner<'a> {
    events: &'a Events,
    patience: Patience,
}

impl<'a> Planner<'a> {
    pub fn new(events: &'a Events) -> Self {
        Self { events, patience: Patience::default() }
    }
}

impl Reconciler for Planner<'_> {
    const NAME: &'static str = "planner";

    async fn pass(&mut self, caches: &Caches) -> Result<()> {
        let (nodes, pods) = (caches.gpu_nodes_with_nodes(), caches.pods.state());
        let with_agent = guard::nodes_with_agent(&pods, &caches.own_namespace);
        let live: Vec<_> =
            nodes.iter().filter(|(node, _)| with_agent.contains(&node.name_any())).cloned().collect();
        let api = Api::<GpuNode>::all(caches.client.clone());
        let mut results = Vec::new();
        for (gpu_node, cards) in changed_layouts(&live, &pods, &mut self.patience, Instant::now()) {
            // A plan made from an older version could undo a newer one. The newer version's arrival wakes the planner.
            let patch = json!({"metadata": {"resourceVersion": gpu_node.resource_version()}, "spec": {"cards": cards}});
            results.push(
                match api.patch(&gpu_node.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await {
                    Err(error) if refusal(&error) != Some(409) => Err(error).context("cannot write a layout"),
                    _ => Ok(()),
                },
            );
        }
        let all_nodes = caches.nodes.state();
        // A pod that only waits for a whole card, in a namespace that has not opted in, is not migfit's business.
        let concerns_us = |pod: &Pod| caches.is_managed(pod) || !pods::demand(pod).profiles.is_empty();
        for pod in pods.iter().filter(|pod| pods::is_waiting(pod) && concerns_us(pod)) {
            if let Some(advice) = why_never(pod, &nodes, &all_nodes) {
                self.events.tell(pod_and_owner(pod), &News::warning("NoSuchGpu", advice)).await;
            }
        }
        first_error(results)
    }
}

fn changed_layouts<'a>(
    nodes: &'a [(Arc<Node>, Arc<GpuNode>)],
    pods: &[Arc<Pod>],
    patience: &mut Patience,
    now: Instant,
) -> Vec<(&'a GpuNode, Vec<WantedCard>)> {
    let mut bound = HashMap::<&str, Vec<&Pod>>::new();
    for pod in pods.iter().filter(|pod| !pods::is_finished(pod)) {
        pods::node_name(pod).into_iter().for_each(|node| bound.entry(node).or_default().push(pod));
    }
    let served: Vec<_> = nodes
        .iter()
        .filter(|(node, gpu_node)| gpu_node.status.as_ref().is_some_and(|status| status.is_served(node)))
        .collect();
    let on = |node: &Node| bound.get(node.name_any().as_str()).map_or(&[][..], Vec::as_slice);
    let mut hosts: Vec<_> = served.iter().map(|(node, gpu_node)| host(node, gpu_node, on(node))).collect();

    let wanting_slices =
        pods.iter().filter(|pod| pods::is_waiting(pod) && !pods::demand(pod).profiles.is_empty());
    let queue: BTreeMap<_, _> =
        wanting_slices.filter_map(|pod| Some((pod.uid()?, (pod, pod.spec.as_ref()?)))).collect();
    let names: Vec<_> = served.iter().map(|(node, _)| node.name_any()).collect();
    let waiting = queue.iter().map(|(uid, (pod, spec))| {
        let may_try = |index: &usize| {
            scheduling::may_run_now(spec, &served[*index].0) && patience.may_try(uid, &names[*index])
        };
        Waiting {
            priority: spec.priority.unwrap_or(0),
            created_second: pod.creation_timestamp().map_or(0, |time| time.0.as_second()),
            demand: pods::demand(pod),
            hosts: (0..served.len()).filter(may_try).collect(),
        }
    });
    let placed = layout::plan(&mut hosts, &waiting.collect::<Vec<_>>());
    patience.note(
        queue.into_keys().zip(placed.into_iter().map(|host| host.map(|index| names[index].clone()))),
        now,
    );

    let layouts = served.into_iter().zip(hosts).map(|((_, gpu_node), host)| {
        let cards = mig_cards(gpu_node).zip(&host.cards).map(|((status, _), card)| WantedCard {
            uuid: status.uuid.clone(),
            slices: card.slices(),
            ..WantedCard::default()
        });
        (&**gpu_node, cards.collect::<Vec<_>>())
    });
    layouts.filter(|(gpu_node, cards)| gpu_node.spec.cards != *cards).collect()
}

fn mig_cards(gpu_node: &GpuNode) -> impl Iterator<Item = (&CardStatus, &Model)> {
    gpu_node.status.iter().flat_map(|status| status.cards_with_models()).filter(|(card, _)| card.mig_enabled)
}

fn host<'a>(node: &Node, gpu_node: &'a GpuNode, bound: &[&Pod]) -> Host<'a> {
    let demands: Vec<_> = bound.iter().map(|pod| pods::demand(pod)).collect();
    let mut host = Host {
        cards: mig_cards(gpu_node)
            .map(|(card, model)| starting_point(card, model, gpu_node.spec.wanted(&card.uuid)))
            .collect(),
        room: demands.iter().fold(pods::node_room(node), |room, demand| room.less(demand.room)),
    };
    host.honour(&demands.into_iter().flat_map(|demand| demand.profiles).collect::<Vec<_>>());
    host
}

/// The last plan stands while the agent works on it, unless a slice that it would destroy has become busy.
fn starting_point<'a>(card: &CardStatus, model: &'a Model, wanted: Option<&[Slice]>) -> Card<'a> {
    let slices = |busy_only: bool| -> BTreeSet<_> {
        card.devices
            .iter()
            .filter(|device| device.busy || !busy_only)
            .filter_map(|device| device.slice.clone())
            .collect()
    };
    let busy = slices(true);
    let standing = wanted
        .filter(|wanted| Card::is_legal(model, wanted) && busy.iter().all(|slice| wanted.contains(slice)));
    let layout = standing.map_or_else(|| slices(false), |wanted| wanted.iter().cloned().collect());
    let free = &layout - &busy;
    Card::new(model, busy, free)
}

/// What to change, if no node that the pod may use could ever supply its GPUs.
fn why_never(pod: &Pod, gpu_nodes: &[(Arc<Node>, Arc<GpuNode>)], all_nodes: &[Arc<Node>]) -> Option<String> {
    let (spec, asked) = (pod.spec.as_ref()?, pods::pod_gpus(pod));
    let advertises = |node: &Arc<Node>| {
        let counts = pods::node_gpu_capacity(node);
        asked.iter().all(|(resource, count)| counts.get(resource) >= Some(count))
            && scheduling::may_run_later(spec, node)
    };
    let offers = Offers::eventually(gpu_nodes, spec);
    if offers.can_hold(&asked) || all_nodes.iter().any(advertises) {
        return None;
    }
    let profiles: Vec<_> = offers.slices().into_iter().map(|slice| slice.profile).collect();
    let remedy = if asked.contains_key(&Resource::Card) {
        format!(
            "That name means a card with MIG off: turn MIG off on a card, or see {} and `migfit explain` for why the pod got no slice",
            names::DECISION
        )
    } else if profiles.is_empty() {
        format!(
            "Label a node whose cards are in MIG mode with {}, or widen the pod's selectors and tolerations",
            names::MIG_LABEL
        )
    } else {
        format!(
            "Ask for {} and let migfit choose, or for fewer slices, or for one of {}",
            Resource::Card,
            profiles.join(", ")
        )
    };
    let asked: Vec<_> = asked.iter().map(|(resource, count)| format!("{count} x {resource}")).collect();
    Some(format!("No node that this pod may use can supply {}. {remedy}.", asked.join(" and ")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::gpu_node::DeviceStatus;
    use crate::layout::catalog;

    fn start(present: &[(&str, bool)], wanted: &[&str]) -> Vec<String> {
        let model = catalog::model("a100-80gb").unwrap();
        let device = |(slice, busy): &(&str, bool)| DeviceStatus {
            slice: slice.parse().ok(),
            busy: *busy,
            ..DeviceStatus::default()
        };
        let card = CardStatus { devices: present.iter().map(device).collect(), ..CardStatus::default() };
        let wanted: Vec<Slice> = wanted.iter().map(|slice| slice.parse().unwrap()).collect();
        starting_point(&card, &model, Some(&wanted)).slices().iter().map(Slice::to_string).collect()
    }

    #[test]
    fn a_plan_stands_until_a_pod_takes_a_slice_in_its_way() {
        assert_eq!(start(&[("7g.80gb@0", false)], &["1g.10gb@6"]), ["1g.10gb@6"]);
        assert_eq!(start(&[("7g.80gb@0", true)], &["1g.10gb@6"]), ["7g.80gb@0"]);
        assert_eq!(start(&[("7g.80gb@0", false)], &["1g.5gb@6"]), ["7g.80gb@0"]);
    }
}
