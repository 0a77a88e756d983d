//! What each pod's predecessors were replaced for, so that a change which does not come about, or two
//! that undo each other, are not tried for ever. No I/O.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::decision::{Change, Past};
use crate::cluster::pods::Counts;

/// A pod that is still right by then shows that the tries before it came to something.
const SETTLED_AFTER: Duration = Duration::from_secs(10);
/// Until then, the free device that a pod was replaced for is kept for its successor.
const SUCCESSOR_DUE: Duration = Duration::from_secs(10);
const MAY_UNDO_AFTER: Duration = Duration::from_secs(300);
const FORGET_AFTER: Duration = Duration::from_secs(900);

/// By pod UID.
#[derive(Default)]
pub struct Tries(HashMap<String, Record>);

struct Record {
    /// The keys of the changes.
    tries: Vec<String>,
    earlier_requests: Vec<Counts>,
    /// When the pod came, or was last tried.
    since: Instant,
    expects_free_device: bool,
}

impl Tries {
    pub fn total(&self, uid: &str) -> usize {
        self.0.get(uid).map_or(0, |record| record.tries.len())
    }

    pub fn past(&self, uid: &str, change: &Change, now: Instant) -> Past {
        let Some(record) = self.0.get(uid) else {
            return Past::default();
        };
        Past {
            tries: record
                .tries
                .iter()
                .filter(|key| **key == change.key)
                .count(),
            is_undone: record.earlier_requests.contains(&change.gpus)
                && now < record.since + MAY_UNDO_AFTER,
        }
    }

    /// How many successors have yet to come and take a free device.
    pub fn on_their_way(&self, now: Instant) -> usize {
        let records = self.0.values().filter(|record| record.expects_free_device);
        records
            .filter(|record| now < record.since + SUCCESSOR_DUE)
            .count()
    }

    pub fn note_try(&mut self, uid: &str, change: &Change, now: Instant) {
        let record = self.0.entry(uid.to_owned()).or_insert(Record {
            tries: Vec::new(),
            earlier_requests: Vec::new(),
            since: now,
            expects_free_device: false,
        });
        record.tries.push(change.key.clone());
        record.since = now;
    }

    pub fn note_replaced(&mut self, uid: &str, had: Counts, change: &Change, now: Instant) {
        self.note_try(uid, change, now);
        if let Some(record) = self.0.get_mut(uid) {
            record.expects_free_device = change.room > 0;
            if !record.earlier_requests.contains(&had) {
                record.earlier_requests.push(had);
            }
        }
    }

    pub fn pass_on(&mut self, predecessor: &str, successor: &str, now: Instant) {
        if let Some(mut record) = self.0.remove(predecessor) {
            record.since = now;
            record.expects_free_device = false;
            self.0.insert(successor.to_owned(), record);
        }
    }

    pub fn note_right(&mut self, uid: &str, now: Instant) {
        if let Some(record) = self.0.get_mut(uid)
            && now >= record.since + SETTLED_AFTER
        {
            record.tries.clear();
        }
    }

    pub fn forget_old(&mut self, is_waiting: impl Fn(&str) -> bool, now: Instant) {
        self.0
            .retain(|uid, record| is_waiting(uid) || now < record.since + FORGET_AFTER);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::Resource;

    fn to(profile: &str) -> Change {
        Change {
            key: profile.into(),
            gpus: [(Resource::Slice(profile.into()), 1)].into(),
            ..Change::default()
        }
    }

    #[test]
    fn tries_add_up_until_a_pod_has_been_right_for_a_while() {
        let start = Instant::now();
        let mut tries = Tries::default();
        for (pod, had, change, next) in [
            ("a", "7g", "1g", "b"),
            ("b", "1g", "7g", "c"),
            ("c", "7g", "1g", "d"),
        ] {
            tries.note_replaced(pod, to(had).gpus, &to(change), start);
            tries.pass_on(pod, next, start);
            tries.note_right(next, start);
        }
        let of = |profile| tries.past("d", &to(profile), start).tries;
        assert_eq!(["1g", "7g", "2g"].map(of), [2, 1, 0]);
        tries.forget_old(|uid| uid == "d", start + FORGET_AFTER);
        assert_eq!(tries.total("d"), 3);
        tries.note_right("d", start + SETTLED_AFTER);
        assert_eq!(tries.total("d"), 0);

        let undoes = |profile, after| tries.past("d", &to(profile), start + after).is_undone;
        assert!(undoes("7g", SETTLED_AFTER));
        assert!(!undoes("2g", SETTLED_AFTER) && !undoes("7g", MAY_UNDO_AFTER));
    }

    #[test]
    fn a_free_device_is_kept_until_the_successor_comes_or_is_overdue() {
        let start = Instant::now();
        let mut tries = Tries::default();
        for (pod, room) in [("a", 2), ("b", 2), ("c", 0)] {
            tries.note_replaced(pod, Counts::new(), &Change { room, ..to("1g") }, start);
        }
        assert_eq!(tries.on_their_way(start), 2);
        tries.pass_on("a", "d", start);
        assert_eq!(tries.on_their_way(start), 1);
        assert_eq!(tries.on_their_way(start + SUCCESSOR_DUE), 0);
    }
}
