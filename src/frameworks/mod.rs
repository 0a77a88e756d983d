//! How to recognise each framework, what to set for it, and how it reports running out of memory.
//! No I/O, no clock, no Kubernetes types.

pub mod alphafold3;
mod jax;
mod paddle;
mod program;
mod pytorch;
mod servers;
mod tensorflow;

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use jax::{
    DEFAULT_POOL_SHARE as JAX_DEFAULT_POOL_SHARE, FractionName, fixed_pool_share, wants_unified_memory,
};
pub use program::Program;

use crate::units::Mib;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Framework {
    Jax,
    Alphafold3,
    Openpi,
    Pytorch,
    Tensorflow,
    Paddle,
    Vllm,
    Sglang,
    None,
}

struct Signs {
    framework: Framework,
    name: &'static str,
    /// Whole words of the command, or of the image's name.
    words: &'static [&'static str],
    /// Parts of the paths of files that its process maps.
    files: &'static [&'static str],
    out_of_memory: &'static [&'static str],
}

/// A program comes before the framework that it is built on. JAX comes before the other frameworks, which
/// its programs often load only to read data.
const KNOWN: [&Signs; 8] = [
    &jax::ALPHAFOLD3,
    &jax::OPENPI,
    &servers::SGLANG,
    &servers::VLLM,
    &jax::JAX,
    &paddle::PADDLE,
    &tensorflow::TENSORFLOW,
    &pytorch::PYTORCH,
];

/// Every variable that [`settings`] can set.
pub const MANAGED_VARIABLES: [&str; 4] = [
    jax::PREALLOCATE,
    FractionName::Client.variable(),
    FractionName::PythonClient.variable(),
    tensorflow::ALLOW_GROWTH,
];

/// The only variables that are read from a running process.
pub const OBSERVED_VARIABLES: [&str; 7] = [
    jax::PREALLOCATE,
    jax::ALLOCATOR,
    jax::UNIFIED_MEMORY,
    FractionName::Client.variable(),
    FractionName::PythonClient.variable(),
    tensorflow::ALLOW_GROWTH,
    paddle::STRATEGY,
];

pub type Env = BTreeMap<String, String>;

impl Framework {
    pub fn names() -> impl Iterator<Item = &'static str> {
        KNOWN.iter().map(|signs| signs.name).chain(["none"])
    }

    pub fn from_name(name: &str) -> Option<Self> {
        let known = KNOWN.iter().find(|signs| signs.name == name);
        known.map(|signs| signs.framework).or((name == "none").then_some(Self::None))
    }

    pub fn is_jax(self) -> bool {
        matches!(self, Self::Jax | Self::Alphafold3 | Self::Openpi)
    }

    /// Takes a share of whatever it is given, so that no peak tells its need.
    pub fn always_reserves(self) -> bool {
        matches!(self, Self::Vllm | Self::Sglang)
    }
}

impl fmt::Display for Framework {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let known = KNOWN.iter().find(|signs| signs.framework == *self);
        f.write_str(known.map_or("none", |signs| signs.name))
    }
}

/// What the agent saw of a GPU process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Sighting {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub framework: Option<Framework>,
    /// Which of JAX's two names for its memory fraction was set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fraction_name: Option<FractionName>,
}

impl Sighting {
    pub fn of(mapped_files: &str, env: &Env) -> Self {
        let mapped = |signs: &&&Signs| signs.files.iter().any(|part| mapped_files.contains(part));
        Self {
            framework: KNOWN.iter().find(mapped).map(|signs| signs.framework),
            fraction_name: FractionName::set_in(env),
        }
    }

    /// Joins what was seen of two processes.
    pub fn and(self, other: Self) -> Self {
        let seen = |framework: &Framework| [self.framework, other.framework].contains(&Some(*framework));
        Self {
            framework: KNOWN.iter().map(|signs| signs.framework).find(seen),
            fraction_name: self.fraction_name.or(other.fraction_name),
        }
    }

    /// Whether a process with this environment takes memory before it needs it.
    pub fn reserves(self, env: &Env) -> bool {
        match self.framework {
            Some(framework) if framework.is_jax() => jax::reserves(env),
            Some(Framework::Tensorflow) => tensorflow::reserves(env),
            Some(Framework::Paddle) => paddle::reserves(env),
            other => other.is_some_and(Framework::always_reserves),
        }
    }
}

/// What an earlier run loaded outranks a name, unless the name says which program of that framework it is.
pub fn recognise(program: &Program, seen: Sighting) -> Option<Framework> {
    let named_in = |text: &str| {
        let named = |signs: &&&Signs| signs.words.iter().any(|word| program::has_word(text, word));
        KNOWN.iter().find(named).map(|signs| signs.framework)
    };
    let named = named_in(&program.command)
        .or_else(|| named_in(program.repository()))
        .or_else(|| jax::is_configured(program).then_some(Framework::Jax));
    match (named, seen.framework) {
        (Some(named), Some(Framework::Jax)) if named.is_jax() => Some(named),
        (Some(named), Some(Framework::Pytorch)) if named.always_reserves() => Some(named),
        (named, seen) => seen.or(named),
    }
}

/// Variables that make the allocator grow on demand and, where the device's size is given, use all of it.
pub fn settings(
    framework: Option<Framework>,
    program: &Program,
    seen: Sighting,
    device: Option<Mib>,
) -> Vec<(&'static str, String)> {
    if wants_unified_memory(program) {
        return Vec::new();
    }
    match framework {
        Some(framework) if framework.is_jax() => {
            let fractions = device.map(|memory| jax::fractions(framework, program, seen, memory));
            [jax::grow()].into_iter().chain(fractions.into_iter().flatten()).collect()
        }
        Some(Framework::Tensorflow) => vec![tensorflow::grow()],
        Some(_) => Vec::new(),
        // No fraction is safe here: the image may hold the other name, and JAX would then run on the CPU.
        None => vec![jax::grow(), tensorflow::grow()],
    }
}

/// Whether a failed container's last words say that the GPU's memory ran out.
pub fn says_out_of_memory(text: &str) -> bool {
    KNOWN.iter().flat_map(|signs| signs.out_of_memory).any(|part| text.contains(part))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn program(image: &str, command: &str) -> Program {
        Program { image: image.into(), command: command.into(), ..Program::default() }
    }

    fn seen(framework: Framework) -> Sighting {
        Sighting { framework: Some(framework), fraction_name: None }
    }

    #[test]
    fn programs_are_recognised_by_whole_words() {
        for (image, command, expected) in [
            ("lab/tools:1", "bash -c python run_alphafold.py --json_path=a", Some(Framework::Alphafold3)),
            ("lab/openpi:1", "uv run scripts/train.py", Some(Framework::Openpi)),
            ("lab/jax-embed:1", "", Some(Framework::Jax)),
            ("lab/pytorch:1", "sh -c vllm serve", Some(Framework::Vllm)),
            ("lab/ajax-scraper:1", "python jaxon.py", None),
            ("jax.example.org/lab/tool:1", "", None),
        ] {
            assert_eq!(recognise(&program(image, command), Sighting::default()), expected, "{image}");
        }
    }

    #[test]
    fn what_a_run_loaded_outranks_the_name() {
        assert_eq!(recognise(&program("pytorch:1", ""), seen(Framework::Jax)), Some(Framework::Jax));
        assert_eq!(recognise(&program("openpi:1", ""), seen(Framework::Pytorch)), Some(Framework::Pytorch));
        assert_eq!(
            recognise(&program("alphafold3:1", ""), seen(Framework::Jax)),
            Some(Framework::Alphafold3)
        );
    }

    #[test]
    fn jax_beside_pytorch_is_jax_and_reserves_by_default() {
        let sighting = Sighting::of("/env/torch/lib/libtorch_cuda.so\n/env/jaxlib/_jax.so", &Env::new());
        assert_eq!(sighting, seen(Framework::Jax));
        assert!(sighting.reserves(&Env::new()));
        assert!(!seen(Framework::Pytorch).reserves(&Env::new()));
        assert!(seen(Framework::Vllm).reserves(&Env::new()));
    }

    #[test]
    fn an_unknown_framework_gets_no_fraction() {
        let set = settings(None, &Program::default(), Sighting::default(), Some(Mib(9728)));
        assert!(set.iter().all(|(name, _)| !name.contains("FRACTION")), "{set:?}");
    }

    #[test]
    fn warnings_are_not_taken_for_running_out_of_memory() {
        assert!(says_out_of_memory("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes."));
        assert!(says_out_of_memory(
            "RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at CUDACachingAllocator"
        ));
        assert!(!says_out_of_memory(
            "Allocator (GPU_0_bfc) ran out of memory trying to allocate; this is not a failure"
        ));
    }

    #[test]
    fn every_name_reads_back() {
        for name in Framework::names() {
            let framework = Framework::from_name(name).unwrap();
            assert_eq!(framework.to_string(), name);
            assert_eq!(serde_json::to_value(framework).unwrap(), name);
        }
    }
}
