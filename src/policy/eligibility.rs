//! Which containers may shrink. A wrong shrink costs someone a run, so it takes a reason to believe
//! that the next pod is like the last.

use std::collections::BTreeMap;

use super::{engines, launchers, ranks};
use crate::device::Resource;
use crate::frameworks::{self, Framework, Learned, OomHandling, Program, openpi};
use crate::units::Mib;

#[derive(Clone, Debug, PartialEq)]
pub enum Eligibility {
    /// Keeps its request and its device variables.
    Keep(KeepCause),
    /// Its framework says why.
    NeedsNoGpu(&'static str),
    NamesProfile(Resource),
    FullCard(FullCardCause),
    Declared(Mib),
    /// Only a declared need, or the namespace's default, can size it.
    NeverFromHistory(Unpredictable),
    /// It gets a full card, and is told what its runs suggest.
    AdviceOnly(Doubt),
    FromHistory,
}

impl Eligibility {
    pub fn keeps_its_request(&self) -> bool {
        matches!(self, Self::Keep(_) | Self::NamesProfile(_))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeepCause {
    SeveralGpus,
    Sharded,
    Rank,
    Graphics,
    EveryCapability,
    VideoEncoder,
    OtherPlugin,
    InheritsVisibleDevices,
    Privileged,
    NamesNode,
    KueueTopology,
    KueueCountsOnlyCards,
    KueueFlavors,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FullCardCause {
    UnifiedMemory,
    NoRoomForEachContainer,
    UnreadableWorkload,
    KueuePodGroup,
}

/// Kinds of container that have no typical run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unpredictable {
    Notebook,
    Shell,
    Worker,
    FillsDevice,
    ScalesBatch,
}

/// Why the next run may differ from the last.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Doubt {
    Server,
    HiddenInput,
    UnreadConfigMap,
    FetchedCode,
    MovingTag,
}

/// What a pod's spec says of one of its GPU containers.
pub struct ContainerTraits<'a> {
    pub program: &'a Program,
    pub framework: Option<Framework>,
    pub asked: &'a Resource,
    pub gpus: u32,
    pub pod_labels: &'a BTreeMap<String, String>,
    pub pod_annotations: &'a BTreeMap<String, String>,
    pub owner_kinds: Vec<&'a str>,
    pub declared_memory: Option<Mib>,
    pub size: Option<f64>,
    /// With `migfit.io/workload`, by which its author says that its runs are alike.
    pub names_workload: bool,
    pub names_node: bool,
    pub is_privileged: bool,
    /// It has a terminal on its standard input.
    pub is_interactive: bool,
    /// It is started again whenever it ends.
    pub is_server: bool,
    /// It is a server that its namespace lets shrink, and that its owner would replace.
    pub shrinks_when_steady: bool,
    /// The spec does not show what it will work on.
    pub has_hidden_input: bool,
    /// A ConfigMap that it cannot start without was not found.
    pub lacks_config_map: bool,
    /// Its own command does, or a container that fills one of its volumes.
    pub fetches_code: bool,
    pub is_for_another_plugin: bool,
    /// NVIDIA_VISIBLE_DEVICES comes from its envFrom, where the webhook cannot drop it.
    pub inherits_visible_devices: bool,
}

pub fn eligibility(container: &ContainerTraits, learned: &Learned) -> Eligibility {
    let ContainerTraits {
        program, framework, ..
    } = *container;
    if let Some(cause) = must_keep(container) {
        Eligibility::Keep(cause)
    } else if let Some(why) = framework.and_then(|framework| framework.needs_no_gpu(program)) {
        Eligibility::NeedsNoGpu(why)
    } else if *container.asked != Resource::Card {
        Eligibility::NamesProfile(container.asked.clone())
    } else if frameworks::wants_unified_memory(program, learned) {
        Eligibility::FullCard(FullCardCause::UnifiedMemory)
    } else if let Some(memory) = container.declared_memory {
        Eligibility::Declared(memory)
    } else if let Some(kind) = unpredictable(container) {
        Eligibility::NeverFromHistory(kind)
    } else if let Some(doubt) = doubt(container) {
        Eligibility::AdviceOnly(doubt)
    } else {
        Eligibility::FromHistory
    }
}

/// Such a container has no run time to save.
pub fn never_ends(container: &ContainerTraits) -> bool {
    let waits_for_work = matches!(
        unpredictable(container),
        Some(Unpredictable::Notebook | Unpredictable::Shell | Unpredictable::Worker)
    );
    container.is_server || waits_for_work
}

fn must_keep(container: &ContainerTraits) -> Option<KeepCause> {
    let program = container.program;
    let asks_for_a_slice =
        container.declared_memory.is_some() || *container.asked != Resource::Card;
    if container.gpus > 1 {
        Some(KeepCause::SeveralGpus)
    } else if container.is_for_another_plugin {
        Some(KeepCause::OtherPlugin)
    } else if openpi::fsdp_devices(program) > 1 {
        Some(KeepCause::Sharded)
    } else if ranks::is_rank(container) {
        Some(KeepCause::Rank)
    } else if engines::needs_graphics(program) {
        Some(KeepCause::Graphics)
    } else if engines::encodes_video(program) {
        Some(KeepCause::VideoEncoder)
    } else if container.inherits_visible_devices {
        Some(KeepCause::InheritsVisibleDevices)
    } else if container.is_privileged {
        Some(KeepCause::Privileged)
    } else if container.names_node {
        Some(KeepCause::NamesNode)
    } else if engines::asks_for_every_capability(program) && !asks_for_a_slice {
        Some(KeepCause::EveryCapability)
    } else {
        None
    }
}

fn unpredictable(container: &ContainerTraits) -> Option<Unpredictable> {
    let ContainerTraits {
        program,
        pod_labels,
        ..
    } = *container;
    if launchers::is_notebook(pod_labels, program) {
        Some(Unpredictable::Notebook)
    } else if launchers::only_idles(program) || container.is_interactive {
        Some(Unpredictable::Shell)
    } else if launchers::is_worker(pod_labels, program) {
        Some(Unpredictable::Worker)
    } else if container.framework.is_some_and(Framework::always_reserves) {
        Some(Unpredictable::FillsDevice)
    } else if frameworks::oom_handling(program) == Some(OomHandling::ScalesBatch) {
        Some(Unpredictable::ScalesBatch)
    } else {
        None
    }
}

fn doubt(container: &ContainerTraits) -> Option<Doubt> {
    let has_size = container.size.is_some();
    let follows_size = has_size
        && container
            .framework
            .and_then(Framework::sized_input)
            .is_some();
    if container.names_workload || follows_size {
        None
    } else if container.is_server && !container.shrinks_when_steady {
        Some(Doubt::Server)
    } else if container.lacks_config_map {
        Some(Doubt::UnreadConfigMap)
    } else if container.fetches_code {
        Some(Doubt::FetchedCode)
    } else if container.shrinks_when_steady {
        None
    } else if container.has_hidden_input && !has_size {
        Some(Doubt::HiddenInput)
    } else if has_moving_tag(&container.program.image) {
        Some(Doubt::MovingTag)
    } else {
        None
    }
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
