//! What the probe sends from inside a Python process.

use serde::Deserialize;

use crate::frameworks::{Env, Framework};

/// A running program may have loaded an earlier release's script, so fields can only be added.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct ProbeReport {
    pub framework: Framework,
    #[serde(rename = "live")]
    pub live_bytes: u64,
    #[serde(rename = "pool")]
    pub pool_bytes: Option<u64>,
    /// The process is exiting.
    #[serde(rename = "last")]
    pub is_last: bool,
    /// No peak can have gone uncounted.
    #[serde(rename = "exact")]
    pub is_exact: bool,
    #[serde(default)]
    pub env: Env,
}

impl ProbeReport {
    pub fn parse(line: &[u8]) -> Option<Self> {
        serde_json::from_slice(line).ok()
    }
}
