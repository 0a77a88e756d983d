//! migfit gives each GPU pod the smallest MIG slice that its measured memory need fits.
//!
//! Each module imports only from those listed before it: `units`, `sizing`, `layout`, `frameworks`, `api`,
//! `gpu`, `agent`, `webhook`, `controller`, `cli`.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod agent;
mod api;
mod cli;
mod controller;
mod frameworks;
#[cfg(test)]
mod fuzz;
mod gpu;
mod layout;
mod sizing;
mod units;
mod webhook;

fn main() -> std::process::ExitCode {
    cli::main()
}
