//! Keeps a Workload for each plain pod and pod group, and takes Kueue's gates off pods.

use itertools::Itertools;
use serde_json::{Value, json};

use super::*;

pub const MANAGED_LABEL: &str = "kueue.x-k8s.io/managed";
pub const ROLE_ANNOTATION: &str = "kueue.x-k8s.io/role-hash";

fn gates(pod: &Value) -> &[Value] {
    items(&pod["spec"]["schedulingGates"])
}

fn workload_name(pod: &Value) -> String {
    let group = pod["metadata"]["labels"]["kueue.x-k8s.io/pod-group-name"].as_str();
    group.map_or_else(|| format!("pod-{}", name(pod)), String::from)
}

impl StandIn {
    pub(super) async fn follow_pods(&mut self) {
        let is_managed = |pod: &&Value| pod["metadata"]["labels"][MANAGED_LABEL] == "true";
        let managed = self.all("Pod").filter(is_managed).cloned();
        for (workload, pods) in managed.into_group_map_by(workload_name) {
            self.follow_group(&workload, &pods).await;
        }
        let gate = json!({"name": TOPOLOGY_GATE});
        let is_to_place = |pod: &&Value| !is_managed(pod) && gates(pod).contains(&gate);
        let to_place: Vec<_> = self.all("Pod").filter(is_to_place).cloned().collect();
        for pod in to_place {
            let workload = text(&pod["metadata"]["annotations"]["kueue.x-k8s.io/workload"]);
            let assignment = &self.get("Workload", workload)["status"]["admission"];
            let selector = json!({"kubernetes.io/hostname": assignment["node"]});
            self.ungate(&pod, &selector).await;
        }
    }

    /// Pods of one role are charged as the first of them, as it is after all webhooks.
    async fn follow_group(&mut self, own_name: &str, pods: &[Value]) {
        let workload = self.get("Workload", own_name).clone();
        let total = &pods[0]["metadata"]["annotations"]["kueue.x-k8s.io/pod-group-total-count"];
        let has_ended =
            |pod: &Value| ["Succeeded", "Failed"].contains(&text(&pod["status"]["phase"]));
        if workload.is_null() && pods.len() == text(total).parse().unwrap_or(1) {
            let role =
                |pod: &&Value| text(&pod["metadata"]["annotations"][ROLE_ANNOTATION]).to_owned();
            let roles = pods.iter().into_group_map_by(role).into_iter();
            let sets = roles.map(|(role, pods)| json!({"name": role, "count": pods.len(), "template": {"spec": pods[0]["spec"]}}));
            let spec = self.workload_spec(&pods[0], sets.collect());
            let owners = pods
                .iter()
                .map(|pod| owner_reference("Pod", pod, total.is_null()));
            self.create_workload(own_name, owners.collect(), spec).await;
        } else if holds_quota(&workload) && pods.iter().all(has_ended) {
            let admission = &workload["status"]["admission"];
            self.set_status(own_name, admission, &["Finished"]).await;
        } else if holds_quota(&workload) {
            let selector = self.flavor_of(&workload)["nodeLabels"].clone();
            for pod in pods.iter().filter(|pod| !gates(pod).is_empty()) {
                self.ungate(pod, &selector).await;
            }
        }
    }

    async fn ungate(&mut self, pod: &Value, selector: &Value) {
        let others = gates(pod).iter();
        let others = others.filter(|gate| !text(&gate["name"]).starts_with("kueue.x-k8s.io/"));
        let spec = json!({"schedulingGates": others.collect::<Vec<_>>(), "nodeSelector": selector});
        self.patch("Pod", name(pod), json!({"spec": spec})).await;
    }
}
