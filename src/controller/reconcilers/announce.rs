//! Events for decisions, layouts and holders, so that `kubectl describe` tells what happened.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use kube::runtime::reflector::ObjectRef;
use kube::{Resource, ResourceExt};

use crate::api::admitted::{self, Admitted, Setup};
use crate::api::gpu_node::{CardStatus, GpuNode, Holder, Role, device_label};
use crate::controller::Reconciler;
use crate::controller::caches::Caches;
use crate::controller::events::{Events, News, node_and_gpu_node, pod_and_owner};
use crate::frameworks::Framework;
use crate::sizing::CONTEXT_RESERVE;

/// A new leader does not tell again of older pods, whose Events may have expired.
const RECENT: SignedDuration = SignedDuration::from_mins(10);

/// Of one container. They are read from an annotation, which the pod's owner can edit.
const MOST_WARNINGS: usize = 8;

pub struct Announcer<'a> {
    events: &'a Events,
    /// By card UUID.
    layouts: HashMap<String, String>,
    /// By node, each fault by the label of its device or card.
    faults: HashMap<String, BTreeMap<String, String>>,
}

impl Reconciler for Announcer<'_> {
    const NAME: &'static str = "announcer";

    async fn pass(&mut self, caches: &Caches) -> Result<()> {
        let is_recent = |pod: &k8s_openapi::api::core::v1::Pod| {
            pod.creation_timestamp()
                .is_some_and(|time| Timestamp::now().duration_since(time.0) < RECENT)
        };
        // Writing takes long, and meanwhile a list of the pods would keep each replaced version alive.
        let recent: Vec<_> = caches
            .pods
            .state_filter(is_recent)
            .iter()
            .map(|pod| ObjectRef::from_obj(&**pod))
            .collect();
        for pod in recent.iter().filter_map(|name| caches.pods.get(name)) {
            let pod = &*pod;
            let Some(decision) = admitted::decision(pod) else {
                continue;
            };
            let record = admitted::record(pod);
            let namespace = pod.namespace().unwrap_or_default();
            let mut subjects = pod_and_owner(pod);
            let news = if record.values().all(|admitted| admitted.replaced.is_empty()) {
                News::normal("Sized", decision)
            } else {
                let workloads = record.values().filter_map(|admitted| {
                    caches
                        .workloads
                        .get(&ObjectRef::new(&admitted.workload).within(&namespace))
                });
                subjects.extend(workloads.map(|workload| workload.object_ref(&())));
                News::warning("VariablesReplaced", decision)
            };
            self.events.tell(subjects, &news).await;
            for (container, admitted) in &record {
                for text in admitted.warnings.iter().take(MOST_WARNINGS) {
                    self.events
                        .tell(
                            pod_and_owner(pod),
                            &News::warning("Advice", format!("container {container}: {text}")),
                        )
                        .await;
                }
            }
        }
        let (mut layouts, mut all_faults) = (HashMap::new(), HashMap::new());
        for gpu_node in caches.gpu_nodes.state() {
            for (_, holder) in gpu_node.status.iter().flat_map(|status| status.holders()) {
                let Some(pod) = caches.pod(&holder.namespace, &holder.pod, &holder.pod_uid) else {
                    continue;
                };
                if let Some(news) = admitted::record(&pod)
                    .get(&holder.container)
                    .and_then(|admitted| full_slice(admitted, holder))
                {
                    self.events.tell(pod_and_owner(&pod), &news).await;
                }
            }
            let holder_is_recent = |namespace: &str, name: &str, uid: &str| {
                caches
                    .pod(namespace, name, uid)
                    .is_some_and(|pod| is_recent(&pod))
            };
            let now = faults(&gpu_node);
            let of_health = health_news(
                &self.faults.remove(&gpu_node.name_any()).unwrap_or_default(),
                &now,
            );
            let of_health = of_health
                .into_iter()
                .map(|news| news.on(&gpu_node.resource_version().unwrap_or_default()));
            all_faults.insert(gpu_node.name_any(), now);
            for news in self
                .news_of(&gpu_node, &mut layouts, holder_is_recent)
                .into_iter()
                .chain(of_health)
            {
                self.events.tell(node_and_gpu_node(&gpu_node), &news).await;
            }
        }
        (self.layouts, self.faults) = (layouts, all_faults);
        Ok(())
    }
}

impl<'a> Announcer<'a> {
    pub fn new(events: &'a Events) -> Self {
        Self {
            events,
            layouts: HashMap::new(),
            faults: HashMap::new(),
        }
    }

    fn news_of(
        &self,
        gpu_node: &GpuNode,
        layouts: &mut HashMap<String, String>,
        is_recent: impl Fn(&str, &str, &str) -> bool,
    ) -> Vec<News> {
        let Some(status) = &gpu_node.status else {
            return Vec::new();
        };
        let mut all = Vec::new();
        if status.role == Role::Measuring && !status.message.is_empty() {
            all.push(News::normal(
                "OnlyMeasuring",
                format!("migfit only measures: {}", status.message),
            ));
        }
        for card in &status.cards {
            let layout = layout(card);
            if self
                .layouts
                .get(&card.uuid)
                .is_some_and(|before| *before != layout)
            {
                let version = gpu_node.resource_version().unwrap_or_default();
                all.push(
                    News::normal("Carved", format!("gpu{} is now {layout}", card.index))
                        .on(&version),
                );
            }
            layouts.insert(card.uuid.clone(), layout);
            all.extend(card.problem.iter().map(|problem| {
                News::warning("DriverRefused", format!("gpu{}: {problem}", card.index))
            }));
        }
        for (label, holder) in status
            .holders()
            .filter(|(_, holder)| is_recent(&holder.namespace, &holder.pod, &holder.pod_uid))
        {
            let news = holder.decision.as_ref().map(|decision| {
                format!(
                    "{}/{} holds {label}. {decision}",
                    holder.namespace, holder.pod
                )
            });
            all.extend(news.map(|message| News::normal("Holding", message).on(&holder.pod_uid)));
        }
        all
    }
}

fn faults(gpu_node: &GpuNode) -> BTreeMap<String, String> {
    let cards = gpu_node.status.iter().flat_map(|status| &status.cards);
    let of_card = |card: &CardStatus| {
        let faults = card
            .faults()
            .map(|(slice, fault)| (device_label(card.index, slice), fault.clone()));
        faults.collect::<Vec<_>>()
    };
    cards.flat_map(of_card).collect()
}

fn health_news(before: &BTreeMap<String, String>, now: &BTreeMap<String, String>) -> Vec<News> {
    let new = now
        .iter()
        .filter(|(label, fault)| before.get(*label) != Some(fault));
    let new = new.map(|(label, fault)| {
        News::warning(
            "Unhealthy",
            format!("{label} takes no new pod, after {fault}"),
        )
    });
    let is_over = |label: &&String| {
        !now.contains_key(*label)
            && label
                .split('/')
                .next()
                .is_none_or(|card| !now.contains_key(card))
    };
    new.chain(
        before
            .keys()
            .filter(is_over)
            .map(|label| News::normal("Recovered", format!("{label} is in service again"))),
    )
    .collect()
}

/// A server can fail requests for want of memory and stay up, so that no exit ever tells of it.
fn full_slice(admitted: &Admitted, holder: &Holder) -> Option<News> {
    let Setup {
        is_server,
        framework,
        device,
        ..
    } = admitted.setup;
    // JAX's and TensorFlow's pools, and a server's cache, fill any device.
    let grows_by_need = framework
        .is_none_or(|framework| matches!(framework, Framework::Pytorch | Framework::Paddle));
    let device = device.filter(|device| {
        is_server && grows_by_need && holder.peak >= Some(device.less(CONTEXT_RESERVE))
    })?;
    let advice = "If it logs that it is out of memory, raise its migfit.io/memory or its GpuWorkload's minMemory";
    Some(News::warning(
        "DeviceFull",
        format!(
            "container {} has filled its {device}. {advice}",
            holder.container
        ),
    ))
}

fn layout(card: &CardStatus) -> String {
    let slices: Vec<_> = card
        .devices
        .iter()
        .flat_map(|device| &device.slice)
        .map(ToString::to_string)
        .collect();
    match (card.mig_enabled, slices.is_empty()) {
        (false, _) => "whole, with MIG off".into(),
        (true, true) => "in MIG mode, with no slices".into(),
        (true, false) => slices.join(" "),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::Mib;

    #[test]
    fn a_server_that_has_filled_its_slice_is_told_unless_its_pool_always_does() {
        let is_told = |framework, is_server, peak| {
            let setup = Setup {
                framework: Some(framework),
                is_server,
                device: Some(Mib(9728)),
                ..Setup::default()
            };
            full_slice(
                &Admitted {
                    setup,
                    ..Admitted::default()
                },
                &Holder {
                    peak: Some(Mib(peak)),
                    ..Holder::default()
                },
            )
            .is_some()
        };
        assert!(is_told(Framework::Paddle, true, 8900));
        assert!(
            !is_told(Framework::Paddle, true, 8000) && !is_told(Framework::Paddle, false, 8900)
        );
        assert!(!is_told(Framework::Jax, true, 8900));
    }
}
