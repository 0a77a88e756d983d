//! An API server on loopback that stores objects, lists them and streams their changes.
//!
//! It applies no selector and checks nothing. The tests in `tests/cluster` have the real one.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use futures::StreamExt;
use serde_json::{Value, json};
use tokio::sync::broadcast;
use tokio_stream::wrappers::BroadcastStream;

pub struct ApiServer {
    store: Store,
    folder: tempfile::TempDir,
    _runtime: tokio::runtime::Runtime,
}

#[derive(Clone)]
struct Store {
    objects: Arc<Mutex<Vec<Value>>>,
    changes: broadcast::Sender<Value>,
}

impl ApiServer {
    pub fn with(objects: Vec<Value>) -> Self {
        let store = Store {
            objects: Arc::default(),
            changes: broadcast::Sender::new(1024),
        };
        for object in objects {
            store.save(object);
        }
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let listener = runtime
            .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
            .unwrap();
        let kubeconfig = json!({
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "namespace": "lab"}}],
            "clusters": [{"name": "test", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}}],
        });
        let router = axum::Router::new()
            .fallback(answer)
            .with_state(store.clone());
        runtime.spawn(axum::serve(listener, router).into_future());
        let server = Self {
            store,
            folder: tempfile::tempdir().unwrap(),
            _runtime: runtime,
        };
        std::fs::write(server.kubeconfig(), kubeconfig.to_string()).unwrap();
        server
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.folder.path().join("kubeconfig")
    }

    pub fn list(&self, plural: &str) -> Vec<Value> {
        self.store.list(plural)
    }
}

fn plural_of(object: &Value) -> String {
    format!("{}s", object["kind"].as_str().unwrap().to_lowercase())
}

impl Store {
    fn list(&self, plural: &str) -> Vec<Value> {
        let objects = self.objects.lock().unwrap();
        objects
            .iter()
            .filter(|object| plural_of(object) == plural)
            .cloned()
            .collect()
    }

    fn save(&self, mut object: Value) -> Value {
        object["metadata"]["resourceVersion"] = "1".into();
        let mut objects = self.objects.lock().unwrap();
        objects.retain(|old| {
            old["kind"] != object["kind"] || old["metadata"]["name"] != object["metadata"]["name"]
        });
        objects.push(object.clone());
        // Sending fails only if no one watches.
        let _ = self.changes.send(object.clone());
        object
    }

    /// Starts with what is stored, so that no change is lost between a list and its watch.
    fn watch(&self, plural: String) -> Body {
        let changes = BroadcastStream::new(self.changes.subscribe()).map(Result::unwrap);
        let lines = futures::stream::iter(self.list(&plural))
            .chain(changes)
            .filter(move |object| std::future::ready(plural_of(object) == plural))
            .map(|object| {
                Ok::<_, Infallible>(format!(
                    "{}\n",
                    json!({"type": "MODIFIED", "object": object})
                ))
            });
        Body::from_stream(lines)
    }
}

async fn answer(State(store): State<Store>, method: Method, uri: Uri, body: Bytes) -> Response {
    let parts: Vec<_> = uri
        .path()
        .split('/')
        .filter(|part| !part.is_empty())
        .collect();
    let (plural, name) = match &parts[if parts[0] == "api" { 2 } else { 3 }..] {
        ["namespaces", _, plural, rest @ ..] | [plural, rest @ ..] => (*plural, rest.first()),
        [] => return not_found(),
    };
    let sent = || serde_json::from_slice::<Value>(&body).unwrap();
    let Some(name) = name else {
        return if method == Method::POST {
            Json(store.save(sent())).into_response()
        } else if uri
            .query()
            .is_some_and(|query| query.contains("watch=true"))
        {
            store.watch(plural.into()).into_response()
        } else {
            Json(json!({"metadata": {"resourceVersion": "1"}, "items": store.list(plural)}))
                .into_response()
        };
    };
    let Some(mut object) = store
        .list(plural)
        .into_iter()
        .find(|object| object["metadata"]["name"] == *name)
    else {
        return not_found();
    };
    match method {
        Method::PUT => object = store.save(sent()),
        Method::PATCH => {
            match serde_json::from_value::<json_patch::Patch>(sent()) {
                Ok(patch) => json_patch::patch(&mut object, &patch).unwrap(),
                Err(_) => json_patch::merge(&mut object, &sent()),
            }
            object = store.save(object);
        }
        _ => {}
    }
    Json(object).into_response()
}

fn not_found() -> Response {
    let status = json!({"kind": "Status", "status": "Failure", "reason": "NotFound", "message": "not found", "code": 404});
    (StatusCode::NOT_FOUND, Json(status)).into_response()
}
