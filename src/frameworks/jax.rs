//! JAX, and programs built on it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Env, Framework, Program, Sighting, Signs};
use crate::sizing::CONTEXT_RESERVE;
use crate::units::Mib;

pub(super) const PREALLOCATE: &str = "XLA_PYTHON_CLIENT_PREALLOCATE";
pub(super) const ALLOCATOR: &str = "XLA_PYTHON_CLIENT_ALLOCATOR";
pub(super) const UNIFIED_MEMORY: &str = "TF_FORCE_UNIFIED_MEMORY";

pub const DEFAULT_POOL_SHARE: f64 = 0.75;

pub(super) const JAX: Signs = Signs {
    framework: Framework::Jax,
    name: "jax",
    words: &["jax", "flax", "maxtext"],
    files: &["/jaxlib/", "/jax_plugins/"],
    out_of_memory: &[
        "RESOURCE_EXHAUSTED: Out of memory",
        "RESOURCE_EXHAUSTED: Failed to allocate request for",
        "ran out of memory trying to instantiate",
    ],
};

pub(super) const ALPHAFOLD3: Signs = Signs {
    framework: Framework::Alphafold3,
    name: "alphafold3",
    words: &["run_alphafold.py", "alphafold3"],
    files: &["/alphafold3/cpp"],
    out_of_memory: &[],
};

pub(super) const OPENPI: Signs = Signs {
    framework: Framework::Openpi,
    name: "openpi",
    words: &["openpi"],
    files: &[],
    out_of_memory: &[],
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
    const BOTH: [Self; 2] = [Self::Client, Self::PythonClient];

    pub const fn variable(self) -> &'static str {
        match self {
            Self::Client => "XLA_CLIENT_MEM_FRACTION",
            Self::PythonClient => "XLA_PYTHON_CLIENT_MEM_FRACTION",
        }
    }

    fn find<'a>(value: impl Fn(&str) -> Option<&'a str>) -> Option<Self> {
        Self::BOTH.into_iter().find(|name| value(name.variable()).is_some_and(|value| !value.is_empty()))
    }

    pub(super) fn set_in(env: &Env) -> Option<Self> {
        Self::find(|name| env.get(name).map(String::as_str))
    }
}

pub(super) fn is_configured(program: &Program) -> bool {
    program.value(PREALLOCATE).is_some() || FractionName::find(|name| program.value(name)).is_some()
}

pub(super) fn grow() -> (&'static str, String) {
    (PREALLOCATE, "false".into())
}

/// Sets one name to the device less the context's reserve, and blanks the other, which the image may hold.
pub(super) fn fractions(
    framework: Framework,
    program: &Program,
    seen: Sighting,
    device: Mib,
) -> [(&'static str, String); 2] {
    let default = match framework {
        Framework::Alphafold3 => FractionName::Client,
        _ => FractionName::PythonClient,
    };
    let used = FractionName::find(|name| program.assigned(name))
        .or(FractionName::set_in(&program.env))
        .or(seen.fraction_name)
        .unwrap_or(default);
    let percent = device.0.saturating_sub(CONTEXT_RESERVE.0).saturating_mul(100) / device.0.max(1);
    FractionName::BOTH
        .map(|name| (name.variable(), if name == used { format!("0.{percent:02}") } else { String::new() }))
}

/// The fraction that the command sets itself, which no variable of the pod can change.
pub fn fixed_pool_share(program: &Program) -> Option<f64> {
    let name = FractionName::find(|name| program.assigned(name))?;
    let share: f64 = program.assigned(name.variable())?.parse().ok()?;
    (share > 0.0 && share <= 1.0).then_some(share)
}

fn is_unified<'a>(value: impl Fn(&str) -> Option<&'a str>) -> bool {
    let off = |text: &str| ["", "0", "false"].contains(&text.to_ascii_lowercase().as_str());
    let above_one =
        |name: FractionName| value(name.variable()).and_then(|text| text.parse().ok()) > Some(1.0);
    value(UNIFIED_MEMORY).is_some_and(|text| !off(text)) || FractionName::BOTH.into_iter().any(above_one)
}

pub fn wants_unified_memory(program: &Program) -> bool {
    is_unified(|name| program.value(name))
}

pub(super) fn reserves(env: &Env) -> bool {
    let value = |name: &str| env.get(name).map(String::as_str);
    // JAX knows only these spellings: FALSE and off leave preallocation on.
    let grows = matches!(value(PREALLOCATE), Some("false" | "False" | "0"));
    let has_no_pool = value(ALLOCATOR).is_some_and(|name| name.eq_ignore_ascii_case("platform"));
    is_unified(value) || !(grows || has_no_pool)
}

#[cfg(test)]
mod tests {
    use super::FractionName::{Client, PythonClient};
    use super::*;

    fn env(pairs: &[(&str, &str)]) -> Env {
        pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
    }

    fn values(
        framework: Framework,
        command: &str,
        pairs: &[(&str, &str)],
        seen: Option<FractionName>,
    ) -> [String; 2] {
        let program = Program { command: command.into(), env: env(pairs), ..Program::default() };
        let seen = Sighting { framework: None, fraction_name: seen };
        fractions(framework, &program, seen, Mib(9728)).map(|(_, value)| value)
    }

    #[test]
    fn one_fraction_is_set_and_the_other_blanked() {
        let (new, old) = (["0.89", ""], ["", "0.89"]);
        assert_eq!(values(Framework::Jax, "", &[], None), old);
        assert_eq!(values(Framework::Alphafold3, "", &[], None), new);
        assert_eq!(values(Framework::Jax, "", &[], Some(Client)), new);
        assert_eq!(values(Framework::Alphafold3, "", &[(PythonClient.variable(), "0.5")], Some(Client)), old);
        let shell = "sh -c XLA_PYTHON_CLIENT_MEM_FRACTION=0.9 train";
        assert_eq!(values(Framework::Jax, shell, &[(Client.variable(), "0.5")], None), old);
    }

    #[test]
    fn preallocation_and_unified_memory_are_reservations() {
        assert!(reserves(&env(&[(PREALLOCATE, "FALSE")])));
        assert!(reserves(&env(&[(PREALLOCATE, "false"), (UNIFIED_MEMORY, "true")])));
        assert!(!reserves(&env(&[(PREALLOCATE, "false"), (UNIFIED_MEMORY, "False")])));
        assert!(!reserves(&env(&[(ALLOCATOR, "Platform")])));
    }
}
