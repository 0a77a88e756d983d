//! What a pod's creator is warned of.

use super::changes::ContainerDecision;
use super::container::ContainerContext;
use super::program::is_managed;
use crate::api::admitted::AdmissionRecord;
use crate::api::names::{self, Mode};
use crate::cluster::inventory::UsableNodes;
use crate::frameworks::{Framework, JAX_DEFAULT_POOL_SHARE};
use crate::policy::{Assignment, Eligibility, Reason};
use crate::sizing::{self, Query};
use crate::text::one_line;

/// Each kind is allocated by a call of its own, and each call sets the same variable.
pub fn of_request(decided: &ContainerDecision) -> Option<String> {
    let kinds: Vec<_> = decided.all_asked.keys().map(ToString::to_string).collect();
    (kinds.len() > 1).then(|| {
        format!(
            "it asks for {}, but only one of these will be visible unless the node uses CDI: ask for one kind in each container",
            kinds.join(" and ")
        )
    })
}

pub fn of_variables(container: &ContainerContext, decided: &ContainerDecision) -> Vec<String> {
    let mut warnings = Vec::new();
    for (name, value) in &decided.set {
        if is_managed(name)
            && container
                .program
                .assigned(name)
                .is_some_and(|own| own != value)
        {
            warnings.push(format!("its command sets {name}, and that value wins"));
        }
    }
    warnings
}

pub fn of_device(container: &ContainerContext, chosen: &Assignment, mode: Mode) -> Vec<String> {
    let mut warnings = Vec::new();
    if mode == Mode::Enforce
        && matches!(chosen, Assignment::Sized { .. } | Assignment::Imposed(_))
        && container.framework.is_some_and(Framework::always_reserves)
    {
        warnings.push("its KV cache and throughput shrink with the slice".into());
    }
    if let Eligibility::Declared(memory) = container.eligibility
        && let Assignment::FullCard(device) = chosen
        && memory > device.memory
    {
        warnings.push(format!(
            "it declares {memory}, and the largest device has {}",
            device.memory
        ));
    }
    if let Eligibility::Declared(memory) = container.eligibility
        && let Some(on) = sizing::need(&container.history.runs, &Query::plain(container.size)).floor
        && on >= memory
    {
        warnings.push(format!(
            "it declares {memory}, and a run was out of memory on {on}: raise its {}",
            names::MEMORY
        ));
    }
    if let Assignment::Sized { device, need } = chosen
        && container.framework.is_none()
        && container.history.runs.is_empty()
        && *need > device.memory.times(JAX_DEFAULT_POOL_SHARE)
    {
        warnings.push(format!(
            "if it runs JAX, set {}: left alone, JAX uses too little of the slice",
            names::FRAMEWORK
        ));
    }
    warnings
}

pub fn if_not_offered(
    decided: &ContainerDecision,
    reason: &Reason,
    nodes: &UsableNodes,
) -> Option<String> {
    let given = decided.given.as_ref()?;
    if nodes.is_empty() || nodes.offers(given) {
        return None;
    }
    Some(format!(
        "it keeps {given} ({reason}), which no node that it may use offers now"
    ))
}

/// A warning reaches only the pod's creator, so the record keeps them for Events too. Returns them
/// as the creator gets them.
pub fn record(
    mut warnings: Vec<String>,
    decided: &mut ContainerDecision,
    earlier: &AdmissionRecord,
) -> Vec<String> {
    let admitted = &mut decided.admitted;
    admitted.warnings.clone_from(&earlier.warnings);
    // What a replaced value called for cannot be seen again in a copy.
    if admitted != earlier || admitted.replaced.is_empty() {
        admitted.warnings = warnings.iter().map(|text| one_line(text, 400)).collect();
    }
    if !admitted.replaced.is_empty() {
        warnings.push(format!("replaced its own {}", admitted.replaced.join(", ")));
    }
    let name = &decided.name;
    warnings
        .iter()
        .map(|text| format!("container {name}: {text}"))
        .collect()
}
