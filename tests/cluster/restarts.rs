//! The agent, the driver and the kubelet come and go.

use crate::harness::*;

fn backlog(name: &str, count: usize) -> impl Iterator<Item = serde_json::Value> {
    (0..count).map(move |number| pod(&format!("{name}-{number}"), SMALL, "--seconds=2"))
}

#[test]
#[ignore = "needs root"]
fn the_agent_registers_again_when_the_kubelet_restarts() {
    let cluster = Cluster::with_a_spare_node("kubelet", "");
    cluster.run("gpu node-1 hold");
    cluster.create(backlog("p", 14));
    cluster.until_pods("Running", 7);
    cluster.run("restart-kubelet node-1");
    cluster.run("gpu node-1 release");
    cluster.until_pods("Succeeded", 14);
    cluster.until_recorded(14);
}

#[test]
#[ignore = "needs root"]
fn counts_recover_from_a_crash_or_a_rejected_pod_and_a_label_hands_the_node_back() {
    let cluster = Cluster::with_one_a100("crash", "");
    let zeroings = || {
        cluster
            .log_of("controller")
            .matches("zeroing the device counts")
            .count()
    };
    // The first restart can be too quick to show in the pod's status. The kubelet delays the next.
    cluster.until("the controller acts on a crash", true, || {
        cluster.kill_agent("node-1");
        cluster.until("the card is offered again", 1, || {
            cluster.count("node-1", FULL)
        });
        zeroings() > 0
    });

    cluster.run("gpu node-1 hold");
    cluster.create([pod("holder", FULL, "")]);
    cluster.until_pods("Running", 1);
    let before = zeroings();
    cluster.create([merged(
        pod("rejected", FULL, ""),
        serde_json::json!({"spec": {"nodeName": "node-1"}}),
    )]);
    cluster.until("the controller acts", before + 1, zeroings);
    cluster.kubectl("delete pod rejected");
    cluster.until("the live agent restores the count", 1, || {
        cluster.count("node-1", FULL)
    });

    cluster.kubectl("label node node-1 migfit.io/mig-");
    cluster.until("nothing is offered", 0, || cluster.count("node-1", FULL));
    cluster.run("gpu node-1 release");
    cluster.until_pods("Succeeded", 1);
    assert_eq!(
        (
            text(&cluster.gpu_node("node-1")["role"]),
            &*cluster.layout("node-1")
        ),
        ("Measuring", "7g.80gb@0")
    );
}

#[test]
#[ignore = "needs root"]
fn after_a_reboot_the_slices_are_carved_again_and_no_waiting_pod_is_lost() {
    let cluster = Cluster::with_a_spare_node("reboot", "");
    cluster.run("gpu node-1 hold");
    cluster.create(backlog("p", 16));
    cluster.until_pods("Running", 7);
    let boot = || cluster.gpu_node("node-1")["agent"]["bootId"].take();
    let first_boot = boot();
    cluster.run("gpu node-1 event 0 --xid 79");
    let is_marked = || cluster.gpu_node("node-1")["cards"][0]["unhealthy"].is_string();
    cluster.until("the card is marked", true, is_marked);
    cluster.run("reboot node-1");
    cluster.run("gpu node-1 release");
    let count = |phase| cluster.count_pods(phase);
    cluster.until("every pod has ended", 16, || {
        count("Succeeded") + count("Failed")
    });
    assert_eq!(
        count("Succeeded"),
        9,
        "only those that were running are lost"
    );
    assert!(boot() != first_boot && !is_marked());
}

#[test]
#[ignore = "needs root"]
fn the_agent_steps_aside_for_a_driver_upgrade_and_comes_back_with_the_new_library() {
    let cluster = Cluster::with_a_spare_node("driver", "");
    let restarts =
        |node| cluster.agent_on(node)["status"]["containerStatuses"][0]["restartCount"].take();
    let problem = || cluster.gpu_node("node-1")["problem"].take();
    let set_operands = |value| {
        cluster.kubectl(&format!(
            "label --overwrite node node-1 nvidia.com/gpu.deploy.dcgm={value}"
        ))
    };
    cluster.run("gpu node-1 hold");
    cluster.create(backlog("p", 9));
    cluster.until_pods("Running", 7);
    let nodes = cluster.kubectl(&format!(
        "exec {} -- busybox find /dev -type c -perm 666 -name nvidia*",
        text(&cluster.pods_in_phase("Running")[0]["metadata"]["name"])
    ));
    assert_eq!(
        nodes.lines().count(),
        6,
        "envvar passes the device nodes: {nodes}"
    );

    cluster.run("remove-driver node-1");
    set_operands("paused-for-driver-upgrade");
    cluster.until("a new agent waits", true, || {
        cluster
            .log_of("agent")
            .contains("not opening the driver yet")
    });
    cluster.run("gpu node-1 release");
    cluster.until_pods("Succeeded", 7);
    assert!(problem().is_null() && cluster.count("node-1", SMALL) == 0);

    set_operands("true");
    cluster.until("the status says why", "NoDriver", problem);
    assert_eq!(cluster.gpu_node("node-1")["role"], "Measuring");
    assert_eq!(restarts("node-1"), 1);

    cluster.run("add-driver node-1");
    cluster.until_pods("Succeeded", 9);
    cluster.until_recorded(9);
    assert!(problem().is_null());
    assert_eq!(
        (restarts("node-1"), restarts("node-2")),
        (2.into(), 0.into())
    );
    assert_eq!(cluster.list(Kind::GpuNode).len(), 1);
}
