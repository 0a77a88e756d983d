//! Priority keeps its meaning across slices of different sizes.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::harness::*;

/// Keeps a pod that has been deleted, so that the test can see how it ended.
const KEPT: &str = "migfit.io/kept-by-a-test";

pub fn priority_class(name: &str, value: i32) -> Value {
    json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": name}, "value": value})
}

pub fn with_class(pod: Value, class: &str) -> Value {
    merged(pod, json!({"spec": {"priorityClassName": class}}))
}

pub fn condition<'a>(pod: &'a Value, kind: &str) -> Option<&'a Value> {
    let mut conditions = pod["status"]["conditions"].as_array()?.iter();
    conditions.find(|condition| condition["type"] == kind && condition["status"] == "True")
}

fn time(value: &Value) -> Timestamp {
    text(value).parse().unwrap()
}

/// It takes twelve seconds to stop, so that `status` can be read meanwhile.
fn small(number: u32) -> Value {
    let mut pod = annotated(pod(&format!("p{number}"), GPU, ""), "memory", "8Gi");
    pod["spec"]["containers"][0]["lifecycle"] = json!({"preStop": {"sleep": {"seconds": 12}}});
    let metadata = json!({"finalizers": [KEPT], "labels": {"number": number.to_string()}});
    merged(pod, json!({"metadata": metadata}))
}

fn urgent(name: &str, memory: &str) -> Value {
    with_class(annotated(pod(name, GPU, ""), "memory", memory), "urgent")
}

fn victims(cluster: &Cluster) -> Vec<Value> {
    let mut pods = cluster.list(Kind::Pod);
    pods.retain(|pod| pod["metadata"]["deletionTimestamp"].is_string());
    pods
}

fn until_running(cluster: &Cluster, name: &str) {
    cluster.until(&format!("{name} runs"), "Running", || {
        cluster.get(Kind::Pod, name)["status"]["phase"].take()
    });
}

#[test]
#[ignore = "needs root"]
fn an_urgent_pod_preempts_the_fewest_small_ones_also_during_a_drain() {
    let cluster = Cluster::with_one_a100("priority", "");
    cluster.run("gpu node-1 hold");
    cluster.create([priority_class("urgent", 1000)]);
    cluster.create((0..7).map(small));
    cluster.until_pods("Running", 7);
    // These want the same room, and have waited longer.
    cluster.create([pod("equal", "nvidia.com/mig-2g.20gb", "")]);
    // The queue counts whole seconds.
    std::thread::sleep(std::time::Duration::from_secs(2));
    cluster.create((7..9).map(small));
    let budget = json!({"minAvailable": "100%", "selector": {"matchExpressions": [{"key": "number", "operator": "Exists"}]}});
    cluster.create([json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "all"}, "spec": budget})]);

    // No drain waits for a server.
    let server = json!({"spec": {"restartPolicy": "Always"}});
    cluster.create([merged(urgent("large", "30Gi"), server)]);
    cluster.until("status shows the preemption", true, || {
        let status = cluster.run(&format!(
            "on control {} status",
            env!("CARGO_BIN_EXE_migfit")
        ));
        status.contains("Preempting: Pods of lower priority on node-1 have been preempted")
    });
    until_running(&cluster, "large");
    let first_victims = victims(&cluster);
    assert_eq!(first_victims.len(), 3);
    let mut last_exit = Timestamp::MIN;
    for victim in &first_victims {
        let name = text(&victim["metadata"]["name"]);
        let marked = condition(victim, "DisruptionTarget").unwrap();
        assert_eq!(marked["reason"], "PreemptionByMigfit");
        let exit =
            time(&victim["status"]["containerStatuses"][0]["state"]["terminated"]["finishedAt"]);
        let grace = exit.duration_since(time(&marked["lastTransitionTime"]));
        assert!(grace.as_secs() >= 11, "{name} had {grace}");
        last_exit = last_exit.max(exit);
        let cause = format!(
            "pod/{name} Preempted {name} (priority 0) on node-1 for pod large (priority 1000)"
        );
        cluster.until_event("Preempted", &cause);
    }
    let large = cluster.get(Kind::Pod, "large");
    let start = time(&large["status"]["containerStatuses"][0]["state"]["running"]["startedAt"]);
    eprintln!(
        "it ran {:#} after its victims' exit",
        start.duration_since(last_exit)
    );
    cluster.until_recorded(3);
    assert!(
        cluster
            .history()
            .iter()
            .all(|run| run["outcome"] == "CutShort")
    );
    assert_eq!(resource_of(&cluster.dry_run(&small(9))), SMALL);

    // Two of the four small pods are in the way of the pod of their own priority.
    cluster.until("the drain begins", 0, || cluster.count("node-1", SMALL));
    assert_eq!(victims(&cluster).len(), 3);
    cluster.create([urgent("small", "8Gi")]);
    until_running(&cluster, "small");
    assert_eq!(victims(&cluster).len(), 4);

    cluster.run("gpu node-1 release");
    cluster.until("the others succeed", 7, || cluster.count_pods("Succeeded"));
    assert_eq!(victims(&cluster).len(), 4);
}
