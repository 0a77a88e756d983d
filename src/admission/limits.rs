//! The limits that a GpuWorkload's owner sets.

use super::choice::{Choice, Grant};
use crate::api::gpu_workload::GpuWorkloadSpec;
use crate::cluster::offers::{Offers, Pick};
use crate::device::Resource;
use crate::sizing::{self, Candidate, Limits, Need};

/// If time grows as SMs shrink.
pub fn least_sms(limits: &GpuWorkloadSpec, slices: &[Candidate]) -> u32 {
    let most = slices.iter().map(|slice| slice.sm_count).max().unwrap_or(0);
    limits.max_slowdown.map_or(0, |slowdown| {
        (f64::from(most) / slowdown.max(1.0)).ceil() as u32
    })
}

/// A pinned profile, or the most memory, outranks all else that the history says.
pub fn impose(limits: &GpuWorkloadSpec, mut choice: Choice, offers: &Offers) -> Choice {
    if let Some(profile) = &limits.profile {
        let resource = Resource::Slice(profile.clone());
        match offers.smallest(&resource) {
            Some(memory) => {
                return Choice {
                    grant: Grant::Held(Pick { resource, memory }),
                    why: "its GpuWorkload pins that profile".into(),
                };
            }
            None => {
                choice.why += &format!(
                    "; no node that it may use offers {profile}, which its GpuWorkload pins"
                )
            }
        }
    }
    let Some((most, pick)) = limits
        .max_memory
        .zip(choice.grant.pick())
        .filter(|(most, pick)| pick.memory > *most)
    else {
        return choice;
    };
    let slices = offers.slices();
    let sizes = || slices.iter().map(|slice| slice.memory);
    let allowed = sizes()
        .filter(|memory| *memory <= most)
        .max()
        .or(sizes().min());
    match allowed
        .filter(|memory| *memory < pick.memory)
        .and_then(|memory| sizing::choose(memory, Limits::default(), &slices))
    {
        Some(slice) => Choice {
            grant: Grant::Held(slice.into()),
            why: format!(
                "its GpuWorkload's maxMemory is {most}, though {}",
                choice.why
            ),
        },
        None => choice,
    }
}

/// The device for a pod that adds no demands of its own.
pub fn advised(limits: &GpuWorkloadSpec, need: Need, offers: &Offers) -> Option<Resource> {
    let (slices, memory) = (
        offers.slices(),
        need.memory
            .map(|memory| memory.max(limits.min_memory.unwrap_or_default())),
    );
    let least = Limits {
        sm_count: least_sms(limits, &slices),
        ..Limits::default()
    };
    let pick = memory
        .and_then(|memory| sizing::choose(memory, least, &slices))
        .map(Pick::from)
        .or_else(|| offers.full_card(memory))?;
    let choice = impose(
        limits,
        Choice {
            grant: Grant::FullCard(pick),
            why: String::new(),
        },
        offers,
    );
    Some(choice.grant.pick()?.resource.clone())
}
