//! The plain HTTP port, for the kubelet's probes and for Prometheus.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use tokio::sync::watch;

use super::caches::Caches;
use super::metrics::{CONTENT_TYPE, Census, Metrics, Present};
use super::webhook::tls::Served;

#[derive(Clone)]
pub struct Replica {
    pub caches: Arc<Caches>,
    pub metrics: Metrics,
    pub served: watch::Receiver<Option<Served>>,
    /// Not the election's own receiver, which would keep the Lease for as long as a connection stays open.
    pub is_leading: watch::Receiver<bool>,
}

pub fn router(replica: Replica) -> Router {
    Router::new()
        .route("/livez", get(async || StatusCode::OK))
        .route("/readyz", get(ready))
        .route("/metrics", get(scrape))
        .with_state(replica)
}

async fn ready(State(replica): State<Replica>) -> StatusCode {
    if replica.caches.is_warm() && replica.served.borrow().is_some() {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    }
}

async fn scrape(
    State(Replica {
        caches,
        metrics,
        served,
        is_leading,
    }): State<Replica>,
) -> impl IntoResponse {
    let (is_leader, now) = (*is_leading.borrow(), jiff::Timestamp::now());
    let certificate_expiry = served.borrow().as_ref().map(|served| served.expiry);
    // A large cluster takes a while to count, and the webhook must not wait for that.
    let text = tokio::task::block_in_place(|| {
        let census = is_leader.then(|| {
            Census::take(
                &caches.gpu_nodes_with_nodes(),
                &caches.pods.state(),
                |pod| caches.is_managed(pod),
                now,
            )
        });
        metrics.expose(Present {
            is_leader,
            certificate_expiry,
            census,
        })
    });
    text.map(|text| ([(header::CONTENT_TYPE, CONTENT_TYPE)], text))
        .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}
