//! Which pods their own controllers may not have seen, after an outage of the API server.
//!
//! The Job and ReplicaSet controllers wait to see each pod that they create. If one is deleted while their watch is down,
//! they make no other until something changes on its owner, which can take half a day.

use jiff::{SignedDuration, Timestamp};
use kube::runtime::watcher::Event;
use parking_lot::Mutex;

/// Their watches back off for up to a minute before they try again, and again before they list.
const THEIR_WATCHES_RECOVER_IN: SignedDuration = SignedDuration::from_mins(2);

/// A watch of migfit's that has to list again is the sign that theirs have to.
#[derive(Default)]
pub struct Relists(Mutex<State>);

#[derive(Default)]
struct State {
    /// Those that failed too, as for a replica that starts during an outage.
    lists_begun: usize,
    last_relist: Option<Timestamp>,
}

impl Relists {
    pub fn update<K>(&self, event: &Event<K>, now: Timestamp) {
        match event {
            Event::Init => self.0.lock().lists_begun += 1,
            Event::InitDone => {
                let mut state = self.0.lock();
                state.last_relist = (state.lists_begun > 1).then_some(now);
            }
            _ => {}
        }
    }

    pub fn may_be_unseen(&self, created: Timestamp, now: Timestamp) -> bool {
        let is_recent = |time| now.duration_since(time) < THEIR_WATCHES_RECOVER_IN;
        is_recent(created) && self.0.lock().last_relist.is_some_and(is_recent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_pods_are_in_doubt_for_two_minutes_after_any_list_but_the_first() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let relists = Relists::default();
        let list = |second| {
            for event in [Event::<()>::Init, Event::InitDone] {
                relists.update(&event, at(second));
            }
        };
        list(0);
        assert!(!relists.may_be_unseen(at(1), at(2)));
        list(1000);
        for (created, now, expected) in [
            (1, 1001, false),
            (995, 1001, true),
            (1100, 1119, true),
            (1100, 1120, false),
        ] {
            assert_eq!(relists.may_be_unseen(at(created), at(now)), expected);
        }
    }
}
