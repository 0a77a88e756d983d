//! The HTTP side of the webhook. It never denies a pod: on any trouble it admits it unchanged, with a warning.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::extract::{DefaultBodyLimit, State};
use axum::routing::post;
use axum::{Extension, Json, Router};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{check, workloads};
use crate::admission::BadInput;
use crate::admission::ClusterSnapshot;
use crate::admission::pricing::Pricing;
use crate::admission::{Decision, admit, concerns_gpus, read_pod};
use crate::api::kueue::{self, Workload};
use crate::cluster::kueue::WorkloadSummary;
use crate::cluster::supervisor::catch_panic;
use crate::text::one_line;

/// The API server takes objects of up to 3 MiB.
const LARGEST_BODY: usize = 4 << 20;
/// Less than the chart's `timeoutSeconds`, so that the pod's creator still gets a warning.
const TIMEOUT: Duration = Duration::from_secs(3);

pub trait Source: Send + Sync + 'static {
    /// migfit's own, whose pods are never touched.
    fn own_namespace(&self) -> &str;
    fn snapshot(
        &self,
        namespace: &str,
        pod: &Pod,
    ) -> impl Future<Output = Result<ClusterSnapshot>> + Send;
    /// With the pod as it will be stored, so that the next decision counts it.
    fn note_admitted(&self, _pod: &Pod) {}
    /// What a new pod takes over from the one that it replaces.
    fn inherited_annotations(&self, _pod: &Pod) -> BTreeMap<String, String> {
        BTreeMap::new()
    }
    /// Absent if the Workload is to stay as it is.
    fn pricing(
        &self,
        _workload: &Workload,
        _summary: &WorkloadSummary,
    ) -> impl Future<Output = Result<Option<Pricing>>> + Send {
        async { Ok(None) }
    }
}

#[derive(Deserialize)]
struct AdmissionReview {
    request: AdmissionRequest,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct AdmissionRequest {
    uid: String,
    #[serde(default)]
    operation: String,
    #[serde(default)]
    namespace: String,
    #[serde(default)]
    object: Value,
    dry_run: Option<bool>,
}

impl AdmissionRequest {
    fn is_for_a_workload(&self) -> bool {
        self.object["apiVersion"] == kueue::API_VERSION
    }

    /// A controller's pod has only the start of a name at this point.
    fn pod_name(&self) -> Option<&str> {
        let metadata = &self.object["metadata"];
        metadata["name"]
            .as_str()
            .or(metadata["generateName"].as_str())
    }
}

/// What became of a pod. It rides on the response, for whoever counts them.
#[derive(Clone, Copy, Debug, Default, PartialEq, strum::EnumIter, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum AdmissionOutcome {
    /// Some container asks for another device than it did, or for none.
    Rewritten,
    Kept,
    /// It is none of migfit's business.
    #[default]
    Ignored,
    BadInput,
    Error,
    /// The call lacked the token.
    Refused,
}

#[derive(Default)]
struct Mutation {
    outcome: AdmissionOutcome,
    patch: json_patch::Patch,
    warnings: Vec<String>,
}

pub fn router<S: Source>(source: Arc<S>) -> Router {
    Router::new()
        .route("/mutate", post(mutate::<S>))
        .route("/mutate/{token}", post(mutate::<S>))
        .layer(DefaultBodyLimit::max(LARGEST_BODY))
        .with_state(source)
}

async fn mutate<S: Source>(
    State(source): State<Arc<S>>,
    Json(AdmissionReview { request }): Json<AdmissionReview>,
) -> (Extension<AdmissionOutcome>, Json<Value>) {
    let mutation = match catch_panic(mutation(&*source, &request)).await {
        Ok(Ok(mutation)) => mutation,
        Ok(Err(error)) => unchanged(&request, &error),
        // The panic hook has logged the cause, which is not for the pod's creator.
        Err(_) => unchanged(&request, &anyhow::anyhow!("an internal error")),
    };
    (
        Extension(mutation.outcome),
        Json(response(&request, &mutation)),
    )
}

fn unchanged(request: &AdmissionRequest, error: &anyhow::Error) -> Mutation {
    if request.is_for_a_workload() {
        // Only Kueue would see a warning. The leader prices it, if it then still waits.
        tracing::warn!(
            namespace = request.namespace,
            workload = request.pod_name(),
            error = format!("{error:#}"),
            "admitted a Workload unpriced"
        );
        return Mutation::default();
    }
    tracing::warn!(
        namespace = request.namespace,
        pod = request.pod_name(),
        error = format!("{error:#}"),
        "admitted a pod unchanged"
    );
    let outcome = if error.is::<BadInput>() {
        AdmissionOutcome::BadInput
    } else {
        AdmissionOutcome::Error
    };
    Mutation {
        outcome,
        patch: json_patch::Patch::default(),
        warnings: vec![format!("left the pod unchanged: {error:#}")],
    }
}

fn response(request: &AdmissionRequest, mutation: &Mutation) -> Value {
    let warnings: Vec<_> = mutation
        .warnings
        .iter()
        .map(|text| one_line(&format!("migfit: {text}"), 400))
        .collect();
    let mut response = json!({"uid": request.uid, "allowed": true, "warnings": warnings});
    if !mutation.patch.is_empty() {
        response["patchType"] = "JSONPatch".into();
        response["patch"] = json!(ByteString(json!(mutation.patch).to_string().into_bytes()));
    }
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
}

async fn mutation(source: &impl Source, request: &AdmissionRequest) -> Result<Mutation> {
    let is_exempt = ["kube-system", source.own_namespace()].contains(&request.namespace.as_str());
    if request.is_for_a_workload() && !is_exempt {
        let is_new = request.operation == "CREATE";
        let patch = workloads::patch(source, &request.namespace, &request.object, is_new);
        let patch = tokio::time::timeout(TIMEOUT, patch).await;
        return Ok(Mutation {
            patch: patch.context("the API server was slow")??,
            ..Mutation::default()
        });
    }
    if request.operation != "CREATE" || is_exempt {
        return Ok(Mutation::default());
    }
    if let Some(patch) = check::answer(&request.object) {
        return Ok(Mutation {
            patch,
            ..Mutation::default()
        });
    }
    let (mut pod, unknown_fields) = read_pod(&request.object)?;
    if !concerns_gpus(&pod) {
        return Ok(Mutation::default());
    }
    let inherited = source.inherited_annotations(&pod);
    pod.annotations_mut().extend(inherited.clone());
    let cluster = tokio::time::timeout(TIMEOUT, source.snapshot(&request.namespace, &pod))
        .await
        .context("the API server was slow")??;
    let (mut changed, decision) = admit(&request.object, &pod, &cluster)?;
    for (key, value) in inherited {
        changed["metadata"]["annotations"][key] = value.into();
    }
    log_decision(request, &decision);
    if request.dry_run != Some(true) {
        let (mut admitted, _) = read_pod(&changed)?;
        admitted.metadata.namespace = Some(request.namespace.clone());
        source.note_admitted(&admitted);
    }
    let outcome = outcome(&decision);
    let mut warnings = decision.warnings;
    warnings.extend(unknown_fields);
    Ok(Mutation {
        outcome,
        patch: json_patch::diff(&request.object, &changed),
        warnings,
    })
}

fn outcome(decision: &Decision) -> AdmissionOutcome {
    let containers = &decision.containers;
    if containers.is_empty() {
        AdmissionOutcome::Ignored
    } else if containers
        .iter()
        .any(|container| container.admitted.request.is_some())
    {
        AdmissionOutcome::Rewritten
    } else {
        AdmissionOutcome::Kept
    }
}

fn log_decision(request: &AdmissionRequest, decision: &Decision) {
    for container in &decision.containers {
        tracing::debug!(
            namespace = request.namespace,
            pod = request.pod_name(),
            container = container.name,
            workload = container.admitted.workload,
            resource = container.given.as_ref().map(ToString::to_string),
            decision = container.sentence,
            "decided"
        );
    }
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

        async fn snapshot(&self, namespace: &str, pod: &Pod) -> Result<ClusterSnapshot> {
            anyhow::ensure!(namespace != "unreadable");
            Ok(assumed::snapshot(
                &catalog::model("a100-80gb").unwrap(),
                pod,
                None,
            ))
        }
    }

    fn review(namespace: &str, metadata: Value, gpus: &str) -> String {
        let container = json!({"name": "main", "resources": {"limits": {"nvidia.com/gpu": gpus}}});
        let pod = json!({"metadata": metadata, "spec": {"containers": [container]}});
        json!({"request": {"uid": "u", "operation": "CREATE", "namespace": namespace, "object": pod}})
            .to_string()
    }

    async fn send(body: String) -> (StatusCode, Option<AdmissionOutcome>) {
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
            (StatusCode::OK, Some(AdmissionOutcome::Rewritten))
        );
        assert_eq!(
            send(padded((4 << 20) + 1)).await,
            (StatusCode::PAYLOAD_TOO_LARGE, None)
        );
    }

    #[tokio::test]
    async fn a_decision_is_logged_without_the_pods_variables() {
        let log = crate::controller::testing::CapturedLog::start();
        let review = review("lab", json!({"generateName": "train-"}), "1");
        let mut review: Value = serde_json::from_str(&review).unwrap();
        review["request"]["object"]["spec"]["containers"][0]["env"] = json!([
            {"name": "TOKEN", "value": "secret"},
            {"name": "PYTHONPATH", "value": "secret"},
            {"name": "XLA_PYTHON_CLIENT_MEM_FRACTION", "value": "secret"},
        ]);
        send(review.to_string()).await;
        let text = log.text();
        let start = r#"decided namespace="lab" pod="train-" container="main" workload="#;
        assert!(text.contains(start), "{text}");
        assert!(
            text.contains(r#"resource="nvidia.com/mig-7g.80gb" decision="#),
            "{text}"
        );
        assert!(!text.contains("secret"), "{text}");
    }

    #[tokio::test]
    async fn each_answer_says_what_became_of_the_pod() {
        for (namespace, metadata, gpus, outcome) in [
            ("lab", json!({}), "2", AdmissionOutcome::Kept),
            (
                "lab",
                json!({"labels": {"migfit.io/mode": "measure"}}),
                "1",
                AdmissionOutcome::Kept,
            ),
            (
                "lab",
                json!({"labels": {"migfit.io/mode": "off"}}),
                "1",
                AdmissionOutcome::Ignored,
            ),
            ("own", json!({}), "1", AdmissionOutcome::Ignored),
            (
                "lab",
                json!({"annotations": {"migfit.io/memory": "8GB"}}),
                "1",
                AdmissionOutcome::BadInput,
            ),
            ("unreadable", json!({}), "1", AdmissionOutcome::Error),
        ] {
            assert_eq!(
                send(review(namespace, metadata, gpus)).await,
                (StatusCode::OK, Some(outcome))
            );
        }
    }
}
