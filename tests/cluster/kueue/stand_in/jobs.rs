//! Keeps one Workload for each queued Job, and runs the Job only while that holds quota.

use serde_json::{Value, json};

use super::*;

fn pod_sets(kind: &str, job: &Value) -> Vec<Value> {
    let set = |name: &str, count: u64, template: &Value| json!({"name": name, "count": count, "template": template});
    let number = |value: &Value| value.as_u64().unwrap_or(1);
    let spec = &job["spec"];
    match kind {
        "Job" => vec![set("main", number(&spec["parallelism"]), &spec["template"])],
        "JobSet" => {
            let of = |jobs: &Value| {
                let job = &jobs["template"]["spec"];
                let count = number(&jobs["replicas"]) * number(&job["parallelism"]);
                set(text(&jobs["name"]), count, &job["template"])
            };
            items(&spec["replicatedJobs"]).iter().map(of).collect()
        }
        _ => {
            let ray = &spec["rayClusterSpec"];
            let workers = items(&ray["workerGroupSpecs"]).iter().map(|group| {
                let name = text(&group["groupName"]);
                set(name, number(&group["replicas"]), &group["template"])
            });
            let head = set("head", 1, &ray["headGroupSpec"]["template"]);
            [head].into_iter().chain(workers).collect()
        }
    }
}

/// Overhead is not compared.
fn are_equivalent(a: &[Value], b: &[Value]) -> bool {
    let compared = |set: &Value| json!([set["count"], set["template"]["spec"]["containers"]]);
    a.iter().map(compared).eq(b.iter().map(compared))
}

impl StandIn {
    pub(super) async fn follow_jobs(&mut self) {
        for (_, kind) in &QUEUED_KINDS[1..] {
            let is_open = |job: &&Value| {
                let workload = self.get("Workload", &workload_name(kind, job));
                job["metadata"]["labels"][QUEUE_LABEL].is_string()
                    && !has_condition(workload, "Finished")
            };
            let jobs: Vec<_> = self.all(kind).filter(is_open).cloned().collect();
            for job in jobs {
                self.follow_job(kind, &job).await;
            }
        }
    }

    async fn follow_job(&mut self, kind: &'static str, job: &Value) {
        let own_name = workload_name(kind, job);
        let workload = self.get("Workload", &own_name).clone();
        let sets = pod_sets(kind, job);
        let queue = &job["metadata"]["labels"][QUEUE_LABEL];
        let is_suspended = job["spec"]["suspend"] == true;
        if workload.is_null() {
            let owners = vec![owner_reference(kind, job, true)];
            let spec = self.workload_spec(job, sets);
            self.create_workload(&own_name, owners, spec).await;
        } else if has_condition(job, "Complete") || has_condition(job, "Failed") {
            let admission = &workload["status"]["admission"];
            self.set_status(&own_name, admission, &["Finished"]).await;
        } else if !holds_quota(&workload) {
            if !is_suspended {
                self.suspend(kind, job).await;
            } else if !are_equivalent(&sets, items(&workload["spec"]["podSets"])) {
                let spec = self.workload_spec(job, sets);
                self.patch("Workload", &own_name, json!({"spec": spec}))
                    .await;
            } else if workload["spec"]["queueName"] != *queue {
                let spec = json!({"spec": {"queueName": queue}});
                self.patch("Workload", &own_name, spec).await;
            }
        } else if !are_equivalent(&sets, items(&workload["spec"]["podSets"])) {
            self.suspend(kind, job).await;
            _ = self.apis["Workload"]
                .delete(&own_name, &Default::default())
                .await;
        } else if is_evicted(&workload) {
            if !is_suspended {
                self.suspend(kind, job).await;
            } else if job["status"]["active"].as_u64().unwrap_or(0) == 0 {
                self.set_status(&own_name, &Value::Null, &[]).await;
            }
        } else if is_suspended {
            self.resume(kind, job, &workload).await;
        }
    }

    async fn suspend(&mut self, kind: &'static str, job: &Value) {
        self.patch(kind, name(job), json!({"spec": {"suspend": true}}))
            .await;
    }

    /// The overhead never reaches the Job.
    async fn resume(&mut self, kind: &'static str, job: &Value, workload: &Value) {
        let flavor = self.flavor_of(workload);
        let mut template = json!({
            "metadata": {
                "annotations": {"kueue.x-k8s.io/workload": name(workload)},
                "labels": {"kueue.x-k8s.io/podset": "main"},
            },
            "spec": {"nodeSelector": flavor["nodeLabels"]},
        });
        if flavor["topologyName"].is_string() {
            let annotations = &mut template["metadata"]["annotations"];
            annotations["kueue.x-k8s.io/podset-unconstrained-topology"] = "true".into();
            template["spec"]["schedulingGates"] = json!([{"name": TOPOLOGY_GATE}]);
        }
        let template = (kind == "Job").then_some(template);
        let spec = json!({"spec": {"suspend": false, "template": template}});
        self.patch(kind, name(job), spec).await;
    }
}

fn workload_name(kind: &str, job: &Value) -> String {
    format!("{}-{}", kind.to_lowercase(), name(job))
}
