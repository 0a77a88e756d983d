//! TensorFlow takes nearly all memory unless growth is on.

use super::{Descriptor, Framework, PLAIN};

pub(super) const ALLOW_GROWTH: &str = "TF_FORCE_GPU_ALLOW_GROWTH";

pub(super) const TENSORFLOW: Descriptor = Descriptor {
    framework: Framework::Tensorflow,
    words: &["tensorflow"],
    files: &["/libtensorflow_"],
    reserves: |env| env.get(ALLOW_GROWTH).is_none_or(|value| value != "true"),
    adjust: |_, settings| settings.set(ALLOW_GROWTH, "true"),
    ..PLAIN
};

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frameworks::env::process_env;
    use crate::frameworks::{LaunchContext, Learned, Program, settings};

    #[test]
    fn growth_is_turned_on_in_the_one_spelling_that_counts() {
        let env = [(ALLOW_GROWTH, "True")];
        let program = Program::of("", &env);
        let learned = Learned::default();
        assert!((TENSORFLOW.reserves)(&process_env(&env)));
        let set = settings(
            Some(Framework::Tensorflow),
            LaunchContext::on(9728, &program, &learned),
        )
        .set;
        assert!(!(TENSORFLOW.reserves)(
            &set.into_iter()
                .map(|(name, value)| (name.into(), value))
                .collect()
        ));
    }
}
