//! A client of the API server, since each start of kubectl costs a tenth of a second of processor time.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::Path;

use kube::api::{GetParams, ListParams, Patch, PatchParams, PostParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::Request;
use kube::{Client, Config};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde::de::IgnoredAny;
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};

use super::{plural, text};

#[derive(Clone, Copy)]
pub enum Kind {
    Event,
    GpuNode,
    GpuWorkload,
    Job,
    Lease,
    Node,
    Pod,
    Quota,
    Secret,
    ServiceAccount,
    Workload,
}

impl Kind {
    fn path(self, namespace: &str) -> String {
        let within = |group: &str, plural: &str| format!("{group}/namespaces/{namespace}/{plural}");
        match self {
            Self::Event => within("/api/v1", "events"),
            Self::GpuNode => "/apis/migfit.io/v1alpha1/gpunodes".into(),
            Self::GpuWorkload => within("/apis/migfit.io/v1alpha1", "gpuworkloads"),
            Self::Job => within("/apis/batch/v1", "jobs"),
            Self::Lease => within("/apis/coordination.k8s.io/v1", "leases"),
            Self::Node => "/api/v1/nodes".into(),
            Self::Pod => within("/api/v1", "pods"),
            Self::Quota => within("/api/v1", "resourcequotas"),
            Self::Secret => within("/api/v1", "secrets"),
            Self::ServiceAccount => within("/api/v1", "serviceaccounts"),
            Self::Workload => within("/apis/kueue.x-k8s.io/v1beta2", "workloads"),
        }
    }
}

fn collection_of(object: &Value, namespace: &str) -> String {
    let group = match text(&object["apiVersion"]) {
        "v1" => "/api/v1".to_owned(),
        version => format!("/apis/{version}"),
    };
    let kind = text(&object["kind"]);
    let plural = plural(kind);
    match kind {
        "CustomResourceDefinition"
        | "MutatingWebhookConfiguration"
        | "Namespace"
        | "PersistentVolume"
        | "PriorityClass"
        | "ValidatingWebhookConfiguration" => format!("{group}/{plural}"),
        _ => format!("{group}/namespaces/{namespace}/{plural}"),
    }
}

/// Moves the calling thread into the control plane's network, the only place from which the API server can be reached.
pub fn enter_control_network(state: &Path) {
    let anchor = fs::read_to_string(state.join("control/anchor.pid")).unwrap();
    let network = File::open(format!("/proc/{}/ns/net", anchor.trim())).unwrap();
    move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
}

pub fn runtime_in_control_network(state: &Path) -> Runtime {
    let folder = state.to_owned();
    Builder::new_multi_thread()
        .worker_threads(1)
        .on_thread_start(move || enter_control_network(&folder))
        .enable_all()
        .build()
        .unwrap()
}

pub async fn client(state: &Path) -> Client {
    let file = Kubeconfig::read_from(state.join("kubeconfig")).unwrap();
    let config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
    Client::try_from(config.unwrap()).unwrap()
}

pub struct ApiClient {
    /// Only its threads are in the cluster's network. What a test spawns there would die with the cluster.
    runtime: Runtime,
    client: Client,
}

impl ApiClient {
    pub fn connect(state: &Path) -> Self {
        let runtime = runtime_in_control_network(state);
        let client = runtime.block_on(client(state));
        Self { runtime, client }
    }

    #[track_caller]
    fn call<T, F>(&self, call: impl FnOnce(Client) -> F) -> T
    where
        T: Send + 'static,
        F: Future<Output = kube::Result<T>> + Send + 'static,
    {
        let task = self.runtime.spawn(call(self.client.clone()));
        // A benchmark calls from inside another runtime, whose budget for polls would run out for good.
        let task = tokio::task::coop::unconstrained(task);
        futures::executor::block_on(task).unwrap().unwrap()
    }

    #[track_caller]
    pub fn get(&self, namespace: &str, kind: Kind, name: &str) -> Value {
        let request = Request::new(kind.path(namespace)).get(name, &GetParams::default());
        self.call(|client| async move { client.request(request.unwrap()).await })
    }

    #[track_caller]
    pub fn list(&self, namespace: &str, kind: Kind, selectors: &ListParams) -> Vec<Value> {
        let request = Request::new(kind.path(namespace)).list(selectors);
        let mut list: Value =
            self.call(|client| async move { client.request(request.unwrap()).await });
        std::mem::take(list["items"].as_array_mut().unwrap())
    }

    /// Asks for a table, which is far quicker to parse than the objects.
    #[track_caller]
    pub fn count(&self, namespace: &str, kind: Kind, selectors: &ListParams) -> usize {
        let mut request = Request::new(kind.path(namespace)).list(selectors).unwrap();
        let table = "application/json;as=Table;g=meta.k8s.io;v=v1";
        request
            .headers_mut()
            .insert("accept", table.parse().unwrap());
        *request.uri_mut() = format!("{}&includeObject=None", request.uri())
            .parse()
            .unwrap();
        let table: Value = self.call(|client| async move { client.request(request).await });
        assert_eq!(table["kind"], "Table");
        table["rows"].as_array().map_or(0, Vec::len)
    }

    /// Like kubectl, it refuses a field that the kind does not have.
    #[track_caller]
    pub fn create(&self, namespace: &str, object: &Value) {
        let mut request = Request::new(collection_of(object, namespace))
            .create(&PostParams::default(), object.to_string().into())
            .unwrap();
        *request.uri_mut() = format!("{}&fieldValidation=Strict", request.uri())
            .parse()
            .unwrap();
        let _: IgnoredAny = self.call(|client| async move { client.request(request).await });
    }

    /// A server-side apply, which takes the fields over from other managers.
    #[track_caller]
    pub fn apply_status(&self, namespace: &str, object: &Value, manager: &str) {
        let name = text(&object["metadata"]["name"]);
        let options = PatchParams::apply(manager).force();
        let request = Request::new(collection_of(object, namespace));
        let request = request.patch_subresource("status", name, &options, &Patch::Apply(object));
        let _: IgnoredAny =
            self.call(|client| async move { client.request(request.unwrap()).await });
    }

    /// The pod as the API server would store it.
    #[track_caller]
    pub fn dry_run(&self, namespace: &str, pod: &Value) -> Value {
        let options = PostParams {
            dry_run: true,
            field_manager: None,
        };
        let request =
            Request::new(Kind::Pod.path(namespace)).create(&options, pod.to_string().into());
        self.call(|client| async move { client.request(request.unwrap()).await })
    }

    /// What a replica of the controller serves at `/metrics`.
    #[track_caller]
    pub fn metrics(&self, namespace: &str, pod: &str) -> String {
        let pods = Request::new(Kind::Pod.path(namespace));
        let request = pods.get_subresource("proxy/metrics", &format!("{pod}:8080"));
        self.call(|client| async move { client.request_text(request.unwrap()).await })
    }
}
