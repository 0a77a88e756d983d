//! Matches each replaced pod with the one that its owner makes next.
//!
//! Every replica does so from its own watch, so that its webhook knows too, and so does a new leader.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::runtime::watcher::Event;
use parking_lot::Mutex;

use crate::cluster::owner::{COMPLETION_INDEX, INDEX_FAILURE_COUNTS};
use crate::cluster::pod_summary::PodSummary;
use crate::cluster::replacement::{is_marked, replacing_owner};

/// After failures, a Job can wait ten minutes before it makes a pod.
const FORGET_AFTER: Duration = Duration::from_secs(900);
/// Long enough for the leader to learn of a pod that another replica has placed.
const FORGET_PLACED_AFTER: Duration = Duration::from_secs(60);

/// A pod that migfit has deleted.
#[derive(Clone, Debug)]
pub struct Predecessor {
    pub uid: String,
    pub name: String,
    pub waiting_since: Option<Timestamp>,
    position: Option<String>,
    deleted: Option<Timestamp>,
    failure_counts: BTreeMap<String, String>,
    seen: Instant,
}

/// A pod that was made for one that migfit deleted.
#[derive(Clone, Debug)]
pub struct Successor {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub predecessor: Predecessor,
    /// It shows the place in line that it has taken.
    pub is_placed: bool,
    pub seen: Instant,
}

#[derive(Default)]
pub struct Successors(Mutex<State>);

#[derive(Default)]
struct State {
    /// By the owner's UID, in the order of their deletion.
    unmatched: HashMap<String, Vec<Predecessor>>,
    /// By the successor's UID.
    matched: HashMap<String, Successor>,
    /// By UID.
    bound_while_marked: HashMap<String, PodSummary>,
}

/// What tells an owner's pods apart. Absent where any can stand for any other.
fn position(pod: &impl ResourceExt) -> Option<String> {
    if replacing_owner(pod)?.kind == "StatefulSet" {
        return Some(pod.name_any());
    }
    pod.annotations().get(COMPLETION_INDEX).cloned()
}

impl Successors {
    pub fn update(&self, event: &Event<PodSummary>) {
        let pod = match event {
            Event::Apply(pod) | Event::InitApply(pod) | Event::Delete(pod) => pod,
            // A new listing shows no deletions.
            Event::Init => return self.0.lock().bound_while_marked.clear(),
            Event::InitDone => return,
        };
        let (Some(owner), Some(uid)) = (replacing_owner(pod), &pod.metadata.uid) else {
            return;
        };
        let is_gone =
            matches!(event, Event::Delete(_)) || pod.metadata.deletion_timestamp.is_some();
        let is_bound = pod.node_name.is_some();
        let mut state = self.0.lock();
        state.bound_while_marked.remove(uid);
        if is_gone {
            state.matched.remove(uid);
            if is_marked(pod) && !is_bound {
                state.add_predecessor(&owner.uid, uid, pod);
            }
            return;
        }
        if is_marked(pod) && is_bound {
            state.bound_while_marked.insert(uid.clone(), pod.clone());
        }
        if let Some(successor) = state.matched.get_mut(uid) {
            successor.is_placed = pod.queued.is_some();
        } else if pod.queued.is_none() {
            state.match_if_new(&owner.uid, uid, pod);
        }
    }

    /// The scheduler was quicker than the deletion, and they still lack their finalizer.
    pub fn bound_while_marked(&self) -> Vec<PodSummary> {
        self.0.lock().bound_while_marked.values().cloned().collect()
    }

    pub fn all(&self) -> Vec<Successor> {
        let matched = &mut self.0.lock().matched;
        matched.retain(|_, new| {
            let kept = if new.is_placed {
                FORGET_PLACED_AFTER
            } else {
                FORGET_AFTER
            };
            new.seen.elapsed() < kept
        });
        matched.values().cloned().collect()
    }

    /// The annotations by which a Job counts the failures of this new pod's index. The Job takes them
    /// only from a pod that has failed, so a replacement would set the count back to zero.
    pub fn failure_counts(&self, pod: &Pod) -> BTreeMap<String, String> {
        let state = self.0.lock();
        let unmatched = replacing_owner(pod).and_then(|owner| state.unmatched.get(&owner.uid));
        let position = position(pod);
        let mut predecessors = unmatched.into_iter().flatten();
        predecessors
            .find(|predecessor| predecessor.position == position)
            .map(|predecessor| predecessor.failure_counts.clone())
            .unwrap_or_default()
    }
}

impl State {
    fn add_predecessor(&mut self, owner: &str, uid: &str, pod: &PodSummary) {
        self.unmatched.retain(|_, predecessors| {
            predecessors.retain(|predecessor| predecessor.seen.elapsed() < FORGET_AFTER);
            !predecessors.is_empty()
        });
        let unmatched = self.unmatched.entry(owner.to_owned()).or_default();
        // A deletion shows twice: as a change, and as the pod's end.
        let matched = self.matched.values().map(|new| &new.predecessor);
        if matched.chain(&*unmatched).any(|known| known.uid == uid) {
            return;
        }
        let mut failure_counts = pod.annotations().clone();
        failure_counts.retain(|key, count| INDEX_FAILURE_COUNTS.contains(&&**key) && count != "0");
        unmatched.push(Predecessor {
            uid: uid.to_owned(),
            name: pod.name_any(),
            waiting_since: pod.waiting_since(),
            position: position(pod),
            deleted: pod.metadata.deletion_timestamp.as_ref().map(|time| time.0),
            failure_counts,
            seen: Instant::now(),
        });
    }

    fn match_if_new(&mut self, owner: &str, uid: &str, pod: &PodSummary) {
        let Some(unmatched) = self.unmatched.get_mut(owner) else {
            return;
        };
        let created = pod.creation_timestamp().map(|time| time.0);
        let position = position(pod);
        let is_its = |old: &Predecessor| old.position == position && created >= old.deleted;
        if let Some(index) = unmatched.iter().position(is_its) {
            let successor = Successor {
                namespace: pod.namespace().unwrap_or_default(),
                name: pod.name_any(),
                uid: uid.to_owned(),
                predecessor: unmatched.remove(index),
                is_placed: false,
                seen: Instant::now(),
            };
            self.matched.insert(uid.to_owned(), successor);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::api::names;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn pod(uid: &str, created: i64, annotations: Value) -> Value {
        let owner =
            json!({"apiVersion": "batch/v1", "kind": "Job", "uid": "j", "controller": true});
        json!({"metadata": {
            "name": uid, "uid": uid, "creationTimestamp": at(created),
            "ownerReferences": [owner], "annotations": annotations,
        }})
    }

    fn delete(successors: &Successors, mut pod: Value, is_marked: bool) {
        pod["metadata"]["deletionTimestamp"] = json!(at(100));
        if is_marked {
            pod["metadata"]["annotations"][names::REPLACING] = pod["metadata"]["uid"].clone();
        }
        apply(successors, &pod);
        successors.update(&Event::Delete(from_value(pod).unwrap()));
    }

    fn apply(successors: &Successors, pod: &Value) {
        successors.update(&Event::Apply(from_value(pod.clone()).unwrap()));
    }

    fn places(successors: &Successors) -> Vec<(String, i64)> {
        let place = |new: Successor| (new.uid, new.predecessor.waiting_since.unwrap().as_second());
        let unplaced = successors.all().into_iter().filter(|new| !new.is_placed);
        let mut places: Vec<_> = unplaced.map(place).collect();
        places.sort();
        places
    }

    #[test]
    fn one_new_pod_takes_each_replaced_pods_place_and_passes_it_on() {
        let successors = Successors::default();
        delete(&successors, pod("by hand", 1, json!({})), false);
        delete(&successors, pod("old", 5, json!({})), true);
        let mut of_another_job = pod("stranger", 100, json!({}));
        of_another_job["metadata"]["ownerReferences"][0]["uid"] = "k".into();
        let mut new = pod("new", 100, json!({}));
        for pod in [
            &of_another_job,
            &pod("sibling", 99, json!({})),
            &new,
            &pod("next", 101, json!({})),
        ] {
            apply(&successors, pod);
        }
        assert_eq!(places(&successors), [("new".into(), 5)]);

        let queued = json!({"type": names::QUEUED, "status": "True", "lastTransitionTime": at(5)});
        new["status"] = json!({"conditions": [queued]});
        apply(&successors, &new);
        assert_eq!(places(&successors), []);
        delete(&successors, new, true);
        apply(&successors, &pod("third", 102, json!({})));
        assert_eq!(places(&successors), [("third".into(), 5)]);
    }

    #[test]
    fn an_index_keeps_its_own_place_and_its_failure_count() {
        let [failures, _] = INDEX_FAILURE_COUNTS;
        let index = |index, count| json!({COMPLETION_INDEX: index, failures: count});
        let successors = Successors::default();
        delete(&successors, pod("a", 5, index("0", "0")), true);
        delete(&successors, pod("b", 6, index("1", "2")), true);
        let new = pod("c", 101, index("1", "0"));
        let counts =
            |pod: &Value| json!(successors.failure_counts(&from_value(pod.clone()).unwrap()));
        assert_eq!(counts(&new), json!({failures: "2"}));
        assert_eq!(counts(&pod("d", 101, index("0", "0"))), json!({}));
        apply(&successors, &new);
        assert_eq!(places(&successors), [("c".into(), 6)]);
        assert_eq!(counts(&new), json!({}));
    }
}
