//! The load, on its way from the caches to a pod's device.

use super::*;

fn queue(resource: &str, length: usize) -> Vec<Value> {
    vec![asking(resource); length]
}

#[tokio::test]
async fn a_job_gets_a_full_card_while_cards_are_free_and_a_slice_when_pods_wait() {
    let pod = admit(&a100s(8).with_pods(queue(FULL, 2)).caches(), &small_job()).await;
    assert_eq!(
        decision(&pod),
        "Chose a full card, nvidia.com/mig-7g.80gb: 6 of 8 cards are free; it fits 1g.10gb when pods wait, \
         since it declares 6.0 GiB in migfit.io/memory."
    );
    assert_eq!(
        a100s(8)
            .with_pods(queue(FULL, 24))
            .gives(&small_job())
            .await,
        SMALL
    );
}

#[tokio::test]
async fn a_burst_counts_the_pods_just_admitted_but_no_dry_run() {
    let caches = a100s(2).caches();
    for _ in 0..40 {
        assert_eq!(resource(&review(&caches, &small_job(), true).await.0), FULL);
    }
    let mut given = Vec::new();
    for _ in 0..40 {
        given.push(resource(&admit(&caches, &small_job()).await));
        // The watch has not shown them, and a new inventory must not forget them.
        caches.update_inventory();
    }
    assert_eq!((&*given[0], &*given[39]), (FULL, SMALL));
    assert!(
        given.iter().filter(|given| *given == FULL).count() <= 2,
        "{given:?}"
    );
}

#[tokio::test]
async fn a_pod_counts_once_whichever_replica_admitted_it_and_not_if_it_was_refused() {
    let cluster = a100s(8);
    let caches = cluster.caches();
    let free_cards = async || {
        let (pod, _) = review(&caches, &small_job(), true).await;
        decision(&pod).split(": ").nth(1).unwrap()[..1].to_owned()
    };
    let watch = |pod: &Value, number| {
        let pod = from_value(stored(pod.clone(), number)).unwrap();
        caches.inventory.note_watched(&pod, Instant::now());
    };
    let own = admit(&caches, &small_job()).await;
    assert_eq!(free_cards().await, "7");
    watch(&own, 1);
    watch(&own, 1);
    assert_eq!(free_cards().await, "7");
    watch(&own, 2);
    assert_eq!(free_cards().await, "6");

    admit(&caches, &small_job()).await;
    assert_eq!(free_cards().await, "5");
    let inventory = Inventory::with_pods(
        &caches.gpu_nodes_with_nodes(),
        Vec::new(),
        BoundVolumes::default(),
        |_| true,
    );
    caches
        .inventory
        .replace(inventory, Instant::now() + Duration::from_secs(4));
    assert_eq!(free_cards().await, "8");
}

#[tokio::test]
async fn only_pods_that_lack_a_gpu_are_load() {
    let turned_away = |message: &str| {
        let condition = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message});
        merged(asking(FULL), json!({"status": {"conditions": [condition]}}))
    };
    for (pod, expected) in [
        (turned_away("1 Insufficient nvidia.com/mig-7g.80gb"), SMALL),
        (
            turned_away("pod has unbound immediate PersistentVolumeClaims"),
            FULL,
        ),
        (
            merged(
                asking(FULL),
                json!({"spec": {"schedulingGates": [{"name": "g"}]}}),
            ),
            FULL,
        ),
        (
            merged(
                asking(FULL),
                json!({"metadata": {"annotations": {names::REPLACING: "its UID"}}}),
            ),
            FULL,
        ),
    ] {
        let cluster = a100s(1).with_pods(vec![pod.clone(); 4]);
        assert_eq!(cluster.gives(&small_job()).await, expected, "{pod}");
    }
}

#[tokio::test]
async fn a_device_is_free_as_soon_as_its_pod_has_ended() {
    for (phase, is_free) in [("Running", false), ("Succeeded", true)] {
        let bound = merged(
            asking(FULL),
            json!({"spec": {"nodeName": "a"}, "status": {"phase": phase}}),
        );
        let mut cluster = a100s(1).with_pods([bound]);
        let holder =
            json!({"namespace": "lab", "pod": "p001", "podUid": "p001", "container": "main"});
        let device = json!({"slice": "7g.80gb@0", "busy": true, "holders": [holder]});
        cluster.nodes[0].1.status.as_mut().unwrap().cards[0].devices = parsed(&[device]);
        let pod = admit(&cluster.caches(), &small_job()).await;
        assert_eq!(
            decision(&pod).contains("the card is free"),
            is_free,
            "{}",
            decision(&pod)
        );
    }
}

#[tokio::test]
async fn load_counts_only_the_nodes_that_a_pods_selectors_and_volumes_allow() {
    let on_a = json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": "a"}}});
    let mut cluster =
        a100s(1)
            .with_node("b", "a100-80gb", 8)
            .with_pods(vec![merged(asking(FULL), on_a.clone()); 4]);
    let volume = |claim: &str, phase: &str| {
        let rule = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": ["a"]});
        json!({
            "metadata": {"name": claim},
            "spec": {
                "claimRef": {"namespace": "lab", "name": claim},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}},
            },
            "status": {"phase": phase},
        })
    };
    cluster.volumes = vec![volume("local", "Bound"), volume("old", "Released")];
    let mounting = |claim: &str| json!({"spec": {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": claim}}]}});
    for (extra, expected) in [
        (json!({}), FULL),
        (on_a, SMALL),
        (mounting("local"), SMALL),
        (mounting("old"), FULL),
        (mounting("unbound"), FULL),
    ] {
        assert_eq!(
            cluster.gives(&merged(small_job(), extra.clone())).await,
            expected,
            "{extra}"
        );
    }

    // Pods that their volume holds to one node take no room on the other.
    cluster = cluster.with_pods(vec![merged(asking(FULL), mounting("local")); 20]);
    let pod = admit(&cluster.caches(), &small_job()).await;
    assert!(
        decision(&pod).contains("8 of 9 cards are free"),
        "{}",
        decision(&pod)
    );
}

#[tokio::test]
async fn the_cards_of_a_node_without_its_agent_are_not_free() {
    let mut cluster = a100s(1).with_pods(queue(FULL, 4)).with_node("b", "l40s", 8);
    assert_eq!(cluster.gives(&small_job()).await, GPU);
    cluster.pods.pop();
    assert_eq!(cluster.gives(&small_job()).await, SMALL);
}

#[tokio::test]
async fn a_quota_is_part_of_the_room_even_before_it_shows_a_burst() {
    let mut cluster = a100s(8);
    let hard = json!({format!("requests.{FULL}"): "2", format!("requests.{SMALL}"): "14"});
    let used = json!({format!("requests.{FULL}"): "1"});
    cluster.quotas = vec![
        json!({"metadata": {"name": "q", "namespace": "lab"}, "spec": {"hard": hard}, "status": {"used": used}}),
    ];
    let caches = cluster.caches();
    let first = admit(&caches, &small_job()).await;
    let second = admit(&caches, &small_job()).await;
    assert_eq!([resource(&first), resource(&second)], [FULL, SMALL]);
    assert!(
        decision(&second).contains("quota has room for"),
        "{}",
        decision(&second)
    );

    // A pod's own share of the quota is no reason to replace it.
    cluster.quotas[0]["status"]["used"][format!("requests.{FULL}")] = "2".into();
    assert!(!cluster.with_pods([first]).would_replace().await);
}

#[tokio::test]
async fn a_pod_that_never_ends_takes_the_least_that_fits() {
    let server = merged(small_job(), json!({"spec": {"restartPolicy": "Always"}}));
    assert_eq!(a100s(8).gives(&server).await, SMALL);

    let mut with_init = server.clone();
    with_init["spec"]["initContainers"] = server["spec"]["containers"].clone();
    with_init["spec"]["containers"] = json!([{"name": "web"}]);
    let pod = admit(&a100s(8).caches(), &with_init).await;
    assert_eq!(
        pod["spec"]["initContainers"][0]["resources"]["limits"],
        json!({SMALL: "1"})
    );
}

#[tokio::test]
async fn the_workloads_policy_outranks_the_namespaces_and_that_the_charts() {
    for (chart, namespace, workload, expected) in [
        (Policy::Smallest, None, None, SMALL),
        (Policy::Smallest, Some(" Balanced "), None, FULL),
        (Policy::Balanced, Some("smallest"), None, SMALL),
        (Policy::Balanced, Some("smallest"), Some("balanced"), FULL),
        (Policy::Balanced, None, Some("smallest"), SMALL),
    ] {
        let cluster = Cluster {
            default_policy: chart,
            annotations: json!(namespace.map(|name| json!({names::POLICY: name}))),
            workloads: vec![
                json!({"metadata": {"name": "w", "namespace": "lab"}, "spec": {"policy": workload}}),
            ],
            ..a100s(8)
        };
        assert_eq!(
            cluster.gives(&small_job()).await,
            expected,
            "{chart} {namespace:?} {workload:?}"
        );
    }
}

#[tokio::test]
async fn a_namespaces_max_slowdown_holds_under_any_load_unless_the_workload_has_its_own() {
    let mut cluster = a100s(1).with_pods(queue(FULL, 9));
    cluster.annotations = json!({names::MAX_SLOWDOWN: "2"});
    assert_eq!(cluster.gives(&small_job()).await, "nvidia.com/mig-3g.40gb");
    cluster.workloads =
        vec![json!({"metadata": {"name": "w", "namespace": "lab"}, "spec": {"maxSlowdown": 9}})];
    assert_eq!(cluster.gives(&small_job()).await, SMALL);
}

#[tokio::test]
async fn a_bad_default_is_a_warning_and_the_pod_is_still_sized() {
    for (key, value) in [
        (names::POLICY, "fastest"),
        (names::MAX_SLOWDOWN, "0.5"),
        (names::MAX_SLOWDOWN, "NaN"),
        (names::MAX_SLOWDOWN, "inf"),
    ] {
        let cluster = Cluster {
            annotations: json!({key: value}),
            ..a100s(8)
        };
        let (pod, warnings) = review(&cluster.caches(), &small_job(), false).await;
        assert_eq!(resource(&pod), FULL);
        assert!(
            warnings[0]
                .as_str()
                .unwrap()
                .contains(&format!("{key} is {value:?}, not")),
            "{warnings}"
        );
    }
}

#[tokio::test]
async fn a_free_card_of_another_model_takes_any_pod_that_is_known_to_fit_it() {
    let cluster = a100s(2).with_node("l", "l40s", 1).with_pods(queue(FULL, 9));
    let declaring = |memory: &str| {
        merged(
            small_job(),
            json!({"metadata": {"annotations": {names::MEMORY: memory}}}),
        )
    };
    assert_eq!(cluster.gives(&declaring("6Gi")).await, GPU);
    assert_eq!(cluster.gives(&declaring("60Gi")).await, FULL);
    assert_eq!(
        cluster.gives(&asking(GPU)).await,
        FULL,
        "it has not been measured"
    );

    let mut notebook = asking(GPU);
    notebook["spec"]["containers"][0]["command"] = json!(["jupyter", "lab"]);
    assert_eq!(
        a100s(2).with_node("l", "l40s", 1).gives(&notebook).await,
        GPU
    );
}

#[tokio::test]
async fn a_waiting_pod_changes_when_a_card_comes_free_and_its_successor_does_not() {
    let busy = a100s(1).with_pods(queue(FULL, 9));
    let waiting = admit(&busy.caches(), &small_job()).await;
    assert!(
        !busy
            .clone()
            .with_pods([waiting.clone()])
            .would_replace()
            .await
    );

    let with_l40s = busy.with_node("l", "l40s", 1);
    assert!(with_l40s.clone().with_pods([waiting]).would_replace().await);
    let successor = admit(&with_l40s.caches(), &small_job()).await;
    assert!(!with_l40s.with_pods([successor]).would_replace().await);
}

#[tokio::test]
async fn migfits_own_node_affinity_does_not_outlive_its_reason() {
    let mut cluster = Cluster::default()
        .with_node("large", "l40s", 1)
        .with_node("small", "t4", 1);
    let kept_off_t4 = admit(&cluster.caches(), &small_job()).await;
    let required = "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution";
    let rule = json!({"key": "kubernetes.io/hostname", "operator": "NotIn", "values": ["small"]});
    assert_eq!(
        kept_off_t4.pointer(required),
        Some(&json!({"nodeSelectorTerms": [{"matchExpressions": [rule]}]}))
    );
    assert_eq!(admit(&cluster.caches(), &kept_off_t4).await, kept_off_t4);
    assert!(
        !cluster
            .clone()
            .with_pods([kept_off_t4.clone()])
            .would_replace()
            .await
    );

    // Another pod was first to the large card.
    cluster = cluster.with_pods([merged(asking(GPU), json!({"spec": {"nodeName": "large"}}))]);
    assert_eq!(
        admit(&cluster.caches(), &kept_off_t4)
            .await
            .pointer(required),
        None
    );
    assert!(
        cluster
            .clone()
            .with_pods([kept_off_t4.clone()])
            .would_replace()
            .await
    );

    let mut authors_own = small_job();
    authors_own["spec"]["affinity"] = kept_off_t4["spec"]["affinity"].clone();
    let admitted = admit(&cluster.caches(), &authors_own).await;
    assert_eq!(
        admitted["spec"]["affinity"],
        authors_own["spec"]["affinity"]
    );
    assert!(!cluster.with_pods([admitted]).would_replace().await);
}

#[tokio::test]
async fn two_containers_get_full_cards_only_where_one_node_has_two_free() {
    let mut pod = small_job();
    let main = pod["spec"]["containers"][0].clone();
    pod["spec"]["containers"] = json!([main, merged(main.clone(), json!({"name": "side"}))]);
    assert_eq!(a100s(2).gives(&pod).await, FULL);
    assert_eq!(
        a100s(1).with_node("b", "a100-80gb", 1).gives(&pod).await,
        SMALL
    );
}
