//! Keeps the webhook's certificate in its Secret, in the webhook configuration, and on the listener.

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

use super::Settings;
use crate::api::watch::{Bell, follow, named};
use crate::webhook::certificate::{Certificate, Certificates};

type Served = Option<Arc<rustls::ServerConfig>>;

/// For every API server to load a new bundle.
const PROPAGATION: Duration = Duration::from_secs(1);

pub struct Keeper<'a> {
    settings: &'a Settings,
    secrets: Api<Secret>,
    configurations: Api<MutatingWebhookConfiguration>,
    secret: Store<Secret>,
    configuration: Store<MutatingWebhookConfiguration>,
    bell: Bell,
    is_leader: watch::Receiver<bool>,
    publish: watch::Sender<Served>,
    serving: Option<Certificate>,
}

impl<'a> Keeper<'a> {
    pub fn new(
        client: Client,
        settings: &'a Settings,
        is_leader: watch::Receiver<bool>,
        publish: watch::Sender<Served>,
    ) -> Self {
        let (secrets, configurations) =
            (Api::namespaced(client.clone(), &settings.namespace), Api::all(client));
        let bell = Bell::default();
        let (for_secret, for_configuration) = (bell.clone(), bell.clone());
        Self {
            secret: follow(secrets.clone(), named(&settings.name), |_| {}, move |_, _| for_secret.ring()),
            configuration: follow(
                configurations.clone(),
                named(&settings.name),
                |_| {},
                move |_, _| for_configuration.ring(),
            ),
            settings,
            secrets,
            configurations,
            bell,
            is_leader,
            publish,
            serving: None,
        }
    }

    pub async fn run(mut self) {
        let mut changes = self.bell.listen();
        loop {
            changes.wait(Duration::from_secs(1)).await;
            if let Err(error) = self.pass().await {
                tracing::warn!(error = format!("{error:#}"), "cannot keep the certificate; trying again");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }

    async fn pass(&mut self) -> Result<()> {
        let (Some(secret), Some(configuration)) =
            (self.secret.find(|_| true), self.configuration.find(|_| true))
        else {
            return Ok(());
        };
        let certificates = Certificates::from_secret(&secret.data.clone().unwrap_or_default());
        let webhook =
            configuration.webhooks.iter().flatten().next().context("the webhook configuration is empty")?;
        let trusted = webhook.client_config.ca_bundle.clone().unwrap_or_default();

        if let Some(newest) =
            certificates.newest_trusted_by(&trusted).filter(|newest| self.serving.as_ref() != Some(newest))
        {
            tokio::time::sleep(PROPAGATION).await;
            self.publish.send_replace(Some(newest.server_config()?));
            self.serving = Some(newest.clone());
            tracing::info!("serving a new certificate");
        }
        if !*self.is_leader.borrow() {
            return Ok(());
        }
        let Settings { name, namespace, certificate_lifetime, .. } = self.settings;
        if let Some(renewed) = certificates.renewed(
            &format!("{name}.{namespace}.svc"),
            jiff::Timestamp::now(),
            *certificate_lifetime,
        )? {
            let secret = Secret { data: Some(renewed.to_secret()), ..Secret::clone(&secret) };
            self.secrets
                .replace(name, &PostParams::default(), &secret)
                .await
                .context("cannot write the Secret")?;
        } else if trusted != certificates.bundle() {
            self.trust(&webhook.name, certificates.bundle()).await?;
        }
        Ok(())
    }

    async fn trust(&self, webhook: &str, bundle: ByteString) -> Result<()> {
        let patch =
            Patch::Strategic(json!({"webhooks": [{"name": webhook, "clientConfig": {"caBundle": bundle}}]}));
        let patched = self.configurations.patch(&self.settings.name, &PatchParams::default(), &patch).await;
        patched.map(drop).context("cannot write the webhook configuration")
    }
}

/// Listens once there is a certificate, and takes up each later one.
pub async fn serve(
    address: SocketAddr,
    router: axum::Router,
    mut served: watch::Receiver<Served>,
) -> Result<()> {
    let first = served.wait_for(Option::is_some).await?.clone().context("no certificate")?;
    let config = RustlsConfig::from_config(first);
    let reloaded = config.clone();
    tokio::spawn(async move {
        while served.changed().await.is_ok() {
            served.borrow_and_update().iter().for_each(|next| reloaded.reload_from_config(next.clone()));
        }
    });
    axum_server::bind_rustls(address, config)
        .serve(router.into_make_service())
        .await
        .with_context(|| format!("cannot serve on {address}"))
}
