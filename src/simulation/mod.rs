//! Traces, and what sizing and planning would make of them.

pub mod card;
pub mod queues;
pub mod replay;
pub mod trace;
