//! Reads what the checks of a cluster need. Its one write is a dry run.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result};
use k8s_openapi::api::admissionregistration::v1::{MutatingWebhookConfiguration, ServiceReference};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{LimitRange, Namespace, Node, Pod, PodSpec, ResourceQuota};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::api::node::v1::RuntimeClass;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{ListParams, PostParams};
use kube::{Api, Client, CustomResourceExt, ResourceExt};
use serde_json::json;

use super::kueue::{self, KueueObjects};
use crate::api::gpu_node::{GpuNode, GpuNodeStatus};
use crate::api::gpu_workload::GpuWorkload;
use crate::api::names::{self, MODE_LABEL, Mode};
use crate::cli::cluster::{if_allowed, list, list_matching, list_readable, plain};
use crate::cli::stranded::WaitingForSlices;
use crate::cluster::readable::{Kind, Unreadable};
use crate::device::Resource;

#[derive(Default)]
pub struct Installation {
    /// The API server's, as in `v1.34.3`.
    pub version: String,
    pub api_servers: Vec<IpAddr>,
    /// The controller's.
    pub network_policy: Option<NetworkPolicy>,
    /// This release's, each with the cluster's.
    pub definitions: Vec<(CustomResourceDefinition, Option<CustomResourceDefinition>)>,
    pub webhook: Option<MutatingWebhookConfiguration>,
    pub own_namespace: String,
    pub agents: Option<DaemonSet>,
    /// The one that the agent names, if the cluster is known to lack it.
    pub missing_runtime_class: Option<String>,
    pub own_pods: Vec<Pod>,
    pub nodes: Vec<Node>,
    /// By node.
    pub statuses: BTreeMap<String, GpuNodeStatus>,
    pub namespaces: Vec<Namespace>,
    pub quotas: Vec<ResourceQuota>,
    pub kueue: Option<KueueObjects>,
    pub unreadable: Vec<Unreadable>,
    pub waiting: WaitingForSlices,
    /// The namespace in which a pod was tried, and whether the webhook annotated it, or why it was refused.
    pub trial: Option<(String, Result<bool, String>)>,
}

impl Installation {
    /// All of a kind, but for those that cannot be read, which it notes.
    async fn read_all<K: Kind>(&mut self, client: &Client) -> Result<Vec<K>> {
        let listed = list_readable(Api::all(client.clone()), &ListParams::default()).await?;
        self.unreadable.extend(listed.unreadable);
        Ok(listed.objects)
    }

    pub fn webhook_service(&self) -> Option<&ServiceReference> {
        let mut webhooks = self.webhook.as_ref()?.webhooks.iter().flatten();
        webhooks.find_map(|webhook| webhook.client_config.service.as_ref())
    }

    pub fn agent_spec(&self) -> Option<&PodSpec> {
        self.agents.as_ref()?.spec.template.spec.as_ref()
    }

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
    let mut installed = Installation::default();
    installed.nodes = installed.read_all(client).await?;
    // The other checks can do without it.
    let version = client.apiserver_version().await;
    installed.version = version.map_or("unknown".into(), |version| version.git_version);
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
    let Some(service) = installed.webhook_service() else {
        return Ok(installed);
    };
    installed.own_namespace = service.namespace.clone();
    installed.api_servers = api_servers(client).await?;
    let policies = Api::namespaced(client.clone(), &installed.own_namespace);
    let by_name = ListParams::default().fields("metadata.name=migfit-controller");
    installed.network_policy =
        if_allowed(list_matching(policies, &by_name).await)?.and_then(|mut found| found.pop());
    installed.agents = Api::namespaced(client.clone(), &installed.own_namespace)
        .get_opt("migfit-agent")
        .await
        .map_err(plain)?;
    let class = installed
        .agent_spec()
        .and_then(|spec| spec.runtime_class_name.clone());
    if let Some(class) = class {
        let known = if_allowed(list(Api::<RuntimeClass>::all(client.clone())).await)?;
        let is_missing = known.is_some_and(|known| known.iter().all(|it| it.name_any() != class));
        installed.missing_runtime_class = is_missing.then_some(class);
    }
    installed.own_pods = list(Api::namespaced(client.clone(), &installed.own_namespace)).await?;
    if installed
        .definitions
        .iter()
        .all(|(_, stored)| stored.is_some())
    {
        let gpu_nodes = installed.read_all::<GpuNode>(client).await?.into_iter();
        installed.statuses = gpu_nodes
            .filter_map(|gpu_node| gpu_node.metadata.name.zip(gpu_node.status))
            .collect();
        if_allowed(installed.read_all::<GpuWorkload>(client).await)?;
    }
    if_allowed(installed.read_all::<Job>(client).await)?;
    if_allowed(installed.read_all::<Pod>(client).await)?;
    if_allowed(installed.read_all::<LimitRange>(client).await)?;
    installed.waiting = WaitingForSlices::read(client).await?;
    installed.namespaces = installed.read_all(client).await?;
    installed.quotas = installed.read_all(client).await?;
    installed.kueue = kueue::read(client).await?;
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

async fn api_servers(client: &Client) -> Result<Vec<IpAddr>> {
    let slices = Api::<EndpointSlice>::namespaced(client.clone(), "default");
    let of_service = ListParams::default().labels("kubernetes.io/service-name=kubernetes");
    let slices = if_allowed(list_matching(slices, &of_service).await)?.unwrap_or_default();
    let endpoints = slices
        .into_iter()
        .flat_map(|slice| slice.endpoints)
        .flatten();
    let addresses = endpoints.flat_map(|endpoint| endpoint.addresses);
    Ok(addresses
        .filter_map(|address| address.parse().ok())
        .collect())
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
