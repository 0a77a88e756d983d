//! Suspends a queued Job, gates a queued pod, and refuses a change to the pod sets of a Workload that holds quota.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;

use axum::extract::Path as UrlPath;
use axum::routing::post;
use axum::{Json, Router};
use axum_server::tls_rustls::RustlsConfig;
use k8s_openapi::ByteString;
use serde_json::{Value, json};

use super::pods::{MANAGED_LABEL, ROLE_ANNOTATION};
use super::*;
use crate::kueue::install::WEBHOOK_ADDRESS;

pub async fn serve(state: PathBuf) {
    let tls = RustlsConfig::from_pem_file(state.join("api.crt"), state.join("api.key"));
    let address: std::net::SocketAddr = WEBHOOK_ADDRESS.parse().unwrap();
    let router = Router::new().route("/{path}", post(review));
    let server = axum_server::bind_rustls(address, tls.await.unwrap());
    server.serve(router.into_make_service()).await.unwrap();
}

async fn review(UrlPath(path): UrlPath<String>, Json(review): Json<Value>) -> Json<Value> {
    let request = &review["request"];
    let (object, old) = (&request["object"], &request["oldObject"]);
    let is_refused = holds_quota(old) && object["spec"]["podSets"] != old["spec"]["podSets"];
    let mut response = json!({"uid": request["uid"], "allowed": !is_refused});
    if path.starts_with("mutate") && object["metadata"]["labels"][QUEUE_LABEL].is_string() {
        let patch = json_patch::diff(object, &merged(object.clone(), hold(object)));
        response["patchType"] = "JSONPatch".into();
        response["patch"] = json!(ByteString(patch.to_string().into()));
    }
    Json(
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}),
    )
}

fn hold(object: &Value) -> Value {
    if object["kind"] != "Pod" {
        return json!({"spec": {"suspend": true}});
    }
    // Before migfit has renamed the request.
    let resources = object["spec"]["containers"][0]["resources"].to_string();
    let role = BuildHasherDefault::<DefaultHasher>::default().hash_one(resources);
    json!({
        "metadata": {"labels": {MANAGED_LABEL: "true"}, "annotations": {ROLE_ANNOTATION: format!("{role:x}")}},
        "spec": {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}, {"name": TOPOLOGY_GATE}]},
    })
}
