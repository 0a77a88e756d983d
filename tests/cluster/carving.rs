//! Layouts change, and no pod pays for it.

use serde_json::json;

use crate::harness::*;

#[test]
#[ignore = "needs root"]
fn a_mixed_queue_on_two_nodes_finishes_without_a_failure() {
    let cluster = Cluster::start("mixed", "a100-80gb:mig h100-80gb:mig", "");
    cluster.run("gpu node-2 fault nvmlGpuInstanceDestroy --delay-ms 300");
    cluster.run("gpu node-2 fault nvmlDeviceCreateGpuInstanceWithPlacement --delay-ms 300");
    cluster.kubectl("label nodes --all migfit.io/mig=keep");
    let profiles = [
        "1g.10gb", "7g.80gb", "1g.10gb", "3g.40gb", "2g.20gb", "1g.10gb", "4g.40gb", "1g.20gb",
    ];
    let pods = profiles.iter().cycle().take(40).enumerate();
    cluster.create(pods.map(|(number, profile)| {
        pod(
            &format!("p{number}"),
            &format!("nvidia.com/mig-{profile}"),
            "--seconds=1",
        )
    }));
    cluster.until_pods("Succeeded", 40);
    cluster.until_recorded(40);
    for pod in cluster.list(Kind::Pod) {
        let (slice, peak) = (
            text(&pod["metadata"]["annotations"]["migfit.io/slice"]),
            text(&pod["metadata"]["annotations"]["migfit.io/peak"]),
        );
        assert!(
            slice.contains(resource_of(&pod).trim_start_matches("nvidia.com/mig-")),
            "{slice}"
        );
        let mib: u32 = peak.trim_end_matches("Mi").parse().unwrap();
        assert!((6300..6800).contains(&mib), "{peak}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_slice_that_only_a_finished_init_container_holds_is_kept() {
    let cluster = Cluster::with_one_a100("init", "");
    let idle = json!({"name": "main", "image": "busybox:test"});
    let spec = json!({"initContainers": [container("init", SMALL, "--seconds=1")], "containers": [idle], "terminationGracePeriodSeconds": 0});
    cluster.create([merged(pod("holder", SMALL, ""), json!({"spec": spec}))]);
    cluster.until_recorded(1);
    cluster.restart_agents();

    // The second pod shows that the planner and the agent have acted since the first began to wait.
    cluster.create([
        pod("large", FULL, ""),
        pod("medium", "nvidia.com/mig-4g.40gb", ""),
    ]);
    cluster.until_pods("Succeeded", 1);
    assert_eq!(cluster.layout("node-1"), "4g.40gb@0 1g.10gb@6");
    cluster.kubectl("delete pod holder");
    cluster.until_pods("Succeeded", 2);
}

#[test]
#[ignore = "needs root"]
fn what_the_driver_refuses_is_reported_and_tried_again() {
    let cluster = Cluster::start("refused", "h100-80gb:mig,h100-80gb", "");
    cluster.run("gpu node-1 carve 0 1g.20gb 6");
    cluster.restart_agents();
    cluster.run("gpu node-1 fault nvmlDeviceSetMigMode --code 16");
    cluster.kubectl("label node node-1 migfit.io/mig=enable");
    cluster.until("the half-made slice is offered", 1, || {
        cluster.count("node-1", "nvidia.com/mig-1g.20gb")
    });
    assert_eq!(
        cluster.driver("node-1")["cards"][0]["instances"][0]["compute"]["sm_count"],
        26
    );
    cluster.until_event("DriverRefused", "gpu1: cannot turn MIG on");
    cluster.until("the card that refused is offered whole", 1, || {
        cluster.count("node-1", GPU)
    });

    cluster.run("gpu node-1 fault nvmlComputeInstanceDestroy --code 19 --times 1");
    cluster.run("gpu node-1 fault nvmlGpuInstanceCreateComputeInstance --code 999 --times 1");
    cluster.create([pod("large", FULL, "")]);
    cluster.until_event("DriverRefused", "cannot destroy 1g.20gb@6: it is in use");
    cluster.until_event("DriverRefused", "cannot create 7g.80gb@0");
    cluster.until_pods("Succeeded", 1);
}

#[test]
#[ignore = "needs root"]
fn a_pod_that_cannot_be_scheduled_is_told_or_gives_way() {
    let cluster = Cluster::with_one_a100("stuck", "");
    cluster.create([pod("absent", "nvidia.com/mig-1g.5gb", "")]);
    cluster.until_event(
        "NoSuchGpu",
        "can supply 1 x nvidia.com/mig-1g.5gb. Ask for nvidia.com/gpu",
    );

    let no_claim = json!({"spec": {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "missing"}}]}});
    cluster.create([merged(pod("older", FULL, ""), no_claim)]);
    std::thread::sleep(std::time::Duration::from_secs(1));
    cluster.create([pod("younger", SMALL, "")]);
    cluster.until_pods("Succeeded", 1);
}

#[test]
#[ignore = "needs root"]
fn a_slice_with_a_strangers_process_is_not_destroyed() {
    let cluster = Cluster::with_one_a100("stranger", "");
    cluster.run("gpu node-1 hold");
    let uuid =
        text(&cluster.driver("node-1")["cards"][0]["instances"][0]["compute"]["uuid"]).to_owned();
    let job = std::path::Path::new(env!("CARGO_BIN_EXE_migfit")).with_file_name("sim-job");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            cluster.run(&format!(
                "on node-1 env NVIDIA_VISIBLE_DEVICES={uuid} {}",
                job.display()
            ))
        });
        cluster.until("the slice is busy", "1/1", || {
            cluster.gpu_node("node-1")["summary"]["busy"].clone()
        });
        cluster.create([pod("small", SMALL, "")]);
        cluster.until_event("FailedScheduling", "pod/small");
        std::thread::sleep(std::time::Duration::from_secs(4));
        let layout = cluster.layout("node-1");
        cluster.run("gpu node-1 release");
        assert_eq!(layout, "7g.80gb@0");
    });
    cluster.until_pods("Succeeded", 1);
}

#[test]
#[ignore = "needs root"]
fn under_auto_idle_cards_switch_either_way_but_for_those_that_stay_whole() {
    let cluster = Cluster::start("auto", "h100-80gb,h100-80gb,h100-80gb:mig", "");
    cluster.kubectl("label node node-1 migfit.io/mig=auto migfit.io/whole-cards=1");
    let modes = || {
        let driver = cluster.driver("node-1");
        [0, 1, 2].map(|card| driver["cards"][card]["mig"] == true)
    };
    cluster.until("two are offered whole", 2, || cluster.count("node-1", GPU));
    let mut all = pod("all", GPU, "--seconds=1");
    all["spec"]["containers"][0]["resources"]["limits"][GPU] = 3.into();
    cluster.create([all]);
    cluster.until_pods("Succeeded", 1);
    assert_eq!(modes(), [false; 3]);

    cluster.run("gpu node-1 hold");
    cluster.create((0..9).map(|number| pod(&format!("p{number}"), SMALL, "--seconds=1")));
    cluster.until_pods("Running", 7);
    assert_eq!(
        modes(),
        [false, true, false],
        "the first stays whole, and the last has only just switched"
    );
    cluster.run("gpu node-1 release");
    cluster.until_pods("Succeeded", 10);
}

#[test]
#[ignore = "needs root"]
fn a_large_pod_is_not_starved_by_small_ones_though_the_kubelet_restarts_during_the_drain() {
    let cluster = Cluster::with_a_spare_node("drain", "");
    let small = |numbers: std::ops::Range<u32>| {
        numbers.map(|number| pod(&format!("p{number}"), SMALL, "--seconds=1"))
    };
    cluster.run("gpu node-1 hold");
    cluster.create(small(0..7));
    cluster.until_pods("Running", 7);
    cluster.create([pod("large", FULL, "--seconds=1")]);
    std::thread::sleep(std::time::Duration::from_secs(2));
    cluster.create(small(7..14));
    cluster.until("the card is draining", 0, || cluster.count("node-1", SMALL));

    cluster.run("restart-kubelet node-1");
    cluster.until("its devices are healthy for the new kubelet", 7, || {
        cluster.count("node-1", SMALL)
    });
    cluster.until("the card is draining again", 0, || {
        cluster.count("node-1", SMALL)
    });
    cluster.run("gpu node-1 release");
    cluster.until_pods("Succeeded", 15);
    let started =
        |name: &str| text(&cluster.get(Kind::Pod, name)["status"]["startTime"]).to_owned();
    assert!((7..14).all(|number| started(&format!("p{number}")) > started("large")));
}
