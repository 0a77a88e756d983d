use std::net::SocketAddr;

use anyhow::Result;

use crate::controller::{self, ControllerSettings};
use crate::policy::Policy;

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
    /// For namespaces without migfit.io/policy: balanced or smallest
    #[arg(long, value_name = "NAME", default_value_t, value_parser = super::known_policy)]
    default_policy: Policy,
    /// Evict no pod to make room for a slice that a pod of higher priority waits for
    #[arg(long)]
    no_preemption: bool,
    /// Have Kueue charge a Job for its slices, where its ClusterQueue covers migfit.io/gpu-shares
    #[arg(long)]
    kueue: bool,
    #[arg(long, value_name = "ADDRESS", default_value = "0.0.0.0:8443")]
    webhook_address: SocketAddr,
    /// Answer only at the path in the webhook configuration, which can end in a token
    #[arg(long)]
    check_path: bool,
    /// Serves /livez, /readyz and /metrics
    #[arg(long, value_name = "ADDRESS", default_value = "0.0.0.0:8080")]
    health_address: SocketAddr,
    /// A certificate is renewed after half of this
    #[arg(long, value_name = "DURATION", default_value = "2160h", value_parser = super::positive_duration)]
    certificate_lifetime: jiff::SignedDuration,
    /// Serve the certificate that cert-manager keeps in this Secret, and write neither it nor the caBundle
    #[arg(long, value_name = "NAME", conflicts_with = "certificate_lifetime")]
    certificate_secret: Option<String>,
    #[command(flatten)]
    logs: super::daemon::Logs,
}

pub fn run(args: Args) -> Result<()> {
    let settings = ControllerSettings {
        namespace: args.namespace,
        name: args.name,
        identity: args.identity,
        default_policy: args.default_policy,
        preemption: !args.no_preemption,
        kueue: args.kueue,
        webhook_address: args.webhook_address,
        check_path: args.check_path,
        health_address: args.health_address,
        certificate_lifetime: args.certificate_lifetime,
        certificate_secret: args.certificate_secret,
    };
    super::daemon::run(&args.logs, async |client, supervisor| {
        controller::run(client, settings, supervisor).await
    })
}
