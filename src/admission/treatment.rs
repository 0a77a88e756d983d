//! Which containers may shrink. A wrong shrink costs someone a run, so it takes a reason to believe that
//! the next pod is like the last.

use k8s_openapi::api::core::v1::{Container, Pod};
use kube::ResourceExt;

use super::annotations::Inputs;
use super::identity::{command_uses_hidden_value, launcher_group};
use super::launchers;
use crate::api::names::NVIDIA_VISIBLE_DEVICES;
use crate::cluster::pods;
use crate::device::Resource;
use crate::frameworks::alphafold3::Command;
use crate::frameworks::{Framework, Learned, Program, openpi, wants_unified_memory};
use crate::units::Mib;

pub const COMPLETION_INDEX: &str = "batch.kubernetes.io/job-completion-index";

/// Each text says why, as the end of a sentence.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Treatment {
    /// Keeps its request and its device variables.
    Keep(&'static str),
    NeedsNoGpu,
    NamesProfile,
    FullCard(&'static str),
    Declared(Mib),
    /// Only a declared need, or the namespace's default, can size it.
    NeverFromHistory(&'static str),
    AdviceOnly(&'static str),
    FromHistory,
}

pub fn treatment(
    pod: &Pod,
    container: &Container,
    program: &Program,
    inputs: &Inputs,
    framework: Option<Framework>,
    learned: &Learned,
) -> Treatment {
    let is_alphafold3 = framework == Some(Framework::Alphafold3);
    if let Some(why) = must_keep(pod, container, program) {
        Treatment::Keep(why)
    } else if is_alphafold3 && Command::of(program).needs_no_gpu() {
        Treatment::NeedsNoGpu
    } else if !pods::container_gpus(container).contains_key(&Resource::Card) {
        Treatment::NamesProfile
    } else if wants_unified_memory(program, learned) {
        Treatment::FullCard("it asks for unified memory")
    } else if let Some(memory) = inputs.memory {
        Treatment::Declared(memory)
    } else if let Some(why) = has_no_typical_run(pod, container, program, framework) {
        Treatment::NeverFromHistory(why)
    } else {
        let is_vouched_for = inputs.workload.is_some() || is_alphafold3 && inputs.size.is_some();
        let doubt =
            may_differ_from_the_last(pod, container, program, inputs).filter(|_| !is_vouched_for);
        doubt.map_or(Treatment::FromHistory, Treatment::AdviceOnly)
    }
}

fn first(reasons: impl IntoIterator<Item = (bool, &'static str)>) -> Option<&'static str> {
    reasons
        .into_iter()
        .find_map(|(holds, why)| holds.then_some(why))
}

fn must_keep(pod: &Pod, container: &Container, program: &Program) -> Option<&'static str> {
    let inherits_devices = program.env.contains_key(NVIDIA_VISIBLE_DEVICES)
        && container
            .env
            .iter()
            .flatten()
            .all(|variable| variable.name != NVIDIA_VISIBLE_DEVICES);
    let is_egl = |name| {
        program
            .value(name)
            .is_some_and(|value| value.eq_ignore_ascii_case("egl"))
    };
    let capabilities = program
        .value("NVIDIA_DRIVER_CAPABILITIES")
        .unwrap_or_default();
    let draws = is_egl("MUJOCO_GL")
        || is_egl("PYOPENGL_PLATFORM")
        || capabilities.contains("graphics")
        || capabilities.contains("display");
    first([
        (
            pods::container_gpus(container).values().sum::<u32>() > 1,
            "it asks for several GPUs",
        ),
        (
            openpi::fsdp_devices(program) > 1,
            "it shards its model over several GPUs (fsdp_devices)",
        ),
        (
            launchers::is_rank(pod, program),
            "it is a rank of a distributed job, and slices have no peer-to-peer links",
        ),
        (draws, "it needs graphics, which MIG slices do not offer"),
        (
            inherits_devices,
            "its envFrom sets NVIDIA_VISIBLE_DEVICES, which could reach other people's slices",
        ),
        (
            container
                .security_context
                .as_ref()
                .and_then(|context| context.privileged)
                == Some(true),
            "it is privileged, so it sees every GPU",
        ),
        (
            pods::node_name(pod).is_some(),
            "it names its node, so it would not wait for a slice to be carved",
        ),
    ])
}

fn has_no_typical_run(
    pod: &Pod,
    container: &Container,
    program: &Program,
    framework: Option<Framework>,
) -> Option<&'static str> {
    let labels = pod.labels();
    let is_notebook = ["jupyter", "jupyterhub", "jupyterlab", "code-server"]
        .iter()
        .any(|word| program.mentions(word))
        || labels.contains_key("notebook-name")
        || labels
            .get("component")
            .is_some_and(|component| component == "singleuser-server");
    first([
        (is_notebook, "it is a notebook"),
        (
            launchers::only_idles(program)
                || container.stdin == Some(true) && container.tty == Some(true),
            "it is kept alive for a shell",
        ),
        (
            launchers::is_worker(pod, program),
            "it is a worker, which runs whatever it is sent",
        ),
        (
            framework.is_some_and(Framework::always_reserves),
            "it fills a share of any device with its cache",
        ),
    ])
}

/// It is started again whenever it ends.
pub fn is_server(pod: &Pod, container: &Container) -> bool {
    pod.spec.as_ref().is_some_and(|spec| {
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
    })
}

fn may_differ_from_the_last(
    pod: &Pod,
    container: &Container,
    program: &Program,
    inputs: &Inputs,
) -> Option<&'static str> {
    let input_is_hidden = pod.annotations().contains_key(COMPLETION_INDEX)
        || launcher_group(pod).is_some()
        || command_uses_hidden_value(program);
    first([
        (
            is_server(pod, container),
            "it is a server (restartPolicy Always), whose peak follows its traffic",
        ),
        (
            input_is_hidden && inputs.size.is_none(),
            "its input is hidden and it has no migfit.io/size",
        ),
        (
            has_moving_tag(&program.image),
            "its image tag can move, so earlier runs prove nothing",
        ),
    ])
}

pub fn has_moving_tag(image: &str) -> bool {
    let name = image.rsplit('/').next().unwrap_or(image);
    let tag = name.split_once(':').map_or("latest", |(_, tag)| tag);
    let moves = |part: &str| {
        [
            "latest", "main", "master", "nightly", "dev", "edge", "stable",
        ]
        .contains(&part)
    };
    let dated_or_hashed = tag
        .split(['-', '_', '.'])
        .any(|part| part.len() >= 7 && part.chars().all(|c| c.is_ascii_hexdigit()));
    !name.contains('@') && !dated_or_hashed && tag.split(['-', '_']).any(moves)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_that_move() {
        for image in [
            "tool",
            "host:5000/tool",
            "lab/tool:latest",
            "lab/tool:latest-gpu",
            "lab/tool:main",
        ] {
            assert!(has_moving_tag(image), "{image}");
        }
        for image in [
            "tool:1.4",
            "tool:12.4-devel",
            "tool:main-3f2a9c1",
            "tool:nightly-20300101",
            "tool:latest@sha256:ab",
            "tool@sha256:ab",
        ] {
            assert!(!has_moving_tag(image), "{image}");
        }
    }
}
