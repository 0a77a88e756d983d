//! What the agent sees of a GPU process.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::jax::{self, FractionName};
use super::{DESCRIPTORS, Descriptor, Env, Framework, paddle, tensorflow};

/// The only variables that are read from a GPU process.
pub const OBSERVED_VARIABLES: [&str; 8] = [
    jax::PREALLOCATE,
    jax::ALLOCATOR,
    jax::UNIFIED_MEMORY,
    FractionName::Client.variable(),
    FractionName::PythonClient.variable(),
    tensorflow::ALLOW_GROWTH,
    paddle::STRATEGY,
    paddle::MANAGED_MEMORY,
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct DetectedFramework {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub framework: Option<Framework>,
    /// Which of JAX's two names for its memory fraction was set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fraction_name: Option<FractionName>,
    /// The value under that name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fraction: Option<f64>,
    /// The framework whose pool the probe reported.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool_of: Option<Framework>,
}

impl DetectedFramework {
    pub fn of(mapped_files: &str, env: &Env) -> Self {
        let mapped = |descriptor: &&&Descriptor| {
            let mut files = descriptor.files.iter();
            files.any(|part| mapped_files.contains(part))
                && !(descriptor.framework == Framework::Jax && jax::is_only_imported(mapped_files))
        };
        let fraction_name = FractionName::set_in(env);
        Self {
            framework: DESCRIPTORS
                .iter()
                .find(mapped)
                .map(|descriptor| descriptor.framework),
            fraction_name,
            fraction: fraction_name.and_then(|name| jax::parse_fraction(env.get(name.variable())?)),
            pool_of: None,
        }
    }

    /// Joins what was seen of two processes. The later one's settings count: the earlier only prepared for it.
    pub fn and(self, later: Self) -> Self {
        let seen =
            |framework: &Framework| [self.framework, later.framework].contains(&Some(*framework));
        Self {
            framework: DESCRIPTORS
                .iter()
                .map(|descriptor| descriptor.framework)
                .find(seen),
            fraction_name: later.fraction_name.or(self.fraction_name),
            fraction: later.fraction.or(self.fraction),
            pool_of: later.pool_of.or(self.pool_of),
        }
    }

    /// Whether a process with this environment takes memory before it needs it.
    pub fn reserves(self, env: &Env) -> bool {
        self.spills(env)
            || self
                .framework
                .is_some_and(|framework| (framework.descriptor().reserves)(env))
    }

    /// Whether a process with this environment can spill into the host's memory.
    pub fn spills(self, env: &Env) -> bool {
        let value = |name: &str| env.get(name).map(String::as_str);
        match self.framework {
            Some(Framework::Paddle) => paddle::is_unified(value),
            Some(framework) if framework.is_jax() || framework == Framework::Tensorflow => {
                jax::is_unified(value)
            }
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jax_beside_pytorch_is_jax_and_reserves_by_default() {
        let torch = "/env/torch/lib/libtorch_cuda.so";
        let detected = DetectedFramework::of(&format!("{torch}\n/env/jaxlib/_jax.so"), &Env::new());
        assert_eq!(detected.framework, Some(Framework::Jax));
        assert!(detected.reserves(&Env::new()));
        assert!(!DetectedFramework::of(torch, &Env::new()).reserves(&Env::new()));
        assert!(
            DetectedFramework::of(&format!("{torch}\n/env/vllm/_C.so"), &Env::new())
                .reserves(&Env::new())
        );
    }

    #[test]
    fn only_a_fraction_that_can_be_stored_is_kept() {
        for (text, expected) in [
            ("0.5", Some(0.5)),
            (".9", Some(0.9)),
            ("nan", None),
            ("inf", None),
            ("0", None),
        ] {
            let env = Env::from([("XLA_CLIENT_MEM_FRACTION".into(), text.into())]);
            assert_eq!(DetectedFramework::of("", &env).fraction, expected, "{text}");
        }
    }

    #[test]
    fn beside_tensorflow_only_jax_with_its_gpu_backend_is_jax() {
        for (backend, expected) in [
            ("", Framework::Tensorflow),
            (
                "/env/jax_plugins/xla_cuda12/xla_cuda_plugin.so",
                Framework::Jax,
            ),
            ("/env/jaxlib/cuda/_solver.so", Framework::Jax),
        ] {
            let files = format!("/env/libtensorflow_cc.so.2\n/env/jaxlib/_jax.so\n{backend}");
            let detected = DetectedFramework::of(&files, &Env::new());
            assert_eq!(detected.framework, Some(expected));
        }
    }
}
