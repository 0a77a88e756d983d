//! `migfit doctor`: checks the installation or this machine, and says how to mend what is wrong.

mod agents;
mod callers;
mod finding;
mod gather;
mod installation;
mod kueue;
mod local_cards;
mod machine;
mod nodes;
mod quotas;
mod remedies;
mod runtime;
mod trial;
mod versions;

use std::path::PathBuf;

use anyhow::{Result, ensure};

use self::finding::{Finding, Level};
use super::Format;
use super::cluster::Connection;

#[derive(clap::Args)]
pub struct Args {
    /// Check this machine's driver, cards and privileges, and ask no cluster
    #[arg(long)]
    local: bool,
    /// As --local, and make and destroy one slice in free room on an idle card
    #[arg(long)]
    carve: bool,
    /// Holds this machine's driver library, in lib64 or the like [default: where the system's loader looks]
    #[arg(long, value_name = "DIR", env = "MIGFIT_DRIVER_ROOT")]
    driver_root: Option<PathBuf>,
    /// Where this machine's kubelet says which devices are on offer
    #[arg(
        long,
        value_name = "FILE",
        default_value = "/var/lib/kubelet/pod-resources/kubelet.sock"
    )]
    pod_resources_socket: PathBuf,
    /// Holds the sockets of this machine's device plugins
    #[arg(
        long,
        value_name = "DIR",
        default_value = "/var/lib/kubelet/device-plugins"
    )]
    device_plugin_dir: PathBuf,
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: &Args) -> Result<()> {
    let findings = super::block_on(async {
        if args.local || args.carve {
            return machine::check(args).await;
        }
        let installed = gather::installation(&args.connection.client().await?).await?;
        Ok(check_cluster(&installed))
    })?;
    super::print(&match args.output {
        None => findings.iter().map(Finding::to_string).collect(),
        Some(format) => format.write(&findings)?,
    })?;
    let problems = findings
        .iter()
        .filter(|finding| finding.level == Level::Problem)
        .count();
    ensure!(
        problems == 0,
        "found {}",
        super::table::count(problems, "problem")
    );
    Ok(())
}

fn check_cluster(installed: &gather::Installation) -> Vec<Finding> {
    let mut findings = [
        installation::check(installed),
        nodes::check(installed),
        kueue::check(installed),
        vec![versions::of_cluster(installed)],
    ]
    .concat();
    // The API server's errors can quote the webhook's address.
    let path = installed
        .webhook_service()
        .and_then(|service| service.path.as_deref());
    if let Some(path) = path.filter(|path| path.starts_with("/mutate/")) {
        for finding in &mut findings {
            finding.message = finding.message.replace(path, "/mutate/TOKEN");
        }
    }
    findings
}

#[cfg(test)]
mod tests;
