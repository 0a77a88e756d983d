//! Keeps the webhook's certificate in its Secret, in the webhook configuration, and on the listener.
//! Where cert-manager does the first two, it only reads them.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Patch, PatchParams, PostParams};
use kube::runtime::reflector::Store;
use kube::{Api, Client};
use serde_json::json;
use tokio::sync::watch;

use super::certificate::{Certificate, Certificates};
use super::tls::ServingCertificate;
use crate::cluster::supervisor::Supervisor;
use crate::cluster::watch::{Trigger, is_warm, named, reflect};
use crate::controller::settings::ControllerSettings;

/// For every API server to load a new bundle.
const PROPAGATION: Duration = Duration::from_secs(1);

pub struct CertRotator {
    settings: ControllerSettings,
    secrets: Api<Secret>,
    configurations: Api<MutatingWebhookConfiguration>,
    secret: Store<Secret>,
    configuration: Store<MutatingWebhookConfiguration>,
    trigger: Trigger,
    is_leader: watch::Receiver<bool>,
    listeners: watch::Sender<Option<ServingCertificate>>,
    serving: Option<Certificate>,
    /// Logged once, not on each pass.
    last_obstacle: String,
}

impl CertRotator {
    pub fn new(
        supervisor: &mut Supervisor,
        client: Client,
        settings: ControllerSettings,
        is_leader: watch::Receiver<bool>,
    ) -> Self {
        let secrets = Api::namespaced(client.clone(), &settings.namespace);
        let configurations = Api::all(client);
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
            listeners: watch::Sender::default(),
            serving: None,
            last_obstacle: String::new(),
        }
    }

    /// Holds no certificate until the first is ready.
    pub fn subscribe(&self) -> watch::Receiver<Option<ServingCertificate>> {
        self.listeners.subscribe()
    }

    pub async fn run(mut self) -> Result<()> {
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
            return self.rotate_own(&secret, &webhook.name, &trusted).await;
        }
        match Certificate::issued(&secret.data.clone().unwrap_or_default(), &trusted) {
            Ok(issued) => self.serve(&issued).await?,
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

    async fn serve(&mut self, certificate: &Certificate) -> Result<()> {
        self.last_obstacle.clear();
        if self.serving.as_ref() != Some(certificate) {
            tokio::time::sleep(PROPAGATION).await;
            let served = ServingCertificate {
                config: certificate.server_config()?,
                expiry: certificate.expiry()?,
            };
            tracing::info!(expiry = %served.expiry, "serving a new certificate");
            self.listeners.send_replace(Some(served));
            self.serving = Some(certificate.clone());
        }
        Ok(())
    }

    async fn rotate_own(
        &mut self,
        secret: &Secret,
        webhook: &str,
        trusted: &ByteString,
    ) -> Result<()> {
        let certificates = Certificates::from_secret(&secret.data.clone().unwrap_or_default());
        if let Some(newest) = certificates.newest_trusted_by(trusted) {
            self.serve(newest).await?;
        }
        // When an upgrade turns cert-manager off, the leader is an old replica that writes no certificate, and
        // it stays until a new one is ready. So a replica that has nothing to serve does not wait for it.
        if self.serving.is_some() && !*self.is_leader.borrow() {
            return Ok(());
        }
        let settings = &self.settings;
        let dns_name = format!("{}.{}.svc", settings.name, settings.namespace);
        let now = jiff::Timestamp::now();
        if let Some(renewed) =
            certificates.renewed(&dns_name, now, settings.certificate_lifetime)?
        {
            self.store(secret.clone(), &renewed).await?;
        } else if *trusted != certificates.bundle() {
            self.trust(webhook, certificates.bundle()).await?;
        }
        Ok(())
    }

    async fn store(&self, mut secret: Secret, certificates: &Certificates) -> Result<()> {
        secret.data = Some(certificates.to_secret());
        let params = PostParams::default();
        match self
            .secrets
            .replace(&self.settings.name, &params, &secret)
            .await
        {
            Ok(_) => Ok(()),
            // Another replica was first.
            Err(kube::Error::Api(status)) if status.is_conflict() => Ok(()),
            Err(error) => Err(error).context("cannot write the Secret"),
        }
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
