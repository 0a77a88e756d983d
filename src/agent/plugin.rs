//! The device plugin for one resource: its socket, its registration and its answers.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::net::UnixListener;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio_stream::wrappers::{UnixListenerStream, WatchStream};
use tonic::{Request, Response, Status};

use super::devices::Stock;
use super::kubelet::plugin_api::device_plugin_server::{DevicePlugin, DevicePluginServer};
use super::kubelet::{Kubelet, OPTIONS, plugin_api as api};
use super::shelf::Shelf;
use crate::api::names::{NVIDIA_VISIBLE_DEVICES, Resource};
use crate::api::watch::Bell;

/// A restarted kubelet fails the pods that it admits before their plugin is back, so this is short.
const RETRY: Duration = Duration::from_millis(100);

/// Serves until it is dropped.
pub struct Plugin(JoinHandle<()>);

impl Drop for Plugin {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Plugin {
    pub fn start(resource: Resource, kubelet: Kubelet, shelf: Arc<Shelf>, bell: Bell) -> Self {
        Self(tokio::spawn(async move {
            let mut last_error = String::new();
            loop {
                let error = match session(&resource, &kubelet, &shelf, &bell).await {
                    Ok(()) => "the kubelet hung up".to_owned(),
                    Err(error) => format!("{error:#}"),
                };
                if error != last_error {
                    tracing::warn!(%resource, error, "registering again");
                    last_error = error;
                    bell.ring();
                }
                tokio::time::sleep(RETRY).await;
            }
        }))
    }
}

/// One registration, until the kubelet drops it.
async fn session(resource: &Resource, kubelet: &Kubelet, shelf: &Arc<Shelf>, bell: &Bell) -> Result<()> {
    // The newest registration wins, so registering would take the name from the other plugin.
    if let Ok(Some(rival)) = kubelet.healthy().await.map(|mut healthy| healthy.rivals.pop_first()) {
        bail!("another device plugin serves {rival}");
    }
    let file_name = format!("migfit-{}.sock", resource.profile().unwrap_or("gpu"));
    let path = kubelet.plugin_dir.join(&file_name);
    let _ = std::fs::remove_file(&path);
    let listener =
        UnixListener::bind(&path).with_context(|| format!("cannot listen on {}", path.display()))?;

    // Connections outlive the server's future, so the device stream ends when this sender is dropped.
    let (_in_session, session) = watch::channel(());
    let hung_up = Arc::new(Notify::new());
    let service = Service {
        resource: resource.clone(),
        shelf: shelf.clone(),
        session,
        hung_up: hung_up.clone(),
        bell: bell.clone(),
    };
    let server = tonic::transport::Server::builder()
        .serve_with_incoming(DevicePluginServer::new(service), UnixListenerStream::new(listener));
    let registered = async {
        kubelet.register(resource, &file_name).await.context("cannot register")?;
        tracing::info!(%resource, "registered with the kubelet");
        bell.ring();
        // A kubelet that starts removes every socket in its folder.
        while tokio::time::timeout(Duration::from_secs(1), hung_up.notified()).await.is_err() && path.exists()
        {
        }
        Ok(())
    };
    tokio::select! {
        result = server => result.context("cannot serve"),
        result = registered => result,
    }
}

struct Service {
    resource: Resource,
    shelf: Arc<Shelf>,
    session: watch::Receiver<()>,
    hung_up: Arc<Notify>,
    bell: Bell,
}

struct NotifyOnDrop(Arc<Notify>);

impl Drop for NotifyOnDrop {
    fn drop(&mut self) {
        self.0.notify_one();
    }
}

fn device_list(stock: &Stock, resource: &Resource) -> api::DeviceList {
    let devices = stock.iter().filter(|(id, _)| id.resource() == *resource).map(|(id, ready)| api::Device {
        id: id.to_string(),
        health: "Healthy".into(),
        topology: ready
            .numa_node
            .map(|node| api::Topology { nodes: vec![api::NumaNode { id: node.into() }] }),
    });
    api::DeviceList { devices: devices.collect() }
}

#[tonic::async_trait]
impl DevicePlugin for Service {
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
        let (resource, mut session) = (self.resource.clone(), self.session.clone());
        let guard = NotifyOnDrop(self.hung_up.clone());
        let lists = WatchStream::new(self.shelf.subscribe()).map(move |stock| {
            let _lives_with_the_stream = &guard;
            Ok(device_list(&stock, &resource))
        });
        Ok(Response::new(lists.take_until(async move { session.changed().await }).boxed()))
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<api::PreferenceRequest>,
    ) -> Result<Response<api::PreferenceResponse>, Status> {
        let containers = request.into_inner().containers.into_iter().map(|asked| api::DeviceIds {
            ids: self.shelf.prefer(asked.available, asked.must_include, asked.count.try_into().unwrap_or(0)),
        });
        Ok(Response::new(api::PreferenceResponse { containers: containers.collect() }))
    }

    async fn allocate(
        &self,
        request: Request<api::AllocateRequest>,
    ) -> Result<Response<api::AllocateResponse>, Status> {
        let mut containers = Vec::new();
        for asked in request.into_inner().containers {
            let uuid = |id: &String| {
                self.shelf
                    .hand_out(id)
                    .ok_or_else(|| Status::not_found(format!("this node has no device {id}")))
            };
            let uuids = asked.ids.iter().map(uuid).collect::<Result<Vec<_>, _>>()?;
            containers.push(api::allocate_response::Container {
                envs: [(NVIDIA_VISIBLE_DEVICES.to_owned(), uuids.join(","))].into(),
            });
        }
        self.bell.ring();
        Ok(Response::new(api::AllocateResponse { containers }))
    }
}
