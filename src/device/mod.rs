//! Models of card, their MIG profiles and placements. No I/O, no clock, no Kubernetes types.

pub mod catalog;
mod model;
mod resource;

pub use model::{MigMode, Model, Profile, Slice};
pub use resource::Resource;
