//! Measures the GPU memory that containers use.

pub mod cgroup;
pub mod checkpoint;
pub mod probe;
pub mod process;
pub mod process_peaks;
pub mod run_tracker;
pub mod sampler;
pub mod standalone;
