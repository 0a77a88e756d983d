//! The name by which people know a pod's owner, such as `Deployment/serve`.

use kube::ResourceExt;

use super::owner::any_controller;
use crate::text::one_line;

/// What a Deployment adds to its own name to name a ReplicaSet.
pub const TEMPLATE_HASH_LABEL: &str = "pod-template-hash";

/// Of the object's controller. A pod's author can write any owner, so the length is bounded.
pub fn owner_name(object: &impl ResourceExt) -> Option<String> {
    let owner = any_controller(object)?;
    let hash = object.labels().get(TEMPLATE_HASH_LABEL);
    let deployment = hash
        .filter(|_| owner.kind == "ReplicaSet")
        .and_then(|hash| owner.name.strip_suffix(hash.as_str())?.strip_suffix('-'));
    let (kind, name) = match deployment {
        Some(name) => ("Deployment", name),
        None => (owner.kind.as_str(), owner.name.as_str()),
    };
    Some(format!("{}/{}", one_line(kind, 40), one_line(name, 100)))
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_replica_set_stands_for_its_deployment_and_a_long_name_is_cut() {
        let name = |kind: &str, name: &str| {
            let owner = json!({"apiVersion": "v1", "kind": kind, "name": name, "uid": "u", "controller": true});
            let metadata =
                json!({"ownerReferences": [owner], "labels": {TEMPLATE_HASH_LABEL: "5d8f"}});
            owner_name(&from_value::<Pod>(json!({"metadata": metadata})).unwrap()).unwrap()
        };
        assert_eq!(name("ReplicaSet", "serve-5d8f"), "Deployment/serve");
        assert_eq!(name("ReplicaSet", "serve"), "ReplicaSet/serve");
        assert_eq!(name("Job", "fit-5d8f"), "Job/fit-5d8f");
        assert!(name(&"K".repeat(9999), &"n".repeat(9999)).len() < 150);
        assert_eq!(owner_name(&Pod::default()), None);
    }
}
