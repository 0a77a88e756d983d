//! JAX's compilation cache, on a claim that the namespace names.
//!
//! Whoever can write to a cache can run code in its readers. A claim belongs to one namespace, and the cache
//! lies in a folder of that namespace's name, in case two claims share their storage.

use k8s_openapi::api::core::v1::{Container, Pod, VolumeMount};
use kube::ResourceExt;

use super::snapshot::ClusterSnapshot;
use crate::api::names;
use crate::text::one_line;

pub const VOLUME: &str = "migfit-jax-cache";
pub const FOLDER: &str = "/migfit-jax-cache";

#[derive(Clone, Debug)]
pub struct CacheMount {
    pub claim: String,
    pub mount: VolumeMount,
}

/// A claim that is missing, or that only one node can mount, would keep the pod from starting.
pub fn cache_mount(pod: &Pod, cluster: &ClusterSnapshot) -> Result<Option<CacheMount>, String> {
    let Some(named) = cluster.namespace.annotations().get(names::JAX_CACHE) else {
        return Ok(None);
    };
    let unusable = |why: &str| {
        format!(
            "it has no compilation cache: the claim {:?} {why}",
            one_line(named, 80)
        )
    };
    let claim = cluster
        .jax_cache
        .as_ref()
        .filter(|claim| claim.metadata.deletion_timestamp.is_none());
    let claim = claim.ok_or_else(|| unusable("does not exist"))?;
    let status = claim.status.clone().unwrap_or_default();
    let is_block = claim
        .spec
        .as_ref()
        .is_some_and(|spec| spec.volume_mode.as_deref() == Some("Block"));
    if status.phase.as_deref() != Some("Bound") {
        return Err(unusable("is not bound"));
    }
    if is_block
        || !status
            .access_modes
            .iter()
            .flatten()
            .any(|mode| mode == "ReadWriteMany")
    {
        return Err(unusable("is no ReadWriteMany file system"));
    }
    // A kubelet waits for ever for a claim that a pod names in two volumes.
    let mut volumes = pod
        .spec
        .iter()
        .flat_map(|spec| spec.volumes.iter().flatten());
    let own = volumes.find_map(|volume| {
        let source = volume
            .persistent_volume_claim
            .as_ref()
            .filter(|source| source.claim_name == claim.name_any())?;
        Some((&volume.name, source.read_only == Some(true)))
    });
    if own.is_some_and(|(_, is_read_only)| is_read_only) {
        return Err(unusable("is read-only in this pod"));
    }
    let mount = VolumeMount {
        name: own.map_or(VOLUME, |(name, _)| name).into(),
        mount_path: FOLDER.into(),
        sub_path: Some(format!("jax-cache-{}", cluster.namespace.name_any())),
        ..VolumeMount::default()
    };
    Ok(Some(CacheMount {
        claim: claim.name_any(),
        mount,
    }))
}

pub fn unmount(container: &mut Container) {
    if let Some(mounts) = &mut container.volume_mounts {
        mounts.retain(|mount| mount.mount_path != FOLDER);
    }
}
