//! What a node's label and its other device plugins leave the agent to do.

use std::collections::BTreeSet;

use crate::api::names::{MIG_LABEL, MigPolicy, RESTORE};
use crate::text::one_line;

#[derive(Clone, Debug, PartialEq)]
pub enum AgentRole {
    Serve(MigPolicy),
    /// Offer nothing, and put the cards back as they were found.
    Restore,
    /// With the reason.
    Measure(String),
}

pub fn duty(label: Option<&str>, rivals: &BTreeSet<String>) -> AgentRole {
    match (rivals.first(), label) {
        (Some(resource), _) => {
            AgentRole::Measure(format!("another device plugin serves {resource} here"))
        }
        (None, None) => AgentRole::Measure(format!("the node has no {MIG_LABEL} label")),
        (None, Some(RESTORE)) => AgentRole::Restore,
        (None, Some(label)) => MigPolicy::from_label(label)
            .map(AgentRole::Serve)
            .unwrap_or_else(|| {
                AgentRole::Measure(format!(
                    "the label {MIG_LABEL} is {:?}, not keep, enable or auto",
                    one_line(label, 63)
                ))
            }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_label_lets_the_agent_touch_another_plugins_cards() {
        let rivals = BTreeSet::from(["nvidia.com/gpu".to_owned()]);
        for label in ["keep", RESTORE] {
            assert!(matches!(duty(Some(label), &rivals), AgentRole::Measure(_)));
            assert!(!matches!(
                duty(Some(label), &BTreeSet::new()),
                AgentRole::Measure(_)
            ));
        }
    }
}
