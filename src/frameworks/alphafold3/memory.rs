//! How much memory AlphaFold 3 takes, and its settings for cards that are small or old.

use super::{Command, XLA_FLAGS};
use crate::frameworks::jax::{self, FractionName};
use crate::frameworks::{
    AssignedDevice, EnvSettings, LaunchContext, Learned, Program, SizeEstimate,
};
use crate::units::Mib;

/// AlphaFold 3's own, up to version 3.0.4.
pub const DEFAULT_BUCKETS: [u64; 13] = [
    256, 512, 768, 1024, 1280, 1536, 2048, 2560, 3072, 3584, 4096, 4608, 5120,
];

/// This matches the few public figures, none of them below 2,000 tokens. The base is a guess.
const BYTES_PER_TOKEN_PAIR: f64 = 4096.0;
const BASE: Mib = Mib(3 * 1024);
/// Its authors run this many tokens in 95% of an 80 GB card, whatever the formula says.
const DOCUMENTED: (f64, Mib) = (5120.0, Mib(76 * 1024));
/// The fraction in its authors' recipe for unified memory.
const LEAST_SPILL_FRACTION: f64 = 3.2;
/// A pool that grows wastes room, so above this share of the device an input may fit only a preallocated one.
const TIGHT: f64 = 0.75;

const FLAG_FOR_CAPABILITY_7: &str = "--xla_disable_hlo_passes=custom-kernel-fusion-rewriter";
const FLAG_OF_THE_IMAGE: &str = "--xla_gpu_enable_triton_gemm=false";

/// The size that an input is padded to. Above the last bucket there is no padding.
pub fn bucket(tokens: u64, buckets: &[u64]) -> u64 {
    buckets
        .iter()
        .copied()
        .filter(|bucket| *bucket >= tokens)
        .min()
        .unwrap_or(tokens)
}

pub fn estimate(bucket: f64) -> Mib {
    let formula = Mib::from_bytes((BYTES_PER_TOKEN_PAIR * bucket * bucket) as u64).plus(BASE);
    if bucket <= DOCUMENTED.0 {
        formula.min(DOCUMENTED.1)
    } else {
        formula
    }
}

/// Where the buckets cannot be read, the count stands for itself.
pub(super) fn padded(tokens: f64, program: &Program) -> f64 {
    match Command::of(program).buckets() {
        Some(buckets) => bucket(tokens.ceil() as u64, &buckets) as f64,
        None => tokens,
    }
}

pub(super) fn estimate_for(bucket: f64, program: &Program) -> SizeEstimate {
    let command = Command::of(program);
    SizeEstimate {
        memory: estimate(bucket),
        size: bucket,
        unit: "padded tokens",
        is_reliable: command.is_typical() && command.buckets().is_some(),
    }
}

/// Spilling takes a fraction and unified memory, so both must be migfit's to set.
pub(super) fn may_spill(program: &Program, learned: &Learned) -> bool {
    let is_fixed = |name: &FractionName| program.assigned(name.variable()).is_some();
    !program.is_set(jax::UNIFIED_MEMORY)
        && !FractionName::BOTH.iter().any(is_fixed)
        && !learned.fell_back
}

pub(super) fn adjust(context: LaunchContext, settings: &mut EnvSettings) {
    jax::adjust(context, FractionName::Client, settings);
    let room = context
        .device
        .map(|device| device.memory)
        .or(context.largest);
    let is_tight = context
        .size
        .zip(room)
        .is_some_and(|(bucket, room)| estimate(bucket) > room.times(TIGHT));
    if is_tight && !context.is_measured {
        settings.set(jax::PREALLOCATE, "true");
    }
    let Some(device) = context.device else {
        return;
    };
    if let Some(need) = device.spill_for {
        spill(context, device, need, settings);
    }
    if device.is_capability_7 {
        suit_capability_7(context.program, settings);
    }
}

fn spill(context: LaunchContext, device: AssignedDevice, need: Mib, settings: &mut EnvSettings) {
    // The fraction is only a cap, and a pool that grows by doubling can reach twice its data.
    let fraction = (2.0 * need.0 as f64 / device.memory.0.max(1) as f64)
        .ceil()
        .max(LEAST_SPILL_FRACTION);
    settings.set(jax::PREALLOCATE, "false");
    settings.set(jax::UNIFIED_MEMORY, "true");
    jax::set_fraction(
        context,
        FractionName::Client,
        &fraction.to_string(),
        settings,
    );
    let spilt = need.less(device.memory);
    if let Some(limit) = context
        .host_memory_limit
        .filter(|limit| *limit < spilt.plus(BASE))
    {
        settings.warn(format!(
            "about {spilt} will spill to the host, which its memory limit of {limit} cannot hold"
        ));
    }
    if (Mib(38 * 1024)..=Mib(40 * 1024)).contains(&device.memory) {
        settings.warn(
            "on 40 GB, shard the pair transition too: see pair_transition_shard_spec in AlphaFold 3's docs",
        );
    }
}

fn suit_capability_7(program: &Program, settings: &mut EnvSettings) {
    let flags = program.value(XLA_FLAGS).unwrap_or(FLAG_OF_THE_IMAGE);
    if !flags.contains("custom-kernel-fusion-rewriter") {
        // Of two such flags the last wins, and a value that cannot be seen cannot be extended.
        if flags.contains("xla_disable_hlo_passes")
            || program.is_hidden(XLA_FLAGS)
            || program.assigned(XLA_FLAGS).is_some()
        {
            settings.warn(format!(
                "on compute capability 7 its {XLA_FLAGS} must hold {FLAG_FOR_CAPABILITY_7}"
            ));
        } else {
            settings.extend(XLA_FLAGS, FLAG_FOR_CAPABILITY_7, ' ', flags);
        }
    }
    if !Command::of(program).has_xla_attention() {
        settings.warn(
            "it can run only on compute capability 7, which needs --flash_attention_implementation=xla",
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimate_is_quadratic_and_up_to_5120_tokens_fits_80_gb() {
        assert_eq!(
            [1024.0, 2048.0, 2560.0].map(estimate),
            [7, 19, 28].map(|gib| Mib(gib * 1024))
        );
        assert!((1..=5120).all(|tokens| estimate(tokens.into()) <= Mib(80896)));
        assert!(estimate(5121.0) > Mib(81920));
        assert!(estimate(f64::MAX) > estimate(1e6));
    }
}
