//! Quota is counted after mutation, so a new name could slip past a limit, or run into one.

use std::sync::Arc;

use k8s_openapi::api::core::v1::ResourceQuota;
use kube::ResourceExt;

use crate::device::Resource;
use crate::units::parse_quantity;

pub fn quota_objection(quotas: &[Arc<ResourceQuota>], resource: &Resource) -> Option<String> {
    let limit = |quota: &ResourceQuota, resource: &Resource| {
        parse_quantity(
            &quota
                .spec
                .as_ref()?
                .hard
                .as_ref()?
                .get(&format!("requests.{resource}"))?
                .0,
        )
    };
    resource.profile()?;
    if let Some(quota) = quotas
        .iter()
        .find(|quota| limit(quota, resource) == Some(0.0))
    {
        return Some(format!(
            "ResourceQuota {} allows no {resource}",
            quota.name_any()
        ));
    }
    let unlimited = quotas.iter().all(|quota| limit(quota, resource).is_none());
    let quota = quotas
        .iter()
        .find(|quota| unlimited && limit(quota, &Resource::Card).is_some())?;
    Some(format!(
        "ResourceQuota {} limits {} but not {resource}",
        quota.name_any(),
        Resource::Card
    ))
}
