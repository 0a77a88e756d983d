//! Gives up on a node for a pod that has had room there and has not been bound.
//!
//! The planner does not see volumes, ports or pod affinity. A pod that those keep off a node would
//! otherwise hold room there for ever, and never be tried elsewhere.

use std::collections::BTreeMap;
use std::time::Duration;

pub const GIVE_UP_AFTER: Duration = Duration::from_secs(30);
pub const TRY_AGAIN_AFTER: Duration = Duration::from_secs(300);

/// One pod's.
#[derive(Default)]
pub struct NodeBackoff {
    /// The node that has room for it, and since when.
    assigned: Option<(String, Duration)>,
    /// When each node was given up.
    given_up: BTreeMap<String, Duration>,
}

impl NodeBackoff {
    pub fn nodes_to_skip(&self) -> impl Iterator<Item = &str> {
        self.given_up.keys().map(String::as_str)
    }

    /// Takes the node that the latest pass has for the pod.
    pub fn update(&mut self, node: Option<&str>, now: Duration) {
        self.given_up
            .retain(|_, when| now.saturating_sub(*when) < TRY_AGAIN_AFTER);
        let before = self.assigned.take();
        let Some(node) = node else { return };
        let since = match before {
            Some((same, since)) if same == node => since,
            _ => now,
        };
        if now.saturating_sub(since) >= GIVE_UP_AFTER {
            self.given_up.insert(node.into(), now);
        } else {
            self.assigned = Some((node.into(), since));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_given_up_for_a_while_but_waiting_for_room_does_not_count() {
        let mut backoff = NodeBackoff::default();
        for (second, node, expected) in [
            (0, None, ""),
            (100, Some("a"), ""),
            (129, Some("a"), ""),
            (130, Some("a"), "a"),
            (429, None, "a"),
            (430, None, ""),
        ] {
            backoff.update(node, Duration::from_secs(second));
            let skipped: String = backoff.nodes_to_skip().collect();
            assert_eq!(skipped, expected, "at {second}");
        }
    }
}
