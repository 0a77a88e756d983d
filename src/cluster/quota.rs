//! Reads the GPU limits of a ResourceQuota.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ResourceQuota;
use kube::ResourceExt;

use crate::device::Resource;
use crate::policy::Quota;
use crate::units::parse_quantity;

pub fn read(quota: &ResourceQuota) -> Quota {
    let mut hard = BTreeMap::new();
    for (name, quantity) in quota
        .spec
        .iter()
        .flat_map(|spec| spec.hard.iter().flatten())
    {
        if let Some(resource) = name.strip_prefix("requests.").and_then(Resource::parse)
            && let Some(count) = parse_quantity(&quantity.0)
        {
            hard.insert(resource, count);
        }
    }
    Quota {
        name: quota.name_any(),
        hard,
    }
}
