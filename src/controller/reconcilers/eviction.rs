//! Replaces a pod that ran out of memory and restarts in place, where it would keep the same slice for ever.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::reflector::ObjectRef;
use kube::{Api, ResourceExt};
use serde_json::json;

use crate::api::names::Mode;
use crate::cluster::{failures, is_gone_or_changed, pods};
use crate::controller::caches::Caches;
use crate::controller::events::{Events, News, pod_and_owner};
use crate::controller::{Reconciler, first_error};
use crate::sizing::{Outcome, Run};

const ASK_AGAIN_AFTER: Duration = Duration::from_secs(10);
/// A container that has run this long since its restart would lose more by an eviction than it gains.
const RECOVERED_AFTER: SignedDuration = SignedDuration::from_mins(10);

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
        for pod in caches.pods.state_filter(|pod| {
            !pods::is_finished(pod) && pod.metadata.deletion_timestamp.is_none()
        }) {
            let mut failed = failures::in_pod(&pod)
                .into_iter()
                .filter(|(name, ..)| is_stuck(&pod, name, Timestamp::now()));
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

/// Whether that container is started again in this pod, and has not since run well.
fn is_stuck(pod: &Pod, name: &str, now: Timestamp) -> bool {
    let own_policy = pods::containers(pod)
        .find(|container| container.name == name)
        .and_then(|container| container.restart_policy.as_deref());
    let policy = own_policy.or(pod
        .spec
        .as_ref()
        .and_then(|spec| spec.restart_policy.as_deref()));
    let status = pods::container_statuses(pod).find(|status| status.name == name);
    let running_since =
        status.and_then(|status| status.state.as_ref()?.running.as_ref()?.started_at.as_ref());
    policy != Some("Never")
        && running_since.is_none_or(|since| now.duration_since(since.0) < RECOVERED_AFTER)
}

/// Until it is, a new pod would be given the same slice.
fn is_recorded(caches: &Caches, pod: &Pod, workload: &str, failure: &Run) -> bool {
    let workload = caches
        .workloads
        .get(&ObjectRef::new(workload).within(&pod.namespace().unwrap_or_default()));
    let mut records = workload
        .iter()
        .flat_map(|workload| &workload.status)
        .flat_map(|status| &status.history);
    failure.capacity.is_some()
        && records.any(|record| {
            record.run.outcome == Outcome::OutOfMemory && record.run.capacity >= failure.capacity
        })
}

impl<'a> Evictor<'a> {
    pub fn new(events: &'a Events) -> Self {
        Self {
            events,
            asked_at: HashMap::new(),
        }
    }

    async fn consider(
        &self,
        caches: &Caches,
        cached: &Pod,
        container: &str,
        failure: &Run,
    ) -> Result<()> {
        let Some((pod, owner, decision)) = caches.decide_again(cached).await? else {
            return Ok(());
        };
        let Some(next) = decision
            .containers
            .iter()
            .find(|decided| decided.name == container)
        else {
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
                format!(
                    "{} restarts on a device that is too small, {why}",
                    pod.name_any()
                ),
            )
        };
        let news = if decision.mode != Mode::Enforce || !is_larger {
            stuck(&format!(
                "and a new pod would get none larger. {}",
                next.sentence
            ))
        } else if !owner.will_replace {
            stuck(
                "and no owner would replace it. Delete it and create it again, and it will get a larger one.",
            )
        } else {
            let api =
                Api::<Pod>::namespaced(caches.client.clone(), &pod.namespace().unwrap_or_default());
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
                    format!(
                        "Evicted {}, which ran out of GPU memory. {}",
                        pod.name_any(),
                        next.sentence
                    ),
                ),
                Err(kube::Error::Api(status))
                    if status.reason == kube::core::response::reason::TOO_MANY_REQUESTS =>
                {
                    stuck("and its disruption budget does not let it be evicted yet.")
                }
                Err(error) if is_gone_or_changed(&error) => return Ok(()),
                Err(error) => return Err(error).context("cannot evict a pod"),
            }
        };
        self.events.tell(pod_and_owner(&pod), &news).await;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_container_that_restarts_and_has_not_recovered_is_stuck() {
        let stuck = |policy: &str, name: &str, state: serde_json::Value| {
            let spec = json!({"restartPolicy": policy, "initContainers": [{"name": "proxy", "restartPolicy": "Always"}], "containers": [{"name": "main"}]});
            let pod = json!({"spec": spec, "status": {"containerStatuses": [{"name": name, "state": state}]}});
            is_stuck(
                &serde_json::from_value(pod).unwrap(),
                name,
                "2030-01-01T01:00:00Z".parse().unwrap(),
            )
        };
        let running =
            |time: &str| json!({"running": {"startedAt": format!("2030-01-01T{time}:00Z")}});
        assert!(
            stuck("OnFailure", "main", json!({}))
                && stuck("Always", "main", running("00:59"))
                && stuck("Never", "proxy", json!({}))
        );
        assert!(!stuck("Never", "main", json!({})) && !stuck("Always", "main", running("00:10")));
    }
}
