//! Objects to create, and readers of those that come back.

use kube::api::{ApiResource, GroupVersionKind};
use serde_json::{Value, json};

pub const GPU: &str = "nvidia.com/gpu";
pub const SMALL: &str = "nvidia.com/mig-1g.10gb";
pub const FULL: &str = "nvidia.com/mig-7g.80gb";

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Of a quantity that is a number or a text. Anything else is zero.
pub fn whole_number(quantity: &Value) -> i64 {
    quantity
        .as_i64()
        .or(text(quantity).parse().ok())
        .unwrap_or(0)
}

pub fn plural(kind: &str) -> String {
    ApiResource::from_gvk(&GroupVersionKind::gvk("", "", kind)).plural
}

pub fn merged(mut base: Value, extra: Value) -> Value {
    json_patch::merge(&mut base, &extra);
    base
}

pub fn container(name: &str, resource: &str, args: &str) -> Value {
    json!({"name": name, "image": "stand-in:1.0", "args": args.split_whitespace().collect::<Vec<_>>(), "resources": {"limits": {resource: 1}}})
}

/// A stand-in JAX job that holds 6 GiB unless `args` say otherwise.
pub fn pod(name: &str, resource: &str, args: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name},
        "spec": {"restartPolicy": "Never", "containers": [container("main", resource, args)]}})
}

pub fn annotated(pod: Value, key: &str, value: &str) -> Value {
    merged(
        pod,
        json!({"metadata": {"annotations": {format!("migfit.io/{key}"): value}}}),
    )
}

pub fn job(pod: Value, spec: Value) -> Value {
    let spec = merged(
        json!({"template": {"metadata": {"annotations": pod["metadata"]["annotations"]}, "spec": pod["spec"]}}),
        spec,
    );
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": pod["metadata"]["name"]}, "spec": spec})
}

/// Of the pod's first container.
pub fn resource_of(pod: &Value) -> &str {
    pod["spec"]["containers"][0]["resources"]["limits"]
        .as_object()
        .unwrap()
        .keys()
        .next()
        .unwrap()
}
