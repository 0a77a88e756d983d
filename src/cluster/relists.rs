//! Whether Kubernetes' own controllers may still be behind, after an outage of the API server.
//!
//! They go on acting while their watches back off. A watch of migfit's that has had to list again is the only sign of that.

use jiff::{SignedDuration, Timestamp};
use kube::runtime::watcher::Event;
use parking_lot::Mutex;

/// Their watches back off for up to a minute before they try again, and again before they list.
const THEIR_WATCHES_RECOVER_IN: SignedDuration = SignedDuration::from_mins(2);

/// Of one watch.
#[derive(Default)]
pub struct Relists(Mutex<State>);

#[derive(Default)]
struct State {
    has_listed: bool,
    last_relist: Option<Timestamp>,
}

impl Relists {
    pub fn update<K>(&self, event: &Event<K>, now: Timestamp) {
        if let Event::InitDone = event {
            let mut state = self.0.lock();
            state.last_relist = state.has_listed.then_some(now);
            state.has_listed = true;
        }
    }

    /// Whether they may not yet have seen what was written at that time.
    pub fn may_be_unseen(&self, written: Timestamp, now: Timestamp) -> bool {
        let is_recent = |time| now.duration_since(time) < THEIR_WATCHES_RECOVER_IN;
        is_recent(written) && self.0.lock().last_relist.is_some_and(is_recent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_writes_are_in_doubt_for_two_minutes_after_any_list_but_the_first() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let relists = Relists::default();
        relists.update(&Event::<()>::InitDone, at(0));
        assert!(!relists.may_be_unseen(at(1), at(2)));
        relists.update(&Event::<()>::InitDone, at(1000));
        for (written, now, expected) in [
            (1, 1001, false),
            (995, 1001, true),
            (1100, 1119, true),
            (1100, 1120, false),
        ] {
            assert_eq!(relists.may_be_unseen(at(written), at(now)), expected);
        }
    }
}
