//! What each kind of work is charged, under the policy `smallest`.

use serde_json::json;

use super::*;

const LONG: &str = "--seconds=600";

pub fn check(cluster: &Cluster) {
    a_waiting_job_keeps_its_rebate_and_is_left_alone(cluster);
    each_kind_pays_for_what_its_pods_get(cluster);
    topology_aware_scheduling_keeps_the_request(cluster);
    a_job_of_higher_priority_preempts_by_shares(cluster);
}

fn until_charged(cluster: &Cluster, owner: &str, shares: i64) {
    let what = format!("{owner} is charged");
    cluster.until(&what, Some(shares), || charge(&workload_of(cluster, owner)));
}

fn a_waiting_job_keeps_its_rebate_and_is_left_alone(cluster: &Cluster) {
    set_queue(cluster, "q", "mig", SHARES, 0);
    let edited = |parallelism: u32| {
        let spec = json!({"parallelism": parallelism, "completions": 2});
        queued(job(declaring("edited", "7Gi", "--seconds=1"), spec), "q")
    };
    apply(cluster, &edited(1));
    let workload = || workload_of(cluster, "edited");
    cluster.until("it has its rebate", 24, || rebate(&workload()));
    let described = cluster.kubectl("describe workloads");
    assert!(
        described.contains("4 of 28 shares for each pod. Chose nvidia.com/mig-1g.10gb"),
        "{described}"
    );

    // The first version with the new count must have it, or Kueue could admit that.
    let before = workload()["metadata"]["generation"].as_u64().unwrap();
    apply(cluster, &edited(2));
    cluster.until("Kueue has rewritten it", 2, || {
        workload()["spec"]["podSets"][0]["count"].take()
    });
    let rewritten = workload();
    assert_eq!(
        (rebate(&rewritten), &rewritten["metadata"]["generation"]),
        (24, &json!(before + 1))
    );

    set_queue(cluster, "q", "mig", GPU, 2);
    cluster.until("a queue on cards gets no rebate", 0, || rebate(&workload()));
    cluster.until_event(
        "Priced",
        "job/edited Full price, since ClusterQueue q does not cover",
    );
    let doctor = doctor(cluster);
    assert!(
        !doctor.succeeded && doctor.stdout.contains("so it admits no GPU Job"),
        "{}",
        doctor.stdout
    );

    set_queue(cluster, "q", "mig", SHARES, 8);
    until_complete(cluster, 0, 8);
    assert_eq!(charge(&workload()), Some(8));
    let version = || cluster.get(Kind::Job, "edited")["metadata"]["generation"].take();
    let before = version();
    cluster.run_with("kubectl diff -f -", &edited(2).to_string());
    apply(cluster, &edited(2));
    assert_eq!(version(), before);
    clear(cluster);
}

fn each_kind_pays_for_what_its_pods_get(cluster: &Cluster) {
    set_queue(cluster, "q", "mig", SHARES, 280);
    let template = |name| {
        let pod = declaring(name, "7Gi", LONG);
        json!({"metadata": {"annotations": pod["metadata"]["annotations"]}, "spec": pod["spec"]})
    };
    let workers = json!({"name": "workers", "replicas": 3, "template": {"spec": {"parallelism": 1, "completions": 1, "template": template("set")}}});
    let set = json!({"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "metadata": {"name": "set"}, "spec": {"replicatedJobs": [workers]}});
    let head = json!({"template": {"spec": {"containers": [{"name": "head", "image": "ray:1"}]}}});
    let workers = json!({"groupName": "workers", "replicas": 2, "minReplicas": 2, "maxReplicas": 2, "template": template("ray")});
    let spec = json!({"shutdownAfterJobFinishes": true, "submissionMode": "HTTPMode", "rayClusterSpec": {"headGroupSpec": head, "workerGroupSpecs": [workers]}});
    let ray = json!({"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": {"name": "ray"}, "spec": spec});
    let indexed = json!({"completionMode": "Indexed", "completions": 2, "parallelism": 2});
    let in_group = |name, memory| {
        let metadata = json!({
            "labels": {"kueue.x-k8s.io/pod-group-name": "group"},
            "annotations": {"kueue.x-k8s.io/pod-group-total-count": "2"},
        });
        merged(
            declaring(name, memory, "--seconds=1"),
            json!({"metadata": metadata}),
        )
    };
    let all = [
        set,
        ray,
        job(pod("hidden", GPU, "--seconds=1"), indexed.clone()),
        job(declaring("declared", "7Gi", "--seconds=1"), indexed),
        job(
            pod("named", "nvidia.com/mig-3g.40gb", "--seconds=1"),
            json!({}),
        ),
        declaring("plain", "7Gi", "--seconds=1"),
        in_group("member-1", "7Gi"),
        in_group("member-2", "30Gi"),
    ];
    cluster.create(all.map(|object| queued(object, "q")));
    for (owner, shares) in [
        ("set", 12),
        ("ray", 8),
        ("hidden", 56),
        ("declared", 8),
        ("named", 14),
        ("plain", 4),
    ] {
        until_charged(cluster, owner, shares);
    }
    cluster.until("the group is charged", Some(56), || {
        charge(&workload_of(cluster, "member-1")).or(charge(&workload_of(cluster, "member-2")))
    });
    cluster.until_event("Priced", "job/hidden Full price, 28 shares for each pod. Chose a full card, nvidia.com/mig-7g.80gb: its input is hidden");
    cluster.until_event(
        "Sized",
        "pod/member-1 Chose a full card, nvidia.com/mig-7g.80gb: it is in a pod group",
    );
    cluster.until_pods("Succeeded", 8);
    assert_eq!(resource_of(&cluster.get(Kind::Pod, "plain")), SMALL);
    assert!(
        pods_of(cluster, "declared")
            .iter()
            .all(|pod| resource_of(pod) == SMALL)
    );
    clear(cluster);
}

/// Only node-2 has a whole card, so Kueue pins the pod to it, and it has no slice.
fn topology_aware_scheduling_keeps_the_request(cluster: &Cluster) {
    let levels = json!({"levels": [{"nodeLabel": "kubernetes.io/hostname"}]});
    apply(
        cluster,
        &json!({"apiVersion": VERSION, "kind": "Topology", "metadata": {"name": "hosts"}, "spec": levels}),
    );
    let spec = json!({"nodeLabels": {"kubernetes.io/os": "linux"}, "topologyName": "hosts"});
    apply(
        cluster,
        &json!({"apiVersion": VERSION, "kind": "ResourceFlavor", "metadata": {"name": "placed"}, "spec": spec}),
    );
    set_queue(cluster, "placed", "placed", SHARES, 0);
    let placed = job(declaring("placed", "7Gi", "--seconds=1"), json!({}));
    cluster.create([queued(placed, "placed")]);
    cluster.until_event(
        "Priced",
        "job/placed Full price, since ClusterQueue placed uses topology-aware",
    );
    set_queue(cluster, "placed", "placed", SHARES, 84);
    until_complete(cluster, 0, 28);
    let pod = &pods_of(cluster, "placed")[0];
    assert_eq!(
        (resource_of(pod), text(&pod["spec"]["nodeName"])),
        (GPU, "node-2")
    );
    clear(cluster);
}

fn a_job_of_higher_priority_preempts_by_shares(cluster: &Cluster) {
    cluster.kubectl("create priorityclass urgent --value=100");
    set_queue(cluster, "q", "mig", SHARES, 8);
    let low = ["low-1", "low-2"];
    cluster.create(low.map(|name| queued(job(declaring(name, "7Gi", LONG), json!({})), "q")));
    cluster.until_pods("Running", 2);
    let class = json!({"spec": {"priorityClassName": "urgent"}});
    let urgent = merged(declaring("urgent", "15Gi", LONG), class);
    cluster.create([queued(job(urgent, json!({})), "q")]);
    until_charged(cluster, "urgent", 8);
    cluster.until("the urgent Job runs", true, || {
        let pods = pods_of(cluster, "urgent");
        pods.iter().any(|pod| pod["status"]["phase"] == "Running")
    });
    for name in low {
        let workload = workload_of(cluster, name);
        assert_eq!((charge(&workload), rebate(&workload)), (None, 24));
    }
    clear(cluster);
}
