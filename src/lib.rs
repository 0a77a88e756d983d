//! The inside of the `migfit` program. It is no public interface, and changes without notice.
//!
//! Each module imports only from those listed before it: `units`, `text`, `device`, `sizing`,
//! `frameworks`, `policy`, `planner`, `api`, `cluster`, `nvml`, `agent`, `admission`, `controller`,
//! `simulation`, `cli`.

#![doc(hidden)]
#![cfg_attr(
    not(test),
    deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)
)]

mod admission;
mod agent;
mod api;
mod cli;
mod cluster;
mod controller;
mod device;
mod frameworks;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod nvml;
mod planner;
mod policy;
mod simulation;
mod sizing;
mod text;
mod units;

pub use cli::main;
