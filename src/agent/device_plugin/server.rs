//! The device plugin for one resource: its socket and its registration.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::net::UnixListener;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::CancellationToken;

use super::device_table::DeviceTable;
use super::kubelet::plugin_api::device_plugin_server::DevicePluginServer;
use super::kubelet::{Kubelet, is_rate_limited};
use super::node_port::RunningPlugin;
use super::service::{ContainerSetup, PluginContext, PluginService};
use crate::agent::files;
use crate::agent::last_error::LastError;
use crate::cluster::supervisor::{Supervisor, catch_panic};
use crate::cluster::watch::Trigger;
use crate::device::Resource;

/// A restarted kubelet fails the pods that it admits before their plugin is back, so this is short.
const RETRY: Duration = Duration::from_millis(100);

/// Starts plugins. If one panics the supervisor hears of it, and the others serve on while the
/// agent stops.
#[derive(Clone)]
pub struct PluginServers {
    kubelet: Kubelet,
    setup: ContainerSetup,
    trigger: Trigger,
    failures: mpsc::UnboundedSender<anyhow::Error>,
}

pub struct PluginServer {
    task: JoinHandle<()>,
    context: Arc<PluginContext>,
}

impl PluginServers {
    pub fn new(
        supervisor: &mut Supervisor,
        kubelet: Kubelet,
        setup: ContainerSetup,
        trigger: Trigger,
    ) -> Self {
        let (failures, mut reported) = mpsc::unbounded_channel();
        supervisor.spawn("device plugins", async move {
            match reported.recv().await {
                Some(failure) => Err(failure),
                None => Ok(()),
            }
        });
        Self {
            kubelet,
            setup,
            trigger,
            failures,
        }
    }

    pub fn start(&self, resource: Resource, table: Arc<DeviceTable>) -> PluginServer {
        let context = Arc::new(PluginContext {
            resource,
            table,
            setup: self.setup.clone(),
            trigger: self.trigger.clone(),
            is_muted: false.into(),
        });
        let serving = stay_registered(context.clone(), self.kubelet.clone());
        let failures = self.failures.clone();
        let task = tokio::spawn(async move {
            if let Err(panic) = catch_panic(serving).await {
                // No one listens only if the agent is stopping already.
                let _ = failures.send(panic);
            }
        });
        PluginServer { task, context }
    }
}

impl RunningPlugin for PluginServer {
    fn mute(&self) {
        self.context.is_muted.store(true, Ordering::SeqCst);
    }
}

impl Drop for PluginServer {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn stay_registered(context: Arc<PluginContext>, kubelet: Kubelet) {
    let mut last_error = LastError::default();
    while !context.is_muted.load(Ordering::SeqCst) {
        let ended = serve_one_registration(&context, &kubelet).await;
        if let Some(error) = last_error.if_new(&ended) {
            tracing::warn!(resource = %context.resource, error, "not registered");
            context.trigger.notify();
        }
        sleep(RETRY).await;
    }
}

/// The error says how it ended.
async fn serve_one_registration(context: &Arc<PluginContext>, kubelet: &Kubelet) -> Result<()> {
    // The newest registration wins, so registering would take the name from the other plugin. A
    // kubelet that does not answer this may yet take the registration.
    match kubelet.allocatable().await {
        Ok(allocatable) => {
            if let Some(resource) = allocatable.of_other_plugins.first() {
                bail!("another device plugin serves {resource}");
            }
        }
        Err(error) if is_rate_limited(&error) => return Err(error),
        Err(_) => {}
    }
    let resource = &context.resource;
    let file_name = format!("migfit-{}.sock", resource.profile().unwrap_or("gpu"));
    let path = kubelet.plugin_dir.join(&file_name);
    let listener = files::remove_if_present(&path)
        .and_then(|()| UnixListener::bind(&path))
        .with_context(|| format!("cannot listen on {}", path.display()))?;

    // Connections outlive the server's future, so the device stream has to be told to end.
    let ended = CancellationToken::new();
    let _end_on_return = ended.clone().drop_guard();
    let service = PluginService {
        context: context.clone(),
        ended: ended.clone(),
    };
    let server = tonic::transport::Server::builder().serve_with_incoming(
        DevicePluginServer::new(service),
        UnixListenerStream::new(listener),
    );
    let registered = async {
        context.table.note_registration();
        kubelet
            .register(resource, &file_name)
            .await
            .context("cannot register")?;
        tracing::info!(%resource, "registered with the kubelet");
        context.trigger.notify();
        wait_for_hang_up(&ended, &path).await;
        anyhow::Ok(())
    };
    tokio::select! {
        result = server => result.context("cannot serve")?,
        result = registered => result?,
    }
    bail!("the kubelet hung up")
}

/// A kubelet that starts removes every socket in its folder.
async fn wait_for_hang_up(ended: &CancellationToken, socket: &Path) {
    loop {
        let has_ended = timeout(Duration::from_secs(1), ended.cancelled())
            .await
            .is_ok();
        if has_ended || !socket.exists() {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use tonic::transport::{Endpoint, Server};
    use tonic::{Code, Request, Response, Status};

    use super::*;
    use crate::agent::device_id::DeviceId;
    use crate::agent::device_plugin::device_list::{DeviceList, ListedDevice};
    use crate::agent::device_plugin::kubelet::plugin_api as api;
    use crate::agent::device_plugin::kubelet::plugin_api::device_plugin_client::DevicePluginClient;
    use crate::agent::device_plugin::kubelet::plugin_api::registration_server::{
        Registration, RegistrationServer,
    };
    use crate::agent::node_files::NodeFiles;
    use crate::agent::settings::DeviceStrategy;

    struct Registrar(mpsc::UnboundedSender<api::RegisterRequest>);

    #[tonic::async_trait]
    impl Registration for Registrar {
        async fn register(
            &self,
            request: Request<api::RegisterRequest>,
        ) -> Result<Response<api::Empty>, Status> {
            self.0.send(request.into_inner()).unwrap();
            Ok(Response::new(api::Empty {}))
        }
    }

    fn one_device(id: &DeviceId, is_withheld: bool) -> DeviceList {
        let device = ListedDevice {
            uuid: "MIG-a".into(),
            numa_node: None,
            is_withheld,
        };
        [(id.clone(), device)].into()
    }

    #[tokio::test]
    async fn a_plugin_lists_allocates_registers_again_and_hangs_up() {
        timeout(Duration::from_secs(60), play_the_kubelet())
            .await
            .unwrap();
    }

    async fn play_the_kubelet() {
        let folder = tempfile::tempdir().unwrap();
        let (sender, mut registrations) = mpsc::unbounded_channel();
        let socket = UnixListener::bind(folder.path().join("kubelet.sock")).unwrap();
        let registrar = RegistrationServer::new(Registrar(sender));
        tokio::spawn(
            Server::builder().serve_with_incoming(registrar, UnixListenerStream::new(socket)),
        );
        let mut dial_back = async || {
            let request = registrations.recv().await.unwrap();
            assert_eq!(request.resource_name, "nvidia.com/mig-1g.10gb");
            let path = folder.path().join(request.socket_file_name);
            let endpoint = Endpoint::from_shared(format!("unix://{}", path.display())).unwrap();
            let mut client = DevicePluginClient::new(endpoint.connect().await.unwrap());
            let lists = client
                .list_and_watch(api::Empty {})
                .await
                .unwrap()
                .into_inner();
            (client, lists)
        };

        let id = DeviceId::parse("GPU-a/1g.10gb@0").unwrap();
        let table = Arc::new(DeviceTable::default());
        table.set_existing(one_device(&id, false));
        table.list(one_device(&id, false));
        let kubelet = Kubelet::new(folder.path(), &folder.path().join("absent.sock")).unwrap();
        let setup = ContainerSetup {
            strategy: DeviceStrategy::Envvar,
            probe_folder: None,
            node_files: NodeFiles::within(folder.path(), folder.path()),
        };
        let mut supervisor = Supervisor::default();
        let servers = PluginServers::new(&mut supervisor, kubelet, setup, Trigger::default());
        let plugin = servers.start(id.resource(), table.clone());

        let health = |list: Option<api::DeviceList>| list.unwrap().devices[0].health.clone();
        let (_, mut lists) = dial_back().await;
        assert_eq!(health(lists.message().await.unwrap()), "Healthy");
        table.list(one_device(&id, true));
        assert_eq!(health(lists.message().await.unwrap()), "Unhealthy");
        drop(lists);

        let (mut client, mut lists) = dial_back().await;
        assert_eq!(health(lists.message().await.unwrap()), "Unhealthy");
        let asking = |id: &str| api::AllocateRequest {
            containers: vec![api::DeviceIds {
                ids: vec![id.into()],
            }],
        };
        let given = client
            .allocate(asking("GPU-a/1g.10gb@0"))
            .await
            .unwrap()
            .into_inner();
        assert_eq!(given.containers[0].envs["NVIDIA_VISIBLE_DEVICES"], "MIG-a");
        let refused = client
            .allocate(asking("GPU-a/1g.10gb@1"))
            .await
            .unwrap_err();
        assert_eq!(refused.code(), Code::NotFound);

        drop(plugin);
        assert!(lists.message().await.unwrap().is_none());
    }
}
