//! Evicts the planner's victims as the scheduler would, and nominates the pods that they made way for.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::runtime::reflector::ObjectRef;
use kube::{Client, ResourceExt};
use serde_json::json;

use crate::api::gpu_node::resource_of;
use crate::cluster::pod_summary::{PodSummary, preemption_condition};
use crate::cluster::readable::api_of;
use crate::cluster::{is_gone_or_changed, pods};
use crate::controller::caches::Caches;
use crate::controller::events::{Event, with_owner};
use crate::controller::reconcile::ReconcileContext;

/// The agent can back out of withholding for about this long.
const WITHHELD_FOR: Duration = Duration::from_millis(1500);

pub struct Preemption {
    pub victim: Arc<PodSummary>,
    pub preemptor: Arc<PodSummary>,
}

/// A pod whose victims have left, and their node.
pub struct Nomination {
    pub pod: Arc<PodSummary>,
    pub node: String,
}

#[derive(Default)]
pub struct Preemptor {
    /// By the victim's UID: since when no other pod could have been given its slices.
    withheld_since: HashMap<String, Instant>,
}

impl Preemptor {
    pub async fn evict_due(
        &mut self,
        context: &ReconcileContext,
        preemptions: &[Preemption],
    ) -> Vec<anyhow::Error> {
        let caches = &context.caches;
        let now = Instant::now();
        let due = self.due(preemptions, |victim| is_withheld(caches, victim), now);
        if self.withheld_since.values().any(|since| *since == now) {
            let trigger = caches.trigger.clone();
            tokio::spawn(async move {
                tokio::time::sleep(WITHHELD_FOR).await;
                trigger.notify();
            });
        }
        let evictions = due.into_iter().map(|preemption| evict(context, preemption));
        let results = futures::future::join_all(evictions).await;
        results.into_iter().filter_map(Result::err).collect()
    }

    /// A victim that left any sooner would be followed onto its slice by another pod. One pod's
    /// victims go together, since some of them would make no room.
    fn due<'p>(
        &mut self,
        preemptions: &'p [Preemption],
        is_withheld: impl Fn(&PodSummary) -> bool,
        now: Instant,
    ) -> Vec<&'p Preemption> {
        let before = std::mem::take(&mut self.withheld_since);
        let mut is_ready = HashMap::new();
        for Preemption { victim, preemptor } in preemptions {
            let uid = victim.uid().unwrap_or_default();
            let since = is_withheld(victim).then(|| *before.get(&uid).unwrap_or(&now));
            *is_ready.entry(&preemptor.metadata.uid).or_insert(true) &=
                since.is_some_and(|since| now - since >= WITHHELD_FOR);
            self.withheld_since.extend(since.map(|since| (uid, since)));
        }
        let all = preemptions.iter();
        all.filter(|preemption| is_ready[&preemption.preemptor.metadata.uid])
            .collect()
    }
}

/// The agent zeroes a profile's count while a pod holds a draining slice of it. A victim's other
/// devices are not in the way, and stay on offer.
fn is_withheld(caches: &Caches, victim: &PodSummary) -> bool {
    let name = victim.node_name.as_deref().unwrap_or_default();
    let (Some(node), Some(gpu_node)) = (
        caches.nodes.get(&ObjectRef::new(name)),
        caches.gpu_nodes.get(&ObjectRef::new(name)),
    ) else {
        return false;
    };
    let counts = pods::node_gpus(&node);
    let mut draining = gpu_node.spec.cards.iter().flat_map(|card| &card.draining);
    draining.any(|slice| {
        let resource = resource_of(Some(slice));
        victim.requests.gpus.contains_key(&resource) && !counts.contains_key(&resource)
    })
}

async fn evict(context: &ReconcileContext, preemption: &Preemption) -> Result<()> {
    let Preemption { victim, preemptor } = preemption;
    let (namespace, name) = (victim.namespace().unwrap_or_default(), victim.name_any());
    match mark_and_delete(&context.caches.client, preemption).await {
        Ok(true) => {}
        Ok(false) => return Ok(()),
        Err(error) if is_gone_or_changed(&error) => return Ok(()),
        Err(error) => return Err(error).context(format!("cannot preempt {namespace}/{name}")),
    }
    tracing::info!(
        namespace,
        pod = name,
        preemptor = preemptor.uid(),
        "preempted"
    );
    context.metrics.preemptions.inc();
    let (for_victim, for_preemptor) = preemption.events();
    let events = &context.events;
    events.publish(with_owner(&**victim), &for_victim).await;
    events
        .publish(with_owner(&**preemptor), &for_preemptor)
        .await;
    Ok(())
}

/// The Eviction API would let a disruption budget refuse, where the scheduler only prefers other
/// pods. Returns false if the pod was on its way out already.
async fn mark_and_delete(client: &Client, preemption: &Preemption) -> kube::Result<bool> {
    let victim = &preemption.victim;
    let api = api_of::<Pod>(client, &**victim);
    // The cache can lag, and a pod that has just succeeded must not be deleted.
    let name = victim.name_any();
    let is_running = |pod: Pod| {
        pod.uid() == victim.uid()
            && !pods::is_finished(&pod)
            && pod.metadata.deletion_timestamp.is_none()
    };
    if !api.get(&name).await?.0.is_ok_and(is_running) {
        return Ok(false);
    }
    let condition = preemption_condition(&preemption.preemptor, jiff::Timestamp::now());
    // A StatefulSet's next pod has the same name.
    let patch = json!({"metadata": {"uid": victim.uid()}, "status": {"conditions": [condition]}});
    api.patch_status(&name, &PatchParams::default(), &Patch::Strategic(patch))
        .await?;
    let same_pod = Preconditions {
        uid: victim.uid(),
        resource_version: None,
    };
    let params = DeleteParams::default().preconditions(same_pod);
    api.delete(&name, &params).await?;
    Ok(true)
}

impl Preemption {
    /// For the victim and for the preemptor. Like the scheduler's, they name no other tenant's pod.
    fn events(&self) -> (Event, Event) {
        let Self { victim, preemptor } = self;
        let node = victim.node_name.as_deref().unwrap_or_default();
        let name = if victim.namespace() == preemptor.namespace() {
            preemptor.name_any()
        } else {
            preemptor.uid().unwrap_or_default()
        };
        let for_victim = format!(
            "Preempted {} (priority {}) on {node} for pod {name} (priority {}), which needs the room of its slice.",
            victim.name_any(),
            victim.priority,
            preemptor.priority,
        );
        let for_preemptor = format!(
            "Preempting pods of lower priority on {node}, whose slices are in the way of {}.",
            preemptor.name_any()
        );
        (
            Event::normal("Preempted", for_victim),
            Event::normal("Preempting", for_preemptor),
        )
    }
}

/// The scheduler then keeps the new slice from pods that come out of their back-off sooner.
pub async fn nominate(client: &Client, nomination: &Nomination) -> Result<()> {
    let Nomination { pod, node } = nomination;
    // The API server refuses this for a pod that has been bound meanwhile.
    let patch = Patch::Merge(json!({
        "metadata": {"resourceVersion": pod.resource_version()},
        "status": {"nominatedNodeName": node},
    }));
    let name = pod.name_any();
    let api = api_of::<Pod>(client, &**pod);
    match api
        .patch_status(&name, &PatchParams::default(), &patch)
        .await
    {
        Err(error) if !is_gone_or_changed(&error) => {
            Err(error).with_context(|| format!("cannot nominate {name} for {node}"))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value};

    use super::*;
    use crate::controller::testing::client_replying;

    fn pod(namespace: &str, name: &str, priority: i32) -> Value {
        json!({
            "metadata": {"namespace": namespace, "name": name, "uid": format!("uid-{name}")},
            "spec": {"containers": [], "priority": priority, "nodeName": "a"},
        })
    }

    fn preemption(victim: &str, preemptor: &str) -> Preemption {
        Preemption {
            victim: from_value(pod("lab", victim, 0)).unwrap(),
            preemptor: from_value(pod("lab", preemptor, 9)).unwrap(),
        }
    }

    #[test]
    fn one_pods_victims_go_together_once_all_have_been_withheld_for_a_while() {
        let all = [("a", "x"), ("b", "x"), ("c", "y")].map(|(a, b)| preemption(a, b));
        let (mut preemptor, start) = (Preemptor::default(), Instant::now());
        for (second, withheld, expected) in [
            (0, "abc", ""),
            (1, "ac", ""),
            (2, "abc", "c"),
            (3, "ab", ""),
            (4, "abc", "ab"),
        ] {
            let is_withheld = |victim: &PodSummary| withheld.contains(&victim.name_any());
            let due = preemptor.due(&all, is_withheld, start + Duration::from_secs(second));
            let names: String = due.iter().map(|due| due.victim.name_any()).collect();
            assert_eq!(names, expected, "at {second}");
        }
    }

    #[test]
    fn no_event_names_a_pod_of_another_namespace() {
        let mut preemption = preemption("small", "urgent");
        assert!(
            preemption
                .events()
                .0
                .message
                .contains("pod urgent (priority 9)")
        );
        preemption.preemptor = from_value(pod("other", "urgent", 9)).unwrap();
        let (for_victim, for_preemptor) = preemption.events();
        assert!(for_victim.message.contains("pod uid-urgent (priority 9)"));
        assert!(!for_preemptor.message.contains("small"));
    }

    #[tokio::test]
    async fn a_victim_is_marked_and_then_deleted_unless_it_has_ended_or_is_another_pod() {
        let running = pod("lab", "small", 0);
        let (client, calls) = client_replying(vec![(200, running.clone()); 3]);
        let preemption = preemption("small", "urgent");
        assert!(mark_and_delete(&client, &preemption).await.unwrap());
        let [_, (_, patch), (_, delete)] = &calls.lock().unwrap().clone()[..] else {
            panic!("{calls:?}")
        };
        assert_eq!(delete, &json!({"preconditions": {"uid": "uid-small"}}));
        let mut marked = running.clone();
        marked["status"] = patch["status"].clone();
        marked["metadata"]["deletionTimestamp"] = json!("2026-01-01T00:00:00Z");
        let summary: PodSummary = from_value(marked.clone()).unwrap();
        assert_eq!(summary.preempted_for.as_deref(), Some("uid-urgent"));

        let (mut succeeded, mut successor) = (running.clone(), running);
        succeeded["status"] = json!({"phase": "Succeeded"});
        successor["metadata"]["uid"] = json!("next");
        for found in [succeeded, successor, marked] {
            let (client, _) = client_replying(vec![(200, found)]);
            assert!(!mark_and_delete(&client, &preemption).await.unwrap());
        }
    }
}
