//! How many Jobs run at once, under the default policy and the queue that migfit prints.

use std::thread::sleep;
use std::time::Duration;

use serde_json::json;

use super::*;

const SECONDS: u64 = 2;

/// Jobs whose names begin alike do the same work.
fn like(name: &str) -> Value {
    let (work, _) = name.split_once('-').unwrap();
    let mut pod = pod(name, GPU, &format!("--seconds={SECONDS}"));
    pod["spec"]["containers"][0]["env"] = json!([{"name": "MODEL", "value": work}]);
    queued(job(pod, json!({"backoffLimit": 0})), "gpus")
}

pub fn check(cluster: &Cluster) {
    let unmatched = doctor(cluster).stdout;
    assert!(unmatched.contains("charges a whole GPU"), "{unmatched}");
    // A third card lets the pods exceed the quota, if migfit were wrong.
    let printed = migfit(cluster, "kueue queue");
    let for_two_cards = printed.replace("nominalQuota: 84", "nominalQuota: 56");
    assert_ne!(for_two_cards, printed);
    cluster.run_with("kubectl apply -f -", &for_two_cards);
    apply(cluster, &local_queue("gpus"));
    let matched = migfit(cluster, "doctor");
    assert!(matched.contains("count migfit.io/gpu-shares"), "{matched}");

    a_lone_job_gets_a_full_card(cluster);
    twenty_jobs_run_fourteen_at_once(cluster, "small");
    twenty_jobs_run_fourteen_at_once(cluster, "new");
}

fn a_lone_job_gets_a_full_card(cluster: &Cluster) {
    for (runs, name) in [(1, "small-first"), (2, "small-lone")] {
        cluster.create([like(name)]);
        until_complete(cluster, 0, 56);
        cluster.until_recorded(runs);
    }
    assert_eq!(resource_of(&pods_of(cluster, "small-lone")[0]), FULL);
    assert_eq!(charge(&workload_of(cluster, "small-lone")), Some(28));
    cluster.until_event(
        "Priced",
        "job/small-lone Full price, 28 shares for each pod. Chose a full card",
    );
    cluster.until_event("Priced", "it fits 1g.10gb when pods wait");
}

/// The first two find the queue quiet, or have no history. Two more can be admitted before their runs are recorded.
fn twenty_jobs_run_fourteen_at_once(cluster: &Cluster, work: &str) {
    cluster.run("gpu node-1 hold");
    cluster.create((0..20).map(|number| like(&format!("{work}-{number}"))));
    let last = format!("{work}-19");
    cluster.until("all are queued", true, || {
        workload_of(cluster, &last).is_object()
    });
    let mut rounds = vec![until_the_quota_is_used(cluster)];
    while rounds.last() != Some(&14) {
        assert!(rounds.len() < 3, "{work}: {rounds:?} ran at once");
        let_the_running_pods_end(cluster);
        rounds.push(until_the_quota_is_used(cluster));
    }
    println!("Of 20 {work} Jobs, {rounds:?} ran at once");
    let status = migfit(cluster, "status");
    let status = status.split_whitespace().collect::<Vec<_>>().join(" ");
    let price = "4 of 28 shares for each pod. Chose nvidia.com/mig-1g.10gb";
    assert!(
        status.contains("Admitted in gpus, at 4 shares each") && status.contains(price),
        "{status}"
    );
    cluster.run("gpu node-1 release");
    until_complete(cluster, 0, 56);
}

/// Returns how many pods then run.
fn until_the_quota_is_used(cluster: &Cluster) -> usize {
    cluster.until("the admitted pods run, and leave no room", true, || {
        let workloads = cluster.list(Kind::Workload);
        let is_finished = |workload: &&Value| {
            workload["status"]["conditions"]
                .to_string()
                .contains("\"Finished\"")
        };
        let unfinished = workloads.iter().filter(|workload| !is_finished(workload));
        let charges: Vec<_> = unfinished.clone().filter_map(charge).collect();
        let waiting = unfinished.filter(|workload| charge(workload).is_none());
        let cheapest = waiting.map(|workload| 28 - rebate(workload)).min();
        let charged: i64 = charges.iter().sum();
        assert!(charged <= 56 && shares_in_use(cluster) <= 56);
        assert_eq!(cluster.count_pods("Failed"), 0);
        cheapest.is_some_and(|cheapest| charged + cheapest > 56)
            && cluster.count_pods("Running") == charges.len()
    });
    cluster.count_pods("Running")
}

/// The pods that follow them are held.
fn let_the_running_pods_end(cluster: &Cluster) {
    let ended = cluster.count_pods("Succeeded") + cluster.count_pods("Running");
    sleep(Duration::from_secs(SECONDS + 1));
    cluster.run("gpu node-1 release");
    sleep(Duration::from_secs(1));
    cluster.run("gpu node-1 hold");
    cluster.until_pods("Succeeded", ended);
}
