//! What runtimes print about memory. A new text is a row here, and a line in `tests/data/oom-texts.txt`.

use self::Meaning::{Gpu, Harmless, Host, Trial};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Meaning {
    /// The host's memory ran out.
    Host,
    /// No allocation has failed for good.
    Harmless,
    /// The errors just before were of a trial, such as a search for the fastest kernel.
    Trial,
    /// The GPU's memory ran out.
    Gpu,
}

/// Regular expressions for one line, in any case. The first row that matches decides.
#[rustfmt::skip]
pub(super) const TEXTS: &[(Meaning, &str)] = &[
    // The kernel
    (Host, r"Killed process \d+|Memory cgroup out of memory"),
    // TensorFlow
    (Host, r"by allocator (cpu|mklcpu|\w*host)"),
    (Host, r"device:CPU:\d+\}\} (OOM|failed to allocate)"),
    (Host, r"to \S*device:CPU:\d+ in order to run"),
    // JAX on the CPU
    (Host, r"(RESOURCE.EXHAUSTED|INTERNAL): .*Out of memory allocating \d+ bytes"),
    // CUDA's page-locked memory, which gives the same error codes as the device's
    (Host, r"cudaMallocHost|cudaHostAlloc|cudaHostRegister|cuMemHostAlloc|cuMemAllocHost|cuMemHostRegister"),
    (Host, r"bytes on host|(alloc\w*|of) (pinned|host) (host )?(memory|buffer)|pinned_\w*memory_resource|CUDA_Host buffer"),

    // XLA's and TensorFlow's pool asks again for less.
    (Harmless, r"failed to allocate \S+ \(\d+ ?(bytes|B)\) from device"),
    (Harmless, r"Allocator \(\w+\) ran out of memory"),
    // PyTorch frees its cache, or takes another cuDNN plan.
    (Harmless, r"(allocation|mapping) failed with OOM on device"),
    (Harmless, r"Plan failed with an? (Cuda)?OutOfMemoryError"),
    // Advice, as vLLM prints at each start
    (Harmless, r"\b(if you|if it|in case of|to avoid|to prevent|(may|might|can|could) (cause|lead to|result in|run))\b.{0,60}out of memory"),
    // Code that looks for the error, in a traceback or in a shell's trace
    (Harmless, r#"memory\.?["'] (not )?in \w|^\++ e?grep "#),

    // TensorRT's builder
    (Trial, r"Skipping tactic"),
    // XLA's autotuner
    (Trial, r"Falling back to default algorithm|convolution performance may be suboptimal"),

    // CUDA's own codes: Numba, OpenMM, RMM, XGBoost, Thrust, GROMACS, candle, FFmpeg
    (Gpu, r"CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"),
    // CUDA's own words: PyTorch, ONNX Runtime, CTranslate2, llama.cpp, Warp, AMBER, PyCUDA, MXNet, TensorRT
    (Gpu, r"(CUDA|GPU):? out of memory|out of (GPU|CUDA|device) memory"),
    (Gpu, r"(cuda|\bcu(Mem|Ctx|Module)|\bGPU ?assert).{0,200}(error|fail|\bassert|:).{0,200}out of memory"),
    (Gpu, r"CUDA (runtime )?\(out of memory\)|GPU ?assert: out of memory"),
    // cuBLAS, cuDNN, cuFFT, cuSOLVER, cuSPARSE, cuRAND
    (Gpu, r"CU(BLAS|DNN|SOLVER|SPARSE|TENSOR)_STATUS_ALLOC_FAILED|CUFFT_ALLOC_FAILED|CURAND_STATUS_ALLOCATION_FAILED"),
    (Gpu, r"CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    // OpenCL and Vulkan
    (Gpu, r"MEM_OBJECT_ALLOCATION_FAILURE|ERROR_OUT_OF_DEVICE_MEMORY|ErrorOutOfDeviceMemory"),
    // XLA, under JAX, TensorFlow or Keras
    (Gpu, r"Out of memory while trying to allocate|RESOURCE.EXHAUSTED: Out of memory"),
    (Gpu, r"RESOURCE.EXHAUSTED: Failed to allocate request for|ran out of memory trying to instantiate"),
    // TensorFlow
    (Gpu, r"OOM when allocating tensor|Dst tensor is not initialized"),
    (Gpu, r"(Resource.?Exhausted|device:GPU:\d+\}\}).{0,200}failed to allocate memory|^\s*failed to allocate memory\s*$"),
    // PyTorch. On a slice, the NVML call that would describe the failure fails first.
    (Gpu, r"torch\.(cuda\.)?OutOfMemoryError: |would exceed allowed memory|NVML_SUCCESS == r INTERNAL ASSERT FAILED"),
    // PaddlePaddle
    (Gpu, r"Out of memory error on GPU|Not enough available GPU memory"),
    // vLLM
    (Gpu, r"No available memory for the cache blocks|larger than the available KV cache"),
    (Gpu, r"larger than the maximum number of tokens that can be stored in KV cache"),
    (Gpu, r"is less than desired GPU memory utilization"),
    // SGLang
    (Gpu, r"Not enough memory\. Please try to increase --mem-fraction-static|leave no GPU memory for the KV cache"),
    (Gpu, r"(Prefill|Decode) out of memory\. Try to lower"),
    // Text Generation Inference
    (Gpu, r"Not enough memory to handle \d+ (prefill|total) tokens"),
    // ONNX Runtime
    (Gpu, r"Failed to allocate memory for requested buffer of size|Available memory of \d+ is smaller than requested bytes"),
    // TensorRT
    (Gpu, r"Error Code \d+: OutOfMemory|OutOfMemory Error in |Requested amount of GPU memory \(\d+ bytes\) could not be allocated"),
    // CuPy
    (Gpu, r"cupy\.cuda\.memory\.OutOfMemoryError: |Out of memory allocating [\d,]+ bytes \(allocated so far"),
    // RMM
    (Gpu, r"std::bad_alloc: (out_of_memory|RMM failure|CUDA error)|rmm::out_of_memory|Maximum pool size exceeded"),
    // XGBoost
    (Gpu, r"Memory allocation error on worker"),
    // Warp
    (Gpu, r"Failed to allocate \d+ bytes on device '?cuda"),
    // llama.cpp
    (Gpu, r"(failed|unable) to allocate CUDA\d+ buffer"),
    // Kokkos, under LAMMPS
    (Gpu, r#"Cuda memory space failed to allocate|Kokkos failed to allocate memory .{0,200}named "Cuda""#),
    // Boltz and fairseq, ColabFold, and ComfyUI, which all carry on
    (Gpu, r"ran out of memory, skipping batch|OOM: Ran out of memory with exception"),
    (Gpu, r"Not Enough GPU memory\? .{0,40}(RESOURCE.EXHAUSTED|memory|alloc)"),
    (Gpu, r"Ran out of memory when regular VAE"),
    // Lightning's search for a batch size
    (Gpu, r"Batch size \d+ failed, trying batch size"),
];
