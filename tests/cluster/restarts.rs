//! The agent and the kubelet come and go.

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
}
