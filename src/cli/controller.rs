use std::net::SocketAddr;

use anyhow::Result;

use crate::controller::{self, Settings};

#[derive(clap::Args)]
pub struct Args {
    /// The namespace that migfit is installed in
    #[arg(long, env = "POD_NAMESPACE")]
    namespace: String,
    /// The name of the Service, the Secret, the Lease and the webhook configuration
    #[arg(long, default_value = "migfit")]
    name: String,
    /// This replica's name in the leader election
    #[arg(long, env = "POD_NAME")]
    identity: String,
    #[arg(long, value_name = "ADDRESS", default_value = "0.0.0.0:8443")]
    webhook_address: SocketAddr,
    /// Serves /livez and /readyz
    #[arg(long, value_name = "ADDRESS", default_value = "0.0.0.0:8080")]
    health_address: SocketAddr,
    /// A certificate is renewed after half of this
    #[arg(long, value_name = "DURATION", default_value = "2160h", value_parser = super::positive_duration)]
    certificate_lifetime: jiff::SignedDuration,
}

pub fn run(args: Args) -> Result<()> {
    let Args { namespace, name, identity, webhook_address, health_address, certificate_lifetime } = args;
    let settings =
        Settings { namespace, name, identity, webhook_address, health_address, certificate_lifetime };
    super::daemon::run(async |client, stop| controller::run(client, settings, stop).await)
}
