//! The pod that is to be sized, and the room that it needs around a peak.

use crate::units::Mib;

/// Room outside a framework's pool, for the CUDA context and libraries (0.3 to 1 GiB in public reports).
pub const CONTEXT_RESERVE: Mib = Mib(1024);
/// For a peak that nothing is learned about, or a pod that gets only one try.
const PLAIN_MARGIN: f64 = 0.15;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Query {
    pub size: Option<f64>,
    /// The part of a slice that the program will let itself use.
    pub pool_share: f64,
    /// Whether another pod follows if this one runs out of memory.
    pub is_retried: bool,
    /// The owner's fixed share of the peak, in place of the learned margin.
    pub margin: Option<f64>,
}

impl Query {
    /// For a pod that gets one try, may use its whole slice, and has no margin of its owner's.
    pub fn plain(size: Option<f64>) -> Self {
        Self {
            size,
            pool_share: 1.0,
            is_retried: false,
            margin: None,
        }
    }

    /// The device on which the program's pool can grow this large.
    pub fn device_for(&self, pool: Mib) -> Mib {
        pool.times(1.0 / self.pool_share)
    }

    pub(super) fn room_for(&self, peak: Mib, margin: Mib) -> Mib {
        peak.plus(margin.max(CONTEXT_RESERVE))
            .max(self.device_for(peak))
    }

    /// A pool fills the slice that it is given, so a peak never argues for more than that slice.
    pub(super) fn room_for_seen(&self, (peak, capacity): (Mib, Mib)) -> Mib {
        self.room_for(peak, peak.times(self.margin.unwrap_or(PLAIN_MARGIN)))
            .min(capacity)
    }
}
