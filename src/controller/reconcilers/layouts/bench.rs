//! How long one pass takes on a large cluster. `make bench` runs it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::json;

use super::tests::{Cluster, card, pod};
use super::{Memory, changed_layouts};
use crate::api::gpu_node::Holder;
use crate::cluster::pod_summary::PodSummary;
use crate::device::{Model, Profile, catalog};
use crate::planner::{Card, DRAIN_AFTER, Usage};

const MODELS: [&str; 4] = ["a100-80gb", "h100-80gb", "a100-40gb", "h200-141gb"];
const REPEATS: usize = 3;

/// Xorshift, so that every run builds the same cluster.
struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: usize) -> usize {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        (self.0 >> 11) as usize % bound
    }

    fn profile<'a>(&mut self, model: &'a Model) -> &'a Profile {
        model
            .plain_profiles()
            .nth(self.below(model.plain_profiles().count()))
            .unwrap()
    }

    fn layout(&mut self, model: &Model) -> String {
        let mut card = Card::empty(model);
        for _ in 0..50 {
            let profile = self.profile(model);
            if let Some(start) = card.open_starts(profile).last() {
                card.take(profile, start, Usage::Busy);
            }
        }
        card.slices()
            .iter()
            .map(|slice| format!("{slice} "))
            .collect()
    }

    fn pod(
        &mut self,
        uid: &str,
        resource: &str,
        count: usize,
        spec: serde_json::Value,
    ) -> PodSummary {
        let (cpu, memory) = (
            format!("{}m", 500 + 250 * self.below(20)),
            format!("{}Gi", 2 + self.below(40)),
        );
        let amounts = json!({resource: count.to_string(), "cpu": cpu, "memory": memory});
        let mut pod = pod(uid, self.below(3600) as i64, amounts.clone(), spec);
        let resources = pod.spec.as_mut().unwrap().containers[0]
            .resources
            .as_mut()
            .unwrap();
        resources.requests = serde_json::from_value(amounts).unwrap();
        pod.into()
    }
}

fn cluster(nodes: usize, busy_percent: usize) -> Cluster {
    let models = MODELS.map(|key| catalog::model(key).unwrap());
    let (mut dice, mut cluster) = (Dice(0x9e37_79b9_7f4a_7c15), Cluster::default());
    for index in 0..nodes {
        let (name, kind) = (format!("node-{index:04}"), dice.below(MODELS.len()));
        let mut cards = Vec::new();
        for _ in 0..8 {
            let mut card = card(&dice.layout(&models[kind]));
            card.switchable = index % 5 == 0;
            for device in &mut card.devices {
                device.busy = dice.below(100) < busy_percent;
                if device.busy {
                    let uid = format!("running-{:028}", cluster.pods.len());
                    let resource =
                        format!("nvidia.com/mig-{}", device.slice.as_ref().unwrap().profile);
                    let policy = if dice.below(10) == 0 {
                        "Always"
                    } else {
                        "Never"
                    };
                    let spec = json!({"nodeName": name, "restartPolicy": policy});
                    cluster
                        .pods
                        .push(Arc::new(dice.pod(&uid, &resource, 1, spec)));
                    device.holders.push(Holder {
                        pod_uid: uid,
                        ..Holder::default()
                    });
                }
            }
            cards.push(card);
        }
        let node = cluster.add_node(&name, &models[kind], cards);
        let labels = [
            ("zone", dice.below(3).to_string()),
            ("product", MODELS[kind].into()),
            ("host", name),
        ];
        node.metadata
            .labels
            .as_mut()
            .unwrap()
            .extend(labels.map(|(key, value)| (key.into(), value)));
        let taint = json!({"taints": [{"key": "team", "value": dice.below(4).to_string(), "effect": "NoSchedule"}]});
        node.spec = (index % 10 == 0).then(|| serde_json::from_value(taint).unwrap());
    }
    for index in 0..2 * nodes {
        let kind = dice.below(MODELS.len());
        let zones =
            json!({"key": "zone", "operator": "NotIn", "values": [dice.below(3).to_string()]});
        let terms = json!({"nodeSelectorTerms": [{"matchExpressions": [zones]}]});
        let mut spec = match dice.below(20) {
            0 => json!({"nodeSelector": {"host": format!("node-{:04}", dice.below(nodes))}}),
            1..=4 => json!({"nodeSelector": {"product": MODELS[kind]}}),
            5..=7 => json!({"nodeSelector": {"zone": dice.below(3).to_string()}}),
            8..=9 => {
                json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}})
            }
            10..=11 => {
                json!({"tolerations": [{"key": "team", "value": dice.below(4).to_string()}]})
            }
            _ => json!({}),
        };
        spec["priority"] = json!(if dice.below(10) == 0 { 1000 } else { 0 });
        let slice = format!("nvidia.com/mig-{}", dice.profile(&models[kind]).name);
        let (resource, count) = match dice.below(20) {
            0 => ("nvidia.com/gpu", 1 + dice.below(4)),
            1 => (slice.as_str(), 2),
            _ => (slice.as_str(), 1),
        };
        cluster.pods.push(Arc::new(dice.pod(
            &format!("waiting-{index:028}"),
            resource,
            count,
            spec,
        )));
    }
    // A cache hands pods out in no order.
    for index in 1..cluster.pods.len() {
        cluster.pods.swap(index, dice.below(index + 1));
    }
    cluster
}

/// The median times of a new leader's first pass, and of one in which every pod is due a drain.
fn measure(nodes: usize, busy_percent: usize) -> [Duration; 2] {
    let (cluster, start) = (cluster(nodes, busy_percent), Instant::now());
    let (mut times, mut changed) = ([Vec::new(), Vec::new()], [0; 2]);
    for _ in 0..REPEATS {
        let mut memory = Memory::default();
        for (pass, now) in [start, start + DRAIN_AFTER].into_iter().enumerate() {
            let began = Instant::now();
            changed[pass] = changed_layouts(&cluster.nodes, &cluster.pods, &mut memory, now).len();
            times[pass].push(began.elapsed());
        }
    }
    assert!(changed[1] > 0, "the plan has nothing to do");
    let medians = times.map(|mut times| {
        times.sort();
        times[REPEATS / 2]
    });
    let (waiting, running) = (2 * nodes, cluster.pods.len() - 2 * nodes);
    println!(
        "{nodes} nodes, {busy_percent}% busy, {running} pods running, {waiting} waiting: \
         first pass {:.2?} ({} nodes change), with drains {:.2?} ({})",
        medians[0], changed[0], medians[1], changed[1]
    );
    medians
}

#[test]
#[ignore = "a benchmark"]
fn bench_one_plan() {
    println!();
    for busy_percent in [70, 97] {
        let [tenth, full] = [500, 5000].map(|nodes| measure(nodes, busy_percent));
        let [first, drains] = [0, 1].map(|pass| full[pass].div_duration_f64(tenth[pass]));
        println!("ten times the size takes {first:.1} and {drains:.1} times as long");
    }
}
