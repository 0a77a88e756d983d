//! The controller's flags.

use std::net::SocketAddr;

#[derive(Clone)]
pub struct ControllerSettings {
    pub namespace: String,
    /// Of the Service, the Secret, the Lease and the webhook configuration.
    pub name: String,
    pub identity: String,
    pub default_policy: crate::policy::Policy,
    pub preemption: bool,
    /// It prices Kueue's Workloads.
    pub kueue: bool,
    pub webhook_address: SocketAddr,
    /// The webhook answers only at the path in its configuration.
    pub check_path: bool,
    pub health_address: SocketAddr,
    pub certificate_lifetime: jiff::SignedDuration,
    /// A Secret that cert-manager fills. Without one, the controller makes its own certificate.
    pub certificate_secret: Option<String>,
}
