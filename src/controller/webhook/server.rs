//! The HTTP side of the webhook. It never denies a pod: on any trouble it admits it unchanged, with a warning.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use axum::extract::{DefaultBodyLimit, State};
use axum::routing::post;
use axum::{Extension, Json, Router};
use futures::FutureExt;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Pod;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::admission::BadInput;
use crate::admission::facts::Facts;
use crate::admission::{admit, read_pod};
use crate::cluster::pods;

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

/// What became of a pod. It rides on the response, for whoever counts them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Verdict {
    /// Some container asks for another device than it did, or for none.
    Rewritten,
    Kept,
    /// It is none of migfit's business.
    #[default]
    Ignored,
    BadInput,
    Error,
}

#[derive(Default)]
struct Answer {
    verdict: Verdict,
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
) -> (Extension<Verdict>, Json<Value>) {
    let answer = AssertUnwindSafe(answer(&*source, &request))
        .catch_unwind()
        .await;
    let answer = answer
        .unwrap_or_else(|_| Err(anyhow!("an internal error")))
        .unwrap_or_else(|error| {
            tracing::warn!(
                namespace = request.namespace,
                error = format!("{error:#}"),
                "admitted a pod unchanged"
            );
            let verdict = if error.is::<BadInput>() {
                Verdict::BadInput
            } else {
                Verdict::Error
            };
            Answer {
                verdict,
                warnings: vec![format!("left the pod unchanged: {error:#}")],
                ..Answer::default()
            }
        });
    let warnings: Vec<_> = answer
        .warnings
        .iter()
        .map(|text| crate::text::one_line(&format!("migfit: {text}"), 400))
        .collect();
    let mut response = json!({"uid": request.uid, "allowed": true, "warnings": warnings});
    if !answer.patch.is_empty() {
        response["patchType"] = "JSONPatch".into();
        response["patch"] = json!(ByteString(json!(answer.patch).to_string().into_bytes()));
    }
    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response});
    (Extension(answer.verdict), Json(review))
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
    let admission = admit(
        &request.object,
        &pod,
        &facts.context("the API server was slow")??,
    )?;
    let verdict = match &admission.decision.containers[..] {
        [] => Verdict::Ignored,
        containers
            if containers
                .iter()
                .any(|container| container.admitted.request.is_some()) =>
        {
            Verdict::Rewritten
        }
        _ => Verdict::Kept,
    };
    let warnings = admission
        .decision
        .warnings
        .into_iter()
        .chain(unknown_fields)
        .collect();
    Ok(Answer {
        verdict,
        patch: json_patch::diff(&request.object, &admission.pod),
        warnings,
    })
}

#[cfg(test)]
mod tests {
    use axum::body::Body;
    use axum::http::{Request, StatusCode};
    use tower::ServiceExt;

    use super::*;
    use crate::admission::assumed;
    use crate::device::catalog;

    struct Assumed;

    impl Source for Assumed {
        fn own_namespace(&self) -> &str {
            "own"
        }

        async fn facts(&self, namespace: &str, pod: &Pod) -> Result<Facts> {
            anyhow::ensure!(namespace != "unreadable");
            Ok(assumed::facts(&catalog::model("a100-80gb").unwrap(), pod))
        }
    }

    fn review(namespace: &str, metadata: Value, gpus: &str) -> String {
        let container = json!({"name": "main", "resources": {"limits": {"nvidia.com/gpu": gpus}}});
        let pod = json!({"metadata": metadata, "spec": {"containers": [container]}});
        json!({"request": {"uid": "u", "operation": "CREATE", "namespace": namespace, "object": pod}})
            .to_string()
    }

    async fn send(body: String) -> (StatusCode, Option<Verdict>) {
        let request = Request::post("/mutate")
            .header("content-type", "application/json")
            .body(Body::from(body));
        let response = router(Arc::new(Assumed))
            .oneshot(request.unwrap())
            .await
            .unwrap();
        (response.status(), response.extensions().get().copied())
    }

    #[tokio::test]
    async fn a_body_of_4_mib_is_read_and_one_byte_more_is_refused() {
        let review = review("lab", json!({}), "1");
        let padded = |length: usize| review.clone() + &" ".repeat(length - review.len());
        assert_eq!(
            send(padded(4 << 20)).await,
            (StatusCode::OK, Some(Verdict::Rewritten))
        );
        assert_eq!(
            send(padded((4 << 20) + 1)).await,
            (StatusCode::PAYLOAD_TOO_LARGE, None)
        );
    }

    #[tokio::test]
    async fn each_answer_says_what_became_of_the_pod() {
        for (namespace, metadata, gpus, verdict) in [
            ("lab", json!({}), "2", Verdict::Kept),
            (
                "lab",
                json!({"labels": {"migfit.io/mode": "measure"}}),
                "1",
                Verdict::Kept,
            ),
            (
                "lab",
                json!({"labels": {"migfit.io/mode": "off"}}),
                "1",
                Verdict::Ignored,
            ),
            ("own", json!({}), "1", Verdict::Ignored),
            (
                "lab",
                json!({"annotations": {"migfit.io/memory": "8GB"}}),
                "1",
                Verdict::BadInput,
            ),
            ("unreadable", json!({}), "1", Verdict::Error),
        ] {
            assert_eq!(
                send(review(namespace, metadata, gpus)).await,
                (StatusCode::OK, Some(verdict))
            );
        }
    }
}
