//! Decides what to do with a pod.

use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::affinity::{self, Affinity};
use super::annotations::{self, BadInput};
use super::changes::{ContainerDecision, summary};
use super::container::ContainerContext;
use super::environment::environment;
use super::namespace_limits::NamespaceLimits;
use super::program::program;
use super::selection::{PodContext, with_requests};
use super::snapshot::ClusterSnapshot;
use super::undo::undo;
use super::{jax_cache, kueue, warnings};
use crate::api::admitted::{self, AdmissionRecords};
use crate::api::names::Mode;
use crate::cluster::namespace::NamespaceDefaults;
use crate::cluster::pods::{self, Counts};
use crate::frameworks::Framework;
use crate::policy::{Assignment, Reason};

#[derive(Debug)]
pub struct Decision {
    pub mode: Mode,
    pub containers: Vec<ContainerDecision>,
    /// What the whole pod then asks for.
    pub gpus: Counts,
    /// That is more than Kueue has admitted it for.
    pub is_gated: bool,
    pub affinity: Affinity,
    /// Another load might have led to another device.
    pub is_by_load: bool,
    /// How many such pods the quotas would admit. Absent if they limit none of its devices.
    pub quota_room: Option<u32>,
    pub warnings: Vec<String>,
}

impl Decision {
    pub fn sentence(&self) -> String {
        if let [only] = &self.containers[..] {
            return only.sentence.clone();
        }
        let all = self.containers.iter();
        all.map(|it| format!("{}: {}", it.name, it.sentence))
            .join(" ")
    }

    /// Whether a new pod would ask for other devices than this one does, or on other nodes.
    pub fn changes(&self, pod: &Pod) -> bool {
        let is_changed =
            |decided: &ContainerDecision| decided.given != pods::gpu_resource(pod, &decided.name);
        self.mode == Mode::Enforce
            && (self.affinity.is_changed || self.containers.iter().any(is_changed))
    }
}

pub fn decide(pod: &Pod, cluster: &ClusterSnapshot) -> Result<Decision, BadInput> {
    let mode = annotations::mode(&cluster.namespace, pod)?;
    let gpus = pods::pod_gpus(pod);
    let mut decision = Decision {
        mode,
        containers: Vec::new(),
        is_gated: kueue::must_gate(cluster, pod, &gpus),
        gpus,
        affinity: Affinity::default(),
        is_by_load: false,
        quota_room: None,
        warnings: Vec::new(),
    };
    if mode == Mode::Off {
        return Ok(decision);
    }
    let earlier = earlier_admission(pod, mode);
    let as_it_came = pod;
    let mut own = pod.clone();
    if mode == Mode::Enforce {
        cluster.limit_ranges.drop_second_kinds(&mut own);
    }
    let pod = &undo(own, &earlier);
    annotations::check_keys(pod)?;
    let containers = read_containers(pod, cluster)?;
    let defaults = NamespaceDefaults::of(&cluster.namespace);

    let mut constraints = cluster
        .inventory
        .constraints_of(&cluster.namespace.name_any(), pod);
    let flavor = cluster.kueue.flavor.as_ref();
    if let Some(admitted) = flavor.and_then(|flavor| constraints.clone().with_flavor(flavor)) {
        constraints = admitted;
    }
    let earlier_rule = affinity::take_earlier(&mut constraints, &earlier);
    let mut usable = cluster.inventory.usable_by(&constraints);
    let mut frameworks = containers
        .iter()
        .filter_map(ContainerContext::framework_on_gpu);
    if frameworks.any(Framework::avoids_capability_7) {
        usable.avoid_capability_7();
    }
    let ready = usable.preferring_ready();
    let limits = NamespaceLimits::new(as_it_came, cluster);
    let context = PodContext::new(
        as_it_came,
        &earlier,
        &containers,
        &defaults,
        &limits,
        cluster,
    )?;
    let mut selected = context.select_all(pod, &ready);
    limits.keep_requests_if_needed(pod, &containers, &ready, &mut selected);
    let changed = with_requests(pod, &containers, &selected);
    decision.quota_room = limits.room_for(&changed);
    if mode == Mode::Enforce {
        decision.gpus = pods::pod_gpus(&changed);
        decision.is_gated = kueue::must_gate(cluster, pod, &decision.gpus);
        let devices = selected
            .iter()
            .filter_map(|(assignment, _)| assignment.device());
        let rule = usable.affinity(&devices.collect::<Vec<_>>());
        decision.affinity = Affinity::new(earlier_rule, rule, &usable);
    }

    for (container, (chosen, reason)) in containers.iter().zip(selected) {
        decision.is_by_load |= matches!(reason, Reason::ByLoad { .. });
        let reason = kueue::explain(reason, &chosen, decision.is_gated, cluster);
        // Only enforce mode changes a device.
        let applied = if mode == Mode::Enforce {
            &chosen
        } else {
            &Assignment::Unchanged
        };
        let earlier = earlier
            .get(&container.spec.name)
            .cloned()
            .unwrap_or_default();
        let cache = jax_cache::cache_mount(pod, cluster);
        let environment = environment(container, applied, mode, &ready, cache);

        let mut found = [
            &defaults.warnings[..],
            &container.warnings,
            &environment.settings.warnings,
        ]
        .concat();
        let summary = summary(&container.asked, &chosen, &reason, mode);
        let mut decided =
            ContainerDecision::new(container, applied, &earlier, environment, &summary);
        decided.zeroed = limits.names_to_zero(as_it_came, &decided);
        decided.admitted.affinity = decision.affinity.to_record(&constraints);
        found.extend(warnings::of_request(&decided));
        found.extend(warnings::of_variables(container, &decided));
        found.extend(warnings::of_device(container, &chosen, mode));
        if mode == Mode::Enforce {
            found.extend(warnings::if_not_offered(&decided, &reason, &usable));
        }
        decision
            .warnings
            .extend(warnings::record(found, &mut decided, &earlier));
        decision.containers.push(decided);
    }
    Ok(decision)
}

/// What an earlier admission did to this pod or its original, as far as this one takes that back.
fn earlier_admission(pod: &Pod, mode: Mode) -> AdmissionRecords {
    if mode == Mode::Observe {
        return AdmissionRecords::new();
    }
    let mut earlier = admitted::records(pod);
    // A copy that cannot be given another slice keeps the one that it has, and the variables for it.
    if mode != Mode::Enforce || pods::node_name(pod).is_some() {
        earlier.retain(|_, admitted| admitted.request.is_none() || admitted.dropped_request());
    }
    earlier
}

fn read_containers<'a>(
    pod: &'a Pod,
    cluster: &ClusterSnapshot,
) -> Result<Vec<ContainerContext<'a>>, BadInput> {
    let mut containers = Vec::new();
    for spec in pods::containers(pod) {
        if let Some(asked) = pods::container_gpus(spec).into_keys().next() {
            containers.push(ContainerContext::read(pod, spec, asked, cluster)?);
        }
    }
    // The GPU is the pod's from its start, so work in an init container leaves it idle too.
    for container in &mut containers {
        let Some(framework) = container.framework_on_gpu() else {
            continue;
        };
        let programs = pods::containers(pod).map(|spec| program(pod, spec, &cluster.config_maps));
        if let Some(warning) = framework.idle_gpu_warning(programs) {
            container.warnings.push(warning.into());
            break;
        }
    }
    Ok(containers)
}
