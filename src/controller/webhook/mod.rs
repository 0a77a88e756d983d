//! The mutating admission webhook: its HTTP server and its certificate.

mod certificate;
pub mod server;
#[cfg(test)]
mod tests;
pub mod tls;
