//! One pass of the planner: from the cached objects to the layouts that must change, and the pods
//! that must go.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::ResourceExt;
use tracing::Level;

use super::preemption_rules::{PodsByUid, allow_evictions, by_uid};
use super::preemptor::{Nomination, Preemption};
use crate::api::gpu_node::{GpuNode, WantedCard};
use crate::api::gpu_operator;
use crate::cluster::planner_input;
use crate::cluster::pod_summary::PodSummary;
use crate::planner::{Plan, Planner, PlannerInput};

/// A backlog of thousands can wait behind one node's drain.
const MOST_REASONS_LOGGED: usize = 20;

/// A new `spec.cards` for a GpuNode.
pub struct SpecUpdate {
    pub gpu_node: Arc<GpuNode>,
    pub cards: Vec<WantedCard>,
    /// For each pod that waits for this node. Empty unless debug logging is on.
    reasons: Vec<String>,
}

pub struct Writes {
    pub layouts: Vec<SpecUpdate>,
    pub preemptions: Vec<Preemption>,
    pub nominations: Vec<Nomination>,
}

/// `budgets` is absent if preemption is turned off.
pub fn plan_writes(
    nodes: &[(Arc<Node>, Arc<GpuNode>)],
    pods: &[Arc<PodSummary>],
    budgets: Option<&[Arc<PodDisruptionBudget>]>,
    planner: &mut Planner,
    now: Duration,
) -> Writes {
    let (served, others): (Vec<_>, Vec<_>) = nodes.iter().partition(|(node, gpu_node)| {
        gpu_node.is_served(node) && gpu_operator::pause(node).is_none()
    });
    let mut input = planner_input::read(&served, pods.iter().map(Arc::as_ref));
    if let Some(budgets) = budgets {
        let nodes: Vec<_> = served.iter().map(|(node, _)| node.as_ref()).collect();
        allow_evictions(&mut input, &nodes, pods, budgets);
    }
    let plan = planner.plan(&input, now);
    for node in &plan.new_cooldowns {
        tracing::info!(node, "in cooldown, since drains have idled too much of it");
    }

    let mut changes = Vec::new();
    for (index, (_, gpu_node)) in served.into_iter().enumerate() {
        let cards = plan.cards(index).into_iter().map(WantedCard::from);
        changes.extend(SpecUpdate::new(gpu_node, cards.collect()));
    }
    // An old plan must not be carried out when the node is handed over again.
    for (node, gpu_node) in others {
        let status = gpu_node.status.as_ref();
        if status.is_none_or(|status| status.is_handed_back(node)) {
            changes.extend(SpecUpdate::new(gpu_node, Vec::new()));
        }
    }
    let by_uid = LazyCell::new(|| by_uid(pods));
    if !changes.is_empty() && tracing::enabled!(Level::DEBUG) {
        let mut reasons = reasons_by_node(&plan, &input, &by_uid);
        for change in &mut changes {
            let node = change.gpu_node.name_any();
            change.reasons = reasons.remove(node.as_str()).unwrap_or_default();
        }
    }
    let pod = |uid: &str| by_uid.get(uid).copied().cloned();
    let preemptions = plan.evictions().into_iter().filter_map(|eviction| {
        Some(Preemption {
            victim: pod(eviction.victim)?,
            preemptor: pod(eviction.preemptor)?,
        })
    });
    let nominations = plan.nominations().into_iter().filter_map(|(uid, node)| {
        Some(Nomination {
            pod: pod(uid)?,
            node: node.into(),
        })
    });
    Writes {
        layouts: changes,
        preemptions: preemptions.collect(),
        nominations: nominations.collect(),
    }
}

fn reasons_by_node<'a>(
    plan: &Plan<'a>,
    input: &PlannerInput,
    by_uid: &PodsByUid,
) -> HashMap<&'a str, Vec<String>> {
    let mut in_order: Vec<_> = input.pending.iter().zip(plan.wait_reasons()).collect();
    in_order.sort_by_key(|(pending, _)| pending.rank);
    let mut by_node: HashMap<_, Vec<_>> = HashMap::new();
    for (pending, reason) in in_order {
        if let Some(node) = reason.node()
            && let Some(pod) = by_uid.get(pending.uid)
        {
            let namespace = pod.namespace().unwrap_or_default();
            let text = format!("{namespace}/{} {reason}", pod.name_any());
            by_node.entry(node).or_default().push(text);
        }
    }
    by_node
}

impl SpecUpdate {
    /// Absent if the GpuNode has these cards already.
    fn new(gpu_node: &Arc<GpuNode>, cards: Vec<WantedCard>) -> Option<Self> {
        (gpu_node.spec.cards != cards).then(|| Self {
            gpu_node: gpu_node.clone(),
            cards,
            reasons: Vec::new(),
        })
    }

    pub fn log(&self) {
        tracing::debug!(
            node = self.gpu_node.name_any(),
            slices = self.describe_cards(),
            reasons = self.describe_reasons(),
            "planned"
        );
    }

    /// Such as `gpu0: 1g.10gb@6 (draining), 3g.40gb@0; gpu1: MIG off`.
    fn describe_cards(&self) -> String {
        let reported = self.gpu_node.status.iter().flat_map(|status| &status.cards);
        let mut cards = Vec::new();
        for card in reported {
            if let Some(wanted) = self.cards.iter().find(|wanted| wanted.uuid == card.uuid) {
                cards.push(format!("gpu{}: {}", card.index, describe_card(wanted)));
            }
        }
        cards.join("; ")
    }

    fn describe_reasons(&self) -> String {
        match self.reasons.split_at_checked(MOST_REASONS_LOGGED) {
            Some((first, others)) if !others.is_empty() => {
                format!("{}; and {} more", first.join("; "), others.len())
            }
            _ => self.reasons.join("; "),
        }
    }
}

fn describe_card(card: &WantedCard) -> String {
    if card.whole {
        return "MIG off".into();
    }
    let mut slices = Vec::new();
    for slice in &card.slices {
        if card.draining.contains(slice) {
            slices.push(format!("{slice} (draining)"));
        } else {
            slices.push(slice.to_string());
        }
    }
    slices.join(", ")
}
