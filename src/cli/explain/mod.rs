//! `migfit explain`: the webhook's own decision, on a file.

mod in_file;
mod report;
mod source;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use kube::ResourceExt;
use serde_json::{Value, json};

use self::in_file::FileObjects;
use self::source::ClusterSource;
use super::Format;
use super::manifest::{self, WorkloadPod};
use crate::admission;
use crate::api::names;
use crate::device::{Model, catalog};
use crate::policy::Policy;
use crate::text::one_line;
use crate::units::Mib;

const MOST_LOAD: f64 = 1000.0;

#[derive(clap::Args)]
pub struct Args {
    /// YAML or JSON, with one or more objects; - is standard input
    #[arg(short, long = "filename", value_name = "FILE")]
    file: PathBuf,
    /// Ask no cluster: assume this card, such as a100-80gb, with MIG on and in enforce mode
    #[arg(long, value_name = "KEY", value_parser = known_model)]
    gpu: Option<Model>,
    /// Assume that earlier runs of this pod peaked here, such as 6Gi
    #[arg(long, value_name = "MEMORY", value_parser = Mib::from_user)]
    peak: Option<Mib>,
    /// How many agreeing runs --peak stands for
    #[arg(long, value_name = "N", requires = "peak", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1000))]
    runs: u16,
    /// Assume that this share of the cards is held or asked for, such as 0.8 or 80% [default: the cluster's; with --gpu, show the least device]
    #[arg(long, value_name = "SHARE", value_parser = load_share, allow_negative_numbers = true)]
    load: Option<f64>,
    /// Assume this policy for the namespace: balanced or smallest
    #[arg(long, value_name = "NAME", value_parser = super::known_policy)]
    policy: Option<Policy>,
    /// For objects that name no namespace [default: the kubeconfig's]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Print the mutated manifest instead
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    connection: super::cluster::Connection,
}

pub(super) fn known_model(key: &str) -> Result<Model> {
    let keys = || {
        catalog::models()
            .into_iter()
            .map(|(key, _)| key)
            .collect::<Vec<_>>()
            .join(", ")
    };
    catalog::model(&key.to_ascii_lowercase())
        .ok_or_else(|| anyhow!("the known cards are {}", keys()))
}

fn load_share(text: &str) -> Result<f64, &'static str> {
    let (number, whole) = match text.trim().strip_suffix('%') {
        Some(percent) => (percent.trim(), 100.0),
        None => (text.trim(), 1.0),
    };
    let share = number.parse::<f64>().map(|number| number / whole);
    share
        .ok()
        .filter(|share| (0.0..=MOST_LOAD).contains(share))
        .ok_or("a load is a share of the cards from 0 to 1000, such as 0.8 or 80%; above 1, pods queue")
}

pub fn run(args: &Args) -> Result<()> {
    let in_file = || args.file.display().to_string();
    let mut objects = manifest::read(&args.file).with_context(in_file)?;
    let mut reports = Vec::new();
    super::block_on(async {
        let source = match &args.gpu {
            Some(model) => ClusterSource::Assumed(model, args.load),
            None => ClusterSource::connect(&args.connection, args.load).await?,
        };
        let namespace = args.namespace.as_deref().or(source.default_namespace());
        let others = FileObjects::new(&objects, namespace);
        for object in &mut objects {
            reports.extend(explain(object, &others, &source, args).await?);
        }
        Ok(())
    })?;
    if reports.is_empty() {
        let found = objects
            .first()
            .map(|object| format!(", only {}", manifest::title(object)))
            .unwrap_or_default();
        bail!(
            "{}: there is no {} in it{found}",
            in_file(),
            manifest::kinds()
        );
    }
    super::print(&match args.output {
        None => reports.join("\n"),
        Some(Format::Yaml) => super::to_yaml(&objects)?,
        Some(Format::Json) => format!("{:#}\n", one_document(objects)),
    })
}

/// Changes the object as the webhook would change its pod. Absent if it has no pod.
async fn explain(
    object: &mut Value,
    others: &FileObjects,
    source: &ClusterSource<'_>,
    args: &Args,
) -> Result<Option<String>> {
    let title = manifest::title(object);
    let place = || format!("{}: {title}", args.file.display());
    let Some(template) = WorkloadPod::of(object).with_context(place)? else {
        return Ok(None);
    };
    let (pod, unknown_fields) = admission::read_pod(&template.pod).with_context(place)?;
    if !admission::concerns_gpus(&pod) {
        return Ok(Some(format!(
            "{title}\n  Unchanged: no container asks for a GPU.\n"
        )));
    }
    let namespace = template
        .namespace
        .as_ref()
        .unwrap_or(&others.default_namespace);
    let mut cluster = source.snapshot(namespace, &pod, others).await?;
    cluster.owner = template.owner(&pod);
    if let Some(policy) = args.policy {
        let annotations = Arc::make_mut(&mut cluster.namespace).annotations_mut();
        annotations.insert(names::POLICY.into(), policy.to_string());
    }
    if let Some(peak) = args.peak {
        cluster = source::assuming_peak(cluster, peak, args.runs.into());
    }

    // As in the cluster, bad input leaves the pod unchanged, and says why.
    let (report, warnings) = match admission::admit(&template.pod, &pod, &cluster) {
        Ok((pod, decision)) => {
            template.write_back(pod, object);
            (report::describe(&decision), decision.warnings)
        }
        Err(error) => (
            "  Unchanged.\n".into(),
            vec![format!("left the pod unchanged: {error}")],
        ),
    };
    let warnings = warnings.into_iter().chain(unknown_fields);
    let warnings: String = warnings
        .map(|text| format!("  Warning: {}\n", one_line(&text, 400)))
        .collect();
    if args.output.is_some() && !warnings.is_empty() {
        eprint!("{title}\n{warnings}");
    }
    Ok(Some(format!("{title}\n{report}{warnings}")))
}

fn one_document(objects: Vec<Value>) -> Value {
    match <[Value; 1]>::try_from(objects) {
        Ok([object]) => object,
        Err(objects) => json!({"apiVersion": "v1", "kind": "List", "items": objects}),
    }
}
