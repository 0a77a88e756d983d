//! Figures from the real cluster, for `make bench`. None of them is asserted.

use std::time::{Duration, Instant};

use crate::harness::*;

const ROUNDS: usize = 7;

#[test]
#[ignore = "a benchmark"]
fn bench_the_time_until_a_pod_runs() {
    let cluster = Cluster::with_a_spare_node("start", "");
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
    let cluster = Cluster::start(
        "busy",
        &["a100-80gb:mig"; 8].join(","),
        "--set agent.peakInterval=2m",
    );
    cluster.kubectl("label node node-1 migfit.io/mig=keep");
    cluster.create((0..56).map(|number| pod(&format!("p{number}"), SMALL, "--seconds=900")));
    cluster.until_pods("Running", 56);
    std::thread::sleep(Duration::from_secs(10));
    let agent = &cluster.own_pods("agent")[0];
    let agent = Process::of(&cluster, agent);
    let before = agent.processor_time();
    std::thread::sleep(Duration::from_secs(60));
    let percent = 100.0 * (agent.processor_time() - before).as_secs_f64() / 60.0;
    println!(
        "an agent with 56 busy slices: {}, and {percent:.1}% of a core, the simulated driver included",
        agent.memory()
    );
}

pub struct Process(String);

impl Process {
    /// Of a pod on node-1.
    pub fn of(cluster: &Cluster, pod: &serde_json::Value) -> Self {
        let container = text(&pod["status"]["containerStatuses"][0]["containerID"])
            .trim_start_matches("containerd://");
        let tasks = cluster.run("on node-1 ctr --namespace k8s.io tasks list");
        Self(
            tasks
                .lines()
                .find_map(|line| line.strip_prefix(container)?.split_whitespace().next())
                .unwrap()
                .into(),
        )
    }

    fn read(&self, file: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{file}", self.0)).unwrap()
    }

    fn processor_time(&self) -> Duration {
        let hundredths = self
            .read("stat")
            .split(' ')
            .skip(13)
            .take(2)
            .map(|field| field.parse::<u64>().unwrap())
            .sum::<u64>();
        Duration::from_millis(10 * hundredths)
    }

    pub fn memory(&self) -> String {
        let status = self.read("status");
        let [resident, own, most] = ["VmRSS:", "RssAnon:", "VmHWM:"].map(|name| {
            let kib = status
                .lines()
                .find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
            kib.unwrap().parse::<f64>().unwrap() / 1024.0
        });
        format!("{resident:.1} MiB resident ({own:.1} not mapped from files, {most:.1} at most)")
    }
}
