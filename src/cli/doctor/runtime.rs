//! Whether migfit's own pods can be created, and whether GPU pods can be given their devices.

use k8s_openapi::api::core::v1::{PodSpec, ResourceQuota};

use super::finding::{Finding, or_ok};
use super::gather::Installation;
use crate::cluster::pods;

const CHECK: &str = "runtime";
const USE_CDI: &str =
    "With GPU Operator 25.10 or later, or wherever CDI is on, set agent.deviceStrategy=cdi.";

pub fn check(installed: &Installation) -> Vec<Finding> {
    let Some(spec) = installed.agent_spec() else {
        return Vec::new();
    };
    let found = missing_class(installed)
        .or_else(|| refused_agents(installed, spec))
        .or_else(|| envvar(installed, spec));
    or_ok(found, CHECK, "GPU pods need no runtime class")
}

pub fn uses_cdi(agent: &PodSpec) -> bool {
    let containers = agent.containers.iter();
    let mut args = containers.flat_map(|container| container.args.iter().flatten());
    args.any(|arg| arg == "--device-strategy=cdi")
}

fn missing_class(installed: &Installation) -> Option<Finding> {
    let class = installed.missing_runtime_class.as_ref()?;
    Some(Finding::problem(
        CHECK,
        format!("there is no RuntimeClass {class}, so no agent can be created"),
        "Create it, or set agent.runtimeClassName to one that exists. With the GPU Operator's NRI plugin there is none: use examples/gpu-operator-nri-values.yaml.",
    ))
}

/// The API server's reason is only in Events, which expire. So this goes by what is missing.
fn refused_agents(installed: &Installation, spec: &PodSpec) -> Option<Finding> {
    let wanted = installed.agents.as_ref()?.status.as_ref()?;
    let mut own_pods = installed.own_pods.iter();
    if wanted.desired_number_scheduled == 0
        || own_pods.any(|pod| pods::component(pod) == Some("agent"))
    {
        return None;
    }
    let namespace = &installed.own_namespace;
    let mut own_quotas = installed
        .quotas
        .iter()
        .filter(|quota| quota.metadata.namespace.as_ref() == Some(namespace));
    let class = spec.priority_class_name.as_ref().filter(|class| {
        class.starts_with("system-")
            && namespace != "kube-system"
            && !own_quotas.any(|quota| names_class(quota, class))
    });
    let others = format!(
        "On OpenShift, set agent.securityContextConstraints=privileged. For the API server's reason: kubectl -n {namespace} describe daemonset migfit-agent"
    );
    let message = "no pod of the agent has been created";
    Some(match class {
        Some(class) => Finding::problem(
            CHECK,
            format!("{message}, and no ResourceQuota covers its priority class {class}"),
            format!("On GKE, set priorityClassQuota=true. {others}"),
        ),
        None => Finding::problem(CHECK, message, others),
    })
}

fn names_class(quota: &ResourceQuota, class: &String) -> bool {
    let selector = quota.spec.iter().flat_map(|spec| &spec.scope_selector);
    let mut terms = selector.flat_map(|selector| selector.match_expressions.iter().flatten());
    terms.any(|term| {
        term.scope_name == "PriorityClass" && term.values.iter().flatten().any(|name| name == class)
    })
}

fn envvar(installed: &Installation, spec: &PodSpec) -> Option<Finding> {
    if uses_cdi(spec) {
        return None;
    }
    let beside_management_spec = installed.statuses.iter().find(|(_, status)| {
        let agent = status.agent.as_ref();
        agent.is_some_and(|agent| agent.has_management_spec)
    });
    let message = match (beside_management_spec, &spec.runtime_class_name) {
        (Some((node, _)), _) => format!(
            "{node} has a management CDI spec, so NVIDIA's runtime is probably in cdi mode, in which no pod starts with the envvar strategy"
        ),
        // That the agent needs a class shows that NVIDIA's runtime may not be the default.
        (None, Some(class)) => format!(
            "a pod on a node that migfit serves may see no GPU unless it names the runtime class {class}"
        ),
        (None, None) => return None,
    };
    Some(Finding::warning(CHECK, message, USE_CDI))
}
