//! Gathers what is known of one GPU container.

use k8s_openapi::api::core::v1::{Container, Pod};

use super::annotations::{self, BadInput, Inputs};
use super::facts::Facts;
use super::identity::workload_name;
use super::program::program;
use super::treatment::{Treatment, treatment};
use crate::api::gpu_workload::History;
use crate::api::names::Resource;
use crate::frameworks::{self, Framework, Program};

/// One GPU container, as it was before any earlier admission.
pub struct Subject<'a> {
    pub container: &'a Container,
    pub asked: Resource,
    pub program: Program,
    pub inputs: Inputs,
    pub workload: String,
    pub history: History,
    pub framework: Option<Framework>,
    pub treatment: Treatment,
}

pub fn subject<'a>(
    pod: &Pod,
    container: &'a Container,
    asked: Resource,
    facts: &Facts,
) -> Result<Subject<'a>, BadInput> {
    let inputs = annotations::inputs(pod, &container.name)?;
    let program = program(pod, container, &facts.config_maps);
    let workload = workload_name(pod, container, &program, &inputs, &facts.config_maps);
    let history = (facts.histories)(&workload, inputs.size);
    let framework = inputs.framework.or_else(|| frameworks::recognise(&program, history.seen));
    let treatment = treatment(pod, container, &program, &inputs, framework);
    Ok(Subject { container, asked, program, inputs, workload, history, framework, treatment })
}
