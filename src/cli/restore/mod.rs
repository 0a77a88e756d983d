//! `migfit restore`: has each agent put its cards back as it found them, then takes the node's label off.

mod progress;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use self::progress::{is_migfits, obstacles, plan};
use super::cluster::{Connection, list, plain};
use super::print;
use super::stranded::{self, Stranded, WaitingForSlices};
use crate::api::gpu_node::{GpuNode, GpuNodeStatus};
use crate::api::names::{MIG_LABEL, RESTORE, RESUME};
use crate::text::one_line;

/// How long the controller is given to replace the waiting pods, once the nodes are handed back.
const REPLACED_WITHIN: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    #[arg(
        value_name = "NODE",
        required_unless_present = "all",
        conflicts_with = "all"
    )]
    nodes: Vec<String>,
    /// Every node that has the label migfit.io/mig
    #[arg(long)]
    all: bool,
    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// How long to wait for busy slices. The agents go on after that
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = super::positive_duration)]
    timeout: jiff::SignedDuration,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: &Args) -> Result<()> {
    super::block_on(async {
        let client = args.connection.client().await?;
        let nodes = list(Api::<Node>::all(client.clone())).await?;
        let statuses = statuses(&client).await?;
        if let Some(name) = args
            .nodes
            .iter()
            .find(|name| nodes.iter().all(|node| node.name_any() != **name))
        {
            bail!("there is no node {:?}", one_line(name, 253));
        }
        let mut names = Vec::new();
        for node in nodes
            .iter()
            .filter(|node| args.all || args.nodes.contains(&node.name_any()))
        {
            let name = node.name_any();
            let status = statuses.get(&node.name_any());
            if args.all && is_migfits(node, status) && !node.labels().contains_key(MIG_LABEL) {
                print(&format!(
                    "{name}: left as it is, since its label was taken off. Name it to restore it\n"
                ))?;
            } else if is_migfits(node, status) {
                print(
                    &plan(status)
                        .iter()
                        .map(|line| format!("{name}: {line}\n"))
                        .collect::<String>(),
                )?;
                names.push(name);
            } else if !args.all {
                print(&format!(
                    "{name}: migfit does not serve it, and has changed nothing\n"
                ))?;
            }
        }
        if names.is_empty() && args.all {
            print("No node is labelled for migfit.\n")?;
        }
        if args.dry_run {
            let mut others = nodes;
            others.retain(|node| !names.contains(&node.name_any()));
            let waiting = WaitingForSlices::read(&client).await?;
            return print_stranded(
                &waiting.stranded(&others, &statuses),
                "The controller replaces",
            );
        }
        for name in &names {
            label(&client, name, Some(RESTORE)).await?;
        }
        wait(&client, names, args.timeout.unsigned_abs()).await?;
        print_stranded(
            &wait_for_replacements(&client).await?,
            "Do not uninstall before the controller has replaced",
        )?;
        if args.all {
            warn_of_suspended_jobs(&client).await?;
        }
        Ok(())
    })
}

async fn statuses(client: &Client) -> Result<BTreeMap<String, GpuNodeStatus>> {
    let gpu_nodes = list(Api::<GpuNode>::all(client.clone())).await?;
    Ok(gpu_nodes
        .into_iter()
        .filter_map(|gpu_node| Some((gpu_node.metadata.name?, gpu_node.status?)))
        .collect())
}

async fn label(client: &Client, node: &str, value: Option<&str>) -> Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"labels": {MIG_LABEL: value}}}));
    let patched = Api::<Node>::all(client.clone())
        .patch(node, &PatchParams::default(), &patch)
        .await;
    patched
        .map(drop)
        .map_err(plain)
        .with_context(|| format!("cannot label {node}"))
}

async fn wait(client: &Client, names: Vec<String>, timeout: Duration) -> Result<()> {
    let started = Instant::now();
    let mut said: BTreeMap<_, _> = names.into_iter().map(|name| (name, Vec::new())).collect();
    while !said.is_empty() {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let statuses = statuses(client).await?;
        for (name, before) in std::mem::take(&mut said) {
            let now = statuses.get(&name).map(obstacles).unwrap_or_default();
            if now.is_empty() {
                label(client, &name, None).await?;
                print(&format!("{name}: handed back\n"))?;
                continue;
            }
            let news = now.iter().filter(|line| !before.contains(*line));
            print(
                &news
                    .map(|line| format!("{name}: {line}\n"))
                    .collect::<String>(),
            )?;
            said.insert(name, now);
        }
        ensure!(
            said.is_empty() || started.elapsed() < timeout,
            "not yet handed back: {}. The agents go on; run this again to finish",
            said.keys().cloned().collect::<Vec<_>>().join(", ")
        );
    }
    Ok(())
}

/// Returns the pods that are left.
async fn wait_for_replacements(client: &Client) -> Result<Stranded> {
    let started = Instant::now();
    loop {
        let waiting = WaitingForSlices::read(client).await?;
        let nodes = list(Api::<Node>::all(client.clone())).await?;
        let stranded = waiting.stranded(&nodes, &statuses(client).await?);
        if stranded.replaceable.is_empty() || started.elapsed() >= REPLACED_WITHIN {
            return Ok(stranded);
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}

fn print_stranded(stranded: &Stranded, of_replaceable: &str) -> Result<()> {
    if let Some(pods) = stranded::describe(&stranded.replaceable) {
        print(&format!(
            "{of_replaceable} {pods}, since no node is left with the slice that it chose.\n"
        ))?;
    }
    if let Some(pods) = stranded::describe(&stranded.others) {
        print(&format!(
            "No node is left with the slice for {pods}, which migfit cannot replace. {}\n",
            stranded::REMEDY
        ))?;
    }
    Ok(())
}

async fn warn_of_suspended_jobs(client: &Client) -> Result<()> {
    let jobs = list(Api::<Job>::all(client.clone())).await?;
    for job in jobs
        .iter()
        .filter(|job| job.annotations().contains_key(RESUME))
    {
        let namespace = job.namespace().unwrap_or_default();
        let name = job.name_any();
        print(&format!(
            "Job {namespace}/{name} is suspended until migfit resumes it. Do not uninstall before that.\n"
        ))?;
    }
    Ok(())
}
