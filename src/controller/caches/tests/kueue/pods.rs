//! The device that a pod gets under its admission, or in its queue.

use super::*;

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
