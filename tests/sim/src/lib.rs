//! A simulated NVIDIA driver behind NVML's C interface, and the programs that go with it.
//!
//! It shares only the table of cards with the product, so that a mistake in one shows in the other.

pub mod backend;
mod jax;
pub mod kernel;
mod models;
mod nvml;
pub mod store;
pub mod world;
