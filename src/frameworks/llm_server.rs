//! Other servers that fill any device with a cache, as vLLM does.

use super::Sign::{Flag, Image, Publisher, Runs, Variable};
use super::{Descriptor, EnvSettings, Framework, LaunchContext, PLAIN, Sign, sign};

#[rustfmt::skip]
const SERVERS: &[Sign] = &[
    // Hugging Face's TGI, and LoRAX, which grew from it
    Image("text-generation-inference"), Image("tgi"),
    Runs("text-generation-launcher"), Runs("text-generation-server"),
    Image("lorax"), Runs("lorax-launcher"),
    // TensorRT-LLM, alone or in Triton
    Image("tensorrt-llm"), Image("tensorrt_llm"), Image("tensorrtllm"), Image("trtllm"), Publisher("tensorrt-llm"),
    Runs("trtllm-serve"), Runs("trtllm-bench"), Runs("tensorrt_llm.*"), Runs("dynamo.trtllm"), Runs("launch_triton_server.py"),
    Flag("--kv-cache-free-gpu-memory-fraction"), Flag("--kv-cache-free-gpu-mem-fraction"),
    // NVIDIA's NIM
    Publisher("nim"), Image("llm-nim"), Runs("nim_llm_sdk.*"), Runs("nim-serve"),
    Variable("NIM_CACHE_PATH"), Variable("NIM_MODEL_NAME"), Variable("NIM_MODEL_PROFILE"), Variable("NIM_KVCACHE_PERCENT"),
    // LMDeploy
    Image("lmdeploy"), Runs("lmdeploy"), Runs("lmdeploy.*"), Flag("--cache-max-entry-count"),
    // These have one of the engines above, vLLM or SGLang inside.
    Image("huggingfaceserver"), Runs("huggingfaceserver"),
    Image("djl-inference"), Image("djl-serving"), Image("ray-llm"), Image("llm-d-cuda"), Image("kaito-base"),
    Image("aphrodite"), Runs("aphrodite"), Runs("aphrodite.*"),
    Image("openllm"), Runs("openllm serve"), Runs("openllm start"),
    Image("xinference"), Runs("xinference-local"), Runs("xinference-worker"),
    // Engines of their own
    Image("lightllm"), Runs("lightllm.*"),
    Runs("mlc_llm serve"),
    Runs("mii.entrypoints.*"),
    Runs("mistralrs-server"), Image("mistral.rs"),
    Runs("max serve"), Image("max-nvidia"), Image("max-openai-api"),
    Runs("fastdeploy.entrypoints.*"),
    // It loads as many models and layers as fit, and runs the rest on the CPU.
    Image("ollama"), Runs("ollama serve"),
];

/// Each gives the share of its device that a server takes.
const SHARE_FLAGS: [&str; 3] = [
    "--gpu-memory-utilization",
    "--mem-fraction-static",
    "--cuda-memory-fraction",
];
const SHARE_VARIABLES: [&str; 2] = ["CUDA_MEMORY_FRACTION", "NIM_KVCACHE_PERCENT"];

pub(super) const LLM_SERVER: Descriptor = Descriptor {
    framework: Framework::LlmServer,
    signs: SERVERS,
    reserves: |_| true,
    adjust: warn_of_share,
    ..PLAIN
};

/// A share that suited a whole card is much less on a slice.
pub(super) fn warn_of_share(context: LaunchContext, settings: &mut EnvSettings) {
    let program = context.program;
    let Some(device) = context.device else { return };
    if Some(device.memory) == context.largest {
        return;
    }
    let flag = |name| program.flag_where(|word| sign::is_same_flag(word, name));
    let flags = SHARE_FLAGS.map(|name| (name, flag(name)));
    let variables = SHARE_VARIABLES.map(|name| (name, program.value(name).map(String::from)));
    for (name, text) in flags.into_iter().chain(variables) {
        if let Some(share) = text.and_then(|text| text.parse::<f64>().ok())
            && (0.0..=1.0).contains(&share)
        {
            let used = device.memory.times(share);
            return settings.warn(format!(
                "with {name} {share} it uses only {used} of its device"
            ));
        }
    }
}
