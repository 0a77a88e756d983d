//! Traces, and what sizing and planning would make of them.

pub mod card;
mod history;
pub mod queues;
pub mod replay;
pub mod trace;
