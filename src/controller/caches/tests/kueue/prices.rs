//! A Workload's price.

use super::*;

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
async fn what_waits_in_a_stopped_queue_is_load_only_for_that_queue() {
    let in_cohort = |queue| merged(queue, json!({"spec": {"cohortName": "c"}}));
    let mut running = with_quota(0);
    running.queues = Vec::from(["q", "other"].map(|name| in_cohort(queue(name, GPU_SHARES, 28))));
    let running = running.with_waiting(19, "other").await;
    assert_eq!(running.price_of_a_small_job().await, 4);

    let (mut local, mut cluster) = (running.clone(), running);
    local.on_hold = "other";
    cluster.queues[1]["spec"]["stopPolicy"] = "HoldAndDrain".into();
    for stopped in [local, cluster] {
        assert_eq!(stopped.price_of_a_small_job().await, 28);
        assert_eq!(price(&stopped.reprice(&stopped.workloads[0]).await), 4);
    }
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
