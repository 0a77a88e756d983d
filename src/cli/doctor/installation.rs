//! Checks of what the chart installed, and of the namespaces that use it.

use kube::ResourceExt;
use serde_json::{Value, json};

use super::finding::{Finding, or_ok};
use super::gather::Installation;
use super::{callers, quotas, runtime};
use crate::api::names::{MODE_LABEL, Mode};
use crate::cli::table::count;

const POD_SECURITY: &str = "pod-security.kubernetes.io/enforce";
/// Enough to hold thousands of pods.
const MANY_NODES: usize = 100;

pub fn check(installed: &Installation) -> Vec<Finding> {
    if installed.webhook.is_none() {
        let message = "there is no webhook configuration named migfit";
        return vec![Finding::problem(
            "install",
            message,
            "Install the chart, or check the kubeconfig's context.",
        )];
    }
    [
        definitions(installed),
        privileges(installed),
        runtime::check(installed),
        vec![webhook(installed), callers::check(installed)],
        modes(installed),
        quotas::check(installed),
        unreadable(installed),
        version(installed).into_iter().collect(),
    ]
    .concat()
}

fn unreadable(installed: &Installation) -> Vec<Finding> {
    let found = installed.unreadable.iter().map(|object| {
        Finding::warning(
            "objects",
            object.to_string(),
            "migfit skips it. Mend that field, or delete the object.",
        )
    });
    or_ok(found, "objects", "none is unreadable")
}

/// An agent lists its node's pods twice for each slice that it destroys.
fn version(installed: &Installation) -> Option<Finding> {
    let is_slow = installed.version.starts_with("v1.30.") && installed.nodes.len() >= MANY_NODES;
    is_slow.then(|| {
        Finding::warning(
            "kubernetes",
            format!(
                "on {}, each change of a card's layout makes the API server read all of the cluster's pods from etcd",
                installed.version
            ),
            "Upgrade to Kubernetes 1.31 or later, which can answer such a list from its cache.",
        )
    })
}

fn has_every_field(stored: &Value, own: &Value) -> bool {
    let mut fields = own["properties"].as_object().into_iter().flatten();
    fields.all(|(name, own)| {
        stored["properties"]
            .get(name)
            .is_some_and(|stored| has_every_field(stored, own))
    }) && own
        .get("items")
        .is_none_or(|own| has_every_field(&stored["items"], own))
}

fn definitions(installed: &Installation) -> Vec<Finding> {
    let schema =
        |definition| json!(definition)["spec"]["versions"][0]["schema"]["openAPIV3Schema"].take();
    let remedy =
        "Upgrade the chart to this command's version, or run: migfit crds | kubectl apply -f -";
    let found = installed
        .definitions
        .iter()
        .filter_map(|(own, stored)| match stored {
            None => Some(Finding::problem(
                "crds",
                format!("{} is missing", own.name_any()),
                remedy,
            )),
            Some(stored) if has_every_field(&schema(stored), &schema(own)) => None,
            Some(_) => Some(Finding::warning(
                "crds",
                format!("{} lacks fields of this release", own.name_any()),
                remedy,
            )),
        });
    or_ok(found, "crds", "both have every field of this release")
}

fn privileges(installed: &Installation) -> Vec<Finding> {
    let namespace = &installed.own_namespace;
    let Some(spec) = installed.agent_spec() else {
        return vec![Finding::problem(
            "privileges",
            format!("{namespace} has no DaemonSet migfit-agent"),
            "Install the chart again.",
        )];
    };
    let own = installed
        .namespaces
        .iter()
        .find(|found| found.name_any() == *namespace);
    let level = own
        .and_then(|own| own.labels().get(POD_SECURITY))
        .filter(|level| *level != "privileged");
    let refused = level.map(|level| {
        Finding::problem(
            "privileges",
            format!("namespace {namespace} enforces the {level} level, which refuses new agents"),
            format!("kubectl label --overwrite namespace {namespace} {POD_SECURITY}=privileged"),
        )
    });
    // A policy can change the pods and leave the DaemonSet alone.
    let mut specs = installed
        .ready_pods("agent")
        .filter_map(|pod| pod.spec.as_ref())
        .chain([spec]);
    let is_stripped = specs.any(|spec| {
        let mut contexts = spec
            .containers
            .iter()
            .flat_map(|container| &container.security_context);
        spec.host_pid != Some(true) || !contexts.any(|context| context.privileged == Some(true))
    });
    let stripped = is_stripped.then(|| {
        Finding::problem(
            "privileges",
            "the agent lacks privileged, which carving needs, or hostPID, without which it sees no process",
            "Exempt the DaemonSet migfit-agent from whatever removes them.",
        )
    });
    or_ok(
        refused.into_iter().chain(stripped),
        "privileges",
        "the agent is privileged, and has hostPID",
    )
}

fn webhook(installed: &Installation) -> Finding {
    let logs = format!(
        "kubectl -n {} logs deployment/migfit-controller",
        installed.own_namespace
    );
    let ready = installed.ready_pods("controller").count();
    let replicas = count(ready, "ready replica");
    let mut webhooks = installed
        .webhook
        .iter()
        .flat_map(|configuration| configuration.webhooks.iter().flatten());
    let is_trusted = webhooks.all(|webhook| {
        webhook
            .client_config
            .ca_bundle
            .as_ref()
            .is_some_and(|bundle| !bundle.0.is_empty())
    });
    match &installed.trial {
        _ if !is_trusted => Finding::problem(
            "webhook",
            "its configuration has no caBundle, so pods go unsized",
            format!(
                "Keep Argo CD or Flux from resetting that field, or check cert-manager's injector. See: {logs}"
            ),
        ),
        _ if ready == 0 => Finding::problem(
            "webhook",
            "no controller is ready, so pods go unsized",
            format!("See its pods' Events, and: {logs}"),
        ),
        None => Finding::ok(
            "webhook",
            format!("{replicas}; no namespace has a mode, so no pod was tried"),
        ),
        Some((namespace, Ok(true))) => Finding::ok(
            "webhook",
            format!("{replicas}; it sized a dry-run pod in {namespace}"),
        ),
        Some((namespace, Ok(false))) => Finding::problem(
            "webhook",
            format!("a dry-run pod in {namespace} came back unsized"),
            format!(
                "Let the API server reach port 8443 of the controller's pods, through any firewall or NetworkPolicy. See: {logs}"
            ),
        ),
        Some((namespace, Err(reason))) => Finding::warning(
            "webhook",
            format!("{replicas}, but a dry-run pod in {namespace} was refused: {reason}"),
            format!(
                "Create a GPU pod of your own with --dry-run=server, and look for {}.",
                crate::api::names::DECISION
            ),
        ),
    }
}

fn modes(installed: &Installation) -> Vec<Finding> {
    let unknown = installed.namespaces.iter().filter_map(|namespace| {
        let value = namespace
            .labels()
            .get(MODE_LABEL)
            .filter(|value| Mode::from_label(value).is_none())?;
        let message = format!(
            "namespace {} has {MODE_LABEL}={value}",
            namespace.name_any()
        );
        Some(Finding::problem(
            "modes",
            message,
            "Set it to observe, measure, enforce or off.",
        ))
    });
    let watched = installed.in_mode(Mode::Observe).count();
    let enforced = installed.in_mode(Mode::Enforce).count();
    or_ok(
        unknown,
        "modes",
        format!(
            "{} measured, {enforced} of them in enforce mode",
            count(watched, "namespace")
        ),
    )
}
