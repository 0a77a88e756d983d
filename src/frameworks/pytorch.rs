//! PyTorch grows on demand. Nothing is set: an option that an older version lacks would stop it.

use super::{Descriptor, EnvSettings, Framework, LaunchContext, PLAIN, Program};

pub(super) const PYTORCH: Descriptor = Descriptor {
    framework: Framework::Pytorch,
    words: &["pytorch", "torch", "torchrun"],
    files: &["/libtorch_cuda.so"],
    out_of_memory: &[
        "CUDA out of memory",
        "CUDA error: out of memory",
        "CUBLAS_STATUS_ALLOC_FAILED",
        "would exceed allowed memory",
        // On a slice, the NVML call that would describe the failure fails first.
        "NVML_SUCCESS == r INTERNAL ASSERT FAILED",
    ],
    adjust,
    ..PLAIN
};

/// A launcher's own traceback pushes its worker's error out of the part of the log that Kubernetes keeps.
pub fn hides_the_cause(text: &str) -> bool {
    [
        "ChildFailedError",
        "CalledProcessError",
        "exits with return code",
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
    use crate::frameworks::{Learned, says_out_of_memory, settings};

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

    #[test]
    fn on_a_slice_its_error_reads_as_an_assert() {
        assert!(says_out_of_memory(
            "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
        ));
        assert!(says_out_of_memory(
            "RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at CUDACachingAllocator"
        ));
    }
}
