//! Turns one container's choice into changes, a sentence and warnings.

use std::collections::BTreeSet;

use super::choice::{Choice, Grant};
use super::offers::Offers;
use super::program::is_managed;
use super::subject::Subject;
use super::treatment::Treatment;
use crate::api::admitted::{Admitted, Rewrite};
use crate::api::names::{self, CUDA_VISIBLE_DEVICES, Mode, NVIDIA_VISIBLE_DEVICES, Resource};
use crate::frameworks::{self, Framework};

#[derive(Debug)]
pub struct ContainerDecision {
    pub name: String,
    pub framework: Option<Framework>,
    pub asked: Resource,
    pub given: Resource,
    pub set: Vec<(&'static str, String)>,
    pub unset: Vec<String>,
    /// Whether migfit chose a device that could turn out too small.
    pub is_shrunk: bool,
    pub admitted: Admitted,
    pub sentence: String,
}

/// The changes, as far as the mode allows them.
pub fn settle(subject: &Subject, choice: &Choice, mode: Mode, earlier: &Admitted) -> ContainerDecision {
    let grant = if mode == Mode::Enforce { &choice.grant } else { &Grant::Unchanged };
    let device_memory = match grant {
        Grant::AsNamed(memory) => *memory,
        other => other.pick().map(|pick| pick.memory),
    };
    let mut set = Vec::new();
    if mode >= Mode::Measure {
        set = frameworks::settings(subject.framework, &subject.program, subject.history.seen, device_memory);
    }
    let is_own = |name: &str| subject.container.env.iter().flatten().any(|variable| variable.name == name);
    let mut replaced: BTreeSet<_> =
        earlier.replaced.iter().filter(|name| is_managed(name)).cloned().collect();
    let mut unset = Vec::new();
    if *grant != Grant::Unchanged {
        // An index, because a MIG UUID crashes vLLM.
        set.push((CUDA_VISIBLE_DEVICES, "0".into()));
        // The pod's value would beat the device plugin's, and could reach other people's slices.
        if is_own(NVIDIA_VISIBLE_DEVICES) {
            unset.push(NVIDIA_VISIBLE_DEVICES.to_owned());
            replaced.insert(NVIDIA_VISIBLE_DEVICES.to_owned());
        }
    }
    let differs =
        |(name, value): &&(&str, String)| subject.program.env.get(*name).is_some_and(|own| own != value);
    replaced.extend(set.iter().filter(differs).map(|(name, _)| (*name).to_owned()));
    let is_stale =
        |name: &&String| is_managed(name) && !is_own(name) && set.iter().all(|(other, _)| other != name);
    unset.extend(earlier.added.keys().filter(is_stale).cloned());

    let given = grant.pick().map_or(&subject.asked, |pick| &pick.resource).clone();
    let admitted = Admitted {
        workload: subject.workload.clone(),
        size: subject.inputs.size,
        request: (given != subject.asked).then(|| Rewrite { from: subject.asked.clone(), to: given.clone() }),
        added: set
            .iter()
            .filter(|(name, _)| !is_own(name))
            .map(|(name, value)| ((*name).to_owned(), value.clone()))
            .collect(),
        replaced: replaced.into_iter().collect(),
    };
    ContainerDecision {
        name: subject.container.name.clone(),
        framework: subject.framework,
        asked: subject.asked.clone(),
        is_shrunk: matches!(grant, Grant::Sized { .. }),
        sentence: sentence(&subject.asked, choice, mode, &admitted.replaced),
        given,
        set,
        unset,
        admitted,
    }
}

fn sentence(asked: &Resource, choice: &Choice, mode: Mode, replaced: &[String]) -> String {
    let picked = match &choice.grant {
        Grant::Unchanged | Grant::AsNamed(_) => None,
        Grant::FullCard(pick) => Some(format!("a full card, {}", pick.resource)),
        Grant::Sized { pick, need } => {
            Some(format!("{} ({}) for a need of {need}", pick.resource, pick.memory))
        }
    };
    let action = match picked {
        None => format!("Kept {asked}"),
        Some(picked) if mode == Mode::Enforce => format!("Chose {picked}"),
        Some(picked) => format!("Kept {asked} in {mode} mode, where enforce would choose {picked}"),
    };
    match replaced {
        [] => format!("{action}: {}.", choice.why),
        _ => format!("{action}: {}; replaced its own {}.", choice.why, replaced.join(", ")),
    }
}

pub fn warnings(
    subject: &Subject,
    choice: &Choice,
    decided: &ContainerDecision,
    mode: Mode,
    offers: &Offers,
) -> Vec<String> {
    let mut all = Vec::new();
    if !decided.admitted.replaced.is_empty() {
        all.push(format!("replaced its own {}", decided.admitted.replaced.join(", ")));
    }
    let overridden = decided
        .set
        .iter()
        .filter(|(name, value)| subject.program.assigned(name).is_some_and(|own| own != value));
    all.extend(overridden.map(|(name, _)| format!("its command sets {name}, and that value wins")));
    if decided.is_shrunk && subject.framework.is_some_and(Framework::always_reserves) {
        all.push("its KV cache and throughput shrink with the slice".into());
    }
    if let (Treatment::Declared(memory), Grant::FullCard(pick)) = (subject.treatment, &choice.grant)
        && memory > pick.memory
    {
        all.push(format!("it declares {memory}, and the largest device has {}", pick.memory));
    }
    if let Grant::Sized { pick, need } = &choice.grant
        && subject.framework.is_none()
        && subject.history.runs.is_empty()
        && *need > pick.memory.times(frameworks::JAX_DEFAULT_POOL_SHARE)
    {
        all.push(format!(
            "if it runs JAX, set {}: left alone, JAX uses too little of the slice",
            names::FRAMEWORK
        ));
    }
    if mode == Mode::Enforce && !offers.is_empty() && offers.smallest(&decided.given).is_none() {
        all.push(format!(
            "it keeps {} ({}), which no node that it may use offers now",
            decided.given, choice.why
        ));
    }
    if subject.inputs.probe == Some(true) {
        all.push(format!("{} has no effect: this release measures through NVML alone", names::PROBE));
    }
    all.into_iter().map(|text| format!("container {}: {text}", subject.container.name)).collect()
}
