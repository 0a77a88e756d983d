//! From a pod to a decision, and from a decision to a JSON patch.

mod alphafold3;
mod annotations;
pub mod assumed;
mod changes;
mod choice;
mod decide;
mod environment;
pub mod facts;
mod identity;
mod jax_cache;
mod launchers;
pub mod limits;
mod mounted;
mod patch;
mod program;
mod review;
mod subject;
mod treatment;
mod undo;

pub use annotations::BadInput;
pub use changes::ContainerDecision;
pub use decide::{Decision, decide};
pub use review::{Admission, admit, read_pod};
pub use treatment::COMPLETION_INDEX;
