//! Cards, profiles, placements and the planner. No I/O, no clock, no Kubernetes types.

mod card;
pub mod catalog;
mod model;
mod planner;

pub use card::Card;
pub use model::{Model, Profile, Slice};
pub use planner::{Demand, Host, Room, Waiting, plan};
