//! Reads what the checks of a cluster need. Its one write is a dry run.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod, ResourceQuota};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::PostParams;
use kube::{Api, Client, CustomResourceExt, ResourceExt};
use serde_json::json;

use crate::api::gpu_node::{GpuNode, GpuNodeStatus};
use crate::api::gpu_workload::GpuWorkload;
use crate::api::names::{self, MODE_LABEL, Mode};
use crate::cli::cluster::{list, plain};
use crate::cli::stranded::WaitingForSlices;
use crate::device::Resource;

#[derive(Default)]
pub struct Installation {
    /// This release's, each with the cluster's.
    pub definitions: Vec<(CustomResourceDefinition, Option<CustomResourceDefinition>)>,
    pub webhook: Option<MutatingWebhookConfiguration>,
    pub own_namespace: String,
    pub agents: Option<DaemonSet>,
    pub own_pods: Vec<Pod>,
    pub nodes: Vec<Node>,
    /// By node.
    pub statuses: BTreeMap<String, GpuNodeStatus>,
    pub namespaces: Vec<Namespace>,
    pub quotas: Vec<Arc<ResourceQuota>>,
    pub waiting: WaitingForSlices,
    /// The namespace in which a pod was tried, and whether the webhook annotated it, or why it was refused.
    pub trial: Option<(String, Result<bool, String>)>,
}

impl Installation {
    pub fn in_mode(&self, least: Mode) -> impl Iterator<Item = String> {
        let mode = |namespace: &Namespace| Mode::from_label(namespace.labels().get(MODE_LABEL)?);
        let names = self
            .namespaces
            .iter()
            .filter(move |namespace| mode(namespace).is_some_and(|mode| mode >= least));
        names
            .map(ResourceExt::name_any)
            .filter(|name| *name != self.own_namespace && name != "kube-system")
    }

    pub fn ready_pods(&self, component: &str) -> impl Iterator<Item = &Pod> {
        self.own_pods.iter().filter(move |pod| {
            crate::cluster::pods::component(pod) == Some(component)
                && crate::cluster::pods::container_statuses(pod).any(|status| status.ready)
        })
    }
}

pub async fn installation(client: &Client) -> Result<Installation> {
    let mut installed = Installation {
        nodes: list(Api::all(client.clone())).await?,
        ..Installation::default()
    };
    for own in [GpuNode::crd(), GpuWorkload::crd()] {
        let stored = Api::all(client.clone())
            .get_opt(&own.name_any())
            .await
            .map_err(plain)?;
        installed.definitions.push((own, stored));
    }
    installed.webhook = Api::all(client.clone())
        .get_opt("migfit")
        .await
        .map_err(plain)?;
    let mut webhooks = installed
        .webhook
        .iter()
        .flat_map(|configuration| configuration.webhooks.iter().flatten());
    let Some(service) = webhooks.find_map(|webhook| webhook.client_config.service.as_ref()) else {
        return Ok(installed);
    };
    installed.own_namespace = service.namespace.clone();
    installed.agents = Api::namespaced(client.clone(), &installed.own_namespace)
        .get_opt("migfit-agent")
        .await
        .map_err(plain)?;
    installed.own_pods = list(Api::namespaced(client.clone(), &installed.own_namespace)).await?;
    if installed
        .definitions
        .iter()
        .all(|(_, stored)| stored.is_some())
    {
        let gpu_nodes = list(Api::<GpuNode>::all(client.clone())).await?.into_iter();
        installed.statuses = gpu_nodes
            .filter_map(|gpu_node| gpu_node.metadata.name.zip(gpu_node.status))
            .collect();
    }
    installed.waiting = WaitingForSlices::read(client).await?;
    installed.namespaces = list(Api::all(client.clone())).await?;
    installed.quotas = list(Api::all(client.clone()))
        .await?
        .into_iter()
        .map(Arc::new)
        .collect();
    // A quota or a policy may refuse the pod in one namespace and not in the next.
    for namespace in installed.in_mode(Mode::Observe).take(5).collect::<Vec<_>>() {
        let result = try_a_pod(client, &namespace)
            .await
            .map_err(|error| format!("{error:#}"));
        if installed.trial.insert((namespace, result)).1.is_ok() {
            break;
        }
    }
    Ok(installed)
}

async fn try_a_pod(client: &Client, namespace: &str) -> Result<bool> {
    let restricted = json!({"runAsNonRoot": true, "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"}});
    let limits = json!({Resource::Card.to_string(): "1", "cpu": "100m", "memory": "64Mi"});
    let container = json!({"name": "main", "image": "none", "securityContext": restricted, "resources": {"limits": limits}});
    let pod = json!({"metadata": {"generateName": "migfit-doctor-"}, "spec": {"containers": [container]}});
    let pod: Pod = serde_json::from_value(pod).context("cannot make a pod")?;
    let dry_run = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    let admitted = Api::namespaced(client.clone(), namespace)
        .create(&dry_run, &pod)
        .await
        .map_err(plain)?;
    Ok(admitted.annotations().contains_key(names::DECISION))
}
