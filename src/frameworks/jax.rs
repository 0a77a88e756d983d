//! JAX, whose settings the programs built on it share.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Descriptor, Env, EnvSettings, Framework, LaunchContext, Learned, PLAIN, Program, SpecValue,
    tensorflow,
};
use crate::sizing::CONTEXT_RESERVE;
use crate::units::Mib;

pub(super) const PREALLOCATE: &str = "XLA_PYTHON_CLIENT_PREALLOCATE";
pub(super) const ALLOCATOR: &str = "XLA_PYTHON_CLIENT_ALLOCATOR";
pub(super) const UNIFIED_MEMORY: &str = "TF_FORCE_UNIFIED_MEMORY";
pub const COMPILATION_CACHE: &str = "JAX_COMPILATION_CACHE_DIR";

pub const DEFAULT_POOL_SHARE: f64 = 0.75;
/// Where migfit does not choose the device.
const SHARE_OF_ANY_DEVICE: &str = "0.95";
/// Beyond what the probe found outside the pool.
const SLACK_OUTSIDE_POOL: Mib = Mib(512);

pub(super) const JAX: Descriptor = Descriptor {
    framework: Framework::Jax,
    words: &["jax", "flax", "maxtext"],
    files: &["/jaxlib/", "/jax_plugins/"],
    reserves,
    adjust: |context, settings| adjust(context, FractionName::PythonClient, settings),
    ..PLAIN
};

/// With both names set and not empty, JAX logs an error and runs on the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum FractionName {
    #[serde(rename = "XLA_CLIENT_MEM_FRACTION")]
    Client,
    #[serde(rename = "XLA_PYTHON_CLIENT_MEM_FRACTION")]
    PythonClient,
}

impl FractionName {
    pub const BOTH: [Self; 2] = [Self::Client, Self::PythonClient];

    pub const fn variable(self) -> &'static str {
        match self {
            Self::Client => "XLA_CLIENT_MEM_FRACTION",
            Self::PythonClient => "XLA_PYTHON_CLIENT_MEM_FRACTION",
        }
    }

    fn find<'a>(value: impl Fn(&str) -> Option<&'a str>) -> Option<Self> {
        Self::BOTH
            .into_iter()
            .find(|name| value(name.variable()).is_some_and(|value| !value.is_empty()))
    }

    fn in_spec(program: &Program) -> Option<Self> {
        let is_set = |name: &Self| {
            program
                .env
                .get(name.variable())
                .is_some_and(SpecValue::may_hold_text)
        };
        Self::BOTH.into_iter().find(is_set)
    }

    pub(super) fn set_in(env: &Env) -> Option<Self> {
        Self::find(|name| env.get(name).map(String::as_str))
    }
}

pub(super) fn parse_fraction(text: &str) -> Option<f64> {
    text.trim()
        .parse()
        .ok()
        .filter(|fraction: &f64| fraction.is_finite() && *fraction > 0.0)
}

fn fraction_in<'a>(value: impl Fn(&str) -> Option<&'a str>) -> Option<f64> {
    parse_fraction(value(FractionName::find(&value)?.variable())?)
}

pub fn given_fraction(settings: &EnvSettings) -> Option<f64> {
    fraction_in(|name| settings.value(name))
}

pub(super) fn is_configured(program: &Program) -> bool {
    program.is_set(PREALLOCATE)
        || FractionName::find(|name| program.value(name)).is_some()
        || FractionName::BOTH
            .iter()
            .any(|name| program.is_hidden(name.variable()))
}

pub(super) fn adjust(
    context: LaunchContext,
    default_name: FractionName,
    settings: &mut EnvSettings,
) {
    let LaunchContext {
        program,
        learned,
        device,
        ..
    } = context;
    // Its programs often read their data with TensorFlow, which would take all that JAX has not yet taken.
    settings.set(tensorflow::ALLOW_GROWTH, "true");
    // With no fraction of migfit's, only a preallocated pool can pass the default share.
    if device.is_some() || !learned.fell_back {
        let preallocates = device.is_some_and(|device| device.may_preallocate);
        settings.set(PREALLOCATE, preallocates.to_string());
    }
    if FractionName::BOTH.iter().all(|name| {
        program
            .assigned(name.variable())
            .is_some_and(|own| !own.is_empty())
    }) {
        settings.warn(
            "its command sets both of JAX's fraction variables, and JAX then runs on the CPU",
        );
    }
    let Some(device) = device else {
        if loses_room_without_preallocation(program, learned) {
            set_fraction(context, default_name, SHARE_OF_ANY_DEVICE, settings);
        }
        return;
    };
    if learned.fell_back {
        settings
            .warn("an earlier run never reached the GPU, so JAX's fraction is left to the program");
        return;
    }
    let outside = learned
        .jax_pool
        .map(|probed| probed.outside_pool.plus(SLACK_OUTSIDE_POOL));
    let share = device.share_without(outside.unwrap_or_default().max(CONTEXT_RESERVE));
    set_fraction(context, default_name, &share, settings);
}

/// From JAX 0.12.1 a pool with no fraction may grow to the whole device, but only if it was preallocated.
fn loses_room_without_preallocation(program: &Program, learned: &Learned) -> bool {
    let has_fraction = learned.own_fraction.is_some()
        || FractionName::in_spec(program).is_some()
        || FractionName::find(|name| program.assigned(name)).is_some();
    let is_migfits_doing =
        program.assigned(PREALLOCATE).is_none() && preallocates(program.value(PREALLOCATE));
    is_migfits_doing && !has_fraction && !learned.fell_back
}

/// Sets one name and blanks the other, which the image may hold.
pub(super) fn set_fraction(
    context: LaunchContext,
    default_name: FractionName,
    value: &str,
    settings: &mut EnvSettings,
) {
    let LaunchContext {
        program, learned, ..
    } = context;
    let used = FractionName::find(|name| program.assigned(name))
        // If this one were blanked, the script would give it its default.
        .or(FractionName::find(|name| program.default_of(name)))
        .or(learned
            .seen
            .fraction_name
            .filter(|_| learned.own_fraction.is_some()))
        .or(FractionName::in_spec(program))
        .or(learned.seen.fraction_name)
        .unwrap_or(default_name);
    for name in FractionName::BOTH {
        settings.set(name.variable(), if name == used { value } else { "" });
    }
}

/// The fraction that no variable of the pod can change: the command's, or one that a script seems to set.
pub(super) fn pool_share(program: &Program, learned: &Learned) -> Option<f64> {
    let in_spec = FractionName::in_spec(program)
        .and_then(|name| parse_fraction(program.env.get(name.variable())?.known()?));
    let fixed = fraction_in(|name| program.assigned(name));
    if learned.fell_back {
        return fixed
            .or(learned.own_fraction)
            .or(in_spec)
            .or(Some(DEFAULT_POOL_SHARE));
    }
    fixed.or(learned.own_fraction.filter(|seen| Some(*seen) != in_spec))
}

pub(super) fn is_unified<'a>(value: impl Fn(&str) -> Option<&'a str>) -> bool {
    let off = |text: &str| ["", "0", "false"].contains(&text.to_ascii_lowercase().as_str());
    let above_one = |name: FractionName| {
        value(name.variable())
            .and_then(parse_fraction)
            .is_some_and(|fraction| fraction > 1.0)
    };
    value(UNIFIED_MEMORY).is_some_and(|text| !off(text))
        || FractionName::BOTH.into_iter().any(above_one)
}

/// TensorFlow imports JAX wherever that is installed, but does not start its GPU backend.
pub(super) fn is_only_imported(mapped_files: &str) -> bool {
    let is_mapped = |part: &&str| mapped_files.contains(part);
    tensorflow::TENSORFLOW.files.iter().any(is_mapped)
        && !["/jax_plugins/", "/jaxlib/cuda/"].iter().any(is_mapped)
}

pub(super) fn reserves(env: &Env) -> bool {
    let value = |name: &str| env.get(name).map(String::as_str);
    let has_no_pool = value(ALLOCATOR).is_some_and(|name| name.eq_ignore_ascii_case("platform"));
    preallocates(value(PREALLOCATE)) && !has_no_pool
}

/// JAX knows only these spellings: FALSE and off leave preallocation on.
fn preallocates(value: Option<&str>) -> bool {
    !matches!(value, Some("false" | "False" | "0"))
}

/// Whether a container's termination message says that JAX found no GPU.
pub fn says_no_gpu(text: &str) -> bool {
    let signs = [
        "Jax plugin configuration error",
        "is specified together with",
        "Falling back to cpu",
        "Unknown backend: 'gpu'",
        "Unknown backend gpu",
        "Unable to initialize backend 'cuda'",
    ];
    signs.iter().any(|sign| text.contains(sign))
}

#[cfg(test)]
mod tests {
    use super::FractionName::{Client, PythonClient};
    use super::*;
    use crate::frameworks::env::process_env;
    use crate::frameworks::{DetectedFramework, settings};
    use crate::sizing::Probed;

    const OLD: &str = PythonClient.variable();

    fn fractions(
        framework: Framework,
        program: &Program,
        learned: &Learned,
    ) -> [Option<String>; 2] {
        let settings = settings(Some(framework), LaunchContext::on(9728, program, learned));
        FractionName::BOTH.map(|name| settings.value(name.variable()).map(String::from))
    }

    fn saw(name: FractionName, own_fraction: Option<f64>) -> Learned {
        Learned {
            seen: DetectedFramework {
                fraction_name: Some(name),
                ..DetectedFramework::default()
            },
            own_fraction,
            ..Learned::default()
        }
    }

    #[test]
    fn one_fraction_is_set_and_the_other_blanked() {
        let new = ["0.89", ""];
        let old = ["", "0.89"];
        for (framework, command, env, learned, expected) in [
            (Framework::Jax, "", &[][..], Learned::default(), old),
            (Framework::Alphafold3, "", &[], Learned::default(), new),
            (Framework::Jax, "", &[], saw(Client, None), new),
            (
                Framework::Alphafold3,
                "",
                &[(OLD, "0.5")],
                saw(Client, None),
                old,
            ),
            (
                Framework::Jax,
                "",
                &[(OLD, "0.5")],
                saw(Client, Some(0.9)),
                new,
            ),
            (
                Framework::Jax,
                "XLA_PYTHON_CLIENT_MEM_FRACTION=0.9 x",
                &[(Client.variable(), "0.5")],
                Learned::default(),
                old,
            ),
        ] {
            let found = fractions(framework, &Program::of(command, env), &learned);
            assert_eq!(
                found,
                expected.map(|value| Some(value.into())),
                "{framework} {command} {env:?}"
            );
        }
    }

    #[test]
    fn the_fraction_leaves_room_for_what_lay_outside_the_pool() {
        let learned = Learned {
            jax_pool: Some(Probed::new(Mib(1000), Mib(2000), Mib(5000))),
            ..Learned::default()
        };
        assert_eq!(
            fractions(Framework::Jax, &Program::default(), &learned)[1].as_deref(),
            Some("0.63")
        );
    }

    #[test]
    fn after_a_fall_to_the_cpu_no_fraction_is_set_and_the_default_is_allowed_for() {
        let learned = Learned {
            fell_back: true,
            ..Learned::default()
        };
        assert_eq!(
            fractions(Framework::Jax, &Program::default(), &learned),
            [None, None]
        );
        assert_eq!(pool_share(&Program::default(), &learned), Some(0.75));
    }

    #[test]
    fn a_fraction_that_the_spec_does_not_explain_is_a_scripts() {
        let learned = saw(PythonClient, Some(0.5));
        assert_eq!(pool_share(&Program::default(), &learned), Some(0.5));
        assert_eq!(
            pool_share(&Program::of("", &[(OLD, "0.5")]), &learned),
            None
        );
    }

    #[test]
    fn preallocation_and_unified_memory_are_reservations() {
        let jax = DetectedFramework {
            framework: Some(Framework::Jax),
            ..DetectedFramework::default()
        };
        let reserves = |env| jax.reserves(&process_env(env));
        assert!(reserves(&[(PREALLOCATE, "FALSE")]));
        assert!(reserves(&[
            (PREALLOCATE, "false"),
            (UNIFIED_MEMORY, "true")
        ]));
        assert!(!reserves(&[
            (PREALLOCATE, "false"),
            (UNIFIED_MEMORY, "False")
        ]));
        assert!(!reserves(&[(ALLOCATOR, "Platform")]));
    }

    #[test]
    fn on_a_device_that_migfit_did_not_choose_a_pool_that_it_makes_grow_keeps_its_room() {
        let fell_back = Learned {
            fell_back: true,
            ..Learned::default()
        };
        let off = Some("false");
        for (command, env, learned, expected) in [
            ("", &[][..], Learned::default(), [off, Some("0.95")]),
            ("", &[(OLD, "0.5")], Learned::default(), [off, None]),
            ("", &[(PREALLOCATE, "0")], Learned::default(), [off, None]),
            (
                "XLA_CLIENT_MEM_FRACTION=.9 x",
                &[],
                Learned::default(),
                [off, None],
            ),
            ("", &[], saw(PythonClient, Some(0.5)), [off, None]),
            ("", &[], fell_back, [None, None]),
        ] {
            let program = Program::of(command, env);
            let context = LaunchContext {
                device: None,
                ..LaunchContext::on(9728, &program, &learned)
            };
            let settings = settings(Some(Framework::Jax), context);
            let found = [PREALLOCATE, OLD].map(|name| settings.value(name));
            assert_eq!(found, expected, "{command} {env:?}");
            assert_eq!(settings.value(tensorflow::ALLOW_GROWTH), Some("true"));
        }
    }
}
