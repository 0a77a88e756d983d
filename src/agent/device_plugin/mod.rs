//! Advertises devices to the kubelet and the scheduler.
//!
//! The `advertiser` decides what is listed and counted, and reaches the outside only through
//! `node_port`. The `server` answers the kubelet from the `device_table`, which the two share.

pub mod advertiser;
pub mod device_list;
pub mod device_table;
pub mod holds;
pub mod kubelet;
pub mod live_node;
pub mod node_port;
mod server;
pub mod service;
