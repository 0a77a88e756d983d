//! Calls to the kubelet.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use tonic::transport::{Channel, Endpoint};

use crate::agent::devices::DeviceId;
use crate::device::Resource;

pub mod plugin_api {
    tonic::include_proto!("v1beta1");
}

mod resources_api {
    tonic::include_proto!("v1");
}

use resources_api::Empty;
use resources_api::pod_resources_lister_client::PodResourcesListerClient;

pub const OPTIONS: plugin_api::Options = plugin_api::Options {
    pre_start_required: false,
    get_preferred_allocation_available: true,
};

#[derive(Clone)]
pub struct Kubelet {
    pub plugin_dir: PathBuf,
    pod_resources: PodResourcesListerClient<Channel>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Allocation {
    pub namespace: String,
    pub pod: String,
    pub container: String,
    pub resource: Resource,
    pub id: String,
}

/// The GPU devices that the kubelet holds healthy.
pub struct Healthy {
    pub ours: Vec<DeviceId>,
    /// The resources that another plugin serves.
    pub rivals: BTreeSet<String>,
}

fn endpoint(socket: &Path, timeout: Duration) -> Result<Endpoint> {
    let endpoint = Endpoint::from_shared(format!("unix://{}", socket.display()));
    Ok(endpoint
        .with_context(|| format!("cannot use the socket {}", socket.display()))?
        .timeout(timeout))
}

impl Kubelet {
    pub fn new(plugin_dir: &Path, pod_resources_socket: &Path) -> Result<Self> {
        let channel = endpoint(pod_resources_socket, Duration::from_secs(3))?.connect_lazy();
        Ok(Self {
            plugin_dir: plugin_dir.to_owned(),
            pod_resources: PodResourcesListerClient::new(channel),
        })
    }

    /// The kubelet dials the socket before it answers, so that must be served already.
    pub async fn register(&self, resource: &Resource, socket_file_name: &str) -> Result<()> {
        let channel = endpoint(
            &self.plugin_dir.join("kubelet.sock"),
            Duration::from_secs(15),
        )?
        .connect()
        .await?;
        let request = plugin_api::RegisterRequest {
            version: "v1beta1".into(),
            socket_file_name: socket_file_name.into(),
            resource_name: resource.to_string(),
            options: Some(OPTIONS),
        };
        plugin_api::registration_client::RegistrationClient::new(channel)
            .register(request)
            .await?;
        Ok(())
    }

    pub async fn healthy(&self) -> Result<Healthy> {
        let answer = self
            .pod_resources
            .clone()
            .get_allocatable_resources(Empty {})
            .await;
        let mut healthy = Healthy {
            ours: Vec::new(),
            rivals: BTreeSet::new(),
        };
        let mut all = answer
            .context("cannot ask the kubelet for its devices")?
            .into_inner()
            .devices;
        all.retain(|devices| is_gpu(&devices.resource_name));
        for devices in all {
            for id in &devices.ids {
                match DeviceId::parse(id) {
                    Some(id) => healthy.ours.push(id),
                    None => drop(healthy.rivals.insert(devices.resource_name.clone())),
                }
            }
        }
        Ok(healthy)
    }

    pub async fn allocations(&self) -> Result<Vec<Allocation>> {
        let answer = self.pod_resources.clone().list(Empty {}).await;
        let mut allocations = Vec::new();
        for pod in answer
            .context("cannot ask the kubelet for its pods")?
            .into_inner()
            .pods
        {
            for container in &pod.containers {
                for devices in &container.devices {
                    let Some(resource) = Resource::parse(&devices.resource_name) else {
                        continue;
                    };
                    allocations.extend(devices.ids.iter().map(|id| Allocation {
                        namespace: pod.namespace.clone(),
                        pod: pod.name.clone(),
                        container: container.name.clone(),
                        resource: resource.clone(),
                        id: id.clone(),
                    }));
                }
            }
        }
        Ok(allocations)
    }
}

/// NVIDIA's plugin renames a card that it time-slices.
fn is_gpu(resource_name: &str) -> bool {
    Resource::parse(resource_name.trim_end_matches(".shared")).is_some()
}
