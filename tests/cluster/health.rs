//! Faults of the GPU itself.

use crate::harness::*;

#[test]
#[ignore = "needs root"]
fn a_fault_takes_only_what_it_names_out_of_service_under_a_backlog_and_that_comes_back() {
    let cluster = Cluster::with_a_spare_node("health", "--set agent.recoverAfter=5s");
    cluster.run("gpu node-1 hold");
    cluster.create((0..16).map(|number| pod(&format!("p{number}"), SMALL, "--seconds=1")));
    cluster.until_pods("Running", 7);
    cluster.run("gpu node-1 event 0 --xid 31");
    cluster.run("gpu node-1 event 0 --start 3");
    cluster.until_event(
        "Unhealthy",
        "gpu0/1g.10gb@3 takes no new pod, after a double-bit ECC error",
    );
    cluster.until("one slice is withheld", 6, || {
        cluster.count("node-1", SMALL)
    });

    cluster.run("restart-kubelet node-1");
    cluster.until("it is listed as healthy for the new kubelet", 7, || {
        cluster.count("node-1", SMALL)
    });
    cluster.until("it is withheld again", 6, || cluster.count("node-1", SMALL));
    cluster.run("gpu node-1 release");
    cluster.until_pods("Succeeded", 16);
    cluster.until_recorded(16);
    cluster.run("gpu node-1 hold");
    cluster.create((16..23).map(|number| pod(&format!("p{number}"), SMALL, "--seconds=1")));
    cluster.until_pods("Running", 6);
    // The seventh waits while a new agent takes over.
    cluster.restart_agents();
    cluster.until("the others are offered again", 6, || {
        cluster.count("node-1", SMALL)
    });
    cluster.run("gpu node-1 release");
    cluster.until_pods("Succeeded", 23);
    cluster.until_recorded(23);
    let on_the_bad_slice = cluster
        .history()
        .iter()
        .filter(|run| run["slice"] == "gpu0/1g.10gb@3")
        .count();
    assert_eq!(on_the_bad_slice, 1);

    cluster.run("gpu node-1 event 0 --xid 79");
    cluster.run("gpu node-1 lose 0");
    cluster.until_event("Unhealthy", "gpu0 takes no new pod, after XID 79");
    cluster.until("nothing is offered", 0, || cluster.count("node-1", SMALL));
    assert!(!cluster.kubectl("get events").contains("XID 31"));
    cluster.run("gpu node-1 reset");
    cluster.until_event("Recovered", "gpu0 is in service again");
    cluster.create([pod("after", SMALL, "")]);
    cluster.until_pods("Succeeded", 24);
}
