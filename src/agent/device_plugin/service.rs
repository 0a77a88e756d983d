//! The device plugin's answers to the kubelet.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::StreamExt;
use futures::stream::BoxStream;
use tokio_stream::wrappers::WatchStream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

use super::device_list::DeviceList;
use super::device_table::DeviceTable;
use super::kubelet::plugin_api::device_plugin_server::DevicePlugin;
use super::kubelet::{OPTIONS, plugin_api as api};
use crate::agent::cdi;
use crate::agent::device_id::DeviceId;
use crate::agent::node_files::NodeFiles;
use crate::agent::settings::DeviceStrategy;
use crate::api::names::{NVIDIA_VISIBLE_DEVICES, PROBE_FOLDER};
use crate::cluster::watch::Trigger;
use crate::device::Resource;

/// What Allocate puts in a container.
#[derive(Clone)]
pub struct ContainerSetup {
    pub strategy: DeviceStrategy,
    /// On the host.
    pub probe_folder: Option<PathBuf>,
    pub node_files: NodeFiles,
}

/// What lasts from one registration to the next.
pub struct PluginContext {
    pub resource: Resource,
    pub table: Arc<DeviceTable>,
    pub setup: ContainerSetup,
    pub trigger: Trigger,
    pub is_muted: AtomicBool,
}

pub struct PluginService {
    pub context: Arc<PluginContext>,
    /// The registration's end. The device stream ends with it, and it with the device stream.
    pub ended: CancellationToken,
}

fn list_message(list: &DeviceList, resource: &Resource) -> api::DeviceList {
    let mut devices = Vec::new();
    for (id, device) in list.iter().filter(|(id, _)| id.resource() == *resource) {
        let health = if device.is_withheld {
            "Unhealthy"
        } else {
            "Healthy"
        };
        let topology = device.numa_node.map(|node| api::Topology {
            nodes: vec![api::NumaNode { id: node.into() }],
        });
        devices.push(api::Device {
            id: id.to_string(),
            health: health.into(),
            topology,
        });
    }
    api::DeviceList { devices }
}

impl PluginService {
    fn allocate_to_container(
        &self,
        asked: &[String],
    ) -> Result<api::allocate_response::Container, Status> {
        let mut ids = Vec::new();
        let mut uuids = Vec::new();
        for text in asked {
            let unknown = || Status::not_found(format!("this node has no device {text}"));
            let id = DeviceId::parse(text).ok_or_else(unknown)?;
            uuids.push(self.context.table.hand_out(&id).ok_or_else(unknown)?);
            ids.push(id);
        }
        tracing::debug!(devices = ?ids, "handed out");

        let mut container = api::allocate_response::Container::default();
        // The kubelet does not say which pod this is for, so every one gets the probe. PYTHONPATH
        // turns it on.
        if let Some(folder) = &self.context.setup.probe_folder {
            container.mounts.push(api::Mount {
                container_path: PROBE_FOLDER.into(),
                host_path: folder.to_string_lossy().into(),
                read_only: true,
            });
        }
        match self.context.setup.strategy {
            DeviceStrategy::Envvar => {
                container.envs = [(NVIDIA_VISIBLE_DEVICES.into(), uuids.join(","))].into();
                for (container_path, host_path) in self.context.setup.node_files.of(&ids) {
                    container.devices.push(api::DeviceSpec {
                        container_path,
                        host_path: host_path.to_string_lossy().into(),
                        permissions: "rw".into(),
                    });
                }
            }
            DeviceStrategy::Cdi => {
                let names = ids.iter().map(cdi::qualified_name);
                container.cdi_devices = names.map(|name| api::CdiDevice { name }).collect();
            }
        }
        Ok(container)
    }
}

#[tonic::async_trait]
impl DevicePlugin for PluginService {
    type ListAndWatchStream = BoxStream<'static, Result<api::DeviceList, Status>>;

    async fn get_device_plugin_options(
        &self,
        _: Request<api::Empty>,
    ) -> Result<Response<api::Options>, Status> {
        Ok(Response::new(OPTIONS))
    }

    async fn list_and_watch(
        &self,
        _: Request<api::Empty>,
    ) -> Result<Response<Self::ListAndWatchStream>, Status> {
        let context = self.context.clone();
        let end_on_drop = self.ended.clone().drop_guard();
        let mut last = None;
        let lists = WatchStream::new(context.table.subscribe()).filter_map(move |list| {
            let _lives_with_the_stream = &end_on_drop;
            let message = list_message(&list, &context.resource);
            let has_changed = last.as_ref() != Some(&message);
            last = Some(message.clone());
            let is_due = has_changed && !context.is_muted.load(Ordering::SeqCst);
            std::future::ready(is_due.then_some(Ok(message)))
        });
        let ended = self.ended.clone().cancelled_owned();
        Ok(Response::new(lists.take_until(ended).boxed()))
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<api::PreferenceRequest>,
    ) -> Result<Response<api::PreferenceResponse>, Status> {
        let mut containers = Vec::new();
        for asked in request.into_inner().containers {
            let count = asked.count.try_into().unwrap_or(0);
            let ids = self
                .context
                .table
                .prefer(asked.available, asked.must_include, count);
            containers.push(api::DeviceIds { ids });
        }
        Ok(Response::new(api::PreferenceResponse { containers }))
    }

    async fn allocate(
        &self,
        request: Request<api::AllocateRequest>,
    ) -> Result<Response<api::AllocateResponse>, Status> {
        let mut containers = Vec::new();
        for asked in request.into_inner().containers {
            containers.push(self.allocate_to_container(&asked.ids)?);
        }
        self.context.trigger.notify();
        Ok(Response::new(api::AllocateResponse { containers }))
    }
}
