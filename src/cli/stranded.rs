//! Waiting pods that ask for a slice which no node offers, as after `restore`.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::Result;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use super::cluster::{list, list_matching};
use super::table::count;
use crate::api::gpu_node::{GpuNode, GpuNodeStatus};
use crate::cluster::inventory::Inventory;
use crate::cluster::no_such_gpu::NoSuchGpuCheck;
use crate::cluster::replacement::{gpus_as_written, obstacle};
use crate::cluster::scheduling::NodeConstraints;
use crate::cluster::{owner, pods};

pub const REMEDY: &str = "Create each again with a request for nvidia.com/gpu, unless another plugin will offer its slice.";

#[derive(Default)]
pub struct WaitingForSlices {
    pub pods: Vec<Pod>,
    pub jobs: Vec<Job>,
}

/// Each pod as `namespace/name`.
#[derive(Debug, Default, PartialEq)]
pub struct Stranded {
    /// The controller replaces them.
    pub replaceable: Vec<String>,
    pub others: Vec<String>,
}

impl WaitingForSlices {
    pub async fn read(client: &Client) -> Result<Self> {
        let unbound = ListParams::default().fields("spec.nodeName=");
        let mut pods = list_matching(Api::<Pod>::all(client.clone()), &unbound).await?;
        pods.retain(|pod| pods::is_waiting(pod) && !pods::demand(pod).profiles.is_empty());
        if pods.is_empty() {
            return Ok(Self::default());
        }
        let jobs = list(Api::all(client.clone())).await?;
        Ok(Self { pods, jobs })
    }

    /// If these were all the nodes.
    pub fn stranded(&self, nodes: &[Node], statuses: &BTreeMap<String, GpuNodeStatus>) -> Stranded {
        let nodes: Vec<_> = nodes.iter().cloned().map(Arc::new).collect();
        let mut with_gpus = Vec::new();
        for node in &nodes {
            let mut gpu_node = GpuNode::new(&node.name_any(), Default::default());
            gpu_node.status = statuses.get(&node.name_any()).cloned();
            with_gpus.push((node.clone(), Arc::new(gpu_node)));
        }
        let inventory = Inventory::new(&with_gpus);
        let mut check = NoSuchGpuCheck::new(&inventory, &nodes);
        let jobs: HashMap<_, _> = self.jobs.iter().map(|job| (job.uid(), job)).collect();
        let mut stranded = Stranded::default();
        for pod in &self.pods {
            let advice = check.advice(&NodeConstraints::of(pod), &pods::pod_gpus(pod));
            if advice.is_none() {
                continue;
            }
            let job_uid = owner::controller(pod, &["Job"]).map(|owner| owner.uid.clone());
            let job = jobs.get(&job_uid).copied();
            let name = format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any());
            if gpus_as_written(pod).is_some() && obstacle(pod, job).is_none() {
                stranded.replaceable.push(name);
            } else {
                stranded.others.push(name);
            }
        }
        stranded
    }
}

/// As in `2 waiting pods (lab/a, lab/b)`. Absent if there are none.
pub fn describe(names: &[String]) -> Option<String> {
    let mut shown: Vec<_> = names.iter().take(3).map(String::as_str).collect();
    if names.len() > shown.len() {
        shown.push("...");
    }
    let pods = count(names.len(), "waiting pod");
    (!names.is_empty()).then(|| format!("{pods} ({})", shown.join(", ")))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::admission::assumed;
    use crate::api::names;
    use crate::device::catalog;

    #[test]
    fn without_its_node_a_pod_is_replaced_only_if_migfit_gave_it_the_slice_and_it_has_an_owner() {
        let slice = "nvidia.com/mig-7g.80gb";
        let rewrite = json!({"from": "nvidia.com/gpu", "to": slice});
        let set = json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "controller": true}]);
        let pod = |name, request: &Value, owners: &Value| {
            let record = json!({"main": {"workload": "w", "request": request}});
            let annotations = json!({names::ADMITTED: record.to_string()});
            let pod = json!({
                "metadata": {"namespace": "lab", "name": name, "annotations": annotations, "ownerReferences": owners},
                "spec": {"containers": [{"name": "main", "resources": {"limits": {slice: "1"}}}]},
            });
            from_value(pod).unwrap()
        };
        let waiting = WaitingForSlices {
            pods: vec![
                pod("given", &rewrite, &set),
                pod("bare", &rewrite, &Value::Null),
                pod("named", &Value::Null, &set),
            ],
            jobs: Vec::new(),
        };
        let (node, gpu_node) = assumed::node("a", &catalog::model("a100-80gb").unwrap(), 1, true);
        let statuses = [("a".to_owned(), gpu_node.status.unwrap())].into();
        assert_eq!(waiting.stranded(&[node], &statuses), Stranded::default());

        let stranded = waiting.stranded(&[], &statuses);
        assert_eq!(stranded.replaceable, ["lab/given"]);
        let others = describe(&stranded.others).unwrap();
        assert_eq!(others, "2 waiting pods (lab/bare, lab/named)");
    }
}
