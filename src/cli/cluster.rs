//! Reaching a cluster as kubectl does, for the commands that people run.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::NamespaceResourceScope;
use kube::{Api, Client, Config, Resource, ResourceExt};
use parking_lot::Mutex;

use crate::api::gpu_node::GpuNode;
use crate::api::names;
use crate::cluster::readable::{self, Kind, Listed};

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct Connection {
    /// [default: $KUBECONFIG, then ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use [default: its current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

impl Connection {
    pub async fn client(&self) -> Result<Client> {
        let mut config = self.config().await?;
        config.connect_timeout = Some(Duration::from_secs(10));
        config
            .try_into()
            .map_err(plain)
            .context("cannot use the kubeconfig")
    }

    async fn config(&self) -> Result<Config> {
        let kubeconfig = match (&self.kubeconfig, &self.context) {
            (None, None) => {
                return Config::infer()
                    .await
                    .ok()
                    .context("there is no usable kubeconfig");
            }
            (None, Some(_)) => Kubeconfig::read()
                .ok()
                .context("there is no usable kubeconfig")?,
            (Some(path), _) => {
                std::fs::File::open(path)
                    .with_context(|| format!("cannot read {}", path.display()))?;
                // The parser's message can quote a line of the file, which may hold a token.
                Kubeconfig::read_from(path)
                    .map_err(|_| anyhow!("{} is no kubeconfig", path.display()))?
            }
        };
        let options = KubeConfigOptions {
            context: self.context.clone(),
            ..KubeConfigOptions::default()
        };
        Config::from_custom_kubeconfig(kubeconfig, &options)
            .await
            .context("cannot use the kubeconfig")
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct Namespaces {
    /// Only this namespace
    #[arg(short, long, value_name = "NAME", value_parser = namespace_name)]
    namespace: Option<String>,
    /// Every namespace, whatever -n says
    #[arg(short = 'A', long)]
    all_namespaces: bool,
}

impl Namespaces {
    /// Absent for all. With neither flag it is the kubeconfig's, as for kubectl.
    pub fn chosen<'a>(&'a self, client: &'a Client) -> Option<&'a str> {
        (!self.all_namespaces).then(|| {
            self.namespace
                .as_deref()
                .unwrap_or(client.default_namespace())
        })
    }

    pub fn is_given(&self) -> bool {
        self.all_namespaces || self.namespace.is_some()
    }
}

fn namespace_name(text: &str) -> Result<String, &'static str> {
    let rule = "a namespace's name has up to 63 lower-case letters, digits and hyphens";
    names::is_object_name(text)
        .then(|| text.to_owned())
        .ok_or(rule)
}

/// Across all namespaces, if none is named.
pub fn within<K>(client: &Client, namespace: Option<&str>) -> Api<K>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
{
    namespace.map_or_else(
        || Api::all(client.clone()),
        |name| Api::namespaced(client.clone(), name),
    )
}

/// The library's text repeats each cause, and adds a dump of the reply.
pub fn plain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!("{}", status.message.trim()),
        other => anyhow!("{}", anyhow::Error::from(other).root_cause()),
    }
}

/// The API server's words, when the user's roles do not allow a call.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Forbidden(anyhow::Error);

/// For what a command can do without.
pub fn if_allowed<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is::<Forbidden>() => Ok(None),
        other => other.map(Some),
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the cluster has no {0}: is migfit installed?")]
struct NoSuchKind(String);

/// As [`if_allowed`], for a neighbour's kind, which the cluster need not have.
pub fn if_available<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is::<NoSuchKind>() => Ok(None),
        other => if_allowed(other),
    }
}

pub async fn list<K: Kind>(api: Api<K>) -> Result<Vec<K>> {
    list_matching(api, &ListParams::default()).await
}

/// An object that cannot be read is left out, and named on standard error.
pub async fn list_matching<K: Kind>(api: Api<K>, selectors: &ListParams) -> Result<Vec<K>> {
    // Some commands list a kind again and again.
    static NAMED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let listed = list_readable(api, selectors).await?;
    for unreadable in listed.unreadable {
        if NAMED.lock().insert(unreadable.to_string()) {
            eprintln!("migfit: {unreadable}, so it is left out");
        }
    }
    Ok(listed.objects)
}

/// For a command that itself tells of the objects that cannot be read.
pub async fn list_readable<K: Kind>(api: Api<K>, selectors: &ListParams) -> Result<Listed<K>> {
    readable::list(api, selectors).await.map_err(|error| {
        let failed = format!("cannot list {}", K::plural(&()));
        match &error {
            kube::Error::Api(status) if status.is_not_found() => {
                anyhow!(NoSuchKind(K::plural(&()).into()))
            }
            kube::Error::Api(status) if status.is_forbidden() => {
                anyhow!(Forbidden(plain(error))).context(failed)
            }
            _ => plain(error).context(failed),
        }
    })
}

/// The cluster's nodes, and those of them that have an agent.
pub struct ClusterNodes {
    pub all: Vec<Arc<Node>>,
    pub with_gpus: Vec<(Arc<Node>, Arc<GpuNode>)>,
}

pub async fn list_nodes(client: &Client) -> Result<ClusterNodes> {
    let gpu_nodes = list(Api::<GpuNode>::all(client.clone())).await?;
    let all: Vec<_> = list(Api::<Node>::all(client.clone()))
        .await?
        .into_iter()
        .map(Arc::new)
        .collect();
    let mut by_name: BTreeMap<_, _> = all
        .iter()
        .map(|node| (node.name_any(), node.clone()))
        .collect();
    let with_node =
        |gpu_node: GpuNode| Some((by_name.remove(&gpu_node.name_any())?, Arc::new(gpu_node)));
    Ok(ClusterNodes {
        with_gpus: gpu_nodes.into_iter().filter_map(with_node).collect(),
        all,
    })
}
