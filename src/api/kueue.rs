//! Kueue's names and resources, as far as migfit reads them.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{PodTemplateSpec, Toleration};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope};
use kube::api::ObjectMeta;
use serde::Deserialize;

pub const GROUP: &str = "kueue.x-k8s.io";
pub const API_VERSION: &str = "kueue.x-k8s.io/v1beta2";
pub const PREFIX: &str = "kueue.x-k8s.io/";

pub const QUEUE_LABEL: &str = "kueue.x-k8s.io/queue-name";
pub const MAX_SECONDS_LABEL: &str = "kueue.x-k8s.io/max-exec-time-seconds";
pub const ELASTIC_ANNOTATION: &str = "kueue.x-k8s.io/elastic-job";

/// Kueue puts these two on the pods of what it has admitted.
pub const WORKLOAD_ANNOTATION: &str = "kueue.x-k8s.io/workload";
pub const POD_SET_LABEL: &str = "kueue.x-k8s.io/podset";

/// On a pod that Kueue queues by itself, or with its group.
pub const ADMISSION_GATE: &str = "kueue.x-k8s.io/admission";
/// A label or an annotation.
pub const POD_GROUP: &str = "kueue.x-k8s.io/pod-group-name";
pub const SUSPENDING_PARENT: &str = "kueue.x-k8s.io/pod-suspending-parent";
/// A Job's pod has one of these exactly if it is placed by topology.
pub const TOPOLOGY_ANNOTATIONS: [&str; 3] = [
    "kueue.x-k8s.io/podset-required-topology",
    "kueue.x-k8s.io/podset-preferred-topology",
    "kueue.x-k8s.io/podset-unconstrained-topology",
];

pub type ResourceList = BTreeMap<String, Quantity>;

macro_rules! kueue_resource {
    ($kind:ident, $plural:literal, $scope:ty) => {
        impl k8s_openapi::Resource for $kind {
            const API_VERSION: &str = API_VERSION;
            const GROUP: &str = GROUP;
            const KIND: &str = stringify!($kind);
            const VERSION: &str = "v1beta2";
            const URL_PATH_SEGMENT: &str = $plural;
            type Scope = $scope;
        }

        impl k8s_openapi::Metadata for $kind {
            type Ty = ObjectMeta;

            fn metadata(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    };
}

kueue_resource!(Workload, "workloads", NamespaceResourceScope);
kueue_resource!(LocalQueue, "localqueues", NamespaceResourceScope);
kueue_resource!(ClusterQueue, "clusterqueues", ClusterResourceScope);
kueue_resource!(ResourceFlavor, "resourceflavors", ClusterResourceScope);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Workload {
    pub metadata: ObjectMeta,
    pub spec: WorkloadSpec,
    pub status: WorkloadStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct WorkloadSpec {
    pub pod_sets: Vec<PodSet>,
    pub queue_name: String,
    pub priority: Option<i32>,
    pub active: Option<bool>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodSet {
    pub name: String,
    pub template: PodTemplateSpec,
    pub count: u32,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct WorkloadStatus {
    pub conditions: Vec<Condition>,
    pub admission: Option<Admission>,
    pub reclaimable_pods: Vec<ReclaimablePods>,
    /// After Kueue's transformations, while it waits.
    pub resource_requests: Vec<PodSetRequest>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Condition {
    #[serde(rename = "type")]
    pub type_: String,
    pub status: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Admission {
    pub cluster_queue: String,
    pub pod_set_assignments: Vec<PodSetAssignment>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PodSetAssignment {
    pub name: String,
    pub count: Option<u32>,
    /// Of all those pods.
    pub resource_usage: ResourceList,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ReclaimablePods {
    pub name: String,
    pub count: u32,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodSetRequest {
    pub resources: ResourceList,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct LocalQueue {
    pub metadata: ObjectMeta,
    pub spec: LocalQueueSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct LocalQueueSpec {
    pub cluster_queue: String,
    pub stop_policy: StopPolicy,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
pub enum StopPolicy {
    #[default]
    None,
    /// `Hold` or `HoldAndDrain`: the queue admits nothing.
    #[serde(other)]
    Stopped,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ClusterQueue {
    pub metadata: ObjectMeta,
    pub spec: ClusterQueueSpec,
}

impl ClusterQueue {
    pub fn covered(&self) -> impl Iterator<Item = &String> {
        let groups = self.spec.resource_groups.iter();
        groups.flat_map(|group| &group.covered_resources)
    }

    /// Each with the name of its flavor.
    pub fn quotas(&self) -> impl Iterator<Item = (&str, &ResourceQuota)> {
        let groups = self.spec.resource_groups.iter();
        let flavors = groups.flat_map(|group| &group.flavors);
        flavors.flat_map(|flavor| flavor.resources.iter().map(|quota| (&*flavor.name, quota)))
    }

    pub fn covers(&self, resource: &str) -> bool {
        self.covered().any(|name| name == resource)
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ClusterQueueSpec {
    pub resource_groups: Vec<ResourceGroup>,
    pub cohort_name: String,
    pub admission_checks_strategy: AdmissionChecksStrategy,
    pub stop_policy: StopPolicy,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct AdmissionChecksStrategy {
    pub admission_checks: Vec<serde::de::IgnoredAny>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ResourceGroup {
    pub covered_resources: Vec<String>,
    pub flavors: Vec<FlavorQuotas>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct FlavorQuotas {
    pub name: String,
    pub resources: Vec<ResourceQuota>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ResourceQuota {
    pub name: String,
    pub nominal_quota: Quantity,
    pub borrowing_limit: Option<Quantity>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ResourceFlavor {
    pub metadata: ObjectMeta,
    pub spec: ResourceFlavorSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ResourceFlavorSpec {
    pub node_labels: BTreeMap<String, String>,
    pub tolerations: Vec<Toleration>,
    pub topology_name: Option<String>,
}
