//! Advertises devices to the kubelet and the scheduler.

pub mod advertiser;
pub mod device_table;
pub mod holds;
pub mod kubelet;
pub mod server;
