//! migfit beside Kueue. `make test-cluster` uses a stand-in for it, and `make test-kueue` a real one.

mod install;
mod kinds;
mod requeuing;
mod stand_in;
mod throughput;

use serde_json::{Value, json};

use self::install::{Kueue, VERSION};
use crate::harness::*;

const SHARES: &str = "migfit.io/gpu-shares";
const TWO_A100S: &str = "a100-80gb:mig,a100-80gb:mig";
const OF_A_JOB: &str = "batch.kubernetes.io/job-name";

/// Kueue is first, so that it stops before the cluster does.
fn start(name: &str, nodes: &str, helm_args: &str) -> (Kueue, Cluster) {
    let cards = nodes.matches(":mig").count() as u32;
    let cluster = Cluster::start(
        name,
        nodes,
        &format!("--set kueue.enabled=true {helm_args}"),
    );
    cluster.kubectl("label nodes --all migfit.io/mig=keep");
    cluster.until("the cards are offered", cards, || {
        cluster.count("node-1", FULL)
    });
    (install::install(&cluster), cluster)
}

fn migfit(cluster: &Cluster, args: &str) -> String {
    cluster.run(&format!(
        "on control {} {args}",
        env!("CARGO_BIN_EXE_migfit")
    ))
}

fn doctor(cluster: &Cluster) -> Output {
    cluster.try_run(
        &["on", "control", env!("CARGO_BIN_EXE_migfit"), "doctor"],
        "",
    )
}

fn queued(object: Value, queue: &str) -> Value {
    let labels = json!({"kueue.x-k8s.io/queue-name": queue});
    merged(object, json!({"metadata": {"labels": labels}}))
}

fn declaring(name: &str, memory: &str, args: &str) -> Value {
    let pod = annotated(pod(name, GPU, args), "memory", memory);
    let pod = merged(pod, json!({"spec": {"terminationGracePeriodSeconds": 1}}));
    annotated(pod, "workload", name)
}

fn apply(cluster: &Cluster, object: &Value) -> String {
    cluster
        .run_with("kubectl apply -f -", &object.to_string())
        .stdout
}

fn local_queue(name: &str) -> Value {
    json!({"apiVersion": VERSION, "kind": "LocalQueue", "metadata": {"name": name}, "spec": {"clusterQueue": name}})
}

/// Makes or changes a ClusterQueue and its LocalQueue.
fn set_queue(cluster: &Cluster, name: &str, flavor: &str, resource: &str, quota: u32) {
    let flavor = json!({"name": flavor, "resources": [{"name": resource, "nominalQuota": quota}]});
    let spec = json!({
        "namespaceSelector": {},
        "preemption": {"withinClusterQueue": "LowerPriority"},
        "resourceGroups": [{"coveredResources": [resource], "flavors": [flavor]}],
    });
    let queue = json!({"apiVersion": VERSION, "kind": "ClusterQueue", "metadata": {"name": name}, "spec": spec});
    apply(
        cluster,
        &json!({"apiVersion": "v1", "kind": "List", "items": [queue, local_queue(name)]}),
    );
}

/// Null until there is one.
fn workload_of(cluster: &Cluster, owner: &str) -> Value {
    let mut workloads = cluster.list(Kind::Workload).into_iter();
    let is_its = |workload: &Value| workload["metadata"]["ownerReferences"][0]["name"] == owner;
    workloads.find(is_its).unwrap_or_default()
}

/// Of its first pod set.
fn rebate(workload: &Value) -> i64 {
    whole_number(
        &workload["spec"]["podSets"][0]["template"]["spec"]["overhead"]["migfit.io/rebate"],
    )
}

/// Absent unless it has been admitted.
fn charge(workload: &Value) -> Option<i64> {
    let assignments = workload["status"]["admission"]["podSetAssignments"].as_array()?;
    let shares = |assignment: &Value| whole_number(&assignment["resourceUsage"][SHARES]);
    Some(assignments.iter().map(shares).sum())
}

fn pods_of(cluster: &Cluster, job: &str) -> Vec<Value> {
    cluster.pods_labelled(&format!("{OF_A_JOB}={job}"))
}

/// Of the pods that have a node and have not ended, by their devices.
fn shares_in_use(cluster: &Cluster) -> i64 {
    let holds = |pod: &&Value| {
        pod["spec"]["nodeName"].is_string()
            && ["Pending", "Running"].contains(&text(&pod["status"]["phase"]))
    };
    let price = |pod: &Value| match resource_of(pod).trim_start_matches("nvidia.com/mig-") {
        "1g.10gb" => 4,
        "1g.20gb" => 7,
        "2g.20gb" => 8,
        "3g.40gb" => 14,
        "4g.40gb" => 16,
        _ => 28,
    };
    cluster
        .list(Kind::Pod)
        .iter()
        .filter(holds)
        .map(price)
        .sum()
}

/// Until all Jobs are complete, each with that many failed pods. Meanwhile the pods must keep within the quota.
#[track_caller]
fn until_complete(cluster: &Cluster, failures: u64, quota: i64) {
    let failed = |job: &Value| job["status"]["failed"].as_u64().unwrap_or(0);
    cluster.until("no Job is left", 0, || {
        let in_use = shares_in_use(cluster);
        assert!(in_use <= quota, "{in_use} shares of {quota} are in use");
        let jobs = cluster.list(Kind::Job);
        assert!(jobs.iter().all(|job| failed(job) <= failures), "{jobs:?}");
        let left = jobs
            .iter()
            .filter(|job| job["status"]["completionTime"].is_null());
        left.count()
    });
    let jobs = cluster.list(Kind::Job);
    assert!(jobs.iter().all(|job| failed(job) == failures), "{jobs:?}");
}

fn clear(cluster: &Cluster) {
    cluster.kubectl("delete jobs,jobsets,rayjobs,pods --all --wait=false");
    // The garbage collector learns of a new kind only after a while.
    cluster.kubectl("delete workloads --all --wait=false");
    cluster.until("pods and Workloads are gone", (0, 0), || {
        (
            cluster.list(Kind::Pod).len(),
            cluster.list(Kind::Workload).len(),
        )
    });
}

#[test]
#[ignore = "needs root"]
fn a_quota_of_two_cards_runs_one_job_on_a_card_and_fourteen_on_slices() {
    let (_kueue, cluster) = &start(
        "kueue-throughput",
        &format!("{TWO_A100S},a100-80gb:mig"),
        "--set defaultPolicy=balanced",
    );
    throughput::check(cluster);
}

#[test]
#[ignore = "needs root"]
fn each_kind_is_charged_rightly_and_no_pod_takes_more_than_it_paid_for() {
    let (_kueue, cluster) = &start("kueue-charges", &format!("{TWO_A100S} a100-80gb"), "");
    let on_node_1 = json!({"nodeLabels": {"kubernetes.io/hostname": "node-1"}});
    let flavor = json!({"apiVersion": VERSION, "kind": "ResourceFlavor", "metadata": {"name": "mig"}, "spec": on_node_1});
    apply(cluster, &flavor);
    kinds::check(cluster);
    requeuing::check(cluster);
}
