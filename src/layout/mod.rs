//! Cards, profiles, placements and the planner. No I/O, no clock, no Kubernetes types.

mod budget;
mod card;
pub mod catalog;
mod drain;
mod host;
mod model;
mod planner;
mod ranking;
#[cfg(test)]
mod tests;

pub use budget::DrainBudget;
pub use card::{Card, Usage};
pub use drain::{DRAIN_AFTER, Drain};
pub use host::{Demand, Host, Room};
pub use model::{Model, Profile, Slice};
pub use planner::{Outcome, Pool, Rank, Waiting, plan};
