//! vLLM and SGLang fill a share of their device with a cache, whatever its size.

use super::{Framework, Signs};

pub(super) const VLLM: Signs = Signs {
    framework: Framework::Vllm,
    name: "vllm",
    words: &["vllm"],
    files: &["/vllm/"],
    out_of_memory: &["No available memory for the cache blocks", "larger than the available KV cache"],
};

pub(super) const SGLANG: Signs = Signs {
    framework: Framework::Sglang,
    name: "sglang",
    words: &["sglang"],
    files: &["/sgl_kernel/"],
    out_of_memory: &["Not enough memory. Please try to increase --mem-fraction-static"],
};
