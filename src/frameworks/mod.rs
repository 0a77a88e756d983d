//! How to recognise each framework, what to set for it, and how it reports running out of memory.
//! No I/O, no clock, no Kubernetes types.

mod allocation;
pub mod alphafold3;
mod jax;
pub mod openpi;
mod paddle;
mod program;
mod pytorch;
mod settings;
mod sglang;
mod shell;
mod sighting;
mod tensorflow;
mod vllm;

use std::collections::BTreeMap;
use std::fmt;

pub use allocation::failed_allocation;
pub use jax::{
    COMPILATION_CACHE, DEFAULT_POOL_SHARE as JAX_DEFAULT_POOL_SHARE, FractionName, given_fraction,
    says_no_gpu,
};
pub use program::Program;
pub use pytorch::hides_the_cause;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use settings::{Device, Learned, Settings, Situation};
pub use sighting::{OBSERVED_VARIABLES, Sighting};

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

struct Known {
    framework: Framework,
    name: &'static str,
    /// Whole words of the command, or of the image's name.
    words: &'static [&'static str],
    /// Parts of the paths of files that its process maps.
    files: &'static [&'static str],
    out_of_memory: &'static [&'static str],
    /// Whether a process with this environment takes memory before it needs it.
    reserves: fn(&Env) -> bool,
    adjust: fn(Situation, &mut Settings),
}

/// A program comes before the framework that it is built on. JAX comes before the other frameworks, which
/// its programs often load only to read data.
const KNOWN: [&Known; 8] = [
    &alphafold3::ALPHAFOLD3,
    &openpi::OPENPI,
    &sglang::SGLANG,
    &vllm::VLLM,
    &jax::JAX,
    &paddle::PADDLE,
    &tensorflow::TENSORFLOW,
    &pytorch::PYTORCH,
];

/// Every variable that [`settings`] can replace.
pub const MANAGED_VARIABLES: [&str; 8] = [
    jax::PREALLOCATE,
    jax::UNIFIED_MEMORY,
    FractionName::Client.variable(),
    FractionName::PythonClient.variable(),
    tensorflow::ALLOW_GROWTH,
    paddle::STRATEGY,
    paddle::LIMIT,
    paddle::FRACTION,
];

/// Makes any framework take memory only as it needs it.
pub const GROWTH: [(&str, &str); 2] = [
    (jax::PREALLOCATE, "false"),
    (tensorflow::ALLOW_GROWTH, "true"),
];

pub type Env = BTreeMap<String, String>;

impl Framework {
    fn known(self) -> Option<&'static Known> {
        KNOWN.into_iter().find(|known| known.framework == self)
    }

    pub fn names() -> impl Iterator<Item = &'static str> {
        KNOWN.iter().map(|known| known.name).chain(["none"])
    }

    pub fn from_name(name: &str) -> Option<Self> {
        let known = KNOWN.iter().find(|known| known.name == name);
        known
            .map(|known| known.framework)
            .or((name == "none").then_some(Self::None))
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
        f.write_str(self.known().map_or("none", |known| known.name))
    }
}

/// What an earlier run loaded outranks a name, unless the name says which program of that framework it is.
pub fn recognise(program: &Program, seen: Sighting) -> Option<Framework> {
    let named_in = |text: &str| {
        let named = |known: &&&Known| known.words.iter().any(|word| program::has_word(text, word));
        KNOWN.iter().find(named).map(|known| known.framework)
    };
    let named = match (named_in(&program.command), named_in(program.repository())) {
        _ if alphafold3::is_version_2(program) => Some(Framework::Jax),
        (Some(Framework::Jax), Some(image)) if image.is_jax() => Some(image),
        (command, image) => command.or(image),
    };
    let named = named
        .or_else(|| jax::is_configured(program).then_some(Framework::Jax))
        .or_else(|| paddle::is_configured(program).then_some(Framework::Paddle));
    match (named, seen.framework) {
        (Some(named), Some(Framework::Jax)) if named.is_jax() => Some(named),
        (Some(named), Some(Framework::Pytorch)) if named.always_reserves() => Some(named),
        (named, seen) => seen.or(named),
    }
}

pub fn wants_unified_memory(program: &Program, learned: &Learned) -> bool {
    let value = |name: &str| program.value(name);
    learned.spills || jax::is_unified(value) || paddle::is_unified(value)
}

/// The part of any device that the program will let itself use, whatever migfit sets.
pub fn pool_share(framework: Option<Framework>, program: &Program, learned: &Learned) -> f64 {
    let share = match framework {
        Some(Framework::Pytorch) => pytorch::pool_share(program),
        Some(framework) if !framework.is_jax() => None,
        _ => jax::pool_share(program, learned),
    };
    share
        .filter(|share| *share > 0.0 && *share <= 1.0)
        .unwrap_or(1.0)
}

/// Variables that let the need be measured and, where the device is given, let the allocator use all of it.
pub fn settings(framework: Option<Framework>, situation: Situation) -> Settings {
    let mut settings = Settings::default();
    match framework {
        Some(framework) => framework
            .known()
            .into_iter()
            .for_each(|known| (known.adjust)(situation, &mut settings)),
        // No fraction is safe here: the image may hold the other name, and JAX would then run on the CPU.
        None => GROWTH
            .into_iter()
            .for_each(|(name, value)| settings.set(name, value)),
    }
    if wants_unified_memory(situation.program, situation.learned) {
        settings
            .set
            .retain(|(name, _)| !MANAGED_VARIABLES.contains(name));
    }
    settings
}

/// Whether a failed container's last words say that the GPU's memory ran out.
pub fn says_out_of_memory(text: &str) -> bool {
    KNOWN
        .iter()
        .flat_map(|known| known.out_of_memory)
        .any(|part| text.contains(part))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn program(image: &str, command: &str) -> Program {
        Program {
            image: image.into(),
            command: command.into(),
            ..Program::default()
        }
    }

    fn seen(framework: Framework) -> Sighting {
        Sighting {
            framework: Some(framework),
            ..Sighting::default()
        }
    }

    #[test]
    fn programs_are_recognised_by_whole_words() {
        for (image, command, expected) in [
            (
                "lab/tools:1",
                "bash -c python run_alphafold.py --json_path=a",
                Some(Framework::Alphafold3),
            ),
            (
                "lab/tools:1",
                "--norun_data_pipeline --json_path=a",
                Some(Framework::Alphafold3),
            ),
            (
                "lab/tools:1",
                "python run_alphafold.py --fasta_paths=a",
                Some(Framework::Jax),
            ),
            (
                "lab/alphafold3:1",
                "sh -c ls /cache/jax && fold",
                Some(Framework::Alphafold3),
            ),
            (
                "lab/tools:1",
                "argoexec emissary -- uv run scripts/serve_policy.py",
                Some(Framework::Openpi),
            ),
            (
                "lab/tools:1",
                "python3 -m sglang.launch_server",
                Some(Framework::Sglang),
            ),
            (
                "lab/openpi:1",
                "uv run scripts/train.py",
                Some(Framework::Openpi),
            ),
            ("lab/jax-embed:1", "", Some(Framework::Jax)),
            ("lab/pytorch:1", "sh -c vllm serve", Some(Framework::Vllm)),
            ("lab/ajax-scraper:1", "python jaxon.py", None),
            ("jax.example.org/lab/tool:1", "", None),
        ] {
            assert_eq!(
                recognise(&program(image, command), Sighting::default()),
                expected,
                "{image}"
            );
        }
    }

    #[test]
    fn what_a_run_loaded_outranks_the_name() {
        assert_eq!(
            recognise(&program("pytorch:1", ""), seen(Framework::Jax)),
            Some(Framework::Jax)
        );
        assert_eq!(
            recognise(&program("openpi:1", ""), seen(Framework::Pytorch)),
            Some(Framework::Pytorch)
        );
        assert_eq!(
            recognise(&program("alphafold3:1", ""), seen(Framework::Jax)),
            Some(Framework::Alphafold3)
        );
    }

    #[test]
    fn an_unknown_framework_gets_no_fraction() {
        let set = settings(
            None,
            Situation::on(9728, &Program::default(), &Learned::default()),
        )
        .set;
        assert!(
            set.iter().all(|(name, _)| !name.contains("FRACTION")),
            "{set:?}"
        );
    }

    #[test]
    fn warnings_are_not_taken_for_running_out_of_memory() {
        assert!(says_out_of_memory(
            "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes."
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
