//! The device plugin for one resource: its socket, its registration and its answers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::net::UnixListener;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio_stream::wrappers::{UnixListenerStream, WatchStream};
use tonic::{Request, Response, Status};

use super::device_table::DeviceTable;
use super::kubelet::plugin_api::device_plugin_server::{DevicePlugin, DevicePluginServer};
use super::kubelet::{Kubelet, OPTIONS, plugin_api as api};
use crate::agent::devices::{DeviceId, DeviceList};
use crate::agent::{DeviceStrategy, cdi};
use crate::api::names::{NVIDIA_VISIBLE_DEVICES, PROBE_FOLDER};
use crate::cluster::watch::Trigger;
use crate::device::Resource;

/// A restarted kubelet fails the pods that it admits before their plugin is back, so this is short.
const RETRY: Duration = Duration::from_millis(100);

/// Serves until it is dropped.
pub struct Plugin {
    task: JoinHandle<()>,
    is_muted: Arc<AtomicBool>,
}

impl Drop for Plugin {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Plugin {
    pub fn start(
        resource: Resource,
        kubelet: Kubelet,
        shelf: Arc<DeviceTable>,
        trigger: Trigger,
    ) -> Self {
        let is_muted = Arc::<AtomicBool>::default();
        let context = Context {
            resource,
            shelf,
            trigger,
            is_muted: is_muted.clone(),
        };
        let task = tokio::spawn(async move {
            let mut last_error = String::new();
            while !context.is_muted.load(Ordering::SeqCst) {
                let error = match session(&context, &kubelet).await {
                    Ok(()) => "the kubelet hung up".to_owned(),
                    Err(error) => format!("{error:#}"),
                };
                if error != last_error {
                    tracing::warn!(resource = %context.resource, error, "not registered");
                    last_error = error;
                    context.trigger.notify();
                }
                tokio::time::sleep(RETRY).await;
            }
        });
        Self { task, is_muted }
    }

    /// For a name that another plugin has taken. A list sent now would replace that plugin's, and if the
    /// stream ended the kubelet would disconnect it.
    pub fn mute(&self) {
        self.is_muted.store(true, Ordering::SeqCst);
    }
}

#[derive(Clone)]
struct Context {
    resource: Resource,
    shelf: Arc<DeviceTable>,
    trigger: Trigger,
    is_muted: Arc<AtomicBool>,
}

/// One registration, until the kubelet drops it.
async fn session(context: &Context, kubelet: &Kubelet) -> Result<()> {
    let Context {
        resource, trigger, ..
    } = context;
    // The newest registration wins, so registering would take the name from the other plugin.
    if let Ok(Some(rival)) = kubelet
        .healthy()
        .await
        .map(|mut healthy| healthy.rivals.pop_first())
    {
        bail!("another device plugin serves {rival}");
    }
    let file_name = format!("migfit-{}.sock", resource.profile().unwrap_or("gpu"));
    let path = kubelet.plugin_dir.join(&file_name);
    let _ = std::fs::remove_file(&path);
    let listener = UnixListener::bind(&path)
        .with_context(|| format!("cannot listen on {}", path.display()))?;

    // Connections outlive the server's future, so the device stream ends when this sender is dropped.
    let (_in_session, session) = watch::channel(());
    let hung_up = Arc::new(Notify::new());
    let service = Service {
        context: context.clone(),
        session,
        hung_up: hung_up.clone(),
    };
    let server = tonic::transport::Server::builder().serve_with_incoming(
        DevicePluginServer::new(service),
        UnixListenerStream::new(listener),
    );
    let registered = async {
        context.shelf.note_registration();
        kubelet
            .register(resource, &file_name)
            .await
            .context("cannot register")?;
        tracing::info!(%resource, "registered with the kubelet");
        trigger.notify();
        // A kubelet that starts removes every socket in its folder.
        while tokio::time::timeout(Duration::from_secs(1), hung_up.notified())
            .await
            .is_err()
            && path.exists()
        {}
        Ok(())
    };
    tokio::select! {
        result = server => result.context("cannot serve"),
        result = registered => result,
    }
}

struct Service {
    context: Context,
    session: watch::Receiver<()>,
    hung_up: Arc<Notify>,
}

struct NotifyOnDrop(Arc<Notify>);

impl Drop for NotifyOnDrop {
    fn drop(&mut self) {
        self.0.notify_one();
    }
}

fn device_list(stock: &DeviceList, resource: &Resource) -> api::DeviceList {
    let devices = stock
        .iter()
        .filter(|(id, _)| id.resource() == *resource)
        .map(|(id, ready)| api::Device {
            id: id.to_string(),
            health: if ready.is_withheld {
                "Unhealthy"
            } else {
                "Healthy"
            }
            .into(),
            topology: ready.numa_node.map(|node| api::Topology {
                nodes: vec![api::NumaNode { id: node.into() }],
            }),
        });
    api::DeviceList {
        devices: devices.collect(),
    }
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
        let (
            Context {
                resource,
                shelf,
                is_muted,
                ..
            },
            mut session,
        ) = (self.context.clone(), self.session.clone());
        let guard = NotifyOnDrop(self.hung_up.clone());
        let mut sent = None;
        let lists = WatchStream::new(shelf.subscribe()).filter_map(move |stock| {
            let _lives_with_the_stream = &guard;
            let list = device_list(&stock, &resource);
            let is_news = sent.replace(list.clone()).as_ref() != Some(&list);
            std::future::ready((is_news && !is_muted.load(Ordering::SeqCst)).then_some(Ok(list)))
        });
        Ok(Response::new(
            lists
                .take_until(async move { session.changed().await })
                .boxed(),
        ))
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<api::PreferenceRequest>,
    ) -> Result<Response<api::PreferenceResponse>, Status> {
        let containers = request
            .into_inner()
            .containers
            .into_iter()
            .map(|asked| api::DeviceIds {
                ids: self.context.shelf.prefer(
                    asked.available,
                    asked.must_include,
                    asked.count.try_into().unwrap_or(0),
                ),
            });
        Ok(Response::new(api::PreferenceResponse {
            containers: containers.collect(),
        }))
    }

    async fn allocate(
        &self,
        request: Request<api::AllocateRequest>,
    ) -> Result<Response<api::AllocateResponse>, Status> {
        let mut containers = Vec::new();
        for asked in request.into_inner().containers {
            let uuid = |id: &String| {
                self.context
                    .shelf
                    .hand_out(id)
                    .ok_or_else(|| Status::not_found(format!("this node has no device {id}")))
            };
            let uuids = asked.ids.iter().map(uuid).collect::<Result<Vec<_>, _>>()?;
            // The kubelet does not say which pod this is for, so every one gets the probe. PYTHONPATH turns it on.
            let probe = self.context.shelf.probe.iter().map(|folder| api::Mount {
                container_path: PROBE_FOLDER.into(),
                host_path: folder.to_string_lossy().into(),
                read_only: true,
            });
            let mut container = api::allocate_response::Container {
                mounts: probe.collect(),
                ..Default::default()
            };
            match self.context.shelf.strategy {
                DeviceStrategy::Envvar => {
                    container.envs = [(NVIDIA_VISIBLE_DEVICES.into(), uuids.join(","))].into()
                }
                DeviceStrategy::Cdi => {
                    let ids = asked.ids.iter().filter_map(|id| DeviceId::parse(id));
                    container.cdi_devices = ids
                        .map(|id| api::CdiDevice {
                            name: cdi::qualified_name(&id),
                        })
                        .collect();
                }
            }
            containers.push(container);
        }
        self.context.trigger.notify();
        Ok(Response::new(api::AllocateResponse { containers }))
    }
}
