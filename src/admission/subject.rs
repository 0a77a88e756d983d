//! Gathers what is known of one GPU container.

use k8s_openapi::api::core::v1::{Container, Pod};

use super::alphafold3;
use super::annotations::{self, BadInput, Inputs};
use super::facts::{Facts, Lookup};
use super::identity::{origin, workload_name};
use super::program::program;
use super::treatment::{Treatment, is_server, treatment};
use crate::cluster::history::{History, Origin};
use crate::device::Resource;
use crate::frameworks::alphafold3::Command;
use crate::frameworks::{self, DetectedFramework, Framework, Program};

/// One GPU container, as it was before any earlier admission.
pub struct Subject<'a> {
    pub container: &'a Container,
    pub asked: Resource,
    pub program: Program,
    /// AlphaFold 3's size is its padded bucket.
    pub inputs: Inputs,
    pub workload: String,
    pub origin: Origin,
    pub history: History,
    pub framework: Option<Framework>,
    pub treatment: Treatment,
    pub is_server: bool,
    pub warnings: Vec<String>,
}

pub fn subject<'a>(
    pod: &Pod,
    container: &'a Container,
    asked: Resource,
    facts: &Facts,
) -> Result<Subject<'a>, BadInput> {
    let mut inputs = annotations::inputs(pod, &container.name)?;
    let program = program(pod, container, &facts.config_maps);
    let origin = origin(container, &program);
    let mut warnings = Vec::new();
    let told = inputs.framework;
    let recognise = |seen| told.or_else(|| frameworks::recognise(&program, seen));

    // The history is found by the workload's name, so only what the spec shows can go into that.
    let command = (recognise(DetectedFramework::default()) == Some(Framework::Alphafold3))
        .then(|| Command::of(&program));
    if let Some(command) = command.as_ref().filter(|_| inputs.size.is_none()) {
        let counted = alphafold3::count_tokens(pod, container, command, &facts.config_maps);
        inputs.size = counted
            .inspect_err(|error| warnings.push(format!("{error:#}")))
            .ok()
            .flatten()
            .map(|tokens| tokens as f64);
    }
    let shape = command
        .as_ref()
        .filter(|_| inputs.size.is_some())
        .map(Command::shape);
    let workload = workload_name(
        pod,
        container,
        &program,
        &inputs,
        shape.as_deref(),
        &facts.config_maps,
    );
    let padded = |command: &Command| {
        inputs
            .size
            .map(|tokens| alphafold3::padded(tokens, command))
    };
    let size = command.as_ref().map_or(inputs.size, padded);
    let history = (facts.histories)(Lookup {
        workload: &workload,
        origin: &origin,
        size,
    });

    let framework = recognise(history.learned.seen);
    if framework == Some(Framework::Alphafold3) {
        inputs.size = padded(&command.unwrap_or_else(|| Command::of(&program)));
    }
    let treatment = treatment(
        pod,
        container,
        &program,
        &inputs,
        framework,
        &history.learned,
    );
    let is_server = is_server(pod, container);
    Ok(Subject {
        container,
        asked,
        program,
        inputs,
        workload,
        origin,
        history,
        framework,
        treatment,
        is_server,
        warnings,
    })
}
