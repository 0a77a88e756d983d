//! Models of card, their MIG profiles and placements. No I/O, no clock, no Kubernetes types.

pub mod catalog;
mod driver_version;
mod model;
mod resource;
mod shares;
mod size;

pub use driver_version::DriverVersion;
pub use model::{MigMode, Model, Profile, Slice};
pub use resource::Resource;
pub use shares::{Prices, Shares};
pub use size::{DeviceSize, SAME_SIZE, is_same_size};
