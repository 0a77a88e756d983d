//! PyTorch grows on demand and needs no settings.

use super::{Framework, Signs};

pub(super) const PYTORCH: Signs = Signs {
    framework: Framework::Pytorch,
    name: "pytorch",
    words: &["pytorch", "torch", "torchrun"],
    files: &["/libtorch_cuda.so"],
    out_of_memory: &[
        "CUDA out of memory",
        "would exceed allowed memory",
        // On a slice, the NVML call that would describe the failure fails first.
        "NVML_SUCCESS == r INTERNAL ASSERT FAILED",
    ],
};
