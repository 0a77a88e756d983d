//! Readers of pods, owners, nodes and quotas, and watches.

pub mod failures;
pub mod fleet;
pub mod history;
pub mod offers;
pub mod owner;
pub mod pods;
pub mod quota;
pub mod scheduling;
pub mod trim;
pub mod watch;

/// The HTTP status with which the API server refused a call.
pub fn refusal(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}
