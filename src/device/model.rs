//! What a model of card can be partitioned into.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};

use crate::units::Mib;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Model {
    pub name: String,
    /// What programs can use, with MIG off.
    pub memory: Mib,
    /// What the driver keeps for itself, on top of that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reserved: Option<Mib>,
    /// The major number: 7 for a V100 or a T4.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute_capability: Option<u32>,
    pub profiles: Vec<Profile>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Profile {
    pub name: String,
    pub memory: Mib,
    pub compute_slices: u32,
    pub sm_count: u32,
    pub max_instances: u32,
    /// How many of the card's memory slots it covers.
    pub slots: u32,
    /// The slots at which it may start.
    pub starts: Vec<u32>,
}

impl Model {
    pub fn profile(&self, name: &str) -> Option<&Profile> {
        self.profiles.iter().find(|profile| profile.name == name)
    }

    pub fn plain_profiles(&self) -> impl Iterator<Item = &Profile> {
        self.profiles.iter().filter(|profile| profile.is_plain())
    }

    /// Of the plain profiles, only Ampere's smallest have none.
    pub fn has_video_decoder(&self, profile: &Profile) -> bool {
        profile.slots > 1 || self.compute_capability.is_some_and(|major| major > 8)
    }

    pub fn full_profile(&self) -> Option<&Profile> {
        self.plain_profiles().max_by_key(|profile| profile.slots)
    }
}

impl Profile {
    /// NVML's name as it stands in a resource's name, where `+` is not allowed.
    pub fn name_from_nvml(name: &str) -> String {
        name.trim_start_matches("MIG ").replace('+', ".")
    }

    /// The others add or remove media or graphics engines, and are created only for pods that name them.
    pub fn is_plain(&self) -> bool {
        self.name.ends_with("gb")
    }

    pub fn at(&self, start: u32) -> Slice {
        Slice {
            start,
            profile: self.name.clone(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MigMode {
    Enabled,
    /// The card is one device.
    Disabled,
}

/// A profile at a placement, written `1g.10gb@3`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Slice {
    pub start: u32,
    pub profile: String,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a slice such as 1g.10gb@3")]
pub struct NotASlice(String);

impl FromStr for Slice {
    type Err = NotASlice;

    fn from_str(text: &str) -> Result<Self, NotASlice> {
        let parts = text.split_once('@');
        let slice = parts.and_then(|(profile, start)| {
            Some(Self {
                start: start.parse().ok()?,
                profile: profile.to_owned(),
            })
        });
        slice.ok_or_else(|| NotASlice(text.to_owned()))
    }
}

impl TryFrom<String> for Slice {
    type Error = NotASlice;

    fn try_from(text: String) -> Result<Self, NotASlice> {
        text.parse()
    }
}

impl From<Slice> for String {
    fn from(slice: Slice) -> Self {
        slice.to_string()
    }
}

impl fmt::Display for Slice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.profile, self.start)
    }
}

impl JsonSchema for Slice {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Slice".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        schemars::json_schema!({"type": "string", "pattern": "^[^@]+@[0-9]{1,3}$"})
    }
}
