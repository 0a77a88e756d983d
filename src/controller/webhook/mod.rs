//! The mutating admission webhook: its HTTP server, its certificate, and who may call it.

pub mod callers;
pub mod cert_rotator;
mod certificate;
pub mod check;
pub mod server;
#[cfg(test)]
mod tests;
pub mod tls;
mod workloads;
