//! A trace's runs as a queue, on cards that are shared in several ways.

pub mod carved;
pub mod fixed;
pub mod pooled;
pub mod queue;
