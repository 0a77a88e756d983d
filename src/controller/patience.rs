//! Gives up on a node for a pod that has had room there and has not been bound.
//!
//! The planner does not see volumes, ports or pod affinity. A pod that those keep off a node would otherwise
//! hold room there for ever, and never be tried elsewhere.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

const GIVE_UP_AFTER: Duration = Duration::from_secs(30);
const TRY_AGAIN_AFTER: Duration = Duration::from_secs(300);

#[derive(Default)]
struct Tries {
    current: Option<(String, Instant)>,
    given_up: BTreeMap<String, Instant>,
}

/// By pod UID.
#[derive(Default)]
pub struct Patience(BTreeMap<String, Tries>);

impl Patience {
    pub fn may_try(&self, pod: &str, node: &str) -> bool {
        self.0.get(pod).is_none_or(|tries| !tries.given_up.contains_key(node))
    }

    /// Takes every waiting pod, with the node that the latest plan has for it.
    pub fn note(&mut self, placed: impl IntoIterator<Item = (String, Option<String>)>, now: Instant) {
        let mut before = std::mem::take(&mut self.0);
        for (pod, node) in placed {
            let Tries { current, mut given_up } = before.remove(&pod).unwrap_or_default();
            let mut current =
                node.map(|node| current.filter(|(same, _)| *same == node).unwrap_or((node, now)));
            given_up.retain(|_, since| now - *since < TRY_AGAIN_AFTER);
            given_up.extend(
                current.take_if(|(_, since)| now - *since >= GIVE_UP_AFTER).map(|(node, _)| (node, now)),
            );
            self.0.insert(pod, Tries { current, given_up });
        }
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
            patience.note([("pod".into(), node.map(String::from))], start + Duration::from_secs(second));
            assert_eq!(patience.may_try("pod", "a"), expected, "at {second}");
            assert!(patience.may_try("pod", "b"));
        }
    }
}
