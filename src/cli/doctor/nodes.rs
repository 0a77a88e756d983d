//! Checks of each node, from its labels and what its agent reports.

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::finding::{Finding, or_ok};
use super::gather::Installation;
use super::{agents, remedies};
use crate::api::card_problem::CardProblem;
use crate::api::gpu_node::{CardStatus, GpuNodeStatus, Role, device_label};
use crate::api::names::{MIG_LABEL, MigPolicy, RESTORE};
use crate::cli::stranded;
use crate::cli::table::count;

const OPERATOR_PLUGIN: &str = "nvidia.com/gpu.deploy.device-plugin";
const OPERATOR_MIG_MANAGER: &str = "nvidia.com/gpu.deploy.mig-manager";

pub fn check(installed: &Installation) -> Vec<Finding> {
    if installed.webhook.is_none() {
        return Vec::new();
    }
    let reported = || {
        installed
            .nodes
            .iter()
            .filter_map(|node| Some((node, installed.statuses.get(&node.name_any())?)))
            .filter(|(node, status)| !status.is_stale(node))
    };
    let cards = || reported().flat_map(|(_, status)| &status.cards);
    let served = reported()
        .filter(|(node, status)| status.is_served(node))
        .count();
    let in_mig_mode = cards().filter(|card| card.mig_enabled).count();
    let troubles = reported()
        .flat_map(|(node, status)| status.cards.iter().flat_map(|card| troubles(node, card)));
    [
        agents::check(installed),
        or_ok(
            reported().filter_map(|(node, status)| mig_mode(node, status)),
            "mig",
            format!(
                "on for {in_mig_mode} of {}; migfit serves {}",
                count(cards().count(), "card"),
                count(served, "node")
            ),
        ),
        or_ok(
            reported().flat_map(|(node, status)| other_plugins(node, status)),
            "rivals",
            "none on a node that is labelled for migfit",
        ),
        or_ok(troubles, "cards", "none is unhealthy, or refuses a change"),
        stranded_pods(installed),
    ]
    .concat()
}

fn stranded_pods(installed: &Installation) -> Vec<Finding> {
    let stranded = installed
        .waiting
        .stranded(&installed.nodes, &installed.statuses);
    let finding = |pods, remedy| {
        let message = format!("no node offers the slice for {}", stranded::describe(pods)?);
        Some(Finding::warning("pods", message, remedy))
    };
    let found = [
        finding(
            &stranded.replaceable,
            "The controller replaces each within seconds. If it does not, see its log and the pod's Events.",
        ),
        finding(&stranded.others, stranded::REMEDY),
    ];
    let well = "none waits for a slice that no node offers";
    or_ok(found.into_iter().flatten(), "pods", well)
}

fn label<'a>(node: &'a Node, name: &str) -> Option<&'a str> {
    node.labels().get(name).map(String::as_str)
}

fn mig_mode(node: &Node, status: &GpuNodeStatus) -> Option<Finding> {
    let name = node.name_any();
    let value = label(node, MIG_LABEL)?;
    let could_partition =
        |card: &CardStatus| card.mig_enabled || card.switchable || card.problem.is_some();
    match MigPolicy::from_label(value) {
        None if value == RESTORE => Some(Finding::warning(
            "mig",
            format!("{name} is being handed back"),
            format!("To finish, run: migfit restore {name}"),
        )),
        None => Some(Finding::problem(
            "mig",
            format!("{name} has {MIG_LABEL}={value}"),
            "Set it to keep, enable or auto.",
        )),
        Some(_) if status.role == Role::Serving && !status.cards.iter().any(could_partition) => {
            Some(Finding::warning(
                "mig",
                format!("no card of {name} is in MIG mode, so it offers whole cards only"),
                format!(
                    "If its cards have MIG, set {MIG_LABEL}=enable, or on the idle node run: nvidia-smi -mig 1"
                ),
            ))
        }
        Some(_) => None,
    }
}

fn other_plugins(node: &Node, status: &GpuNodeStatus) -> Vec<Finding> {
    if label(node, MIG_LABEL)
        .and_then(MigPolicy::from_label)
        .is_none()
    {
        return Vec::new();
    }
    let name = node.name_any();
    let switch_off =
        |key| format!("Under the GPU Operator: kubectl label --overwrite node {name} {key}=false");
    let plugin = (status.role == Role::Measuring).then(|| {
        let remedy = format!(
            "Take the other device plugin off the node. {}",
            switch_off(OPERATOR_PLUGIN)
        );
        Finding::problem(
            "rivals",
            format!("{name} is only measured: {}", status.message),
            remedy,
        )
    });
    let manager = (label(node, OPERATOR_MIG_MANAGER) == Some("true")).then(|| {
        let message =
            format!("NVIDIA's MIG manager may run on {name}, and would undo migfit's slices");
        Finding::problem("rivals", message, switch_off(OPERATOR_MIG_MANAGER))
    });
    plugin.into_iter().chain(manager).collect()
}

fn troubles(node: &Node, card: &CardStatus) -> Vec<Finding> {
    let on_node = |slice| format!("{} {}", node.name_any(), device_label(card.index, slice));
    let sick = card.faults().map(|(slice, fault)| {
        let device = card
            .devices
            .iter()
            .find(|device| slice.is_some() && device.slice.as_ref() == slice);
        let cause = device.map_or(card.unhealthy_cause, |device| device.unhealthy_cause);
        let message = format!("{} is out of service after {fault}", on_node(slice));
        Finding::problem(
            "cards",
            message,
            remedies::for_card(cause.or(Some(CardProblem::Xid))),
        )
    });
    // A lost card also refuses every call, which is no second fault.
    let is_repeat = card.problem_cause.is_some() && card.problem_cause == card.unhealthy_cause;
    let refused = card.problem.iter().filter(|_| !is_repeat).map(|text| {
        let cause = card.problem_cause.or_else(|| CardProblem::named_in(text));
        Finding::problem(
            "cards",
            format!("{}: {text}", on_node(None)),
            remedies::for_card(cause),
        )
    });
    refused.chain(sick).collect()
}
