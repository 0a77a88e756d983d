//! Environment variables.

use std::collections::BTreeMap;

/// Of a running process.
pub type Env = BTreeMap<String, String>;

/// Of a container that has not started, as far as its spec shows.
pub type SpecEnv = BTreeMap<String, SpecValue>;

#[derive(Clone, Debug, PartialEq)]
pub enum SpecValue {
    Known(String),
    /// Only the kubelet will know it, as with a Secret's value or the pod's name.
    Hidden,
}

impl SpecValue {
    pub fn known(&self) -> Option<&str> {
        match self {
            Self::Known(value) => Some(value),
            Self::Hidden => None,
        }
    }

    pub(super) fn may_hold_text(&self) -> bool {
        self.known() != Some("")
    }
}

impl From<&str> for SpecValue {
    fn from(value: &str) -> Self {
        Self::Known(value.into())
    }
}

#[cfg(test)]
pub(super) fn process_env(pairs: &[(&str, &str)]) -> Env {
    pairs
        .iter()
        .map(|(name, value)| (name.to_string(), value.to_string()))
        .collect()
}
