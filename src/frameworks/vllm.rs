//! vLLM fills a share of its device with a cache, whatever its size, so a peak is a reservation.

use super::{Descriptor, Framework, PLAIN, Sign, llm_server};

pub(super) const VLLM: Descriptor = Descriptor {
    framework: Framework::Vllm,
    words: &["vllm"],
    signs: &[Sign::Tag("vllm"), Sign::Flag("--gpu-memory-utilization")],
    files: &["/vllm/"],
    reserves: |_| true,
    adjust: llm_server::warn_of_share,
    ..PLAIN
};

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frameworks::{LaunchContext, Learned, Program, settings};

    #[test]
    fn nothing_is_set_and_its_own_share_is_spelt_out() {
        let program = Program::of("vllm serve m --gpu-memory-utilization 0.45", &[]);
        let settings = settings(
            Some(Framework::Vllm),
            LaunchContext::on(40192, &program, &Learned::default()),
        );
        assert_eq!(settings.set, []);
        assert!(
            settings.warnings[0].contains("only 17.7 GiB"),
            "{settings:?}"
        );
    }
}
