//! Reads the GPU limits of a ResourceQuota.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ResourceQuota;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;

use crate::device::Resource;
use crate::policy::Quota;
use crate::units::parse_quantity;

pub fn read(quota: &ResourceQuota) -> Quota {
    Quota {
        name: quota.name_any(),
        hard: gpus(quota.spec.as_ref().and_then(|spec| spec.hard.as_ref())),
        used: gpus(
            quota
                .status
                .as_ref()
                .and_then(|status| status.used.as_ref()),
        ),
    }
}

fn gpus(list: Option<&BTreeMap<String, Quantity>>) -> BTreeMap<Resource, f64> {
    let mut counts = BTreeMap::new();
    for (name, quantity) in list.into_iter().flatten() {
        if let Some(resource) = name.strip_prefix("requests.").and_then(Resource::parse)
            && let Some(count) = parse_quantity(&quantity.0)
        {
            counts.insert(resource, count);
        }
    }
    counts
}
