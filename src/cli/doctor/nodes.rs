//! Checks of each node, from its labels and what its agent reports.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::finding::{Finding, or_ok};
use super::gather::Installation;
use crate::api::card_problem::CardProblem;
use crate::api::gpu_node::{CardStatus, GpuNodeStatus, Role, device_label};
use crate::api::names::{MIG_LABEL, MigPolicy, RESTORE};
use crate::cli::stranded;
use crate::cli::table::count;
use crate::cluster::pods;

/// Set by NVIDIA's GPU Operator, and by Node Feature Discovery.
const GPU_LABELS: [&str; 2] = [
    "nvidia.com/gpu.present",
    "feature.node.kubernetes.io/pci-10de.present",
];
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
    };
    let cards = || installed.statuses.values().flat_map(|status| &status.cards);
    let served = reported()
        .filter(|(node, status)| status.is_served(node))
        .count();
    let in_mig_mode = cards().filter(|card| card.mig_enabled).count();
    let troubles = reported()
        .flat_map(|(node, status)| status.cards.iter().flat_map(|card| troubles(node, card)));
    [
        driver(installed),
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

fn has_gpus(node: &Node) -> bool {
    GPU_LABELS
        .iter()
        .any(|name| label(node, name) == Some("true"))
        || label(node, MIG_LABEL).is_some()
        || !pods::node_gpu_capacity(node).is_empty()
}

fn driver(installed: &Installation) -> Vec<Finding> {
    let no_driver = |message: String| {
        Finding::problem(
            "driver",
            message,
            "Install NVIDIA's driver and container toolkit, and set agent.runtimeClassName unless its runtime is the default. The agent's log has the driver's error.",
        )
    };
    let with_agent: BTreeSet<_> = installed
        .ready_pods("agent")
        .filter_map(pods::node_name)
        .collect();
    let of_node = |node: &Node| {
        let name = node.name_any();
        match (
            with_agent.contains(name.as_str()),
            installed.statuses.contains_key(&name),
        ) {
            (false, is_known) if is_known || has_gpus(node) => Some(Finding::problem(
                "driver",
                format!("no agent runs on {name}"),
                format!(
                    "Check agent.nodeSelector and agent.tolerations, and: kubectl -n {} describe daemonset migfit-agent",
                    installed.own_namespace
                ),
            )),
            (true, false) if has_gpus(node) => {
                Some(no_driver(format!("the agent on {name} finds no driver")))
            }
            _ => None,
        }
    };
    let mut found: Vec<_> = installed.nodes.iter().filter_map(of_node).collect();
    if found.is_empty() && installed.statuses.is_empty() {
        found.push(no_driver("no agent has found a GPU".into()));
    }
    or_ok(
        found,
        "driver",
        format!("it answers on {}", count(installed.statuses.len(), "node")),
    )
}

fn mig_mode(node: &Node, status: &GpuNodeStatus) -> Option<Finding> {
    let name = node.name_any();
    let value = label(node, MIG_LABEL)?;
    let could_partition = |card: &CardStatus| card.mig_enabled || card.switchable;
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

pub fn remedy_for_refusal(text: &str) -> &'static str {
    match CardProblem::named_in(text) {
        Some(CardProblem::NoPermission) => {
            "Carving needs root, CAP_SYS_ADMIN and /dev/nvidia-caps/nvidia-cap1. In a container, run privileged."
        }
        Some(CardProblem::NoCdiSpec) => {
            "On the node, run: nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml"
        }
        Some(CardProblem::MigSwitch) => {
            "Drain the node, stop DCGM and the agent, switch with nvidia-smi -mig, and reset the card or reboot."
        }
        Some(CardProblem::InUse) => {
            "End the process, or restart DCGM, which can hold an idle slice."
        }
        None | Some(_) => "See nvidia-smi and the kernel's log on the node.",
    }
}

fn troubles(node: &Node, card: &CardStatus) -> Vec<Finding> {
    let on_node = |slice| format!("{} {}", node.name_any(), device_label(card.index, slice));
    let refused = card.problem.iter().map(|text| {
        Finding::problem(
            "cards",
            format!("{}: {text}", on_node(None)),
            remedy_for_refusal(text),
        )
    });
    let sick = card.faults().map(|(slice, fault)| {
        let remedy =
            "It comes back by itself after a quiet time. If it does not, drain the node and reset the card.";
        Finding::problem("cards", format!("{} is out of service after {fault}", on_node(slice)), remedy)
    });
    refused.chain(sick).collect()
}
