//! The latest inventory, whose load also counts the pods that came after it was made.
//!
//! Otherwise all the pods of a burst would see the same free card. A replica learns of a pod when
//! it admits it, and of the other replicas' pods from its watch.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::cluster::inventory::Inventory;
use crate::cluster::pod_summary::PodSummary;
use crate::cluster::pods::Counts;

/// An admitted pod that the watch has not shown by then was refused by a later step.
const REFUSED_AFTER: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct LiveInventory(Mutex<State>);

#[derive(Default)]
struct State {
    /// Absent until the cluster has been read.
    inventory: Option<Arc<Inventory>>,
    /// Not yet shown by the watch, the oldest first.
    admitted: Vec<NewPod>,
    /// By UID.
    watched: HashMap<String, NewPod>,
}

struct NewPod {
    pod: Arc<PodSummary>,
    at: Instant,
}

impl LiveInventory {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self) -> Option<Arc<Inventory>> {
        self.state().inventory.clone()
    }

    /// `read_at` is when the inventory's pods were read.
    pub fn replace(&self, inventory: Inventory, read_at: Instant) {
        let state = &mut *self.state();
        state
            .watched
            .retain(|uid, new| new.at >= read_at && inventory.has_room_for(uid).is_none());
        state
            .admitted
            .retain(|new| new.at + REFUSED_AFTER > read_at);
        count(
            &inventory,
            state.admitted.iter().chain(state.watched.values()),
        );
        state.inventory = Some(Arc::new(inventory));
    }

    pub fn note_admitted(&self, pod: PodSummary, now: Instant) {
        let state = &mut *self.state();
        if let Some(inventory) = state.inventory.as_ref().filter(|_| pod.is_waiting()) {
            let new = NewPod {
                pod: pod.into(),
                at: now,
            };
            count(inventory, [&new]);
            state.admitted.push(new);
        }
    }

    /// For each change that the watch shows.
    pub fn note_watched(&self, pod: &PodSummary, now: Instant) {
        let (Some(uid), true) = (&pod.metadata.uid, pod.competes_for_gpus()) else {
            return;
        };
        let state = &mut *self.state();
        let Some(inventory) = &state.inventory else {
            return;
        };
        if state.watched.contains_key(uid) || inventory.has_room_for(uid).is_some() {
            return;
        }
        let new = NewPod {
            pod: pod.clone().into(),
            at: now,
        };
        // A pod has no UID at its admission, and to the load alike pods are all one.
        let is_alike = |admitted: &NewPod| {
            admitted.pod.metadata.namespace == pod.metadata.namespace
                && admitted.pod.requests.gpus == pod.requests.gpus
        };
        match state.admitted.iter().position(is_alike) {
            Some(index) => _ = state.admitted.remove(index),
            None => count(inventory, [&new]),
        }
        state.watched.insert(uid.clone(), new);
    }

    /// What a namespace's quotas may not show yet.
    pub fn just_admitted(&self, namespace: &str) -> Counts {
        let mut counts = Counts::new();
        for NewPod { pod, .. } in &self.state().admitted {
            if pod.metadata.namespace.as_deref() == Some(namespace) {
                for (resource, count) in &pod.requests.gpus {
                    *counts.entry(resource.clone()).or_default() += count;
                }
            }
        }
        counts
    }
}

/// Alike pods are counted together, since each count looks at every node.
fn count<'a>(inventory: &Inventory, pods: impl IntoIterator<Item = &'a NewPod>) {
    let mut alike = HashMap::<_, (_, usize)>::new();
    for new in pods {
        let mut pod = new.pod.clone();
        inventory.volumes.constrain(&mut pod);
        if let Some(constraints) = &pod.constraints {
            let key = (constraints.key(), &new.pod.requests.gpus);
            alike
                .entry(key)
                .or_insert_with(|| (constraints.clone(), 0))
                .1 += 1;
        }
    }
    for ((_, gpus), (constraints, pods)) in alike {
        inventory.add_pods(&constraints, gpus, pods);
    }
}
