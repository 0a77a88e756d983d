//! Pods that need more than their admission paid for.

use serde_json::json;

use super::*;

const LARGER: &str = "nvidia.com/mig-2g.20gb";

pub fn check(cluster: &Cluster) {
    jobs_that_outgrow_their_slices_complete(cluster);
    a_requeue_costs_the_other_pods_no_retry(cluster);
    an_admission_that_rests_on_an_older_price_is_taken_back(cluster);
    pods_that_missed_the_webhook_run_at_their_price(cluster);
}

fn once(pod: Value) -> Value {
    queued(job(pod, json!({"backoffLimit": 0})), "q")
}

fn succeeded_on(cluster: &Cluster, job: &str) -> Vec<String> {
    let pods = pods_of(cluster, job).into_iter();
    let succeeded = pods.filter(|pod| pod["status"]["phase"] == "Succeeded");
    succeeded.map(|pod| resource_of(&pod).into()).collect()
}

fn jobs_that_outgrow_their_slices_complete(cluster: &Cluster) {
    set_queue(cluster, "q", "mig", SHARES, 12);
    let names = ["grows-1", "grows-2", "grows-3"];
    let growing = |name| declaring(name, "7Gi", "--seconds=1 --activations-mib=8000");
    cluster.create(names.map(|name| queued(job(growing(name), json!({})), "q")));
    until_complete(cluster, 1, 12);
    for name in names {
        assert_eq!(succeeded_on(cluster, name), [LARGER]);
        assert_eq!(charge(&workload_of(cluster, name)), Some(8));
        cluster.until_event("Requeuing", &format!("job/{name} The pod {name}-"));
    }
    clear(cluster);
}

/// Only index 1 outgrows its slice.
fn a_requeue_costs_the_other_pods_no_retry(cluster: &Cluster) {
    set_queue(cluster, "q", "mig", SHARES, 16);
    cluster.run("gpu node-1 hold");
    let args = "--seconds=1 --activations-mib=$(JOB_COMPLETION_INDEX)0100";
    let spec = json!({"completionMode": "Indexed", "completions": 2, "parallelism": 2});
    cluster.create([queued(job(declaring("pair", "7Gi", args), spec), "q")]);
    cluster.until("both run on larger slices", [LARGER; 2], || {
        let running = cluster.pods_in_phase("Running").into_iter();
        running
            .map(|pod| resource_of(&pod).to_owned())
            .collect::<Vec<_>>()
    });
    cluster.run("gpu node-1 release");
    until_complete(cluster, 1, 16);
    clear(cluster);
}

/// The test writes that admission, since Kueue does so only in a race.
fn an_admission_that_rests_on_an_older_price_is_taken_back(cluster: &Cluster) {
    set_queue(cluster, "q", "mig", SHARES, 0);
    let pinned = |profile: &str| {
        let metadata = json!({"name": "stale"});
        let workload = json!({"apiVersion": "migfit.io/v1alpha1", "kind": "GpuWorkload", "metadata": metadata, "spec": {"profile": profile}});
        apply(cluster, &workload);
    };
    pinned("1g.10gb");
    cluster.create([once(annotated(
        pod("stale", GPU, "--seconds=1"),
        "workload",
        "stale",
    ))]);
    let workload = || workload_of(cluster, "stale");
    cluster.until("it has its rebate", 24, || rebate(&workload()));
    pinned("7g.80gb");
    cluster.until("the rebate is gone", 0, || rebate(&workload()));

    let assignment = json!({"name": "main", "count": 1, "flavors": {SHARES: "mig"}, "resourceUsage": {SHARES: "4"}});
    let conditions = ["QuotaReserved", "Admitted"].map(|type_| {
        json!({"type": type_, "status": "True", "reason": type_, "message": "", "lastTransitionTime": jiff::Timestamp::now().strftime("%FT%TZ").to_string()})
    });
    let admission = json!({"clusterQueue": "q", "podSetAssignments": [assignment]});
    let metadata = json!({"name": workload()["metadata"]["name"]});
    let status = json!({"admission": admission, "conditions": conditions});
    let admitted =
        json!({"apiVersion": VERSION, "kind": "Workload", "metadata": metadata, "status": status});
    // Kueue can take back only what its own field manager wrote.
    cluster.apply_status(&admitted, "kueue-admission");
    cluster.until_event(
        "Requeuing",
        "needs 28 shares, and its Workload was admitted for 4 shares a pod",
    );
    cluster.until("it waits again", (None, true), || {
        assert_eq!(shares_in_use(cluster), 0);
        let workload = workload();
        (charge(&workload), workload["spec"]["active"] == true)
    });

    set_queue(cluster, "q", "mig", SHARES, 28);
    until_complete(cluster, 0, 28);
    assert_eq!(succeeded_on(cluster, "stale"), [FULL]);
    clear(cluster);
}

/// They ask for a whole card, which only node-2 has.
fn pods_that_missed_the_webhook_run_at_their_price(cluster: &Cluster) {
    apply(
        cluster,
        &json!({"apiVersion": VERSION, "kind": "ResourceFlavor", "metadata": {"name": "any"}}),
    );
    let set_quotas = |on_node_1, anywhere| {
        set_queue(cluster, "q", "mig", SHARES, on_node_1);
        set_queue(cluster, "any", "any", SHARES, anywhere);
    };
    set_quotas(0, 0);
    cluster.run("gpu node-2 hold");
    let small = |name| once(declaring(name, "7Gi", "--seconds=1"));
    cluster.create([small("waits"), queued(small("runs"), "any")]);
    for name in ["waits", "runs"] {
        cluster.until("it has its rebate", 24, || {
            rebate(&workload_of(cluster, name))
        });
    }
    cluster.scale_controller(0);
    set_quotas(32, 4);
    cluster.create([small("unpriced")]);
    cluster.until("the pods are as written", [GPU; 3], || {
        let pods = cluster.list(Kind::Pod).into_iter();
        pods.map(|pod| resource_of(&pod).to_owned())
            .collect::<Vec<_>>()
    });
    cluster.until_pods("Running", 1);

    cluster.scale_controller(1);
    cluster.until_event("Requeuing", "job/runs The pod runs-");
    // Kueue frees its quota before it has exited.
    cluster.until("the pod on the whole card is gone", true, || {
        let in_use = shares_in_use(cluster);
        assert!(in_use <= 28 + 12, "{in_use} shares are in use");
        let running = cluster.pods_in_phase("Running");
        running.iter().all(|pod| resource_of(pod) != GPU)
    });
    until_complete(cluster, 0, 12);
    for (name, shares) in [("waits", 4), ("runs", 4), ("unpriced", 28)] {
        assert_eq!(succeeded_on(cluster, name), [SMALL]);
        assert_eq!(charge(&workload_of(cluster, name)), Some(shares));
        let annotations = cluster.get(Kind::Job, name)["metadata"]["annotations"].to_string();
        assert!(!annotations.contains("migfit.io/"), "{annotations}");
    }
    cluster.until_event("Resizing", "job/waits Replaced the waiting pod");
    cluster.until_event(
        "Priced",
        "job/unpriced Full price, since Kueue admitted it before",
    );
}
