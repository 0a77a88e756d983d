//! The HTTP side of the webhook. It never denies a pod: on any trouble it admits it unchanged, with a warning.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use axum::extract::{DefaultBodyLimit, State};
use axum::routing::post;
use axum::{Json, Router};
use futures::FutureExt;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Pod;
use serde::Deserialize;
use serde_json::{Value, json};

use super::facts::Facts;
use super::review::{admit, read_pod};
use crate::api::pods;

/// The API server takes objects of up to 3 MiB.
const LARGEST_BODY: usize = 4 << 20;
/// Less than the chart's `timeoutSeconds`, so that the pod's creator still gets a warning.
const PATIENCE: Duration = Duration::from_secs(3);

pub trait Source: Send + Sync + 'static {
    /// migfit's own, whose pods are never touched.
    fn own_namespace(&self) -> &str;
    fn facts(&self, namespace: &str, pod: &Pod) -> impl Future<Output = Result<Facts>> + Send;
}

#[derive(Deserialize)]
struct Review {
    request: Request,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    uid: String,
    #[serde(default)]
    operation: String,
    #[serde(default)]
    namespace: String,
    #[serde(default)]
    object: Value,
}

#[derive(Default)]
struct Answer {
    patch: json_patch::Patch,
    warnings: Vec<String>,
}

pub fn router<S: Source>(source: Arc<S>) -> Router {
    Router::new()
        .route("/mutate", post(mutate::<S>))
        .layer(DefaultBodyLimit::max(LARGEST_BODY))
        .with_state(source)
}

async fn mutate<S: Source>(
    State(source): State<Arc<S>>,
    Json(Review { request }): Json<Review>,
) -> Json<Value> {
    let answer = AssertUnwindSafe(answer(&*source, &request)).catch_unwind().await;
    let answer = answer.unwrap_or_else(|_| Err(anyhow!("an internal error"))).unwrap_or_else(|error| {
        tracing::warn!(
            namespace = request.namespace,
            error = format!("{error:#}"),
            "admitted a pod unchanged"
        );
        Answer { warnings: vec![format!("left the pod unchanged: {error:#}")], ..Answer::default() }
    });
    let warnings: Vec<_> =
        answer.warnings.iter().map(|text| crate::api::one_line(&format!("migfit: {text}"), 400)).collect();
    let mut response = json!({"uid": request.uid, "allowed": true, "warnings": warnings});
    if !answer.patch.is_empty() {
        response["patchType"] = "JSONPatch".into();
        response["patch"] = json!(ByteString(json!(answer.patch).to_string().into_bytes()));
    }
    Json(json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}))
}

async fn answer(source: &impl Source, request: &Request) -> Result<Answer> {
    if request.operation != "CREATE"
        || ["kube-system", source.own_namespace()].contains(&request.namespace.as_str())
    {
        return Ok(Answer::default());
    }
    let (pod, unknown_fields) = read_pod(&request.object)?;
    if pods::pod_gpus(&pod).is_empty() {
        return Ok(Answer::default());
    }
    let facts = tokio::time::timeout(PATIENCE, source.facts(&request.namespace, &pod)).await;
    let admission = admit(&request.object, &pod, &facts.context("the API server was slow")??)?;
    let warnings = admission.decision.warnings.into_iter().chain(unknown_fields).collect();
    Ok(Answer { patch: json_patch::diff(&request.object, &admission.pod), warnings })
}
