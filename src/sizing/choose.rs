//! Which slice serves a need.

use std::cmp::Reverse;

use crate::units::Mib;

#[derive(Clone, Debug, PartialEq)]
pub struct Candidate {
    pub profile: String,
    pub memory: Mib,
    pub compute_slices: u32,
    pub sm_count: u32,
    pub per_card: u32,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    pub compute_slices: u32,
    pub sm_count: u32,
}

/// Of the profiles with the least memory that fits, the one of which a full card uses the most SMs.
pub fn choose(need: Mib, least: Limits, candidates: &[Candidate]) -> Option<&Candidate> {
    candidates
        .iter()
        .filter(|c| {
            c.memory >= need
                && c.compute_slices >= least.compute_slices
                && c.sm_count >= least.sm_count
        })
        .min_by_key(|c| {
            (
                c.memory,
                Reverse(c.sm_count.saturating_mul(c.per_card)),
                &c.profile,
            )
        })
}
