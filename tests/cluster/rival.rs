//! Another device plugin, which advertises devices by their UUIDs as NVIDIA's does.

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tokio::runtime::Runtime;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status};

use self::api::device_plugin_server::{DevicePlugin, DevicePluginServer};
use crate::harness::Cluster;

mod api {
    tonic::include_proto!("v1beta1");
}

struct Rival(String);

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl DevicePlugin for Rival {
    type ListAndWatchStream = BoxStream<'static, Result<api::DeviceList, Status>>;

    async fn get_device_plugin_options(&self, _: Request<api::Empty>) -> Answer<api::Options> {
        Ok(Response::new(api::Options::default()))
    }

    async fn list_and_watch(&self, _: Request<api::Empty>) -> Answer<Self::ListAndWatchStream> {
        let devices = vec![api::Device {
            id: self.0.clone(),
            health: "Healthy".into(),
            topology: None,
        }];
        Ok(Response::new(
            stream::iter([Ok(api::DeviceList { devices })])
                .chain(stream::pending())
                .boxed(),
        ))
    }

    async fn get_preferred_allocation(
        &self,
        _: Request<api::PreferenceRequest>,
    ) -> Answer<api::PreferenceResponse> {
        Err(Status::unimplemented("not offered"))
    }

    async fn allocate(&self, _: Request<api::AllocateRequest>) -> Answer<api::AllocateResponse> {
        let envs = [("NVIDIA_VISIBLE_DEVICES".to_owned(), self.0.clone())].into();
        Ok(Response::new(api::AllocateResponse {
            containers: vec![api::allocate_response::Container {
                envs,
                ..Default::default()
            }],
        }))
    }
}

/// Serves one device on node-1 until the runtime is dropped.
pub fn start(cluster: &Cluster, resource: &str, uuid: &str) -> Runtime {
    let folder = cluster
        .state()
        .join("node-1/files/var/lib/kubelet/device-plugins");
    let runtime = Runtime::new().unwrap();
    runtime.block_on(async {
        let incoming = UnixListenerStream::new(
            tokio::net::UnixListener::bind(folder.join("rival.sock")).unwrap(),
        );
        let service = DevicePluginServer::new(Rival(uuid.into()));
        tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(service, incoming));
        let kubelet = format!("unix://{}", folder.join("kubelet.sock").display());
        let mut client = api::registration_client::RegistrationClient::connect(kubelet)
            .await
            .unwrap();
        let request = api::RegisterRequest {
            version: "v1beta1".into(),
            socket_file_name: "rival.sock".into(),
            resource_name: resource.into(),
            options: None,
        };
        client.register(request).await.unwrap();
    });
    runtime
}
