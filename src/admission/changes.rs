//! Turns one container's choice into changes, a sentence and warnings.

use std::collections::BTreeSet;

use super::choice::{Choice, Grant};
use super::environment::Environment;
use super::jax_cache::CacheMount;
use super::program::is_managed;
use super::subject::Subject;
use super::treatment::Treatment;
use crate::api::admitted::{Admitted, Rewrite};
use crate::api::names::{self, Mode, NVIDIA_VISIBLE_DEVICES};
use crate::cluster::offers::Offers;
use crate::device::Resource;
use crate::frameworks::{self, EnvSettings, Framework};
use crate::text::one_line;

#[derive(Debug)]
pub struct ContainerDecision {
    pub name: String,
    pub framework: Option<Framework>,
    pub asked: Resource,
    /// Absent where the request is dropped.
    pub given: Option<Resource>,
    pub set: Vec<(String, String)>,
    pub unset: Vec<String>,
    pub cache: Option<CacheMount>,
    /// Whether migfit must learn why it fails, having chosen its device or set its allocator for one.
    pub needs_last_words: bool,
    pub admitted: Admitted,
    pub sentence: String,
    notes: Vec<String>,
}

/// The changes, as far as the mode allows them.
pub fn settle(
    subject: &Subject,
    choice: &Choice,
    mode: Mode,
    earlier: &Admitted,
    environment: Environment,
) -> ContainerDecision {
    let grant = choice.grant.within(mode);
    let Environment {
        settings:
            EnvSettings {
                set,
                mut prefixes,
                warnings,
            },
        cache,
        setup,
    } = environment;
    let mut set: Vec<_> = set
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value))
        .collect();
    let is_set = |name: &str| set.iter().any(|(other, _)| other == name);
    let is_own = |name: &str| {
        subject
            .container
            .env
            .iter()
            .flatten()
            .any(|variable| variable.name == name)
    };
    prefixes.retain(|name, _| is_own(name) && is_set(name));

    let mut replaced: BTreeSet<_> = earlier
        .replaced
        .iter()
        .filter(|name| is_managed(name))
        .cloned()
        .collect();
    let differs = |(name, value): &&(String, String)| {
        is_managed(name)
            && subject
                .program
                .env
                .get(name)
                .is_some_and(|own| own != value)
    };
    replaced.extend(set.iter().filter(differs).map(|(name, _)| name.clone()));
    let mut unset: Vec<_> = earlier
        .added
        .keys()
        .filter(|name| !is_own(name) && !is_set(name))
        .cloned()
        .collect();
    // The pod's value would beat the device plugin's, and could reach other people's slices.
    if *grant != Grant::Unchanged
        && is_own(NVIDIA_VISIBLE_DEVICES)
        && !is_set(NVIDIA_VISIBLE_DEVICES)
    {
        unset.push(NVIDIA_VISIBLE_DEVICES.to_owned());
        replaced.insert(NVIDIA_VISIBLE_DEVICES.to_owned());
    }

    let given = grant.resource(&subject.asked).cloned();
    let admitted = Admitted {
        workload: subject.workload.clone(),
        size: subject.inputs.size,
        request: (given.as_ref() != Some(&subject.asked)).then(|| Rewrite {
            from: subject.asked.clone(),
            to: given.clone(),
        }),
        added: set
            .iter()
            .filter(|(name, _)| !is_own(name))
            .cloned()
            .collect(),
        replaced: replaced.into_iter().collect(),
        prefixed: prefixes,
        warnings: Vec::new(),
        setup,
    };
    let no_longer_extended = earlier
        .prefixed
        .keys()
        .filter(|name| !is_set(name))
        .filter_map(|name| {
            let variable = subject
                .container
                .env
                .iter()
                .flatten()
                .rfind(|variable| variable.name == *name)?;
            Some((name.clone(), variable.value.clone()?))
        });
    set.extend(no_longer_extended.collect::<Vec<_>>());
    ContainerDecision {
        name: subject.container.name.clone(),
        framework: subject.framework,
        asked: subject.asked.clone(),
        needs_last_words: !matches!(grant, Grant::Unchanged | Grant::NoGpu),
        sentence: sentence(&subject.asked, choice, mode, &admitted.replaced),
        notes: warnings,
        given,
        set,
        unset,
        cache,
        admitted,
    }
}

fn sentence(asked: &Resource, choice: &Choice, mode: Mode, replaced: &[String]) -> String {
    let picked = match &choice.grant {
        Grant::Unchanged | Grant::AsNamed(_) => None,
        Grant::Held(pick) => Some(format!("{} ({})", pick.resource, pick.memory)),
        Grant::NoGpu => Some("no GPU".into()),
        Grant::Spill { pick, need } => Some(format!(
            "a full card, {}, with unified memory for a need of {need}",
            pick.resource
        )),
        Grant::FullCard(pick) => Some(format!("a full card, {}", pick.resource)),
        Grant::Sized { pick, need } => Some(format!(
            "{} ({}) for a need of {need}",
            pick.resource, pick.memory
        )),
    };
    let action = match picked {
        None => format!("Kept {asked}"),
        Some(picked) if mode == Mode::Enforce => format!("Chose {picked}"),
        Some(picked) => format!("Kept {asked} in {mode} mode, where enforce would choose {picked}"),
    };
    match replaced {
        [] => format!("{action}: {}.", choice.why),
        _ => format!(
            "{action}: {}; replaced its own {}.",
            choice.why,
            replaced.join(", ")
        ),
    }
}

/// A warning reaches only the pod's creator, so the record keeps them for Events too.
pub fn warn(
    subject: &Subject,
    choice: &Choice,
    decided: &mut ContainerDecision,
    mode: Mode,
    offers: &Offers,
    earlier: &Admitted,
) -> Vec<String> {
    let mut all = warnings(subject, choice, decided, mode, offers);
    let admitted = &mut decided.admitted;
    admitted.warnings.clone_from(&earlier.warnings);
    // What a replaced value called for cannot be seen again in a copy.
    if admitted != earlier || admitted.replaced.is_empty() {
        admitted.warnings = all.iter().map(|text| one_line(text, 400)).collect();
    }
    if !admitted.replaced.is_empty() {
        all.push(format!("replaced its own {}", admitted.replaced.join(", ")));
    }
    all.into_iter()
        .map(|text| format!("container {}: {text}", subject.container.name))
        .collect()
}

fn warnings(
    subject: &Subject,
    choice: &Choice,
    decided: &ContainerDecision,
    mode: Mode,
    offers: &Offers,
) -> Vec<String> {
    let mut all = [&subject.warnings[..], &decided.notes].concat();
    let overridden = decided.set.iter().filter(|(name, value)| {
        is_managed(name)
            && subject
                .program
                .assigned(name)
                .is_some_and(|own| own != value)
    });
    all.extend(overridden.map(|(name, _)| format!("its command sets {name}, and that value wins")));
    if matches!(
        choice.grant.within(mode),
        Grant::Sized { .. } | Grant::Held(_)
    ) && subject.framework.is_some_and(Framework::always_reserves)
    {
        all.push("its KV cache and throughput shrink with the slice".into());
    }
    if let (Treatment::Declared(memory), Grant::FullCard(pick)) = (subject.treatment, &choice.grant)
        && memory > pick.memory
    {
        all.push(format!(
            "it declares {memory}, and the largest device has {}",
            pick.memory
        ));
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
    let unoffered = decided
        .given
        .as_ref()
        .filter(|given| !offers.is_empty() && offers.smallest(given).is_none());
    if let Some(given) = unoffered.filter(|_| mode == Mode::Enforce) {
        all.push(format!(
            "it keeps {given} ({}), which no node that it may use offers now",
            choice.why
        ));
    }
    all
}
