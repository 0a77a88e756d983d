//! The plain HTTP port, for the kubelet's probes and for Prometheus.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tokio::net::TcpListener;
use tokio::sync::watch;

use super::caches::Caches;
use super::metrics::{CONTENT_TYPE, ClusterGauges, Metrics, ScrapeState};
use super::webhook::tls::ServingCertificate;

#[derive(Clone)]
pub struct HealthState {
    pub caches: Arc<Caches>,
    pub metrics: Metrics,
    pub certificate: watch::Receiver<Option<ServingCertificate>>,
    /// Not the election's own receiver, which would keep the Lease while a connection stays open.
    pub is_leading: watch::Receiver<bool>,
}

pub async fn serve(address: SocketAddr, state: HealthState) -> Result<()> {
    let router = Router::new()
        .route("/livez", get(async || StatusCode::OK))
        .route("/readyz", get(ready))
        .route("/metrics", get(scrape))
        .with_state(state);
    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address}"))?;
    Ok(axum::serve(listener, router).await?)
}

async fn ready(State(state): State<HealthState>) -> StatusCode {
    if state.caches.is_warm() && state.certificate.borrow().is_some() {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    }
}

async fn scrape(State(state): State<HealthState>) -> Response {
    // A large cluster takes a while to count, and the webhook must not wait for that.
    match tokio::task::block_in_place(|| metrics_text(&state)) {
        Ok(text) => ([(header::CONTENT_TYPE, CONTENT_TYPE)], text).into_response(),
        Err(error) => {
            tracing::warn!(%error, "cannot encode the metrics");
            StatusCode::INTERNAL_SERVER_ERROR.into_response()
        }
    }
}

fn metrics_text(state: &HealthState) -> Result<String, std::fmt::Error> {
    let caches = &state.caches;
    let is_leader = *state.is_leading.borrow();
    let certificate_expiry = state
        .certificate
        .borrow()
        .as_ref()
        .map(|served| served.expiry);
    let leader_gauges = is_leader.then(|| {
        ClusterGauges::count(
            &caches.gpu_nodes_with_nodes(),
            &caches.pods.state(),
            |pod| caches.is_managed(pod),
            jiff::Timestamp::now(),
        )
    });
    state.metrics.expose(ScrapeState {
        certificate_expiry,
        leader_gauges,
    })
}
