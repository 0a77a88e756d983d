//! Devices handed over through containerd's own CDI.

use serde_json::json;

use crate::harness::*;

#[test]
#[ignore = "needs root"]
fn under_cdi_a_container_gets_the_nodes_of_its_own_device_and_no_spec_outlives_its_slice() {
    let cluster = Cluster::start("cdi", "a100-80gb:mig,t4", "--set agent.deviceStrategy=cdi");
    cluster.kubectl("label node node-1 migfit.io/mig=keep");
    cluster.until_event("DriverRefused", "no CDI spec of NVIDIA's");
    // NVIDIA's toolkit writes no spec for a card without a slice.
    cluster.until("the card has a slice", "7g.80gb@0", || {
        cluster.layout("node-1")
    });
    assert_eq!(
        cluster.count("node-1", GPU),
        0,
        "what cannot be handed over is not offered"
    );

    cluster.run("on node-1 cp tests/data/nvidia-cdi.yaml /etc/cdi/nvidia.yaml");
    let specs = || cluster.run("on node-1 ls /var/run/cdi");
    cluster.run("gpu node-1 hold");
    let mut greedy = pod("greedy", SMALL, "");
    greedy["spec"]["containers"][0]["env"] =
        json!([{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]);
    let unchanged = |pod| {
        merged(
            pod,
            json!({"metadata": {"labels": {"migfit.io/mode": "observe"}}}),
        )
    };
    cluster.create([
        unchanged(greedy),
        pod("small", SMALL, ""),
        unchanged(pod("whole", GPU, "")),
    ]);
    cluster.until_pods("Running", 3);
    // The first card has minor number 1.
    let nodes = cluster
        .kubectl("exec greedy -- busybox find /dev -name nvidia[0-9] -o -name nvidia-cap[0-9]*");
    assert_eq!(
        (nodes.lines().count(), nodes.contains("/dev/nvidia1\n")),
        (3, true),
        "{nodes}"
    );
    assert_eq!(specs().matches("_1g.10gb_").count(), 2);
    cluster.run("gpu node-1 release");
    cluster.create([pod("large", FULL, "")]);
    cluster.until_pods("Succeeded", 4);
    cluster.until_recorded(4);

    let slices: std::collections::BTreeSet<_> = cluster
        .history()
        .iter()
        .map(|run| text(&run["slice"]).to_owned())
        .collect();
    assert!(
        slices.len() == 4 && !slices.contains(""),
        "each ran on a device of its own: {slices:?}"
    );
    let left = specs();
    assert!(
        left.lines().count() == 2
            && left.contains("_7g.80gb_0.json")
            && left.contains("_whole.json"),
        "{left}"
    );
}
