//! Whole cards, other plugins, and what the agent may not touch.

use serde_json::json;

use crate::harness::*;
use crate::rival;

#[test]
#[ignore = "needs root"]
fn whole_cards_are_served_and_measured_and_a_first_run_gets_the_largest() {
    let cluster = Cluster::start("whole", "a100-80gb t4,t4", "");
    assert_eq!(
        (
            text(&cluster.gpu_node("node-1")["role"]),
            cluster.count("node-1", GPU)
        ),
        ("Measuring", 0)
    );
    cluster.kubectl("label nodes --all migfit.io/mig=keep");
    cluster.until("cards are offered", (1, 2), || {
        (cluster.count("node-1", GPU), cluster.count("node-2", GPU))
    });

    let mut pair = pod("pair", GPU, "--seconds=1");
    pair["spec"]["containers"][0]["resources"]["limits"][GPU] = 2.into();
    cluster.run("gpu node-1 hold");
    cluster.create([pod("a", GPU, ""), pod("b", GPU, ""), pair]);
    cluster.until_pods("Succeeded", 1);
    cluster.run("gpu node-1 release");
    cluster.until_pods("Succeeded", 3);
    cluster.until_recorded(3);
    for run in cluster.history() {
        let node = if run["pod"] == "pair" {
            "node-2"
        } else {
            "node-1"
        };
        assert_eq!(
            (text(&run["node"]), text(&run["peak"])),
            (node, "6586Mi"),
            "{run}"
        );
    }
    assert_eq!(cluster.driver("node-1")["cards"][0]["mig"], false);

    // The kubelet files each allocation under its NUMA node, and under -1 where it was given none.
    let checkpoint =
        cluster.run("on node-2 cat /var/lib/kubelet/device-plugins/kubelet_internal_checkpoint");
    assert!(
        checkpoint.contains(r#""DeviceIDs":{"0":["GPU-"#),
        "{checkpoint}"
    );
}

#[test]
#[ignore = "needs root"]
fn beside_another_plugin_the_agent_only_measures_and_takes_over_when_it_leaves() {
    let cluster = Cluster::start("rival", "a100-80gb:mig", "");
    let medium = "nvidia.com/mig-3g.40gb";
    cluster.run("gpu node-1 carve 0 3g.40gb 4 --compute 2");
    cluster.run("gpu node-1 carve 0 1g.10gb 0 --compute 0");
    cluster.restart_agents();
    cluster.kubectl("label node node-1 migfit.io/mig=keep");
    cluster.until("migfit serves", 1, || cluster.count("node-1", SMALL));

    let uuid = cluster.driver("node-1")["cards"][0]["instances"][0]["compute"]["uuid"].clone();
    let rival = rival::start(&cluster, medium, text(&uuid));
    cluster.until_event(
        "OnlyMeasuring",
        "another device plugin serves nvidia.com/mig-3g.40gb",
    );
    cluster.until("only the rival's slice is offered", (0, 1), || {
        (
            cluster.count("node-1", SMALL),
            cluster.count("node-1", medium),
        )
    });
    cluster.create([annotated(pod("small", GPU, ""), "memory", "8Gi")]);
    cluster.until_recorded(1);
    let run = &cluster.history()[0];
    assert_eq!(
        (text(&run["slice"]), text(&run["peak"])),
        ("gpu0/3g.40gb@4", "6424Mi")
    );
    assert_eq!(cluster.layout("node-1"), "1g.10gb@0 3g.40gb@4");

    drop(rival);
    cluster.until("migfit serves again", 1, || cluster.count("node-1", SMALL));
    cluster.create([pod("large", FULL, "")]);
    cluster.until_pods("Succeeded", 2);
}

#[test]
#[ignore = "needs root"]
fn an_agent_can_change_only_its_own_nodes_gpu_counts() {
    let cluster = Cluster::start("rights", "t4 t4", "");
    cluster.kubectl("label node node-1 migfit.io/mig=keep");
    cluster.until("its card is offered", 1, || cluster.count("node-1", GPU));
    let agent = cluster.agent_on("node-1");
    let bound_to = format!(
        "--bound-object-kind=Pod --bound-object-name={}",
        text(&agent["metadata"]["name"])
    );
    let token = cluster.kubectl(&format!(
        "-n migfit-system create token migfit-agent {bound_to}"
    ));
    // kubectl reads an object before it patches it, which the agent has no need to do.
    cluster.kubectl(
        "create clusterrole reader --verb=get --resource=nodes,nodes/status,gpunodes,gpunodes/status",
    );
    cluster.kubectl(
        "create clusterrolebinding reader --clusterrole=reader --serviceaccount=migfit-system:migfit-agent",
    );
    let count = |name: &str| json!({"status": {"allocatable": {name: "0"}}});
    for (kind, name, patch, refusal) in [
        ("node", "node-1", count(SMALL), None),
        ("node", "node-2", count(SMALL), Some("only to its own node")),
        (
            "node",
            "node-1",
            count("cpu"),
            Some("nothing in a Node's status but GPU counts"),
        ),
        (
            "node",
            "node-1",
            json!({"status": {"addresses": null}}),
            Some("nothing in a Node's status but GPU counts"),
        ),
        (
            "node",
            "node-1",
            json!({"metadata": {"labels": {"a": "b"}}}),
            Some("a Node's metadata"),
        ),
        (
            "gpunode",
            "node-2",
            json!({"status": {"message": "x"}}),
            Some("only to its own node"),
        ),
    ] {
        let patch = patch.to_string();
        let output = cluster.try_run(
            &[
                "kubectl",
                "--token",
                token.trim(),
                "patch",
                kind,
                name,
                "--subresource=status",
                "--type=merge",
                "-p",
                &patch,
            ],
            "",
        );
        assert!(
            refusal.map_or(output.succeeded, |text| output.stderr.contains(text)),
            "{name} {patch}: {}",
            output.stderr
        );
    }
    for (account, action) in [
        ("agent", "get secrets"),
        ("agent", "patch pods"),
        ("controller", "get secrets"),
        ("controller", "create pods"),
    ] {
        let user = format!("--as=system:serviceaccount:migfit-system:migfit-{account}");
        let args: Vec<_> = ["kubectl", "auth", "can-i", &user]
            .into_iter()
            .chain(action.split(' '))
            .collect();
        assert_eq!(
            cluster.try_run(&args, "").stdout,
            "no\n",
            "{account} {action}"
        );
    }
}
