//! Whether each GPU node has an agent, and that agent a driver.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::finding::{Finding, or_ok};
use super::gather::Installation;
use super::remedies;
use crate::api::gpu_node::{GpuNodeStatus, NodeProblem};
use crate::api::gpu_operator;
use crate::api::names::MIG_LABEL;
use crate::cli::table::count;
use crate::cluster::pods;

const CHECK: &str = "driver";
/// Set by NVIDIA's GPU Operator, and by Node Feature Discovery.
const GPU_LABELS: [&str; 2] = [
    "nvidia.com/gpu.present",
    "feature.node.kubernetes.io/pci-10de.present",
];
const INSTALL_DRIVER: &str = "Install NVIDIA's driver and container toolkit, and set agent.runtimeClassName unless its runtime is the default. The agent then starts by itself. Its log has the driver's error.";

pub fn check(installed: &Installation) -> Vec<Finding> {
    let with_agent: BTreeSet<_> = installed
        .ready_pods("agent")
        .filter_map(pods::node_name)
        .collect();
    let of_node = |node: &Node| {
        let has_agent = with_agent.contains(node.name_any().as_str());
        finding(node, has_agent, installed)
    };
    let mut found: Vec<_> = installed.nodes.iter().filter_map(of_node).collect();
    if found.is_empty() && installed.statuses.is_empty() {
        let message = "no agent has found a GPU";
        found.push(Finding::problem(CHECK, message, INSTALL_DRIVER));
    }
    let nodes = count(installed.statuses.len(), "node");
    or_ok(found, CHECK, format!("it answers on {nodes}"))
}

fn has_gpus(node: &Node) -> bool {
    let is_true = |name: &&str| {
        node.labels()
            .get(*name)
            .is_some_and(|value| value == "true")
    };
    GPU_LABELS.iter().any(is_true)
        || node.labels().contains_key(MIG_LABEL)
        || !pods::node_gpu_capacity(node).is_empty()
}

fn finding(node: &Node, has_agent: bool, installed: &Installation) -> Option<Finding> {
    let (name, namespace) = (node.name_any(), &installed.own_namespace);
    if let Some((reason, label)) = gpu_operator::pause(node) {
        return Some(Finding::warning(
            CHECK,
            format!("the agent on {name} has stepped aside for {reason} by the GPU Operator"),
            format!(
                "It comes back when the Operator has finished. If the Operator has given up, see its pods' logs, and set {label} and each other paused label to true."
            ),
        ));
    }
    let status = installed.statuses.get(&name);
    // An agent that lacks the library keeps restarting, so it is seldom ready.
    if let Some(found) = status.and_then(|status| reported_problem(&name, status, namespace)) {
        return Some(found);
    }
    if !has_agent {
        return (status.is_some() || has_gpus(node)).then(|| {
            Finding::problem(
                CHECK,
                format!("no agent runs on {name}"),
                format!(
                    "Check agent.nodeSelector and agent.tolerations, and: kubectl -n {namespace} describe daemonset migfit-agent"
                ),
            )
        });
    }
    match status {
        None => has_gpus(node).then(|| {
            let message = format!("the agent on {name} finds no driver");
            Finding::problem(CHECK, message, INSTALL_DRIVER)
        }),
        Some(status) if status.is_of_earlier_boot(node) => Some(Finding::problem(
            CHECK,
            format!("the agent on {name} has not read the cards since the node rebooted"),
            "If this lasts more than a minute, see the agent's log, and nvidia-smi on the node.",
        )),
        Some(status) => remedies::if_too_old(&status.agent.as_ref()?.driver_version, &name),
    }
}

fn reported_problem(name: &str, status: &GpuNodeStatus, namespace: &str) -> Option<Finding> {
    let (what, remedy) = match status.problem? {
        NodeProblem::NoDriver => (
            "finds no driver in the kernel",
            format!(
                "Install NVIDIA's driver, or wait for the GPU Operator to load it. The agent then starts by itself. If the node has no GPU any more: kubectl delete gpunode {name}"
            ),
        ),
        NodeProblem::NoLibrary => (
            "cannot load the library of the kernel's driver",
            format!(
                "Set agent.runtimeClassName to NVIDIA's runtime, or on GKE agent.driverRoot. If its pod is older than that runtime: kubectl -n {namespace} delete pod -l app.kubernetes.io/component=agent --field-selector spec.nodeName={name}"
            ),
        ),
        NodeProblem::NoCard => {
            let cause = status.cards.iter().find_map(|card| card.problem_cause);
            ("has a driver but no card", remedies::for_card(cause).into())
        }
    };
    let message = format!("the agent on {name} {what}: {}", status.message);
    Some(Finding::problem(CHECK, message, remedy))
}
