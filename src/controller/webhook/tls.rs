//! Keeps the webhook's certificate in its Secret, in the webhook configuration, and on the listener.
//! Where cert-manager does the first two, it only reads them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum_server::tls_rustls::RustlsConfig;
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Patch, PatchParams, PostParams};
use kube::runtime::reflector::Store;
use kube::{Api, Client};
use serde_json::json;
use tokio::sync::watch;

use super::certificate::{Certificate, Certificates};
use crate::cluster::supervisor::Supervisor;
use crate::cluster::watch::{Trigger, is_warm, named, reflect};
use crate::controller::Settings;

#[derive(Clone)]
pub struct Served {
    config: Arc<rustls::ServerConfig>,
    pub expiry: jiff::Timestamp,
}

/// For every API server to load a new bundle.
const PROPAGATION: Duration = Duration::from_secs(1);

pub struct Keeper<'a> {
    settings: &'a Settings,
    secrets: Api<Secret>,
    configurations: Api<MutatingWebhookConfiguration>,
    secret: Store<Secret>,
    configuration: Store<MutatingWebhookConfiguration>,
    trigger: Trigger,
    is_leader: watch::Receiver<bool>,
    publish: watch::Sender<Option<Served>>,
    serving: Option<Certificate>,
    /// Logged once, not on each pass.
    last_obstacle: String,
}

impl<'a> Keeper<'a> {
    pub fn new(
        supervisor: &mut Supervisor,
        client: Client,
        settings: &'a Settings,
        is_leader: watch::Receiver<bool>,
        publish: watch::Sender<Option<Served>>,
    ) -> Self {
        let (secrets, configurations) = (
            Api::namespaced(client.clone(), &settings.namespace),
            Api::all(client),
        );
        let trigger = Trigger::default();

        let secret_name = settings
            .certificate_secret
            .as_ref()
            .unwrap_or(&settings.name);
        Self {
            secret: reflect(
                supervisor,
                secrets.clone(),
                named(secret_name),
                |_| {},
                trigger.on_any_event(),
            ),
            configuration: reflect(
                supervisor,
                configurations.clone(),
                named(&settings.name),
                |_| {},
                trigger.on_any_event(),
            ),
            settings,
            secrets,
            configurations,
            trigger,
            is_leader,
            publish,
            serving: None,
            last_obstacle: String::new(),
        }
    }

    pub async fn run(mut self) {
        let mut changes = self.trigger.subscribe();
        loop {
            changes.wait(Duration::from_secs(1)).await;
            if let Err(error) = self.pass().await {
                tracing::warn!(
                    error = format!("{error:#}"),
                    "cannot keep the certificate; trying again"
                );
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }

    async fn pass(&mut self) -> Result<()> {
        let Some(configuration) = self
            .configuration
            .find(|_| true)
            .filter(|_| is_warm(&self.secret))
        else {
            return Ok(());
        };
        let webhook = configuration
            .webhooks
            .iter()
            .flatten()
            .next()
            .context("the webhook configuration is empty")?;
        let trusted = webhook.client_config.ca_bundle.clone().unwrap_or_default();
        let Some(secret) = self.secret.find(|_| true) else {
            self.wait_because("its Secret does not exist".into());
            return Ok(());
        };
        if self.settings.certificate_secret.is_none() {
            return self.keep_own(&secret, &webhook.name, &trusted).await;
        }
        match Certificate::issued(&secret.data.clone().unwrap_or_default(), &trusted) {
            Ok(issued) => self.take_up(&issued).await?,
            Err(error) => self.wait_because(format!("{error:#}")),
        }
        Ok(())
    }

    fn wait_because(&mut self, obstacle: String) {
        if obstacle != self.last_obstacle {
            tracing::warn!(cause = obstacle, "waiting for a certificate");
            self.last_obstacle = obstacle;
        }
    }

    async fn take_up(&mut self, certificate: &Certificate) -> Result<()> {
        self.last_obstacle.clear();
        if self.serving.as_ref() != Some(certificate) {
            tokio::time::sleep(PROPAGATION).await;
            let served = Served {
                config: certificate.server_config()?,
                expiry: certificate.expiry()?,
            };
            tracing::info!(expiry = %served.expiry, "serving a new certificate");
            self.publish.send_replace(Some(served));
            self.serving = Some(certificate.clone());
        }
        Ok(())
    }

    async fn keep_own(
        &mut self,
        secret: &Secret,
        webhook: &str,
        trusted: &ByteString,
    ) -> Result<()> {
        let certificates = Certificates::from_secret(&secret.data.clone().unwrap_or_default());
        if let Some(newest) = certificates.newest_trusted_by(trusted) {
            self.take_up(newest).await?;
        }
        // When an upgrade turns cert-manager off, the leader is an old replica that writes no certificate, and
        // it stays until a new one is ready. So a replica that has nothing to serve does not wait for it.
        if self.serving.is_some() && !*self.is_leader.borrow() {
            return Ok(());
        }
        let Settings {
            name,
            namespace,
            certificate_lifetime,
            ..
        } = self.settings;
        if let Some(renewed) = certificates.renewed(
            &format!("{name}.{namespace}.svc"),
            jiff::Timestamp::now(),
            *certificate_lifetime,
        )? {
            let secret = Secret {
                data: Some(renewed.to_secret()),
                ..secret.clone()
            };
            match self
                .secrets
                .replace(name, &PostParams::default(), &secret)
                .await
            {
                // Another replica was first.
                Err(kube::Error::Api(status)) if status.is_conflict() => {}
                written => drop(written.context("cannot write the Secret")?),
            }
        } else if *trusted != certificates.bundle() {
            self.trust(webhook, certificates.bundle()).await?;
        }
        Ok(())
    }

    async fn trust(&self, webhook: &str, bundle: ByteString) -> Result<()> {
        let patch = Patch::Strategic(
            json!({"webhooks": [{"name": webhook, "clientConfig": {"caBundle": bundle}}]}),
        );
        let patched = self
            .configurations
            .patch(&self.settings.name, &PatchParams::default(), &patch)
            .await;
        patched
            .map(drop)
            .context("cannot write the webhook configuration")
    }
}

/// Listens once there is a certificate, and takes up each later one.
pub async fn serve(
    address: SocketAddr,
    router: axum::Router,
    mut served: watch::Receiver<Option<Served>>,
) -> Result<()> {
    let first = served
        .wait_for(Option::is_some)
        .await?
        .clone()
        .context("no certificate")?;
    let config = RustlsConfig::from_config(first.config);
    let reloaded = config.clone();
    tokio::spawn(async move {
        while served.changed().await.is_ok() {
            served
                .borrow_and_update()
                .iter()
                .for_each(|next| reloaded.reload_from_config(next.config.clone()));
        }
    });
    axum_server::bind_rustls(address, config)
        .serve(router.into_make_service())
        .await
        .with_context(|| format!("cannot serve on {address}"))
}
