//! What the leader does.

pub mod advice;
pub mod agent_watchdog;
pub mod announce;
pub mod eviction;
pub mod history;
pub mod job_resize;
mod layouts;
pub mod planning;
pub mod recording;
mod results;
mod run_event;
