//! Decides what to do with a pod.

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, Pod};

use super::annotations::{self, BadInput};
use super::changes::{ContainerDecision, settle, warn};
use super::choice::{Choice, Grant, Question, choose};
use super::environment::environment;
use super::facts::Facts;
use super::subject::{Subject, subject};
use super::treatment::Treatment;
use super::undo::{change_request, undo};
use super::{alphafold3, jax_cache};
use crate::api::admitted::{self, Record};
use crate::api::names::Mode;
use crate::cluster::offers::{Offers, PRODUCT_LABEL, Pick};
use crate::cluster::pods;
use crate::cluster::quota::quota_objection;
use crate::device::Resource;
use crate::frameworks::{self, Framework};
use crate::sizing::{self, Outcome, Run};
use crate::units::Mib;

#[derive(Debug)]
pub struct Decision {
    pub mode: Mode,
    pub containers: Vec<ContainerDecision>,
    pub affinity: Option<NodeSelectorRequirement>,
    pub warnings: Vec<String>,
}

pub fn decide(pod: &Pod, facts: &Facts) -> Result<Decision, BadInput> {
    let mode = annotations::mode(&facts.namespace, pod)?;
    let mut decision = Decision {
        mode,
        containers: Vec::new(),
        affinity: None,
        warnings: Vec::new(),
    };
    if mode == Mode::Off {
        return Ok(decision);
    }
    let mut earlier = if mode == Mode::Observe {
        Record::new()
    } else {
        admitted::record(pod)
    };
    // A copy that cannot be given another slice keeps the one that it has, and the variables for it.
    let can_resize = mode == Mode::Enforce && pods::node_name(pod).is_none();
    earlier.retain(|_, admitted| can_resize || admitted.request.is_none());
    let original = undo(pod, &earlier);
    annotations::check_keys(&original)?;
    let subjects = pods::containers(&original).filter_map(|container| {
        let asked = pods::container_gpus(container).into_keys().next()?;
        Some(subject(&original, container, asked, facts))
    });
    let mut subjects = subjects.collect::<Result<Vec<_>, _>>()?;
    let spec = crate::cluster::scheduling::NodeConstraints::of(&original);
    let mut offers = Offers::by_kind(&facts.fleet, &spec);
    let folds = |subject: &Subject| {
        subject.framework == Some(Framework::Alphafold3)
            && subject.treatment != Treatment::NeedsNoGpu
    };
    if let Some(subject) = subjects.iter_mut().find(|subject| folds(subject)) {
        offers.shun_capability_7();
        if alphafold3::holds_gpu_through_search(&original, &facts.config_maps) {
            let advice = "its GPU idles through AlphaFold 3's search: run that in a pod of its own, with --norun_inference";
            subject.warnings.push(advice.into());
        }
    }
    let ready = offers.preferring_ready(&spec);
    let mut choices = choose_all(&original, &subjects, &ready, facts)?;
    for choice in choices
        .iter_mut()
        .filter(|_| facts.owner.is_queued_by_kueue)
    {
        if choice
            .grant
            .pick()
            .is_some_and(|pick| pick.resource != Resource::Card)
        {
            choice.why += "; Kueue has charged a whole GPU for it";
        }
    }

    if mode == Mode::Enforce {
        let picks: Vec<_> = choices
            .iter()
            .filter_map(|choice| choice.grant.pick())
            .collect();
        decision.affinity = offers.affinity(&picks);
        // A rule that names nodes must name every one of a kind.
        if decision
            .affinity
            .as_ref()
            .is_some_and(|rule| rule.key != PRODUCT_LABEL)
        {
            let mut each_node = Offers::eventually(facts.fleet.nodes(), &spec);
            if subjects.iter().any(folds) {
                each_node.shun_capability_7();
            }
            decision.affinity = each_node.affinity(&picks);
        }
    }
    for (subject, choice) in subjects.iter().zip(&choices) {
        let earlier = earlier
            .get(&subject.container.name)
            .cloned()
            .unwrap_or_default();
        let environment = environment(
            subject,
            choice,
            mode,
            &ready,
            jax_cache::cache_mount(&original, facts),
        );
        let mut container = settle(subject, choice, mode, &earlier, environment);
        decision.warnings.extend(warn(
            subject,
            choice,
            &mut container,
            mode,
            &offers,
            &earlier,
        ));
        decision.containers.push(container);
    }
    Ok(decision)
}

/// Each container is sized alone, but one node must be able to supply them all.
fn choose_all(
    pod: &Pod,
    subjects: &[Subject],
    offers: &Offers,
    facts: &Facts,
) -> Result<Vec<Choice>, BadInput> {
    let default_memory = annotations::default_memory(&facts.namespace)?;
    let deadlines = [
        pod.spec
            .as_ref()
            .and_then(|spec| spec.active_deadline_seconds),
        facts.owner.deadline_seconds,
    ];
    let deadline_seconds = deadlines
        .into_iter()
        .flatten()
        .min()
        .and_then(|seconds| seconds.try_into().ok());
    let is_fixed = |subject: &&Subject| {
        matches!(
            subject.treatment,
            Treatment::Keep(_) | Treatment::NamesProfile
        )
    };
    let mut shared = offers.clone();
    for subject in subjects.iter().filter(is_fixed) {
        shared.narrow_to(&Pick {
            resource: subject.asked.clone(),
            memory: Mib(0),
        });
    }
    let within_quota = |choice: Choice| {
        let objection = choice
            .grant
            .pick()
            .and_then(|pick| quota_objection(&facts.quotas, &pick.resource));
        objection.map_or(choice, Choice::unchanged)
    };

    let mut narrowed = shared.clone();
    let mut choices = Vec::new();
    for subject in subjects {
        let pool_share = frameworks::pool_share(
            subject.framework,
            &subject.program,
            &subject.history.learned,
        );
        let will_retry = facts.owner.will_retry && may_gamble(subject, deadline_seconds);
        let query = subject
            .history
            .limits
            .query(subject.inputs.size, pool_share, will_retry);
        let need = sizing::need(&subject.history.runs, &query);
        let question = Question {
            subject,
            need,
            will_retry,
            pool_share,
            default_memory,
            deadline_seconds,
        };
        let choice = within_quota(choose(&question, &narrowed));
        choice
            .grant
            .pick()
            .into_iter()
            .for_each(|pick| narrowed.narrow_to(pick));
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

/// A retry is no remedy where it starts by wiping its checkpoints, or where nothing says if it would be in time.
fn may_gamble(subject: &Subject, deadline_seconds: Option<u64>) -> bool {
    let is_timed = |run: &Run| run.outcome == Outcome::Succeeded && run.size >= subject.inputs.size;
    !subject.program.mentions("--overwrite")
        && (deadline_seconds.is_none() || subject.history.runs.iter().any(is_timed))
}

fn requested_with(pod: &Pod, subjects: &[Subject], choices: &[Choice]) -> pods::Counts {
    let mut pod = pod.clone();
    for (subject, choice) in subjects.iter().zip(choices) {
        let container = pods::containers_mut(&mut pod)
            .find(|container| container.name == subject.container.name);
        if let Some(container) = container.filter(|_| choice.grant != Grant::Unchanged) {
            change_request(
                container,
                Some(&subject.asked),
                choice.grant.resource(&subject.asked),
            );
        }
    }
    pods::pod_gpus(&pod)
}
