//! Which device a container gets, and why. No I/O, no clock, no Kubernetes types.
//!
//! [`eligibility`] says whether a container may shrink. [`select`] is the only place that picks a
//! device: the webhook, the advice and every command call it.

mod assignment;
mod candidates;
mod eligibility;
mod launchers;
mod limits;
mod reason;
mod requirement;
mod select;
#[cfg(test)]
mod tests;

pub use assignment::{Assignment, DeviceRequest};
pub use candidates::{Candidate, Candidates, SAME_SIZE};
pub use eligibility::{
    ContainerTraits, Doubt, Eligibility, FullCardCause, KeepCause, Unpredictable, eligibility,
    has_moving_tag,
};
pub use limits::{Limits, Quota, quota_objection};
pub use reason::Reason;
pub use requirement::Requirement;
pub use select::{advise, select};
