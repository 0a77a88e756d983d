//! Figures from the real cluster, for `make bench`. None of them is asserted.

use std::time::{Duration, Instant};

use crate::harness::*;

const ROUNDS: usize = 7;

#[test]
#[ignore = "a benchmark"]
fn bench_the_time_until_a_pod_runs() {
    let cluster = Cluster::with_one_a100("start", "");
    let mut times = [Vec::new(), Vec::new(), Vec::new()];
    for round in 0..ROUNDS {
        let start = |name: &str, resource: &str| {
            let started = Instant::now();
            cluster.create([pod(&format!("{name}{round}"), resource, "--seconds=600")]);
            cluster.kubectl(&format!(
                "wait --for=jsonpath={{.status.phase}}=Running pod/{name}{round} --timeout=60s"
            ));
            started.elapsed()
        };
        let clear = || {
            cluster.kubectl("delete pods --all");
            cluster.until("the card is idle", true, || {
                text(&cluster.gpu_node("node-1")["summary"]["busy"]).starts_with("0/")
            });
        };
        times[0].push(start("ready", FULL));
        clear();
        times[2].push(start("withdrawn", SMALL));
        times[1].push(start("carved", SMALL));
        clear();
        start("restored", FULL);
        clear();
    }
    let [ready, carved, withdrawn] = times.map(|mut times| {
        times.sort();
        times[ROUNDS / 2].as_secs_f64()
    });
    println!(
        "created to Running: {ready:.2} s on a ready slice, {:.2} x that on a new one, {:.2} x after a withdrawal",
        carved / ready,
        withdrawn / ready
    );
}

#[test]
#[ignore = "a benchmark"]
fn bench_an_agent_with_56_busy_slices() {
    let cluster = Cluster::start("busy", &["a100-80gb:mig"; 8].join(","), "--set agent.peakInterval=2m");
    cluster.kubectl("label node node-1 migfit.io/mig=keep");
    cluster.create((0..56).map(|number| pod(&format!("p{number}"), SMALL, "--seconds=900")));
    cluster.until_pods("Running", 56);
    std::thread::sleep(Duration::from_secs(10));
    let agent = &cluster.list("-n migfit-system pods -l app.kubernetes.io/component=agent")[0];
    let container =
        text(&agent["status"]["containerStatuses"][0]["containerID"]).trim_start_matches("containerd://");
    let tasks = cluster.run("on node-1 ctr --namespace k8s.io tasks list");
    let pid = tasks.lines().find_map(|line| line.strip_prefix(container)?.split_whitespace().next()).unwrap();
    let read = |file| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    // User and system time, in hundredths of a second.
    let ticks =
        || read("stat").split(' ').skip(13).take(2).map(|field| field.parse::<f64>().unwrap()).sum::<f64>();
    let before = ticks();
    std::thread::sleep(Duration::from_secs(20));
    let memory: Vec<_> = read("status")
        .lines()
        .filter(|line| line.starts_with("VmRSS") || line.starts_with("RssAnon"))
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    println!(
        "an agent with 56 busy slices: {}, and {:.1}% of a core, the simulated driver included",
        memory.join(", "),
        (ticks() - before) / 20.0
    );
}
