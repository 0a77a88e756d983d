//! What the controller's tests share. Nothing here opens a socket.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::http::{Request, Response};
use kube::Client;
use kube::client::Body;
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tracing::subscriber::DefaultGuard;

use super::caches::Caches;
use super::events::EventQueue;
use super::metrics::Metrics;
use super::reconcile::ReconcileContext;

/// The path and the body of each call.
pub type ApiCalls = Arc<Mutex<Vec<(String, Value)>>>;

/// Answers every call with a Status of this code and reason.
pub fn client_answering(code: u16, reason: &'static str) -> (Client, ApiCalls) {
    client_with(move |_, _| (code, json!({"code": code, "reason": reason})))
}

/// Answers the calls with these codes and bodies, in turn.
pub fn client_replying(replies: Vec<(u16, Value)>) -> (Client, ApiCalls) {
    client_with(move |earlier_calls, _| replies[earlier_calls].clone())
}

/// `reply` is given the number of earlier calls, and the path.
pub fn client_with(
    reply: impl Fn(usize, &str) -> (u16, Value) + Clone + Send + 'static,
) -> (Client, ApiCalls) {
    let calls = ApiCalls::default();
    let noted = calls.clone();
    let service = tower::service_fn(move |request: Request<Body>| {
        let noted = noted.clone();
        let reply = reply.clone();
        async move {
            let path = request.uri().path().to_owned();
            let body = request.into_body().collect_bytes().await.unwrap();
            let body = serde_json::from_slice(&body).unwrap_or_default();
            let (code, reply) = reply(noted.lock().unwrap().len(), &path);
            noted.lock().unwrap().push((path, body));
            let response = Response::builder()
                .status(code)
                .body(Body::from(reply.to_string().into_bytes()));
            Ok::<_, Infallible>(response.unwrap())
        }
    });
    (Client::new(service, "default"), calls)
}

pub fn offline_client() -> Client {
    client_answering(503, "ServiceUnavailable").0
}

/// Its Events go nowhere.
pub fn context(caches: Caches) -> ReconcileContext {
    let (events, _writer) = EventQueue::new(caches.client.clone());
    ReconcileContext {
        caches: Arc::new(caches),
        metrics: Metrics::default(),
        events,
    }
}

/// False if the condition has not come to hold within a minute.
pub async fn eventually(condition: impl Fn() -> bool) -> bool {
    let poll = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), poll)
        .await
        .is_ok()
}

/// What this thread logs, at the debug level.
pub struct CapturedLog {
    file: NamedTempFile,
    _subscriber: DefaultGuard,
    /// While there is only one subscriber, tracing asks the thread that first reaches a log line
    /// whether it is wanted, and keeps the answer for all threads.
    _second: tracing::Dispatch,
}

impl CapturedLog {
    pub fn start() -> Self {
        let file = NamedTempFile::new().unwrap();
        let subscriber = tracing_subscriber::fmt()
            .with_env_filter("warn,migfit=debug")
            .with_ansi(false)
            .with_writer(file.reopen().unwrap())
            .finish();
        Self {
            file,
            _second: tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new()),
            _subscriber: tracing::subscriber::set_default(subscriber),
        }
    }

    pub fn text(&self) -> String {
        std::fs::read_to_string(self.file.path()).unwrap()
    }
}
