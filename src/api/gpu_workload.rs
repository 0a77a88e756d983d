//! GpuWorkload: the history of one kind of work in a namespace.

use jiff::Timestamp;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::admitted::Setup;
use crate::frameworks::{Framework, Sighting};
use crate::sizing::Run;
use crate::units::Mib;

/// Holds no settings: a pod's annotations steer its size.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "migfit.io",
    version = "v1alpha1",
    kind = "GpuWorkload",
    doc = "The measured runs of one kind of work, and the slice that they call for.",
    namespaced,
    status = "GpuWorkloadStatus",
    category = "migfit",
    printcolumn = r#"{"name": "Framework", "type": "string", "jsonPath": ".status.framework"}"#,
    printcolumn = r#"{"name": "Runs", "type": "integer", "jsonPath": ".status.totalRuns"}"#,
    printcolumn = r#"{"name": "Peak", "type": "string", "jsonPath": ".status.advice.peak"}"#,
    printcolumn = r#"{"name": "Need", "type": "string", "jsonPath": ".status.advice.need"}"#,
    printcolumn = r#"{"name": "Advice", "type": "string", "jsonPath": ".status.advice.resource"}"#,
    printcolumn = r#"{"name": "Reason", "type": "string", "jsonPath": ".status.advice.reason", "priority": 1}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
pub struct GpuWorkloadSpec {}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct GpuWorkloadStatus {
    /// For an input as large as the latest run's.
    pub advice: Advice,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub framework: Option<Framework>,
    /// A run fell back to the CPU after it was given a JAX fraction, so none is given any more.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub leaves_fraction: bool,
    /// All runs ever recorded, those that the history has dropped included.
    pub total_runs: u64,
    /// The latest runs and the largest, oldest first.
    pub history: Vec<RunRecord>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Advice {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak: Option<Mib>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub need: Option<Mib>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource: Option<String>,
    pub reason: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct RunRecord {
    /// The start of the container's ID.
    pub id: String,
    pub pod: String,
    pub container: String,
    pub node: String,
    /// Where it ran, if it was seen on a GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slice: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decision: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended: Option<Timestamp>,
    #[serde(flatten)]
    pub run: Run,
    #[serde(flatten)]
    pub seen: Sighting,
    #[serde(skip_serializing_if = "Setup::is_empty")]
    pub setup: Setup,
    /// The image's, which the probe must extend.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub python_path: Option<String>,
    /// A JAX program that ran, and never reached the GPU.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub fell_back_to_cpu: bool,
}
