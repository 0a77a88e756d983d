//! Reads PersistentVolumeClaims.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Namespace, PersistentVolumeClaim};
use kube::{Api, Client, ResourceExt};

use crate::api::names;

/// The claim that the namespace names for JAX's compilation cache.
pub async fn read_jax_cache(
    client: &Client,
    namespace: &Namespace,
) -> Result<Option<PersistentVolumeClaim>> {
    let name = namespace
        .annotations()
        .get(names::JAX_CACHE)
        .map(|name| name.trim());
    let Some(name) = name.filter(|name| name.split('.').all(names::is_object_name)) else {
        return Ok(None);
    };
    let api = Api::namespaced(client.clone(), &namespace.name_any());
    api.get_opt(name)
        .await
        .with_context(|| format!("cannot read the claim {name:?}"))
}
