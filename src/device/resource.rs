//! The names under which Kubernetes counts devices.

use std::fmt;

use serde::{Deserialize, Serialize};

const NVIDIA_PREFIX: &str = "nvidia.com/";

/// A kind of GPU device, under NVIDIA's name for it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Resource {
    /// A card with MIG off.
    Card,
    Slice(String),
}

impl Resource {
    pub fn parse(name: &str) -> Option<Self> {
        match name.strip_prefix(NVIDIA_PREFIX)? {
            "gpu" => Some(Self::Card),
            other => other
                .strip_prefix("mig-")
                .map(|profile| Self::Slice(profile.to_owned())),
        }
    }

    pub fn profile(&self) -> Option<&str> {
        match self {
            Self::Card => None,
            Self::Slice(profile) => Some(profile),
        }
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Card => f.write_str("nvidia.com/gpu"),
            Self::Slice(profile) => write!(f, "nvidia.com/mig-{profile}"),
        }
    }
}

impl TryFrom<String> for Resource {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        Self::parse(&name).ok_or_else(|| format!("{name:?} is not a GPU resource"))
    }
}

impl From<Resource> for String {
    fn from(resource: Resource) -> Self {
        resource.to_string()
    }
}
