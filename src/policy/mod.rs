//! Which device a container gets, and why. No I/O, no clock, no Kubernetes types.
//!
//! [`eligibility`] says whether a container may shrink. [`select`] is the only place that picks a
//! device: the webhook, the advice and every command call it.

mod allowance;
mod assignment;
mod balance;
mod candidates;
mod eligibility;
mod engines;
mod fetched_code;
mod fit;
mod launchers;
mod limits;
mod load;
mod memory_settings;
mod preemption;
mod quota;
mod ranks;
mod reason;
mod requirement;
mod select;
#[cfg(test)]
mod tests;

pub use allowance::Allowance;
pub use assignment::{Assignment, DeviceRequest};
pub use candidates::{Candidate, Candidates};
pub use eligibility::{
    ContainerTraits, Doubt, Eligibility, FullCardCause, KeepCause, Unpredictable, eligibility,
    has_moving_tag, never_ends,
};
pub use engines::decodes_video;
pub use fetched_code::{fetches_code, is_fixed_revision};
pub use limits::{Limits, Policy, parse_max_slowdown};
pub use load::{CardPool, Current, FreeDevice, Load};
pub use memory_settings::drives_memory;
pub use preemption::{Preempting, VictimCount};
pub use quota::{Quota, QuotaObjection};
pub use reason::{Reason, SpeedLimit};
pub use requirement::{AfterFailure, Requirement};
pub use select::{advise, select};
