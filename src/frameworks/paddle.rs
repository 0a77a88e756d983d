//! PaddlePaddle grows on demand unless it is told otherwise.

use super::{Env, Framework, Signs};

pub(super) const STRATEGY: &str = "FLAGS_allocator_strategy";

pub(super) const PADDLE: Signs = Signs {
    framework: Framework::Paddle,
    name: "paddle",
    words: &["paddle", "paddlepaddle", "paddlex", "paddleocr", "paddlenlp"],
    files: &["/libpaddle.so"],
    out_of_memory: &["Out of memory error on GPU", "Not enough available GPU memory"],
};

pub(super) fn reserves(env: &Env) -> bool {
    env.get(STRATEGY).is_some_and(|strategy| strategy != "auto_growth")
}
