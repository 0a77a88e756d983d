//! TensorFlow takes nearly all memory unless growth is on.

use super::{Env, Framework, Signs};

pub(super) const ALLOW_GROWTH: &str = "TF_FORCE_GPU_ALLOW_GROWTH";

pub(super) const TENSORFLOW: Signs = Signs {
    framework: Framework::Tensorflow,
    name: "tensorflow",
    words: &["tensorflow"],
    files: &["/libtensorflow_"],
    out_of_memory: &["OOM when allocating tensor"],
};

pub(super) fn grow() -> (&'static str, String) {
    (ALLOW_GROWTH, "true".into())
}

pub(super) fn reserves(env: &Env) -> bool {
    env.get(ALLOW_GROWTH).is_none_or(|value| value != "true")
}
