//! From a pod to a decision, and from a decision to a JSON patch.

mod alphafold3;
mod annotations;
pub mod assumed;
pub mod certificate;
mod changes;
mod choice;
mod decide;
mod environment;
pub mod facts;
pub mod fleet;
mod identity;
mod jax_cache;
pub mod limits;
mod mounted;
pub mod offers;
mod patch;
mod program;
pub mod quota;
mod review;
pub mod server;
mod shapes;
mod subject;
mod treatment;
mod undo;

pub use changes::ContainerDecision;
pub use decide::{Decision, decide};
pub use review::{Admission, admit, read_pod};
pub use treatment::COMPLETION_INDEX;

#[cfg(test)]
mod tests;
