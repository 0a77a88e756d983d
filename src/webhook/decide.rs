//! Decides what to do with a pod.

use k8s_openapi::api::core::v1::{Container, NodeSelectorRequirement, Pod};

use super::annotations::{self, BadInput};
use super::changes::{ContainerDecision, settle, warnings};
use super::choice::{Choice, Question, choose, quota_objection};
use super::facts::Facts;
use super::offers::{Offers, Pick};
use super::subject::{Subject, subject};
use super::treatment::Treatment;
use crate::api::admitted::{self, Record, Rewrite};
use crate::api::names::{Mode, Resource};
use crate::api::pods;
use crate::units::Mib;
use crate::{frameworks, sizing};

#[derive(Debug)]
pub struct Decision {
    pub mode: Mode,
    pub containers: Vec<ContainerDecision>,
    pub affinity: Option<NodeSelectorRequirement>,
    pub warnings: Vec<String>,
}

pub fn decide(pod: &Pod, facts: &Facts) -> Result<Decision, BadInput> {
    let mode = annotations::mode(&facts.namespace, pod)?;
    let mut decision = Decision { mode, containers: Vec::new(), affinity: None, warnings: Vec::new() };
    if mode == Mode::Off {
        return Ok(decision);
    }
    annotations::check_keys(pod)?;
    let mut earlier = if mode == Mode::Observe { Record::new() } else { admitted::record(pod) };
    // A copy that cannot be given another slice keeps the one that it has, and the variables for it.
    let can_resize = mode == Mode::Enforce && pods::node_name(pod).is_none();
    earlier.retain(|_, admitted| can_resize || admitted.request.is_none());
    let original = undo(pod, &earlier);
    let subjects = pods::containers(&original).filter_map(|container| {
        let asked = pods::container_gpus(container).into_keys().next()?;
        Some(subject(&original, container, asked, facts))
    });
    let subjects = subjects.collect::<Result<Vec<_>, _>>()?;
    let spec = original.spec.clone().unwrap_or_default();
    let offers = Offers::eventually(&facts.nodes, &spec);
    let choices = choose_all(&original, &subjects, &offers.preferring_ready(&spec), facts)?;

    if mode == Mode::Enforce {
        decision.affinity =
            offers.affinity(&choices.iter().filter_map(|choice| choice.grant.pick()).collect::<Vec<_>>());
    }
    for (subject, choice) in subjects.iter().zip(&choices) {
        let earlier = earlier.get(&subject.container.name).cloned().unwrap_or_default();
        let container = settle(subject, choice, mode, &earlier);
        decision.warnings.extend(warnings(subject, choice, &container, mode, &offers));
        decision.containers.push(container);
    }
    Ok(decision)
}

/// Takes back what an earlier admission added, unless someone has edited it since.
fn undo(pod: &Pod, earlier: &Record) -> Pod {
    let mut pod = pod.clone();
    for container in pods::containers_mut(&mut pod) {
        let Some(admitted) = earlier.get(&container.name) else { continue };
        if let Some(env) = &mut container.env {
            // The API server drops an empty value.
            env.retain(|variable| {
                let value = variable.value.as_deref().unwrap_or_default();
                variable.value_from.is_some()
                    || admitted.added.get(&variable.name).is_none_or(|added| added != value)
            });
        }
        let untouched =
            |rewrite: &&Rewrite| pods::container_gpus(container) == [(rewrite.to.clone(), 1)].into();
        if let Some(rewrite) = admitted.request.as_ref().filter(untouched) {
            rename_request(container, &rewrite.to, &rewrite.from);
        }
    }
    pod
}

fn rename_request(container: &mut Container, from: &Resource, to: &Resource) {
    for list in container
        .resources
        .iter_mut()
        .flat_map(|resources| [&mut resources.limits, &mut resources.requests])
        .flatten()
    {
        if let Some(count) = list.remove(&from.to_string()) {
            list.insert(to.to_string(), count);
        }
    }
}

/// Each container is sized alone, but one node must be able to supply them all.
fn choose_all(
    pod: &Pod,
    subjects: &[Subject],
    offers: &Offers,
    facts: &Facts,
) -> Result<Vec<Choice>, BadInput> {
    let default_memory = annotations::default_memory(&facts.namespace)?;
    let deadlines =
        [pod.spec.as_ref().and_then(|spec| spec.active_deadline_seconds), facts.job_deadline_seconds];
    let deadline_seconds = deadlines.into_iter().flatten().min().and_then(|seconds| seconds.try_into().ok());
    let is_fixed =
        |subject: &&Subject| matches!(subject.treatment, Treatment::Keep(_) | Treatment::NamesProfile);
    let mut shared = offers.clone();
    for subject in subjects.iter().filter(is_fixed) {
        shared.narrow_to(&Pick { resource: subject.asked.clone(), memory: Mib(0) });
    }
    let within_quota = |choice: Choice| {
        let objection = choice.grant.pick().and_then(|pick| quota_objection(&facts.quotas, &pick.resource));
        objection.map_or(choice, Choice::unchanged)
    };

    let mut narrowed = shared.clone();
    let mut choices = Vec::new();
    for subject in subjects {
        let pool_share = frameworks::fixed_pool_share(&subject.program).unwrap_or(1.0);
        let (runs, inputs) = (&subject.history.runs, &subject.inputs);
        let need = sizing::need(runs, inputs.size, pool_share);
        let question = Question {
            asked: &subject.asked,
            treatment: subject.treatment,
            inputs,
            runs,
            need,
            pool_share,
            default_memory,
            deadline_seconds,
        };
        let choice = within_quota(choose(&question, &narrowed));
        choice.grant.pick().into_iter().for_each(|pick| narrowed.narrow_to(pick));
        choices.push(choice);
    }
    if subjects.len() > 1 && !narrowed.can_hold(&requested_with(pod, subjects, &choices)) {
        let why = "no node could hold a slice of its own for each of the pod's containers";
        let full = |choice: &Choice| match choice.grant.pick() {
            Some(_) => within_quota(Choice::full_card(&shared, why.into())),
            None => choice.clone(),
        };
        let on_full_cards: Vec<_> = choices.iter().map(full).collect();
        if shared.can_hold(&requested_with(pod, subjects, &on_full_cards)) {
            return Ok(on_full_cards);
        }
    }
    Ok(choices)
}

fn requested_with(pod: &Pod, subjects: &[Subject], choices: &[Choice]) -> pods::Counts {
    let mut pod = pod.clone();
    for (subject, choice) in subjects.iter().zip(choices) {
        let container =
            pods::containers_mut(&mut pod).find(|container| container.name == subject.container.name);
        if let Some((container, pick)) = container.zip(choice.grant.pick()) {
            rename_request(container, &subject.asked, &pick.resource);
        }
    }
    pods::pod_gpus(&pod)
}
