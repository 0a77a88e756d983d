//! Gives up on a node for a pod that has had room there and has not been bound.
//!
//! The planner does not see volumes, ports or pod affinity. A pod that those keep off a node would otherwise
//! hold room there for ever, and never be tried elsewhere.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

pub const GIVE_UP_AFTER: Duration = Duration::from_secs(30);
pub const TRY_AGAIN_AFTER: Duration = Duration::from_secs(300);

/// One pod's.
#[derive(Default)]
pub struct Patience {
    current: Option<(String, Instant)>,
    given_up: BTreeMap<String, Instant>,
}

impl Patience {
    pub fn passed_over(&self) -> impl Iterator<Item = &str> {
        self.given_up.keys().map(String::as_str)
    }

    /// Takes the node that the latest plan has for the pod.
    pub fn note(&mut self, node: Option<&str>, now: Instant) {
        let before = self.current.take();
        self.current = node.map(|node| {
            before
                .filter(|(same, _)| same == node)
                .unwrap_or((node.into(), now))
        });
        self.given_up
            .retain(|_, since| now - *since < TRY_AGAIN_AFTER);
        let expired = self
            .current
            .take_if(|(_, since)| now - *since >= GIVE_UP_AFTER);
        self.given_up.extend(expired.map(|(node, _)| (node, now)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_given_up_for_a_while_but_waiting_for_room_does_not_count() {
        let (mut patience, start) = (Patience::default(), Instant::now());
        for (second, node, expected) in [
            (0, None, true),
            (100, Some("a"), true),
            (129, Some("a"), true),
            (130, Some("a"), false),
            (429, None, false),
            (430, None, true),
        ] {
            patience.note(node, start + Duration::from_secs(second));
            assert_eq!(
                patience.passed_over().all(|node| node != "a"),
                expected,
                "at {second}"
            );
            assert!(patience.passed_over().all(|node| node != "b"));
        }
    }
}
