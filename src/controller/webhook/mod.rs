//! The mutating admission webhook: its HTTP server and its certificate.

pub mod cert_rotator;
mod certificate;
pub mod check;
pub mod server;
#[cfg(test)]
mod tests;
pub mod tls;
