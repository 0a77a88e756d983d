//! How many Jobs run at once, under the default policy and the queue that migfit prints.

use serde_json::json;

use super::*;

/// Jobs whose names begin alike do the same work.
fn like(name: &str) -> Value {
    let (work, _) = name.split_once('-').unwrap();
    let mut pod = pod(name, GPU, "--seconds=2");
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

/// The first two find the queue quiet, or have no history. One or two more can be admitted before their runs are recorded.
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
        let_the_dearer_pods_end(cluster);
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
        let workloads = unfinished_workloads(cluster);
        let charges: Vec<_> = workloads.iter().filter_map(charge).collect();
        let waiting = workloads.iter().filter(|it| charge(it).is_none());
        let cheapest = waiting.map(|workload| 28 - rebate(workload)).min();
        let charged: i64 = charges.iter().sum();
        assert!(charged <= 56 && shares_in_use(cluster) <= 56);
        assert_eq!(cluster.count_pods("Failed"), 0);
        cheapest.is_none_or(|cheapest| charged + cheapest > 56)
            && cluster.count_pods("Running") == charges.len()
    });
    cluster.count_pods("Running")
}

fn unfinished_workloads(cluster: &Cluster) -> Vec<Value> {
    let mut workloads = cluster.list(Kind::Workload);
    workloads.retain(|workload| {
        let conditions = workload["status"]["conditions"].to_string();
        !conditions.contains("\"Finished\"")
    });
    workloads
}

/// Real work ends sooner on larger devices too. Returns once their runs have set the price of those that wait.
fn let_the_dearer_pods_end(cluster: &Cluster) {
    let mut pods = cluster.pods_in_phase("Running");
    pods.retain(|pod| {
        let job = text(&pod["metadata"]["labels"][OF_A_JOB]);
        charge(&workload_of(cluster, job)) > Some(4)
    });
    let names: Vec<_> = pods
        .iter()
        .map(|pod| text(&pod["metadata"]["name"]))
        .collect();
    assert!(!names.is_empty(), "small slices alone use up the quota");
    let ended = cluster.count_pods("Succeeded") + names.len();
    cluster.run(&format!("gpu node-1 release {}", names.join(" ")));
    cluster.until_pods("Succeeded", ended);
    cluster.until("those that wait have their rebate", true, || {
        let mut workloads = unfinished_workloads(cluster).into_iter();
        workloads.all(|workload| charge(&workload).is_some() || rebate(&workload) == 24)
    });
}
