//! One run of a container, and what it proves.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::units::Mib;

/// A CUDA context grows with the SMs, so one program peaks a little higher on a full card than on a slice.
const CONTEXT_SPREAD: Mib = Mib(512);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Outcome {
    Succeeded,
    Steady,
    OutOfMemory,
    Failed,
    #[default]
    CutShort,
}

impl Outcome {
    pub fn is_success(self) -> bool {
        matches!(self, Self::Succeeded | Self::Steady)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Run {
    /// Steady is a server whose peak has stood for long; OutOfMemory is the GPU's; CutShort is a run that was deleted, evicted or lost.
    pub outcome: Outcome,
    /// The largest sample. Absent if no process was seen on the GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak: Option<Mib>,
    /// The memory of the slice or card.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity: Option<Mib>,
    /// The size of the allocation that ran out of memory, where the framework's message gives it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_allocation: Option<Mib>,
    /// It logged that it was out of memory, and did not fail.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub carried_on: bool,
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
        Self {
            live_peak,
            pool,
            fragmentation: pool.less(live_peak),
            outside_pool: sampled_peak.less(pool),
        }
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

/// What one run of a history still says.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fact<'a> {
    /// The run's place in the history, which is oldest first.
    pub index: usize,
    pub size: Option<f64>,
    pub bound: Bound,
    pub run: &'a Run,
}

/// What the runs say to a pod of this size.
pub(super) fn facts(history: &[Run], size: Option<f64>) -> Vec<Fact<'_>> {
    let probed: Vec<_> = history.iter().filter(|run| run.probed.is_some()).collect();
    let mut facts = Vec::new();
    for (index, run) in history.iter().enumerate() {
        if let Some(bound) = run.bound()
            && !run.is_superseded(&probed, size)
        {
            facts.push(Fact {
                index,
                size: usable_size(run.size),
                bound,
                run,
            });
        }
    }
    facts
}

pub fn parse_size(text: &str) -> Option<f64> {
    usable_size(text.parse().ok())
}

/// Whether an input of `size` is known to be at least as large as one of `other`. Any size covers an
/// unknown one, and an unknown one covers only another.
pub fn covers(size: Option<f64>, other: Option<f64>) -> bool {
    match (size, other) {
        (_, None) => true,
        (None, Some(_)) => false,
        (Some(size), Some(other)) => size >= other,
    }
}

/// Sizes are compared by their ratio, so only positive ones mean anything.
pub(super) fn usable_size(size: Option<f64>) -> Option<f64> {
    size.filter(|size| size.is_finite() && *size > 0.0)
}

impl Fact<'_> {
    /// The peak and the device's memory, of a run that showed at least part of its need.
    pub fn peak(&self) -> Option<(Mib, Mib)> {
        match self.bound {
            Bound::AtMost { peak, capacity } | Bound::AtLeast { peak, capacity } => {
                Some((peak, capacity))
            }
            Bound::Enough(_) | Bound::Above(_) => None,
        }
    }

    /// The peak of a success that was watched throughout.
    pub fn measured(&self) -> Option<Mib> {
        if let Bound::AtMost { peak, .. } = self.bound {
            Some(peak)
        } else {
            None
        }
    }

    pub fn succeeded_on(&self) -> Option<Mib> {
        match self.bound {
            Bound::AtMost { capacity, .. } | Bound::Enough(capacity) => Some(capacity),
            Bound::AtLeast { .. } | Bound::Above(_) => None,
        }
    }

    pub fn ran_out_on(&self) -> Option<Mib> {
        if let Bound::Above(capacity) = self.bound {
            Some(capacity)
        } else {
            None
        }
    }

    /// Whether it can raise the need at this size. A pod without a size could have any.
    pub fn bears_on(&self, size: Option<f64>) -> bool {
        size.is_none() || covers(size, self.size)
    }
}

/// The largest device that proved too small for this size or a smaller one, and the latest run to show it.
pub(super) fn floor(facts: &[Fact], size: Option<f64>) -> Option<(Mib, usize)> {
    facts
        .iter()
        .filter_map(|fact| {
            Some((
                fact.ran_out_on().filter(|_| fact.bears_on(size))?,
                fact.index,
            ))
        })
        .max()
}

impl Run {
    /// The memory that it was seen to use. A reservation, a spill or a run that was out of memory shows none.
    pub fn used(&self) -> Option<Mib> {
        match self.bound()? {
            Bound::AtMost { peak, .. } | Bound::AtLeast { peak, .. } => Some(peak),
            Bound::Enough(_) | Bound::Above(_) => None,
        }
    }

    fn bound(&self) -> Option<Bound> {
        let capacity = self.capacity?;
        // A run can be out of memory before its first sample.
        if self.outcome == Outcome::OutOfMemory {
            return Some(Bound::Above(capacity));
        }
        let peak = self.probed.map(Probed::demand).or(self.peak)?;
        let is_hidden = self.reserved && self.probed.is_none();
        match self.outcome {
            _ if self.unified => None,
            outcome if outcome.is_success() && is_hidden => Some(Bound::Enough(capacity)),
            _ if is_hidden => None,
            outcome if outcome.is_success() && !self.partly_watched => {
                Some(Bound::AtMost { peak, capacity })
            }
            _ => Some(Bound::AtLeast { peak, capacity }),
        }
    }

    /// Whether the probe has looked inside a pool as large as this run's, which was only seen from outside.
    ///
    /// A larger input speaks only to pods of at least its size, and only where it needed less than this pool.
    fn is_superseded(&self, probed: &[&Run], pod_size: Option<f64>) -> bool {
        let stands_in = |other: &Run| {
            other.size == self.size
                || self.size.is_some()
                    && other.size > self.size
                    && covers(pod_size, other.size)
                    && other.used() < self.peak
        };
        let explains = |other: &&Run| {
            !other.reserved
                && matches!(other.bound(), Some(Bound::AtMost { .. }))
                && stands_in(other)
                && other
                    .peak
                    .zip(self.peak)
                    .is_some_and(|(theirs, own)| theirs.plus(CONTEXT_SPREAD) >= own)
        };
        self.probed.is_none()
            && matches!(
                self.bound(),
                Some(Bound::AtMost { .. } | Bound::AtLeast { .. })
            )
            && probed.iter().any(explains)
    }
}
