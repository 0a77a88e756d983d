//! SGLang reserves a share of its device, as vLLM does.

use super::{Descriptor, Framework, PLAIN, Sign, llm_server};

pub(super) const SGLANG: Descriptor = Descriptor {
    framework: Framework::Sglang,
    words: &["sglang"],
    signs: &[Sign::Tag("sglang"), Sign::Flag("--mem-fraction-static")],
    files: &["/sgl_kernel/"],
    reserves: |_| true,
    adjust: llm_server::warn_of_share,
    ..PLAIN
};

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frameworks::{DetectedFramework, Env};

    #[test]
    fn it_is_told_from_the_vllm_kernels_that_it_loads() {
        let seen = DetectedFramework::of(
            "/env/vllm/_C.so\n/env/sgl_kernel/common_ops.so",
            &Env::new(),
        );
        assert_eq!(
            (seen.framework, seen.reserves(&Env::new())),
            (Some(Framework::Sglang), true)
        );
    }
}
