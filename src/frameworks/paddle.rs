//! PaddlePaddle grows on demand unless it is told otherwise. Its fraction sizes a chunk, and is no cap.

use super::{Descriptor, Env, EnvSettings, Framework, LaunchContext, PLAIN, Program};
use crate::sizing::CONTEXT_RESERVE;

pub(super) const STRATEGY: &str = "FLAGS_allocator_strategy";
pub(super) const LIMIT: &str = "FLAGS_gpu_memory_limit_mb";
pub(super) const FRACTION: &str = "FLAGS_fraction_of_gpu_memory_to_use";
pub(super) const MANAGED_MEMORY: &str = "FLAGS_use_cuda_managed_memory";
const NO_SUCH_FLAG: &str = "FLAGS_eager_deletion_threshold";

const GROWS: &str = "auto_growth";
const PREALLOCATING: [&str; 2] = ["naive_best_fit", "thread_local"];

pub(super) const PADDLE: Descriptor = Descriptor {
    framework: Framework::Paddle,
    words: &[
        "paddle",
        "paddlepaddle",
        "paddlex",
        "paddleocr",
        "paddlenlp",
    ],
    files: &["/libpaddle.so"],
    reserves,
    adjust,
    ..PLAIN
};

pub(super) fn is_configured(program: &Program) -> bool {
    [STRATEGY, LIMIT, FRACTION, NO_SUCH_FLAG]
        .iter()
        .any(|name| program.is_set(name))
}

pub(super) fn is_unified<'a>(value: impl Fn(&str) -> Option<&'a str>) -> bool {
    value(MANAGED_MEMORY).is_some_and(|text| text == "1" || text.eq_ignore_ascii_case("true"))
}

fn reserves(env: &Env) -> bool {
    env.get(STRATEGY)
        .is_some_and(|strategy| PREALLOCATING.contains(&strategy.as_str()))
}

fn adjust(
    LaunchContext {
        program, device, ..
    }: LaunchContext,
    settings: &mut EnvSettings,
) {
    let strategy = program.value(STRATEGY).unwrap_or(GROWS);
    if PREALLOCATING.contains(&strategy) {
        if let Some(device) = device {
            settings.set(FRACTION, device.pool_share());
        }
    } else if !program.is_hidden(STRATEGY) {
        settings.set(STRATEGY, GROWS);
        if strategy != GROWS {
            settings.warn(format!(
                "its {STRATEGY} is none that Paddle has, and would crash it: use {GROWS}"
            ));
        }
        if program.is_set(FRACTION) {
            settings.warn(format!(
                "{FRACTION} does nothing under {GROWS}, and is never a cap: {LIMIT} is"
            ));
        }
    }
    if program.is_set(NO_SUCH_FLAG) {
        settings.warn(format!(
            "Paddle ignores {NO_SUCH_FLAG}: its flag is FLAGS_eager_delete_tensor_gb"
        ));
    }
    if let Some(device) = device {
        // Zero is no limit.
        let own = program
            .value(LIMIT)
            .and_then(|text| text.parse::<u64>().ok())
            .filter(|mib| *mib > 0);
        settings.set(
            LIMIT,
            device
                .memory
                .less(CONTEXT_RESERVE)
                .0
                .min(own.unwrap_or(u64::MAX))
                .to_string(),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frameworks::env::process_env;
    use crate::frameworks::{Learned, settings};

    fn with(env: &[(&str, &str)]) -> EnvSettings {
        settings(
            Some(Framework::Paddle),
            LaunchContext::on(9728, &Program::of("", env), &Learned::default()),
        )
    }

    #[test]
    fn it_grows_up_to_the_real_cap_or_its_own_lower_one() {
        assert_eq!(
            with(&[]).set,
            [(STRATEGY, GROWS.into()), (LIMIT, "8704".into())]
        );
        for (own, expected) in [("4000", "4000"), ("0", "8704"), ("70000", "8704")] {
            assert_eq!(with(&[(LIMIT, own)]).value(LIMIT), Some(expected));
        }
    }

    #[test]
    fn a_pod_that_chose_to_preallocate_gets_the_fraction() {
        let env = [(STRATEGY, "naive_best_fit"), (FRACTION, "0.3")];
        assert_eq!(
            with(&env).set,
            [(FRACTION, "0.89".into()), (LIMIT, "8704".into())]
        );
        assert!(with(&env).warnings.is_empty() && reserves(&process_env(&env)));
    }

    #[test]
    fn advice_that_crashes_or_does_nothing_gets_a_warning() {
        for (name, value, expected) in [
            (STRATEGY, "fixed", "crash"),
            (FRACTION, "0.7", "never a cap"),
            (NO_SUCH_FLAG, "0", "ignores"),
        ] {
            let settings = with(&[(name, value)]);
            assert!(
                settings.warnings.join("").contains(expected),
                "{settings:?}"
            );
            assert_eq!(settings.value(STRATEGY), Some(GROWS));
        }
    }

    #[test]
    fn managed_memory_is_left_alone() {
        assert_eq!(with(&[(MANAGED_MEMORY, "true")]).set, []);
    }
}
