//! What a bug report needs. Each field is picked by name, so that no secret comes along.

use itertools::Itertools;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::finding::Finding;
use super::gather::Installation;
use super::runtime;
use crate::api::gpu_node::{CardStatus, GpuNodeStatus};
use crate::api::names::MIG_LABEL;

const CHECK: &str = "versions";
const OWN: &str = env!("CARGO_PKG_VERSION");

pub fn of_machine() -> Finding {
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let (kernel, architecture) = (kernel.trim(), std::env::consts::ARCH);
    Finding::ok(CHECK, format!("migfit {OWN} on {architecture}")).with(
        CHECK,
        json!({"migfit": OWN, "kernel": kernel, "architecture": architecture}),
    )
}

pub fn of_cluster(installed: &Installation) -> Finding {
    let mut message = format!("migfit {OWN}, Kubernetes {}", installed.version);
    let agents = installed.statuses.values().flat_map(|status| &status.agent);
    let drivers = agents
        .map(|agent| &agent.driver_version)
        .unique()
        .join(" and ");
    if !drivers.is_empty() {
        message += &format!(", driver {drivers}");
    }
    let agent = installed.agent_spec();
    let versions = json!({
        "migfit": OWN,
        "kubernetes": installed.version,
        "deviceStrategy": agent.map(|spec| if runtime::uses_cdi(spec) { "cdi" } else { "envvar" }),
        "runtimeClassName": agent.map(|spec| &spec.runtime_class_name),
    });
    let nodes = installed
        .nodes
        .iter()
        .filter_map(|found| Some(node(found, installed.statuses.get(&found.name_any())?)));
    Finding::ok(CHECK, message)
        .with(CHECK, versions)
        .with("nodes", nodes.collect())
}

fn node(node: &Node, status: &GpuNodeStatus) -> Value {
    let system = node.status.iter().find_map(|it| it.node_info.as_ref());
    json!({
        "name": node.name_any(),
        "migLabel": node.labels().get(MIG_LABEL),
        "served": status.is_served(node),
        "problem": status.problem,
        "agent": status.agent.as_ref().map(|agent| &agent.version),
        "driver": status.agent.as_ref().map(|agent| &agent.driver_version),
        "kubelet": system.map(|system| &system.kubelet_version),
        "containerRuntime": system.map(|system| &system.container_runtime_version),
        "os": system.map(|system| &system.os_image),
        "kernel": system.map(|system| &system.kernel_version),
        "architecture": system.map(|system| &system.architecture),
        "cards": status.cards.iter().map(card).collect_vec(),
    })
}

fn card(card: &CardStatus) -> Value {
    let slices = card.devices.iter().flat_map(|device| &device.slice);
    json!({
        "index": card.index,
        "name": card.model,
        "mig": card.mig_enabled,
        "slices": slices.collect_vec(),
    })
}
