//! What a node's label and its other device plugins leave the agent to do.

use std::collections::BTreeSet;

use crate::api::names::{MIG_LABEL, MigPolicy, RESTORE};
use crate::text::one_line;

/// GpuNode.status reports the last two as measuring.
#[derive(Clone, Debug, PartialEq)]
pub enum AgentRole {
    Serve(MigPolicy),
    /// Offer nothing, and put the cards back as they were found.
    Restore,
    /// With the reason.
    Measure(String),
}

impl AgentRole {
    /// From the node's label, and the resources that other plugins serve.
    pub fn of(label: Option<&str>, of_other_plugins: &BTreeSet<String>) -> Self {
        if let Some(resource) = of_other_plugins.first() {
            return Self::Measure(format!("another device plugin serves {resource} here"));
        }
        match label {
            None => Self::Measure(format!("the node has no {MIG_LABEL} label")),
            Some(RESTORE) => Self::Restore,
            Some(label) => match MigPolicy::from_label(label) {
                Some(policy) => Self::Serve(policy),
                None => Self::Measure(format!(
                    "the label {MIG_LABEL} is {:?}, not keep, enable or auto",
                    one_line(label, 63)
                )),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_label_lets_the_agent_touch_another_plugins_cards() {
        let theirs = BTreeSet::from(["nvidia.com/gpu".to_owned()]);
        for label in ["keep", RESTORE] {
            let measures =
                |others| matches!(AgentRole::of(Some(label), others), AgentRole::Measure(_));
            assert!(measures(&theirs));
            assert!(!measures(&BTreeSet::new()));
        }
    }
}
