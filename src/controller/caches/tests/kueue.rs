//! Kueue's Workloads and their pods go through the webhook.

use super::*;
use crate::api::kueue::{self, API_VERSION};
use crate::api::names::{GPU_SHARES, PRICE, PRICING, REBATE};
use crate::controller::testing::client_with;

#[derive(Clone)]
struct Queued {
    cluster: Cluster,
    /// Each has a LocalQueue of its name.
    queues: Vec<Value>,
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
            json!({"metadata": {"namespace": "lab", "name": name}, "spec": {"clusterQueue": name}})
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

#[tokio::test]
async fn a_quiet_queue_gives_full_cards_and_a_long_one_slices_however_idle_the_cluster() {
    let mut queued = with_quota(56);
    queued.cluster = a100s(8);
    let lone = queued.admit(&workload(small_job(), 1)).await;
    assert!(overhead(&lone).is_null());
    assert!(sentence(&lone).starts_with("Full price, 28 shares for each pod. Chose a full card"));

    let mut queued = queued.with_waiting(19, "q").await;
    let last = queued.admit(&workload(small_job(), 1)).await;
    assert_eq!(overhead(&last), &json!({REBATE: "24"}));
    assert!(
        sentence(&last).starts_with("4 of 28 shares for each pod. Chose nvidia.com/mig-1g.10gb")
    );

    // The prices that follow from the load do not change it.
    for _ in 0..2 {
        for number in 0..19 {
            queued.workloads[number] = queued.reprice(&queued.workloads[number]).await;
        }
        assert!(queued.workloads.iter().all(|workload| price(workload) == 4));
    }
    for workload in &mut queued.workloads {
        workload["status"] = json!({"conditions": [{"type": "Finished", "status": "True"}]});
    }
    assert_eq!(price(&queued.reprice(&last).await), 28);
}

#[tokio::test]
async fn a_queue_is_long_only_if_its_pods_would_fill_the_quota_on_small_slices() {
    for (others, is_long) in [(12, false), (13, true)] {
        let queued = with_quota(56).with_waiting(others, "q").await;
        let priced = queued.admit(&workload(small_job(), 1)).await;
        assert_eq!(sentence(&priced).contains("fill its quota"), is_long);
    }
    // When one of these ends, nothing else would use the rest of its card.
    let mut queued = with_quota(56);
    queued.workloads = vec![admitted(
        merged(
            workload(asking(GPU), 2),
            json!({"metadata": {"name": "large"}}),
        ),
        2,
        56,
    )];
    assert!(queued.price_of_a_small_job().await >= 14);
}

#[tokio::test]
async fn a_price_is_one_that_the_queue_could_admit() {
    for (quota, count, expected) in [(12, 1, 8), (56, 4, 14), (56, 14, 4), (0, 1, 4)] {
        let priced = with_quota(quota).admit(&workload(small_job(), count)).await;
        assert_eq!(price(&priced), expected, "{count} in {quota}");
    }
}

#[tokio::test]
async fn pod_sets_fit_the_quota_together_or_the_owner_is_told() {
    let mut sets = workload(small_job(), 3);
    let large = json!({"name": "large", "count": 1, "template": asking(GPU)});
    sets["spec"]["podSets"].as_array_mut().unwrap().push(large);
    assert_eq!(price(&with_quota(56).admit(&sets).await), 4);
    let too_large = with_quota(28).admit(&sets).await;
    assert!(
        sentence(&too_large)
            .starts_with("It needs 40 shares, and its queue can admit only 28 shares.")
    );

    // It will never hold any of the quota, so it is no load.
    let mut queued = with_quota(56);
    let many = merged(
        workload(small_job(), 20),
        json!({"metadata": {"name": "many"}}),
    );
    queued.workloads = vec![queued.admit(&many).await];
    assert_eq!(queued.price_of_a_small_job().await, 28);
}

#[tokio::test]
async fn a_slice_is_no_smaller_than_the_part_of_the_quota_or_node_that_its_cpu_takes() {
    let long = with_quota(56).with_waiting(19, "q").await;
    let mut by_quota = long.clone();
    let flavor = &mut by_quota.queues[0]["spec"]["resourceGroups"][0]["flavors"][0];
    let cpu = json!({"name": "cpu", "nominalQuota": 16});
    flavor["resources"].as_array_mut().unwrap().push(cpu);
    let mut by_node = long;
    by_node.cluster.nodes[0].0.status = from_value(json!({"allocatable": {"cpu": "16"}})).unwrap();
    for queued in [by_quota, by_node] {
        for (cpu, expected) in [("1", 4), ("4", 14), ("8", 28)] {
            let mut pod = small_job();
            pod["spec"]["containers"][0]["resources"]["requests"] = json!({"cpu": cpu});
            assert_eq!(
                price(&queued.admit(&workload(pod, 1)).await),
                expected,
                "{cpu}"
            );
        }
    }
}

#[tokio::test]
async fn after_a_failure_a_full_card_is_tried_only_if_the_queue_could_admit_that() {
    let rebated = with_quota(4).admit(&workload(small_job(), 4)).await;
    let failed = json!({"outcome": "Failed", "capacity": "9728Mi", "setup": {"isShrunk": true, "device": "9728Mi"}});
    for (quota, expected) in [(112, FULL), (56, SMALL)] {
        let mut queued = with_quota(quota);
        queued.cluster.workloads = vec![
            json!({"metadata": {"namespace": "lab", "name": "w"}, "spec": {}, "status": {"history": [failed]}}),
        ];
        queued.workloads = vec![admitted(rebated.clone(), 4, 16)];
        let pod = queued.admit(&of_the_workload(small_job())).await;
        assert_eq!(
            (&*resource(&pod), is_gated(&pod)),
            (expected, expected == FULL)
        );
    }
}

#[tokio::test]
async fn a_rebate_is_tried_again_a_while_after_kueue_lacked_the_transformation() {
    let record = json!({"lackedTransformation": jiff::Timestamp::UNIX_EPOCH}).to_string();
    let refused = merged(
        workload(small_job(), 1),
        json!({"metadata": {"annotations": {PRICING: record}}}),
    );
    assert_eq!(price(&with_quota(4).reprice(&refused).await), 4);
}

#[tokio::test]
async fn a_cohort_shares_its_quota_and_its_load_unless_borrowing_is_limited() {
    let in_cohort = |queue| merged(queue, json!({"spec": {"cohortName": "c"}}));
    let mut queued = with_quota(0);
    queued.queues = vec![in_cohort(queue("q", GPU_SHARES, 0))];
    // Only a Cohort can state its quota.
    assert_eq!(queued.price_of_a_small_job().await, 28);
    queued
        .queues
        .push(in_cohort(queue("other", GPU_SHARES, 56)));
    assert_eq!(queued.price_of_a_small_job().await, 28);
    let mut queued = queued.with_waiting(19, "other").await;
    assert_eq!(queued.price_of_a_small_job().await, 4);
    let flavor = &mut queued.queues[0]["spec"]["resourceGroups"][0]["flavors"][0];
    flavor["resources"][0]["borrowingLimit"] = 14.into();
    assert_eq!(queued.price_of_a_small_job().await, 14);
}

#[tokio::test]
async fn where_a_rebate_is_not_safe_it_is_taken_back_and_the_reason_is_given() {
    let small = with_quota(4);
    let rebated = small.admit(&workload(small_job(), 1)).await;
    assert_eq!(price(&rebated), 4);
    let with_queue = |queue| Queued {
        queues: vec![queue],
        ..small.clone()
    };
    let checks = json!({"spec": {"admissionChecksStrategy": {"admissionChecks": [{"name": "a"}]}}});
    let placed = Queued {
        flavors: vec![json!({"metadata": {"name": "f"}, "spec": {"topologyName": "t"}})],
        ..small.clone()
    };
    let owner = json!({"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "controller": true});
    for (queued, change, cause) in [
        (
            with_queue(queue("q", GPU, 2)),
            json!({}),
            "ClusterQueue q does not cover",
        ),
        (
            with_queue(merged(queue("q", GPU_SHARES, 4), checks)),
            json!({}),
            "admission checks",
        ),
        (placed, json!({}), "topology-aware"),
        (
            small.clone(),
            json!({"spec": {"queueName": "gone"}}),
            "no ClusterQueue",
        ),
        (
            small.clone(),
            json!({"metadata": {"namespace": "unlabelled"}}),
            "not in enforce mode",
        ),
        (
            small.clone(),
            json!({"metadata": {"ownerReferences": [owner]}}),
            "its owner is a PyTorchJob",
        ),
        (
            small.clone(),
            json!({"metadata": {"annotations": {kueue::ELASTIC_ANNOTATION: "true"}}}),
            "elastic",
        ),
        (
            small.clone(),
            json!({"status": {"resourceRequests": [{"resources": {REBATE: "24"}}]}}),
            "no transformation",
        ),
    ] {
        let mut priced = queued.reprice(&merged(rebated.clone(), change)).await;
        // Kueue's sign of a missing transformation goes with the rebate.
        priced["status"] = json!({});
        let again = queued.reprice(&priced).await;
        assert!(
            overhead(&again).is_null() && sentence(&again).contains(cause),
            "{again}"
        );
    }
}

#[tokio::test]
async fn a_template_that_cannot_be_sized_pays_in_full() {
    let mut too_large = small_job();
    too_large["spec"]["volumes"] = vec![json!({"name": "v"}); 2000].into();
    for (template, why) in [
        (too_large, "more than 1024 volumes"),
        (needing("8GB"), "migfit.io/memory"),
    ] {
        let priced = with_quota(28).admit(&workload(template, 1)).await;
        assert!(
            price(&priced) == 28 && sentence(&priced).contains(why),
            "{}",
            sentence(&priced)
        );
    }
}

#[tokio::test]
async fn some_workloads_are_not_touched() {
    let owned_by = |owners| {
        merged(
            workload(small_job(), 1),
            json!({"metadata": {"ownerReferences": owners}}),
        )
    };
    for workload in [
        owned_by(json!(null)),
        owned_by(json!([{"apiVersion": "v1", "kind": "Pod", "controller": true}])),
        admitted(workload(small_job(), 1), 1, 28),
        workload(asking("cpu"), 1),
        workload(json!({"spec": {"containers": "secret"}}), 1),
    ] {
        assert_eq!(with_quota(4).admit(&workload).await, workload);
    }
}

#[tokio::test]
async fn a_rebate_comes_with_the_overhead_of_the_runtime_class() {
    let template = merged(small_job(), json!({"spec": {"runtimeClassName": "kata"}}));
    let priced = with_quota(4).admit(&workload(template, 1)).await;
    assert_eq!(overhead(&priced), &json!({"cpu": "1", REBATE: "24"}));
}

#[tokio::test]
async fn the_price_is_that_of_the_dearest_flavor_that_the_pod_may_have() {
    let mut queued = with_quota(4);
    queued.cluster = a100s(2).with_node("b", "l40s", 1);
    let taints = json!({"taints": [{"key": "gpu", "effect": "NoSchedule"}]});
    queued.cluster.nodes[0].0.spec = from_value(taints).unwrap();
    let flavor = |name, node| {
        let spec = json!({"nodeLabels": {"kubernetes.io/hostname": node}, "tolerations": [{"key": "gpu", "operator": "Exists"}]});
        json!({"metadata": {"name": name}, "spec": spec})
    };
    queued.flavors = vec![flavor("f", "a"), flavor("g", "b")];
    assert_eq!(queued.price_of_a_small_job().await, 4);
    assert_eq!(resource(&queued.admit(&plain(small_job())).await), SMALL);

    let flavors = &mut queued.queues[0]["spec"]["resourceGroups"][0]["flavors"];
    *flavors = json!([flavors[0], merged(flavors[0].clone(), json!({"name": "g"}))]);
    assert_eq!(queued.price_of_a_small_job().await, 28);
    assert_eq!(resource(&queued.admit(&plain(small_job())).await), GPU);
    let on_a = merged(
        small_job(),
        json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": "a"}}}),
    );
    assert_eq!(price(&queued.admit(&workload(on_a, 1)).await), 4);
}

#[tokio::test]
async fn a_requeued_workload_comes_back_at_no_less_than_its_floor() {
    let queued = with_quota(4);
    let rebated = queued.admit(&workload(small_job(), 1)).await;
    for (floor, was_rebated) in [(8, true), (28, false)] {
        let set = json!({"floor": floor, "wasRebated": true});
        let record = json!({"podSets": {"main": set}, "isRequeuing": true});
        let change = json!({"metadata": {"annotations": {PRICING: record.to_string()}}, "spec": {"active": false}});
        let requeued = merged(rebated.clone(), change);
        let back = queued.reprice(&requeued).await;
        assert_eq!(
            (price(&back), &back["spec"]["active"]),
            (floor, &json!(true))
        );
        let set = json!({"least": floor, "floor": floor, "wasRebated": was_rebated});
        let record = json!({"podSets": {"main": set}, "exceedsQuota": true}).to_string();
        assert_eq!(back["metadata"]["annotations"][PRICING], record);

        // One that its owner has deactivated stays so, and a new one has no past.
        let paused = merged(back, json!({"spec": {"active": false}}));
        assert_eq!(queued.reprice(&paused).await, paused);
        assert_eq!(price(&queued.admit(&requeued).await), 4);
    }
}

#[tokio::test]
async fn a_pod_gets_the_best_that_its_admission_paid_for_or_is_gated_with_the_least_that_fits() {
    let mut queued = with_quota(4);
    let rebated = queued.admit(&workload(small_job(), 1)).await;
    // Its admission can rest on the rebate that it had.
    let no_longer = with_quota(56).reprice(&rebated).await;
    assert_eq!(price(&no_longer), 28);
    for (workload, paid, memory, expected, gated) in [
        (&rebated, 4, "6Gi", SMALL, false),
        (&rebated, 14, "6Gi", "nvidia.com/mig-3g.40gb", false),
        (&rebated, 28, "6Gi", FULL, false),
        (&rebated, 4, "30Gi", "nvidia.com/mig-3g.40gb", true),
        (&no_longer, 4, "6Gi", SMALL, false),
        (&no_longer, 4, "70Gi", FULL, true),
        // Kueue's own prices are lower, which no requeue would mend.
        (&workload(small_job(), 1), 7, "70Gi", FULL, false),
    ] {
        queued.workloads = vec![admitted(workload.clone(), 2, 2 * paid)];
        let pod = queued.admit(&of_the_workload(needing(memory))).await;
        assert_eq!(
            (&*resource(&pod), is_gated(&pod)),
            (expected, gated),
            "{paid} {memory}"
        );
        assert_eq!(decision(&pod).contains("waits to be requeued"), gated);
    }

    queued.workloads = vec![admitted(rebated, 1, 4)];
    for mode in ["off", "measure"] {
        let pod = merged(
            small_job(),
            json!({"metadata": {"labels": {MODE_LABEL: mode}}}),
        );
        let pod = queued.admit(&of_the_workload(pod)).await;
        assert_eq!((&*resource(&pod), is_gated(&pod)), (GPU, true));
    }
}

#[tokio::test]
async fn containers_share_what_was_paid() {
    let mut pod = small_job();
    let main = pod["spec"]["containers"][0].clone();
    let second = merged(main.clone(), json!({"name": "second"}));
    pod["spec"]["containers"] = json!([main, second]);
    let mut queued = with_quota(12);
    let priced = queued.admit(&workload(pod.clone(), 1)).await;
    assert_eq!(overhead(&priced)[REBATE], "44");
    queued.workloads = vec![admitted(priced, 1, 12)];
    let pod = queued.admit(&of_the_workload(pod)).await;
    let gpus = crate::cluster::pods::pod_gpus(&from_value(pod.clone()).unwrap());
    assert!(!is_gated(&pod));
    assert_eq!(queued.caches().inventory().prices.total(&gpus).0, 12);
}

#[tokio::test]
async fn a_plain_pod_asks_for_what_its_queue_can_admit() {
    let long = with_quota(56).with_waiting(19, "q").await;
    let with_queue = |queue| Queued {
        queues: vec![queue],
        ..long.clone()
    };
    let in_group = json!({"metadata": {"labels": {kueue::POD_GROUP: "g"}}});
    let placed = json!({"metadata": {"annotations": {kueue::TOPOLOGY_ANNOTATIONS[0]: "rack"}}});
    for (queued, change, expected, why) in [
        (with_quota(56), json!({}), FULL, "2 of 2 cards are free"),
        (long.clone(), json!({}), SMALL, "the most work"),
        (long.clone(), in_group, FULL, "pod group"),
        (long.clone(), placed, GPU, "topology-aware"),
        (
            with_queue(queue("q", GPU, 2)),
            json!({}),
            GPU,
            "covers neither",
        ),
        (
            with_queue(queue("q", FULL, 2)),
            json!({}),
            FULL,
            "2 of 2 cards are free",
        ),
    ] {
        let pod = queued.admit(&plain(merged(small_job(), change))).await;
        assert!(
            resource(&pod) == expected && decision(&pod).contains(why),
            "{}",
            decision(&pod)
        );
    }
}

#[tokio::test]
async fn a_pod_that_is_placed_by_topology_keeps_its_request_with_the_integration_off_too() {
    let placed = json!({"metadata": {"annotations": {kueue::TOPOLOGY_ANNOTATIONS[2]: "true"}}});
    assert_eq!(
        a100s(1)
            .gives(&of_the_workload(merged(small_job(), placed)))
            .await,
        GPU
    );
}
