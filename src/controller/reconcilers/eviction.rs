//! Replaces a pod that stays up, or restarts in place, on a device that is too small, or may be. It would keep that
//! device for ever.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, EvictParams, Preconditions};
use kube::core::response::reason::TOO_MANY_REQUESTS;
use kube::runtime::reflector::ObjectRef;
use kube::{Api, Client, ResourceExt};

use super::logged_ooms::servers_with_ooms;
use crate::api::names::Mode;
use crate::cluster::failures::{Failure, Restart};
use crate::cluster::pod_summary::PodSummary;
use crate::cluster::turns::at_most_in_turns;
use crate::cluster::{is_gone_or_changed, pods};
use crate::controller::caches::Caches;
use crate::controller::events::{Event, with_owner};
use crate::controller::reconcile::{ReconcileContext, Reconciler};
use crate::device::Resource;
use crate::sizing::Outcome;
use crate::units::Mib;

const RETRY_AFTER: Duration = Duration::from_secs(10);
/// In one pass.
const MOST_OF_A_NAMESPACE: usize = 20;
const SEVERAL_BUDGETS: &str = "more than one PodDisruptionBudget";
/// A container that has run this long since its restart would lose more by an eviction than it gains.
const RECOVERED_AFTER: SignedDuration = SignedDuration::from_mins(10);

#[derive(Default)]
pub struct Evictor {
    /// By pod UID.
    last_tried: HashMap<String, Instant>,
}

impl Reconciler for Evictor {
    const NAME: &str = "evictor";

    async fn pass(&mut self, context: &ReconcileContext) -> Vec<anyhow::Error> {
        let caches = &context.caches;
        self.last_tried.retain(|_, at| at.elapsed() < RETRY_AFTER);
        let is_candidate = |pod: &PodSummary| {
            !pod.failures.is_empty()
                && !pod.is_finished
                && pod.metadata.deletion_timestamp.is_none()
        };
        let mut stuck = servers_with_ooms(caches);
        for pod in caches.pods.state_filter(is_candidate) {
            let found = pod.failures.iter().find(|failure| {
                may_be_for_memory(failure)
                    && is_stuck(failure.restart, Timestamp::now())
                    && is_recorded(caches, &pod, failure)
            });
            stuck.extend(found.map(|failure| (pod.clone(), failure.clone())));
        }
        let mut errors = Vec::new();
        stuck.retain(|(pod, _)| !self.last_tried.contains_key(&pod.uid().unwrap_or_default()));
        for (pod, failure) in
            at_most_in_turns(MOST_OF_A_NAMESPACE, stuck, |(pod, _)| pod.namespace())
        {
            if let Entry::Vacant(last_tried) = self.last_tried.entry(pod.uid().unwrap_or_default())
            {
                last_tried.insert(Instant::now());
                errors.extend(replace(context, &pod, &failure).await.err());
            }
        }
        errors
    }
}

/// A server that has crashed once, with no word of memory, is back sooner if it is left to restart.
fn may_be_for_memory(failure: &Failure) -> bool {
    failure.is_oom() || failure.was_shrunk && !failure.is_servers_first
}

/// Whether the container is started again in this pod, and has not since run well.
fn is_stuck(restart: Restart, now: Timestamp) -> bool {
    match restart {
        Restart::Never => false,
        Restart::Pending => true,
        Restart::RunningSince(since) => now.duration_since(since) < RECOVERED_AFTER,
    }
}

/// Until it is, a new pod would be given the same slice.
fn is_recorded(caches: &Caches, pod: &PodSummary, failure: &Failure) -> bool {
    let name = ObjectRef::new(&failure.workload).within(&pod.namespace().unwrap_or_default());
    let (Some(workload), Some(failed_on)) = (caches.workloads.get(&name), failure.run.capacity)
    else {
        return false;
    };
    let mut records = workload.status.iter().flat_map(|status| &status.history);
    records.any(|record| {
        (record.run.outcome == Outcome::OutOfMemory
            || !failure.is_oom() && record.pod == pod.name_any())
            && record.run.capacity.or(record.setup.device) >= Some(failed_on)
    })
}

/// A container's device. Either part is absent where it has none, or that is not known.
struct RequestedDevice {
    resource: Option<Resource>,
    memory: Option<Mib>,
}

#[derive(Debug, PartialEq)]
enum EvictionDecision {
    Evict,
    NoLargerDevice,
    NoReplacement,
}

fn decide(
    held: &RequestedDevice,
    next: &RequestedDevice,
    is_kept_off_its_node: bool,
    mode: Mode,
    owner_replaces: bool,
) -> EvictionDecision {
    let is_larger = match (next.memory, held.memory) {
        (Some(next), Some(held)) => next > held,
        _ => false,
    };
    // The same name could bring the same device again.
    let may_be_the_same = next.resource == held.resource && !is_kept_off_its_node;
    if mode != Mode::Enforce || !is_larger || may_be_the_same {
        EvictionDecision::NoLargerDevice
    } else if owner_replaces {
        EvictionDecision::Evict
    } else {
        EvictionDecision::NoReplacement
    }
}

async fn replace(context: &ReconcileContext, cached: &PodSummary, failure: &Failure) -> Result<()> {
    let Some((pod, owner, decision)) = context.caches.decide_again(cached).await? else {
        return Ok(());
    };
    let Some(decided) = decision
        .containers
        .iter()
        .find(|decided| decided.name == failure.container)
    else {
        return Ok(());
    };
    let held = RequestedDevice {
        resource: pods::gpu_resource(&pod, &failure.container),
        memory: failure.run.capacity,
    };
    let next = RequestedDevice {
        resource: decided.given.clone(),
        memory: decided.admitted.setup.device,
    };
    let sentence = &decided.sentence;
    let event = match decide(
        &held,
        &next,
        decision.affinity.is_changed,
        decision.mode,
        owner.will_replace,
    ) {
        EvictionDecision::Evict => evict(&context.caches.client, cached, sentence).await?,
        // Nothing says that memory is the cause.
        EvictionDecision::NoLargerDevice if !failure.is_oom() => None,
        EvictionDecision::NoLargerDevice => Some(stuck(
            cached,
            &format!("a new pod would get none larger. {sentence}"),
        )),
        EvictionDecision::NoReplacement => Some(stuck(
            cached,
            "no owner would replace it. Delete it and create it again, and it will get a larger one.",
        )),
    };
    if let Some(event) = event {
        context.events.publish(with_owner(cached), &event).await;
    }
    Ok(())
}

fn stuck(pod: &PodSummary, why: &str) -> Event {
    let message = format!(
        "{} stays on a device that seems too small, and {why}",
        pod.name_any()
    );
    Event::warning("StuckOutOfMemory", message)
}

/// The Event that tells how it went. Absent if the pod was gone already.
async fn evict(client: &Client, pod: &PodSummary, sentence: &str) -> Result<Option<Event>> {
    let namespace = pod.namespace().unwrap_or_default();
    let name = pod.name_any();
    tracing::debug!(namespace, pod = name, next = sentence, "evicting");
    // A StatefulSet's next pod has the same name.
    let same_pod = Preconditions {
        uid: pod.uid(),
        resource_version: None,
    };
    let params = EvictParams {
        delete_options: Some(DeleteParams::default().preconditions(same_pod)),
        ..EvictParams::default()
    };
    let api = Api::<Pod>::namespaced(client.clone(), &namespace);
    match api.evict(&name, &params).await {
        Ok(_) => {
            let message =
                format!("Evicted {name}, whose device is too small, or may be. {sentence}");
            Ok(Some(Event::normal("Evicted", message)))
        }
        Err(kube::Error::Api(status)) if status.reason == TOO_MANY_REQUESTS => Ok(Some(stuck(
            pod,
            "its disruption budget does not let it be evicted yet. If the pod is not ready, \
             unhealthyPodEvictionPolicy: AlwaysAllow in the budget would let it go.",
        ))),
        // The API server answers with a 500 that has no reason of its own.
        Err(kube::Error::Api(status)) if status.message.contains(SEVERAL_BUDGETS) => {
            Ok(Some(stuck(
                pod,
                "it cannot be evicted while more than one PodDisruptionBudget selects it. Narrow their selectors, or delete the pod.",
            )))
        }
        Err(error) if is_gone_or_changed(&error) => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot evict {namespace}/{name}")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::api::names;
    use crate::controller::testing::{CapturedLog, client_answering, client_replying};

    #[test]
    fn only_a_container_that_restarts_and_has_not_recovered_is_stuck() {
        let stuck = |policy: &str, name: &str, state: Value| {
            let ended = json!({"terminated": {"exitCode": 1, "message": "CUDA out of memory"}});
            let record = json!({name: {"workload": "w"}});
            let pod: PodSummary = from_value(json!({
                "metadata": {"annotations": {names::ADMITTED: record.to_string()}},
                "spec": {
                    "restartPolicy": policy,
                    "initContainers": [{"name": "proxy", "restartPolicy": "Always"}],
                    "containers": [{"name": "main"}],
                },
                "status": {"containerStatuses": [{"name": name, "state": state, "lastState": ended}]},
            })).unwrap();
            is_stuck(
                pod.failures[0].restart,
                "2030-01-01T01:00:00Z".parse().unwrap(),
            )
        };
        let running = |time| json!({"running": {"startedAt": format!("2030-01-01T{time}:00Z")}});
        assert!(stuck("OnFailure", "main", json!({})));
        assert!(stuck("Always", "main", running("00:59")));
        assert!(stuck("Never", "proxy", json!({})));
        assert!(!stuck("Never", "main", json!({})));
        assert!(!stuck("Always", "main", running("00:10")));
    }

    #[test]
    fn a_pod_is_evicted_only_if_a_new_one_will_come_and_get_a_larger_device() {
        use EvictionDecision::*;
        let device = |profile: &str, gib: Option<u64>| RequestedDevice {
            resource: Resource::parse(&format!("nvidia.com/mig-{profile}")),
            memory: gib.map(|gib| Mib(gib * 1024)),
        };
        let held = device("2g.20gb", Some(20));
        for (next, mode, owner_replaces, expected) in [
            (device("3g.40gb", Some(40)), Mode::Enforce, true, Evict),
            (
                device("3g.40gb", Some(40)),
                Mode::Enforce,
                false,
                NoReplacement,
            ),
            (
                device("3g.40gb", Some(40)),
                Mode::Measure,
                true,
                NoLargerDevice,
            ),
            (device("3g.40gb", None), Mode::Enforce, true, NoLargerDevice),
            (
                device("1g.20gb", Some(20)),
                Mode::Enforce,
                true,
                NoLargerDevice,
            ),
            (
                device("2g.20gb", Some(21)),
                Mode::Enforce,
                false,
                NoLargerDevice,
            ),
        ] {
            assert_eq!(decide(&held, &next, false, mode, owner_replaces), expected);
        }
        let card = |gib: u64| RequestedDevice {
            resource: Some(Resource::Card),
            memory: Some(Mib(gib * 1024)),
        };
        assert_eq!(
            decide(&card(15), &card(45), true, Mode::Enforce, true),
            Evict
        );
    }

    #[tokio::test]
    async fn the_event_says_what_to_change_in_a_budget_that_is_in_the_way() {
        let pod = from_value(json!({"metadata": {"namespace": "lab", "name": "p"}})).unwrap();
        let several = "This pod has more than one PodDisruptionBudget, which the eviction subresource does not support.";
        for (code, status, expected) in [
            (
                429,
                json!({"code": 429, "reason": "TooManyRequests"}),
                "AlwaysAllow",
            ),
            (
                500,
                json!({"code": 500, "message": several}),
                "Narrow their selectors",
            ),
        ] {
            let (client, _) = client_replying(vec![(code, status)]);
            let event = evict(&client, &pod, "").await.unwrap().unwrap();
            assert!(event.message.contains(expected), "{}", event.message);
        }
    }

    #[tokio::test]
    async fn an_eviction_is_logged_and_names_the_pods_uid() {
        let log = CapturedLog::start();
        let pod = json!({"metadata": {"namespace": "lab", "name": "p", "uid": "u"}});
        let pod = from_value(pod).unwrap();
        for (code, reason, expected) in [
            (201, "", Ok(Some("Evicted"))),
            (429, "TooManyRequests", Ok(Some("StuckOutOfMemory"))),
            (404, "NotFound", Ok(None)),
            (409, "Conflict", Ok(None)),
            (500, "InternalError", Err("cannot evict lab/p".to_owned())),
        ] {
            let (client, calls) = client_answering(code, reason);
            let outcome = evict(&client, &pod, "")
                .await
                .map_err(|error| error.to_string());
            assert_eq!(outcome.map(|event| Some(event?.reason)), expected);
            let (path, body) = &calls.lock().unwrap()[0];
            assert_eq!(path, "/api/v1/namespaces/lab/pods/p/eviction");
            assert_eq!(body["deleteOptions"]["preconditions"], json!({"uid": "u"}));
        }
        assert!(log.text().contains(r#"evicting namespace="lab" pod="p""#));
    }
}
