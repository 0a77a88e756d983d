//! One run of a container, and what it proves.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::units::Mib;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Outcome {
    Succeeded,
    OutOfMemory,
    Failed,
    #[default]
    CutShort,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Run {
    /// OutOfMemory is the GPU's; CutShort is a run that was deleted, evicted or lost.
    pub outcome: Outcome,
    /// The largest sample. Absent if no process was seen on the GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak: Option<Mib>,
    /// The memory of the slice or card.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity: Option<Mib>,
    /// Memory was taken up front, so the peak is not a need.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub reserved: bool,
    /// Part of the run was not sampled.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub partly_watched: bool,
    /// The pod's migfit.io/size.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sm_count: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bound {
    AtMost { peak: Mib, capacity: Mib },
    AtLeast { peak: Mib, capacity: Mib },
    Enough(Mib),
    Above(Mib),
}

impl Run {
    pub(super) fn bound(&self) -> Option<Bound> {
        let (peak, capacity) = (self.peak?, self.capacity?);
        match self.outcome {
            Outcome::OutOfMemory => Some(Bound::Above(capacity)),
            Outcome::Succeeded if self.reserved => Some(Bound::Enough(capacity)),
            _ if self.reserved => None,
            Outcome::Succeeded if !self.partly_watched => Some(Bound::AtMost { peak, capacity }),
            _ => Some(Bound::AtLeast { peak, capacity }),
        }
    }
}
