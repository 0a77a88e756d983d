//! A backlog of mixed profiles goes through one fault after another.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::harness::*;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Upgrade,
    /// The agent is killed while it is in this NVML call.
    Kill(&'static str),
    KubeletRestart,
    ApiOutage,
    LeaderLoss,
    WebhookDown,
    HalfMadeSlice,
    DestroyRefused,
    DriverHangs,
}

const FAULTS: [Fault; 12] = [
    Fault::Upgrade,
    Fault::Kill("nvmlComputeInstanceDestroy"),
    Fault::Kill("nvmlGpuInstanceDestroy"),
    Fault::Kill("nvmlDeviceCreateGpuInstanceWithPlacement"),
    Fault::Kill("nvmlGpuInstanceCreateComputeInstance"),
    Fault::KubeletRestart,
    Fault::ApiOutage,
    Fault::LeaderLoss,
    Fault::WebhookDown,
    Fault::HalfMadeSlice,
    Fault::DestroyRefused,
    Fault::DriverHangs,
];
const PROFILES: [&str; 6] = [
    "1g.10gb", "1g.10gb", "1g.20gb", "2g.20gb", "3g.40gb", "7g.80gb",
];
const BACKLOG: usize = 10;

struct Chaos {
    cluster: Cluster,
    random: u64,
    created: usize,
    /// Pods that a kubelet refused while it had no plugin, after a kill or its own restart.
    in_a_window: BTreeSet<String>,
}

impl Chaos {
    /// The webhook's certificate is renewed throughout.
    fn start(name: &str, seed: u64) -> Self {
        let cluster = Cluster::with_a_spare_node(name, "--set controller.certificateLifetime=2m");
        Self {
            cluster,
            random: seed,
            created: 0,
            in_a_window: BTreeSet::new(),
        }
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        self.random = self
            .random
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        choices[(self.random >> 33) as usize % choices.len()]
    }

    fn in_phase(&self, phase: &str) -> Vec<Value> {
        self.cluster
            .list(&format!("pods --field-selector status.phase={phase}"))
    }

    fn top_up(&mut self) {
        let missing = BACKLOG.saturating_sub(self.in_phase("Pending").len());
        let pods: Vec<_> = (self.created..self.created + missing)
            .map(|number| {
                pod(
                    &format!("p{number}"),
                    &format!("nvidia.com/mig-{}", self.pick(&PROFILES)),
                    "--seconds=1",
                )
            })
            .collect();
        self.created += missing;
        if missing > 0 {
            self.cluster.create(pods);
        }
    }

    /// Keeps the backlog up until that holds.
    fn until(&mut self, what: &str, holds: impl Fn(&Self) -> bool) {
        let give_up = Instant::now() + Duration::from_secs(400);
        while !holds(self) {
            assert!(Instant::now() < give_up, "gave up waiting for {what}");
            self.top_up();
            std::thread::sleep(Duration::from_millis(500));
        }
    }

    /// Returns once the agent has made the call that is spoilt.
    fn spoil(&mut self, function: &str, how: &str) {
        self.cluster
            .run(&format!("gpu node-1 fault {function} --times 1 {how}"));
        self.until(function, |chaos| {
            chaos.cluster.driver("node-1")["faults"][function]["times"] == 0
        });
    }

    fn inflict(&mut self, fault: Fault, pods_after: usize) {
        self.top_up();
        let failed = |chaos: &Self| {
            chaos
                .in_phase("Failed")
                .iter()
                .map(|pod| text(&pod["metadata"]["name"]).to_owned())
                .collect::<BTreeSet<_>>()
        };
        let failed_before = failed(self);
        match fault {
            Fault::Upgrade => self.cluster.restart_agents(),
            Fault::Kill(function) => {
                self.spoil(function, "--delay-ms 20000");
                self.cluster.kill_agent("node-1");
            }
            Fault::KubeletRestart => drop(self.cluster.run("restart-kubelet node-1")),
            Fault::ApiOutage => drop(self.cluster.run("restart-apiserver 5")),
            Fault::LeaderLoss => {
                let lease = self.cluster.get("-n migfit-system lease migfit");
                self.cluster.kubectl(&format!(
                    "-n migfit-system delete pod {} --force",
                    text(&lease["spec"]["holderIdentity"])
                ));
            }
            Fault::WebhookDown => {
                self.cluster.scale_controller(0);
                self.cluster.scale_controller(2);
            }
            Fault::HalfMadeSlice => {
                self.spoil("nvmlGpuInstanceCreateComputeInstance", "--code 999")
            }
            Fault::DestroyRefused => self.spoil("nvmlComputeInstanceDestroy", "--code 19"),
            Fault::DriverHangs => {
                self.spoil("nvmlGpuInstanceDestroy", "--delay-ms 15000");
                std::thread::sleep(Duration::from_secs(15));
            }
        }
        let runs = |chaos: &Self| {
            chaos
                .cluster
                .list("gpuworkloads")
                .iter()
                .filter_map(|workload| workload["status"]["totalRuns"].as_u64())
                .sum::<u64>()
        };
        let (recorded, succeeded) = (runs(self), self.in_phase("Succeeded").len());
        self.cluster.until("the webhook answers", true, || {
            self.cluster.dry_run("default", &pod("p", SMALL, "")).0["metadata"]["annotations"]
                .is_object()
        });
        self.until(&format!("the queue moves after {fault:?}"), |chaos| {
            runs(chaos) > recorded && chaos.in_phase("Succeeded").len() > succeeded + pods_after
        });
        let newly_failed = &failed(self) - &failed_before;
        println!("{fault:?}: {} pods failed", newly_failed.len());
        if matches!(fault, Fault::Kill(_) | Fault::KubeletRestart) {
            self.in_a_window.extend(newly_failed);
        }
        if matches!(fault, Fault::Kill(_)) {
            // A new pod, so that the kubelet's delay between restarts does not grow.
            self.cluster.restart_agents();
        }
    }

    fn finish(self, faults: usize) {
        self.cluster.until("the backlog is done", 0, || {
            self.in_phase("Pending").len() + self.in_phase("Running").len()
        });
        let (succeeded, failed) = (self.in_phase("Succeeded"), self.in_phase("Failed"));
        let (refused, disturbed): (Vec<_>, Vec<_>) = failed
            .iter()
            .partition(|pod| pod["status"]["reason"] == "UnexpectedAdmissionError");
        let by_migfit = refused
            .iter()
            .filter(|pod| !self.in_a_window.contains(text(&pod["metadata"]["name"])))
            .count();
        let admitted = succeeded
            .iter()
            .filter(|pod| pod["metadata"]["annotations"]["migfit.io/admitted"].is_string())
            .count();
        self.cluster
            .until_recorded((admitted + disturbed.len()) as u64);
        println!(
            "{} pods, {faults} faults: {} succeeded, each run recorded once, {} disturbed, {by_migfit} failed by migfit, {} refused after a kill or a kubelet's restart",
            self.created,
            succeeded.len(),
            disturbed.len(),
            refused.len() - by_migfit,
        );
        assert_eq!((disturbed.len(), by_migfit), (0, 0), "{failed:?}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_short_run_of_faults_costs_no_pod() {
    let mut chaos = Chaos::start("faults", 1);
    let faults = [
        Fault::Kill("nvmlGpuInstanceCreateComputeInstance"),
        Fault::ApiOutage,
        Fault::LeaderLoss,
    ];
    faults.into_iter().for_each(|fault| chaos.inflict(fault, 3));
    chaos.finish(faults.len());
}

/// `make chaos` runs this, and `make test` does not.
#[test]
#[ignore = "needs root, and half an hour"]
fn a_long_run_of_faults_costs_no_pod() {
    let mut chaos = Chaos::start(
        "chaos",
        std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap()),
    );
    let (mut left, mut faults) = (FAULTS.to_vec(), 0);
    while !left.is_empty() || chaos.created < 500 {
        if left.is_empty() {
            left = FAULTS.to_vec();
        }
        let index = chaos.pick(&(0..left.len()).collect::<Vec<_>>());
        chaos.inflict(left.swap_remove(index), 36);
        faults += 1;
    }
    chaos.finish(faults);
}
