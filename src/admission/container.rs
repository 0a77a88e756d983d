//! Gathers what is known of one GPU container.

use k8s_openapi::api::core::v1::{Container, Pod};
use kube::ResourceExt;

use super::annotations::{self, Annotations, BadInput};
use super::identity::{command_uses_hidden_value, launcher_group, origin, workload_name};
use super::kueue;
use super::mounted::mounted_files;
use super::other_plugins::is_for_another_plugin;
use super::program::{fetches_code, program};
use super::related::relation;
use super::snapshot::{ClusterSnapshot, HistoryKey};
use crate::api::names::NVIDIA_VISIBLE_DEVICES;
use crate::cluster::history::{History, Origin};
use crate::cluster::namespace::NamespaceDefaults;
use crate::cluster::owner::COMPLETION_INDEX;
use crate::cluster::{config_maps, pods};
use crate::device::Resource;
use crate::frameworks::{self, DetectedFramework, Framework, Program};
use crate::policy::{self, ContainerTraits, Eligibility, FullCardCause};

/// What is added to a server's steady peak, for busier days.
const TRAFFIC_MARGIN: f64 = 0.3;

/// One GPU container, as it was before any earlier admission.
pub struct ContainerContext<'a> {
    pub spec: &'a Container,
    pub asked: Resource,
    pub program: Program,
    pub annotations: Annotations,
    /// Of its input, as annotated or counted, and as its framework pads it.
    pub size: Option<f64>,
    pub workload: String,
    pub origin: Origin,
    pub history: History,
    pub framework: Option<Framework>,
    pub eligibility: Eligibility,
    pub is_server: bool,
    pub never_ends: bool,
    pub warnings: Vec<String>,
}

impl<'a> ContainerContext<'a> {
    pub fn read(
        pod: &Pod,
        spec: &'a Container,
        asked: Resource,
        cluster: &ClusterSnapshot,
    ) -> Result<Self, BadInput> {
        let annotations = annotations::of_container(pod, &spec.name)?;
        let program = program(pod, spec, &cluster.config_maps);
        let is_server = is_server(pod, spec);
        let mut origin = origin(spec, &program);
        let recognise = |seen| {
            annotations
                .framework
                .or_else(|| frameworks::recognise(&program, seen))
        };
        let mut warnings = Vec::new();

        // The history is found by the workload's name, so only what the spec shows can go into that.
        let in_spec = recognise(DetectedFramework::default());
        let sized_input = in_spec.and_then(Framework::sized_input);
        let mut size = annotations.size;
        if size.is_none()
            && let Some(input) = sized_input
        {
            match (input.count)(&program, &mounted_files(pod, spec, &cluster.config_maps)) {
                Ok(counted) => size = counted,
                Err(error) => warnings.push(format!("{error:#}")),
            }
        }
        let shape = sized_input
            .filter(|_| size.is_some())
            .map(|input| (input.shape)(&program));
        let workload = workload_name(
            pod,
            spec,
            &program,
            &annotations,
            shape.as_deref(),
            &cluster.config_maps,
        );
        if annotations.workload.is_none() && shape.is_none() && !is_server {
            origin.relation = Some(relation(pod, spec, &program, &cluster.config_maps));
        }
        let mut history = (cluster.histories)(HistoryKey {
            workload: &workload,
            origin: &origin,
            size: frameworks::padded_size(in_spec, size, &program),
        });

        let framework = recognise(history.learned.seen);
        let size = frameworks::padded_size(framework, size, &program);
        let shrinks_when_steady = is_server
            && cluster.owner.will_replace
            && NamespaceDefaults::of(&cluster.namespace).shrinks_servers;
        if shrinks_when_steady {
            history.limits.margin.get_or_insert(TRAFFIC_MARGIN);
        }
        let security = spec.security_context.as_ref();
        let missing = config_maps::missing(pod, spec, &cluster.config_maps);
        for name in &missing {
            warnings.push(format!("the ConfigMap {name:?}, or a key of it, was not found, so its settings are not read"));
        }
        let traits = ContainerTraits {
            program: &program,
            framework,
            asked: &asked,
            gpus: pods::container_gpus(spec).values().sum(),
            pod_labels: pod.labels(),
            pod_annotations: pod.annotations(),
            owner_kinds: pod
                .owner_references()
                .iter()
                .map(|owner| owner.kind.as_str())
                .collect(),
            declared_memory: annotations.memory,
            size,
            names_workload: annotations.workload.is_some(),
            names_node: pods::node_name(pod).is_some(),
            is_privileged: security.is_some_and(|context| context.privileged == Some(true)),
            is_interactive: spec.stdin == Some(true) && spec.tty == Some(true),
            is_server,
            shrinks_when_steady,
            has_hidden_input: has_hidden_input(pod, &program),
            lacks_config_map: !missing.is_empty(),
            fetches_code: fetches_code(pod, spec, &program, &cluster.config_maps),
            is_for_another_plugin: is_for_another_plugin(pod),
            inherits_visible_devices: program.env.contains_key(NVIDIA_VISIBLE_DEVICES)
                && !sets_variable(spec, NVIDIA_VISIBLE_DEVICES),
        };
        let mut eligibility = policy::eligibility(&traits, &history.learned);
        let needs_no_history =
            eligibility.keeps_its_request() || matches!(eligibility, Eligibility::NeedsNoGpu(_));
        if history.is_unreadable && !needs_no_history {
            eligibility = Eligibility::FullCard(FullCardCause::UnreadableWorkload);
        }
        let eligibility = kueue::restrict(eligibility, pod, cluster.kueue.charge);
        let never_ends = policy::never_ends(&traits);
        Ok(Self {
            spec,
            asked,
            program,
            annotations,
            size,
            workload,
            origin,
            history,
            framework,
            eligibility,
            is_server,
            never_ends,
            warnings,
        })
    }

    /// As is known of its program, or as a run has shown. A server that does is evicted, which is its retry.
    pub fn swallows_oom(&self) -> bool {
        let has_done_so = self.history.runs.iter().any(|run| run.carried_on);
        frameworks::oom_handling(&self.program).is_some() || (has_done_so && !self.is_server)
    }

    /// Absent if it does none of its framework's work on a GPU.
    pub fn framework_on_gpu(&self) -> Option<Framework> {
        match self.eligibility {
            Eligibility::NeedsNoGpu(_) => None,
            _ => self.framework,
        }
    }
}

/// In its `env`, and not through `envFrom`.
pub fn sets_variable(container: &Container, name: &str) -> bool {
    container
        .env
        .iter()
        .flatten()
        .any(|variable| variable.name == name)
}

fn is_server(pod: &Pod, container: &Container) -> bool {
    let Some(spec) = &pod.spec else {
        return false;
    };
    let is_init = spec
        .init_containers
        .iter()
        .flatten()
        .any(|init| init.name == container.name);
    !is_init
        && spec
            .restart_policy
            .as_deref()
            .is_none_or(|policy| policy == "Always")
}

fn has_hidden_input(pod: &Pod, program: &Program) -> bool {
    pod.annotations().contains_key(COMPLETION_INDEX)
        || launcher_group(pod).is_some()
        || command_uses_hidden_value(program)
}
