//! Prices a Kueue Workload: decides for each template as for a pod, and lowers the charge by a rebate in its overhead.

mod no_rebate;
mod quote;
mod rebate;

pub use no_rebate::{NoRebate, check};
pub use quote::{Quote, expected_pod, quote};
pub use rebate::Pricing;
