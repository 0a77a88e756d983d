//! Admits Workloads while their queue's quota lasts.

use std::cmp::Reverse;

use serde_json::{Value, json};

use super::*;

/// By resource. Only whole numbers are read.
type Amounts = BTreeMap<String, i64>;

fn add(sum: &mut Amounts, list: &Value, times: i64) {
    for (resource, amount) in list.as_object().into_iter().flatten() {
        *sum.entry(resource.clone()).or_default() += whole_number(amount) * times;
    }
}

/// Of one pod, before the transformations.
fn requests(set: &Value) -> Amounts {
    let spec = &set["template"]["spec"];
    let mut sum = Amounts::new();
    for container in items(&spec["containers"]) {
        let resources = &container["resources"];
        let requests = resources.get("requests").unwrap_or(&json!({})).clone();
        add(&mut sum, &merged(resources["limits"].clone(), requests), 1);
    }
    add(&mut sum, &spec["overhead"], 1);
    sum
}

fn add_usage(sum: &mut Amounts, admission: &Value, times: i64) {
    for assignment in items(&admission["podSetAssignments"]) {
        add(sum, &assignment["resourceUsage"], times);
    }
}

fn priority(workload: &Value) -> Option<i64> {
    workload["spec"]["priority"].as_i64()
}

impl StandIn {
    pub(super) async fn schedule(&mut self) {
        let waits =
            |it: &&Value| !holds_quota(it) && !is_evicted(it) && !has_condition(it, "Finished");
        let mut waiting: Vec<_> = self.all("Workload").filter(waits).cloned().collect();
        let age = |it: &Value| text(&it["metadata"]["creationTimestamp"]).to_owned();
        waiting.sort_by_key(|workload| (Reverse(priority(workload)), age(workload)));
        for workload in waiting {
            let local = self.get("LocalQueue", text(&workload["spec"]["queueName"]));
            let queue = self.get("ClusterQueue", text(&local["spec"]["clusterQueue"]));
            let Some(admission) = self.admission(&workload, queue) else {
                continue;
            };
            match self.victims(&workload, &admission, queue).as_deref() {
                // With no version check, so it can rest on an older spec.
                Some([]) => {
                    let conditions = ["QuotaReserved", "Admitted"];
                    self.set_status(name(&workload), &admission, &conditions)
                        .await;
                }
                Some(victims) => {
                    for victim in victims.iter().filter(|victim| !is_evicted(victim)) {
                        let admission = &victim["status"]["admission"];
                        self.set_status(name(victim), admission, &["Evicted"]).await;
                    }
                    // What they free is this one's.
                    return;
                }
                None => {}
            }
        }
    }

    /// Absent if it is placed by topology, and no node has what it requests.
    fn admission(&self, workload: &Value, queue: &Value) -> Option<Value> {
        let sets = items(&workload["spec"]["podSets"]);
        let assignments = sets.iter().map(|set| {
            let mut charge = Amounts::new();
            for (input, amount) in requests(set) {
                let mut all = items(&self.transformations).iter();
                match all.find(|transformation| transformation["input"] == input) {
                    Some(transformation) => add(&mut charge, &transformation["outputs"], amount),
                    None => add(&mut charge, &json!({input: amount}), 1),
                }
            }
            let total = |(resource, amount): (String, i64)| {
                let total = amount.max(0) * whole_number(&set["count"]);
                (resource, total.to_string().into())
            };
            let usage = Value::Object(charge.into_iter().map(total).collect());
            json!({"name": set["name"], "count": set["count"], "resourceUsage": usage})
        });
        let mut admission = json!({"clusterQueue": name(queue), "podSetAssignments": assignments.collect::<Vec<_>>()});
        let admitted = json!({"status": {"admission": admission}});
        if self.flavor_of(&admitted)["topologyName"].is_string() {
            let has_it = |node: &&Value| {
                let allocatable = &node["status"]["allocatable"];
                let mut requests = sets.iter().flat_map(requests);
                requests.all(|(resource, amount)| whole_number(&allocatable[resource]) >= amount)
            };
            admission["node"] = name(self.all("Node").find(has_it)?).into();
        }
        Some(admission)
    }

    /// Those that must go so that it fits. Absent if it does not fit even then.
    fn victims(&self, workload: &Value, admission: &Value, queue: &Value) -> Option<Vec<Value>> {
        let mut free = Amounts::new();
        for quota in items(&queue["spec"]["resourceGroups"][0]["flavors"][0]["resources"]) {
            add(
                &mut free,
                &json!({text(&quota["name"]): quota["nominalQuota"]}),
                1,
            );
        }
        let is_in_queue = |it: &&Value| {
            // Kueue counts an inactive one no longer, though its pods may still run.
            let counts = holds_quota(it) && it["spec"]["active"] != false;
            counts && it["status"]["admission"]["clusterQueue"] == name(queue)
        };
        let mut holders: Vec<_> = self.all("Workload").filter(is_in_queue).collect();
        for holder in &holders {
            add_usage(&mut free, &holder["status"]["admission"], -1);
        }
        add_usage(&mut free, admission, -1);
        let may_preempt = queue["spec"]["preemption"]["withinClusterQueue"] == "LowerPriority";
        holders.retain(|holder| may_preempt && priority(holder) < priority(workload));
        holders.sort_by_key(|holder| is_evicted(holder));
        let mut victims = Vec::new();
        while free.values().any(|left| *left < 0) {
            let victim = holders.pop()?;
            add_usage(&mut free, &victim["status"]["admission"], 1);
            victims.push(victim.clone());
        }
        Some(victims)
    }
}
