//! PyTorch grows on demand. Nothing is set: an option that an older version lacks would stop it.

use super::{Descriptor, EnvSettings, Framework, LaunchContext, PLAIN, Program};

pub(super) const PYTORCH: Descriptor = Descriptor {
    framework: Framework::Pytorch,
    words: &["pytorch", "torch", "torchrun"],
    files: &["/libtorch_cuda.so"],
    adjust,
    ..PLAIN
};

/// A launcher's own traceback pushes its worker's error out of the part of the log that Kubernetes keeps.
pub fn hides_the_cause(text: &str) -> bool {
    [
        "ChildFailedError",
        "CalledProcessError",
        "exits with return code",
        // vLLM's and SGLang's engines are child processes.
        "Engine core initialization failed",
        "EngineDeadError",
        "Received sigquit from a child process",
    ]
    .iter()
    .any(|sign| text.contains(sign))
}

/// The older name is read first, and the two are not merged.
fn option<'a>(program: &'a Program, name: &str) -> Option<&'a str> {
    let variable = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"]
        .into_iter()
        .find(|variable| program.is_set(variable))?;
    let options = program.value(variable)?;
    options
        .split(',')
        .find_map(|option| Some(option.trim().strip_prefix(name)?.strip_prefix(':')?.trim()))
}

pub(super) fn pool_share(program: &Program) -> Option<f64> {
    option(program, "per_process_memory_fraction")?.parse().ok()
}

fn adjust(
    LaunchContext {
        program, device, ..
    }: LaunchContext,
    settings: &mut EnvSettings,
) {
    if device.is_some_and(|device| device.is_slice)
        && option(program, "expandable_segments") == Some("True")
    {
        settings.warn("expandable_segments is reported to fail on slices, with an NVML assert");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frameworks::{Learned, settings};

    #[test]
    fn its_own_options_are_allowed_for_and_left_alone() {
        let options = "expandable_segments:True, per_process_memory_fraction:0.5";
        let program = Program::of("", &[("PYTORCH_ALLOC_CONF", options)]);
        let settings = settings(
            Some(Framework::Pytorch),
            LaunchContext::on(9728, &program, &Learned::default()),
        );
        assert_eq!(
            (
                settings.set.len(),
                settings.warnings.len(),
                pool_share(&program)
            ),
            (0, 1, Some(0.5))
        );
    }
}
