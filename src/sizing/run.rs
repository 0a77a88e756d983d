//! One run of a container, and what it proves.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::units::Mib;

/// A CUDA context grows with the SMs, so one program peaks a little higher on a full card than on a slice.
const CONTEXT_SPREAD: Mib = Mib(512);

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
    /// Unified memory let it spill to the host, so the device showed nothing of its need.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unified: bool,
    /// What the framework's own counters said.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub probed: Option<Probed>,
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Probed {
    /// The most that the program's data took at once.
    pub live_peak: Mib,
    /// What the framework's allocator held.
    pub pool: Mib,
    /// The pool less the live peak. A preallocated pool leaves this much unused.
    pub fragmentation: Mib,
    /// The CUDA context and libraries.
    pub outside_pool: Mib,
}

impl Probed {
    pub fn new(live_peak: Mib, pool: Mib, sampled_peak: Mib) -> Self {
        Self { live_peak, pool, fragmentation: pool.less(live_peak), outside_pool: sampled_peak.less(pool) }
    }

    pub fn demand(self) -> Mib {
        self.live_peak.plus(self.outside_pool)
    }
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
        let (peak, capacity) = (self.probed.map(Probed::demand).or(self.peak)?, self.capacity?);
        let is_hidden = self.reserved && self.probed.is_none();
        match self.outcome {
            Outcome::OutOfMemory => Some(Bound::Above(capacity)),
            _ if self.unified => None,
            Outcome::Succeeded if is_hidden => Some(Bound::Enough(capacity)),
            _ if is_hidden => None,
            Outcome::Succeeded if !self.partly_watched => Some(Bound::AtMost { peak, capacity }),
            _ => Some(Bound::AtLeast { peak, capacity }),
        }
    }

    /// Whether the probe has looked inside a pool as large as this run's, which was only seen from outside.
    pub(super) fn is_superseded(&self, history: &[Run]) -> bool {
        let explains = |other: &Run| {
            other.probed.is_some()
                && !other.reserved
                && matches!(other.bound(), Some(Bound::AtMost { .. }))
                && other.size >= self.size
                && other.size.is_some() == self.size.is_some()
                && other.peak.map(|peak| peak.plus(CONTEXT_SPREAD)) >= self.peak
        };
        self.probed.is_none()
            && matches!(self.bound(), Some(Bound::AtMost { .. } | Bound::AtLeast { .. }))
            && history.iter().any(explains)
    }
}
