//! Kueue's Workloads and their pods go through the webhook.

mod pods;
mod prices;

use super::*;
use crate::api::kueue::{self, API_VERSION};
use crate::api::names::{GPU_SHARES, PRICE, PRICING, REBATE};
use crate::controller::testing::client_with;

#[derive(Clone)]
struct Queued {
    cluster: Cluster,
    /// Each has a LocalQueue of its name.
    queues: Vec<Value>,
    /// The name of a LocalQueue that is stopped.
    on_hold: &'static str,
    flavors: Vec<Value>,
    workloads: Vec<Value>,
}

fn queue(name: &str, resource: &str, quota: u32) -> Value {
    let flavor = json!({"name": "f", "resources": [{"name": resource, "nominalQuota": quota}]});
    let group = json!({"coveredResources": [resource], "flavors": [flavor]});
    json!({"metadata": {"name": name}, "spec": {"resourceGroups": [group]}})
}

fn with_quota(shares: u32) -> Queued {
    Queued {
        cluster: a100s(2),
        queues: vec![queue("q", GPU_SHARES, shares)],
        on_hold: "",
        flavors: vec![json!({"metadata": {"name": "f"}})],
        workloads: Vec::new(),
    }
}

/// Of a JobSet, which has no Job to be read.
fn workload(template: Value, count: u32) -> Value {
    let owner =
        json!({"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "controller": true});
    let set = json!({"name": "main", "count": count, "template": template});
    json!({"apiVersion": API_VERSION, "kind": "Workload",
        "metadata": {"namespace": "lab", "name": "w", "ownerReferences": [owner]},
        "spec": {"queueName": "q", "podSets": [set]}})
}

fn admitted(workload: Value, count: u32, shares: u32) -> Value {
    let assignment =
        json!({"name": "main", "count": count, "resourceUsage": {GPU_SHARES: shares.to_string()}});
    let admission = json!({"clusterQueue": "q", "podSetAssignments": [assignment]});
    merged(workload, json!({"status": {"admission": admission}}))
}

fn overhead(workload: &Value) -> &Value {
    &workload["spec"]["podSets"][0]["template"]["spec"]["overhead"]
}

fn price(workload: &Value) -> u32 {
    28 - (overhead(workload)[REBATE].as_str()).map_or(0, |rebate| rebate.parse().unwrap())
}

fn sentence(workload: &Value) -> &str {
    workload["metadata"]["annotations"][PRICE].as_str().unwrap()
}

fn needing(memory: &str) -> Value {
    merged(
        small_job(),
        json!({"metadata": {"annotations": {names::MEMORY: memory}}}),
    )
}

/// As Kueue has it made for the Workload.
fn of_the_workload(pod: Value) -> Value {
    let metadata = json!({
        "annotations": {kueue::WORKLOAD_ANNOTATION: "w"},
        "labels": {kueue::POD_SET_LABEL: "main"},
        "ownerReferences": [{"kind": "RayCluster", "controller": true}],
    });
    merged(pod, json!({"metadata": metadata}))
}

fn plain(pod: Value) -> Value {
    let spec = json!({"schedulingGates": [{"name": kueue::ADMISSION_GATE}]});
    merged(
        pod,
        json!({"metadata": {"labels": {kueue::QUEUE_LABEL: "q"}}, "spec": spec}),
    )
}

fn is_gated(pod: &Value) -> bool {
    pod["spec"]["schedulingGates"]
        .to_string()
        .contains(names::REQUEUE_GATE)
}

impl Queued {
    fn caches(&self) -> Arc<Caches> {
        let stored = self.workloads.last().cloned();
        let (client, _) = client_with(move |_, path| match (path.rsplit_once('/'), &stored) {
            (Some((_, "w")), Some(workload)) => (200, workload.clone()),
            (Some((_, "kata")), _) => (
                200,
                json!({"metadata": {}, "overhead": {"podFixed": {"cpu": "1"}}}),
            ),
            _ => (404, json!({"code": 404, "reason": "NotFound"})),
        });
        let local = self.queues.iter().map(|queue| {
            let name = &queue["metadata"]["name"];
            let policy = if name == self.on_hold { "Hold" } else { "None" };
            json!({"metadata": {"namespace": "lab", "name": name}, "spec": {"clusterQueue": name, "stopPolicy": policy}})
        });
        let kueue = KueueCaches {
            workloads: store(parsed(&self.workloads)),
            local_queues: store(parsed(&local.collect::<Vec<_>>())),
            cluster_queues: store(parsed(&self.queues)),
            flavors: store(parsed(&self.flavors)),
        };
        Arc::new(Caches {
            client,
            kueue: Some(kueue),
            ..Arc::into_inner(self.cluster.caches()).unwrap()
        })
    }

    async fn admit(&self, object: &Value) -> Value {
        admit(&self.caches(), object).await
    }

    /// As the leader would price it now.
    async fn reprice(&self, json: &Value) -> Value {
        let workload: kueue::Workload = from_value(json.clone()).unwrap();
        let summary = (&workload).into();
        let pricing = self.caches().pricing(&workload, &summary).await.unwrap();
        let patch = pricing.map(|pricing| pricing.patch(&workload, &summary));
        let patch: json_patch::Patch = from_value(patch.unwrap_or_default().into()).unwrap();
        let mut json = json.clone();
        json_patch::patch(&mut json, &patch).unwrap();
        json
    }

    /// Each is priced as it comes.
    async fn with_waiting(mut self, count: usize, queue: &str) -> Self {
        for number in 0..count {
            let change = json!({"metadata": {"name": format!("{queue}{number}")}, "spec": {"queueName": queue}});
            let priced = self.admit(&merged(workload(small_job(), 1), change)).await;
            self.workloads.push(priced);
        }
        self
    }

    async fn price_of_a_small_job(&self) -> u32 {
        price(&self.admit(&workload(small_job(), 1)).await)
    }
}
