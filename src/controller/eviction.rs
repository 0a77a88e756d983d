//! Replaces a pod that ran out of memory and restarts in place, where it would keep the same slice for ever.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::reflector::ObjectRef;
use kube::{Api, ResourceExt};
use serde_json::json;

use super::caches::Caches;
use super::events::{Events, News, pod_and_owner};
use super::{Reconciler, first_error};
use crate::api::names::Mode;
use crate::api::{failures, pods, refusal};
use crate::sizing::{Outcome, Run};

const ASK_AGAIN_AFTER: Duration = Duration::from_secs(10);

pub struct Evictor<'a> {
    events: &'a Events,
    /// By pod UID.
    asked_at: HashMap<String, Instant>,
}

impl Reconciler for Evictor<'_> {
    const NAME: &'static str = "evictor";

    async fn pass(&mut self, caches: &Caches) -> Result<()> {
        self.asked_at.retain(|_, at| at.elapsed() < ASK_AGAIN_AFTER);
        let mut results = Vec::new();
        for pod in caches.pods.state_filter(restarts_in_place) {
            let mut failed = failures::in_pod(&pod).into_iter();
            let Some((container, _, run)) =
                failed.find(|(_, workload, run)| is_recorded(caches, &pod, workload, run))
            else {
                continue;
            };
            if let Entry::Vacant(asked_at) = self.asked_at.entry(pod.uid().unwrap_or_default()) {
                asked_at.insert(Instant::now());
                results.push(self.consider(caches, &pod, container, &run).await);
            }
        }
        first_error(results)
    }
}

fn restarts_in_place(pod: &Pod) -> bool {
    let is_restarted = |name: &str| {
        let policy = pod.spec.as_ref().and_then(|spec| spec.restart_policy.as_deref());
        policy != Some("Never")
            || pods::containers(pod)
                .any(|container| container.name == name && container.restart_policy.is_some())
    };
    !pods::is_finished(pod)
        && pod.metadata.deletion_timestamp.is_none()
        && pods::container_statuses(pod).any(|status| is_restarted(&status.name))
}

/// Until it is, a new pod would be given the same slice.
fn is_recorded(caches: &Caches, pod: &Pod, workload: &str, failure: &Run) -> bool {
    let workload =
        caches.workloads.get(&ObjectRef::new(workload).within(&pod.namespace().unwrap_or_default()));
    let mut records =
        workload.iter().flat_map(|workload| &workload.status).flat_map(|status| &status.history);
    failure.capacity.is_some()
        && records.any(|record| {
            record.run.outcome == Outcome::OutOfMemory && record.run.capacity >= failure.capacity
        })
}

impl<'a> Evictor<'a> {
    pub fn new(events: &'a Events) -> Self {
        Self { events, asked_at: HashMap::new() }
    }

    async fn consider(&self, caches: &Caches, cached: &Pod, container: &str, failure: &Run) -> Result<()> {
        let Some((pod, owner, decision)) = caches.decide_again(cached).await? else { return Ok(()) };
        let Some(next) = decision.containers.iter().find(|decided| decided.name == container) else {
            return Ok(());
        };
        let held = pods::containers(&pod)
            .find(|held| held.name == container)
            .map(pods::container_gpus)
            .unwrap_or_default();
        let is_larger = next.admitted.setup.device > failure.capacity
            && next.given.iter().all(|given| !held.contains_key(given));
        let stuck = |why: &str| {
            News::warning(
                "StuckOutOfMemory",
                format!("{} restarts on a device that is too small, {why}", pod.name_any()),
            )
        };
        let news = if decision.mode != Mode::Enforce || !is_larger {
            stuck(&format!("and a new pod would get none larger. {}", next.sentence))
        } else if !owner.will_replace {
            stuck(
                "and no owner would replace it. Delete it and create it again, and it will get a larger one.",
            )
        } else {
            let api = Api::<Pod>::namespaced(caches.client.clone(), &pod.namespace().unwrap_or_default());
            let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name_any()},
                "deleteOptions": {"preconditions": {"uid": pod.uid()}}});
            match api
                .create_subresource::<_, serde_json::Value>(
                    "eviction",
                    &pod.name_any(),
                    &Default::default(),
                    &eviction,
                )
                .await
            {
                Ok(_) => News::normal(
                    "Evicted",
                    format!("Evicted {}, which ran out of GPU memory. {}", pod.name_any(), next.sentence),
                ),
                Err(error) => match refusal(&error) {
                    Some(429) => stuck("and its disruption budget does not let it be evicted yet."),
                    Some(404 | 409) => return Ok(()),
                    _ => return Err(error).context("cannot evict a pod"),
                },
            }
        };
        self.events.tell(pod_and_owner(&pod), &news).await;
        Ok(())
    }
}
