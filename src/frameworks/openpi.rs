//! OpenPI, a JAX program. It takes every card that it sees, and shards its model over `fsdp_devices` of them.

use super::jax::{self, FractionName};
use super::{Descriptor, EnvSettings, Framework, LaunchContext, PLAIN, Program};

pub(super) const OPENPI: Descriptor = Descriptor {
    framework: Framework::Openpi,
    words: &[
        "openpi",
        "serve_policy.py",
        "compute_norm_stats.py",
        "fsdp-devices",
        "fsdp_devices",
    ],
    reserves: jax::reserves,
    adjust,
    published_need,
    ..PLAIN
};

pub fn fsdp_devices(program: &Program) -> u32 {
    let text = program
        .flag("--fsdp-devices")
        .or_else(|| program.flag("--fsdp_devices"));
    text.and_then(|text| text.parse().ok()).unwrap_or(1).max(1)
}

/// From OpenPI's README, for one GPU. Its own low-memory configurations are LoRA ones.
fn published_need(program: &Program) -> Option<&'static str> {
    if program.mentions("train.py") {
        let is_lora = program.mentions("lora") || program.mentions("low_mem");
        Some(if is_lora {
            "OpenPI's authors give more than 22.5 GB for LoRA fine-tuning"
        } else {
            "OpenPI's authors give more than 70 GB for full fine-tuning"
        })
    } else {
        program
            .mentions("serve_policy.py")
            .then_some("OpenPI's authors give more than 8 GB for inference")
    }
}

fn adjust(context: LaunchContext, settings: &mut EnvSettings) {
    jax::adjust(context, FractionName::PythonClient, settings);
    let shards = fsdp_devices(context.program);
    let gpus = context.gpus;
    if gpus < shards {
        settings.warn(format!(
            "fsdp_devices is {shards}, but it asks for only {gpus}: ask for {shards} GPUs"
        ));
    } else if !gpus.is_multiple_of(shards) {
        settings.warn(format!(
            "OpenPI will refuse {gpus} GPUs: ask for a multiple of fsdp_devices, {shards}"
        ));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frameworks::{Learned, settings};

    #[test]
    fn the_gpus_must_be_a_multiple_of_the_shards() {
        let program = Program::of("train.py x --fsdp_devices $(N)", &[("N", "2")]);
        let learned = Learned::default();
        let warnings = |gpus| {
            let context = LaunchContext {
                gpus,
                device: None,
                ..LaunchContext::on(0, &program, &learned)
            };
            settings(Some(Framework::Openpi), context).warnings.join("")
        };
        assert!(warnings(1).contains("ask for 2 GPUs"));
        assert!(warnings(3).contains("a multiple"));
        assert_eq!(warnings(4), "");
    }

    #[test]
    fn the_published_need_follows_the_task() {
        for (command, expected) in [
            ("uv run scripts/serve_policy.py --env LIBERO", Some("8")),
            (
                "uv run scripts/train.py pi0_libero_low_mem_finetune",
                Some("22.5"),
            ),
            ("uv run scripts/train.py towel_lora", Some("22.5")),
            ("uv run scripts/train.py pi05_explorations", Some("70")),
            ("", None),
        ] {
            let need = published_need(&Program::of(command, &[]));
            assert_eq!(
                need.and_then(|text| text.split(' ').nth(5)),
                expected,
                "{command}"
            );
        }
    }
}
