//! Counts the tokens of an AlphaFold 3 input, which decide how much memory it needs.

mod ccd;
mod input;
mod mmcif;
mod smiles;
mod tokens;

pub use ccd::Dictionary;
pub use input::{Job, read_jobs};
pub use tokens::count_tokens;

/// AlphaFold 3's own, up to version 3.0.4.
pub const DEFAULT_BUCKETS: [u64; 13] =
    [256, 512, 768, 1024, 1280, 1536, 2048, 2560, 3072, 3584, 4096, 4608, 5120];

/// The size that an input is padded to. Above the last bucket there is no padding.
pub fn bucket(tokens: u64, buckets: &[u64]) -> u64 {
    buckets.iter().copied().filter(|bucket| *bucket >= tokens).min().unwrap_or(tokens)
}
