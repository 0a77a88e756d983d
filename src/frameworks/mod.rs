//! How to recognise each framework, what to set for it, and how it reports running out of memory.
//! No I/O, no clock, no Kubernetes types.

pub mod alphafold3;
mod argv;
mod descriptor;
mod detected;
mod env;
mod hints;
mod invocation;
mod jax;
mod llm_server;
mod oom;
mod oom_handling;
pub mod openpi;
mod paddle;
mod program;
mod pytorch;
mod script_variables;
mod settings;
mod sglang;
mod shell;
mod sign;
mod tensorflow;
mod variables;
mod vllm;

pub use argv::{Argv, SimpleCommand};
use descriptor::{Descriptor, PLAIN};
pub use detected::{DetectedFramework, OBSERVED_VARIABLES};
pub use env::{Env, SpecEnv, SpecValue};
pub use hints::{MemoryHints, MountedFiles, SizeEstimate, SizedInput};
pub use invocation::Invocation;
pub use jax::{
    COMPILATION_CACHE, DEFAULT_POOL_SHARE as JAX_DEFAULT_POOL_SHARE, FractionName, given_fraction,
    says_no_gpu,
};
pub use oom::{Oom, OomScanner, find_oom};
pub use oom_handling::{OomHandling, oom_handling};
pub use program::Program;
pub use pytorch::hides_the_cause;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use settings::{AssignedDevice, EnvSettings, LaunchContext, Learned};
pub use sign::{Sign, is_same_flag};
use strum::{Display, EnumString, VariantNames};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    JsonSchema,
    Display,
    EnumString,
    VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Framework {
    Jax,
    Alphafold3,
    Openpi,
    Pytorch,
    Tensorflow,
    Paddle,
    Vllm,
    Sglang,
    #[serde(rename = "llm-server")]
    #[strum(serialize = "llm-server")]
    LlmServer,
    None,
}

/// A program comes before the framework that it is built on. JAX comes before the other frameworks, which
/// its programs often load only to read data.
const DESCRIPTORS: [&Descriptor; 9] = [
    &alphafold3::ALPHAFOLD3,
    &openpi::OPENPI,
    &sglang::SGLANG,
    &vllm::VLLM,
    &llm_server::LLM_SERVER,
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

impl Framework {
    fn descriptor(self) -> &'static Descriptor {
        let mut all = DESCRIPTORS.into_iter();
        all.find(|descriptor| descriptor.framework == self)
            .unwrap_or(&PLAIN)
    }

    pub fn sized_input(self) -> Option<&'static SizedInput> {
        self.descriptor().sized_input.as_ref()
    }

    /// Says why, if this command surely leaves its GPU unused.
    pub fn needs_no_gpu(self, program: &Program) -> Option<&'static str> {
        (self.descriptor().needs_no_gpu)(program)
    }

    /// Says what to change, if one of a pod's programs leaves its GPU idle for long.
    pub fn idle_gpu_warning(
        self,
        mut programs: impl Iterator<Item = Program>,
    ) -> Option<&'static str> {
        programs.find_map(|program| (self.descriptor().idles_gpu)(&program))
    }

    pub fn avoids_capability_7(self) -> bool {
        self.descriptor().avoids_capability_7
    }

    pub fn is_jax(self) -> bool {
        matches!(self, Self::Jax | Self::Alphafold3 | Self::Openpi)
    }

    /// Takes a share of whatever it is given, so that no peak tells its need.
    pub fn always_reserves(self) -> bool {
        matches!(self, Self::Vllm | Self::Sglang | Self::LlmServer)
    }
}

/// What an earlier run loaded outranks a name, unless the name says which program of that framework it is.
pub fn recognise(program: &Program, seen: DetectedFramework) -> Option<Framework> {
    let command = program.argv.joined();
    // A folder that is named after a server, as in `--out /runs/vllm`, must not keep a pod large.
    let programs = program.invocations().iter().map(|run| run.path.as_str());
    let words = program.words().filter(|word| !word.contains('/'));
    let without_paths = programs.chain(words).collect::<Vec<_>>().join(" ");
    let in_command = first_framework(|descriptor| {
        descriptor.is_named_in(if descriptor.framework.always_reserves() {
            &without_paths
        } else {
            &command
        })
    });
    let in_image = first_framework(|descriptor| descriptor.is_named_in(program.repository()));
    let named = match (in_command, in_image) {
        _ if alphafold3::is_version_2(program) => Some(Framework::Jax),
        (Some(Framework::Jax), Some(image)) if image.is_jax() => Some(image),
        (command, image) => command.or(image),
    };
    let named = named
        .filter(|named| named.always_reserves() || named.is_jax())
        .or_else(|| first_framework(|descriptor| program.shows(descriptor.signs)))
        .or(named)
        .or_else(|| jax::is_configured(program).then_some(Framework::Jax))
        .or_else(|| paddle::is_configured(program).then_some(Framework::Paddle));
    match (named, seen.framework) {
        (Some(named), Some(Framework::Jax)) if named.is_jax() => Some(named),
        (Some(named), Some(Framework::Pytorch)) if named.always_reserves() => Some(named),
        (named, seen) => seen.or(named),
    }
}

fn first_framework(is_it: impl Fn(&Descriptor) -> bool) -> Option<Framework> {
    let found = DESCRIPTORS.into_iter().find(|descriptor| is_it(descriptor));
    found.map(|descriptor| descriptor.framework)
}

/// The size that the program makes of its input, which most leave as it is.
pub fn padded_size(
    framework: Option<Framework>,
    size: Option<f64>,
    program: &Program,
) -> Option<f64> {
    match framework.and_then(Framework::sized_input) {
        Some(input) => size.map(|size| (input.pad)(size, program)),
        None => size,
    }
}

/// For an input of this padded size.
pub fn memory_hints(
    framework: Option<Framework>,
    size: Option<f64>,
    program: &Program,
    learned: &Learned,
) -> MemoryHints {
    let descriptor = framework.map_or(&PLAIN, Framework::descriptor);
    let input = descriptor.sized_input.as_ref();
    MemoryHints {
        estimate: input
            .zip(size)
            .map(|(input, size)| (input.estimate)(size, program)),
        may_spill: (descriptor.may_spill)(program, learned),
        published_need: (descriptor.published_need)(program),
    }
}

pub fn wants_unified_memory(program: &Program, learned: &Learned) -> bool {
    let value = |name: &str| program.value(name);
    learned.spills
        || oom_handling(program) == Some(OomHandling::Spills)
        || program.is_hidden(jax::UNIFIED_MEMORY)
        || jax::is_unified(value)
        || paddle::is_unified(value)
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
pub fn settings(framework: Option<Framework>, context: LaunchContext) -> EnvSettings {
    let mut settings = EnvSettings::default();
    match framework {
        Some(framework) => (framework.descriptor().adjust)(context, &mut settings),
        // No fraction is safe here: the image may hold the other name, and JAX would then run on the CPU.
        None => {
            for (name, value) in GROWTH {
                settings.set(name, value);
            }
        }
    }
    if wants_unified_memory(context.program, context.learned) {
        settings
            .set
            .retain(|(name, _)| !MANAGED_VARIABLES.contains(name));
    }
    settings
}

#[cfg(test)]
mod tests {
    use super::*;

    fn program(image: &str, command: &str) -> Program {
        Program::new(
            image.into(),
            Argv(command.split_whitespace().map(String::from).collect()),
            SpecEnv::new(),
        )
    }

    fn seen(framework: Framework) -> DetectedFramework {
        DetectedFramework {
            framework: Some(framework),
            ..DetectedFramework::default()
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
                recognise(&program(image, command), DetectedFramework::default()),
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
            LaunchContext::on(9728, &Program::default(), &Learned::default()),
        )
        .set;
        assert!(
            set.iter().all(|(name, _)| !name.contains("FRACTION")),
            "{set:?}"
        );
    }

    #[test]
    fn every_name_reads_back() {
        for &name in Framework::VARIANTS {
            let framework: Framework = name.parse().unwrap();
            assert_eq!(framework.to_string(), name);
            assert_eq!(serde_json::to_value(framework).unwrap(), name);
        }
    }
}
