//! Decides which slices each card holds. No I/O, no clock, no Kubernetes types.

mod budget;
mod card;
mod drain;
mod host;
mod plan;
mod ranking;
#[cfg(test)]
mod tests;

pub use budget::DrainBudget;
pub use card::{Card, Usage};
pub use drain::{DRAIN_AFTER, Drain};
pub use host::{Demand, Host, Room};
pub use plan::{Outcome, Pool, Rank, Waiting, plan};
