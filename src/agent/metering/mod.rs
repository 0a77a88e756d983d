//! Measures the GPU memory that containers use.
//!
//! The `sampler` and the `probe` add to an `observation` of each container. The `run_tracker` joins
//! that with how the container ended and what its `logs` say, and the `checkpoint` keeps it on disk.

pub mod cgroup;
pub mod checkpoint;
pub mod logs;
pub mod observation;
pub mod probe;
pub mod probe_report;
mod process;
pub mod process_peaks;
mod run_tracker;
pub mod sampler;
pub mod standalone;
