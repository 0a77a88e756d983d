//! Reaching a cluster as kubectl does, for the commands that people run.

use std::fmt::Debug;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, Resource};
use serde::de::DeserializeOwned;

use crate::api::refusal;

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
        config.try_into().map_err(plain).context("cannot use the kubeconfig")
    }

    async fn config(&self) -> Result<Config> {
        let kubeconfig = match (&self.kubeconfig, &self.context) {
            (None, None) => return Config::infer().await.ok().context("there is no usable kubeconfig"),
            (None, Some(_)) => Kubeconfig::read().ok().context("there is no usable kubeconfig")?,
            (Some(path), _) => {
                std::fs::File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
                // The parser's message can quote a line of the file, which may hold a token.
                Kubeconfig::read_from(path).map_err(|_| anyhow!("{} is no kubeconfig", path.display()))?
            }
        };
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        Config::from_custom_kubeconfig(kubeconfig, &options).await.context("cannot use the kubeconfig")
    }
}

/// The library's text repeats each cause, and adds a dump of the reply.
pub fn plain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!("{}", status.message.trim()),
        other => anyhow!("{}", anyhow::Error::from(other).root_cause()),
    }
}

pub async fn list<K>(api: Api<K>) -> Result<Vec<K>>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    match api.list(&Default::default()).await {
        Ok(listed) => Ok(listed.items),
        Err(error) if refusal(&error) == Some(404) => {
            Err(anyhow!("the cluster has no {}: is migfit installed?", K::plural(&())))
        }
        Err(error) => Err(plain(error).context(format!("cannot list {}", K::plural(&())))),
    }
}
