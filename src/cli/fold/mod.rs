//! `migfit fold`: an AlphaFold 3 campaign as Jobs, so that no GPU waits for a search.

mod template;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use self::template::JobTemplate;
use super::tokens::{TokenCount, count_all};
use crate::api::names::{self, NVIDIA_VISIBLE_DEVICES};
use crate::device::Resource;

/// The inputs are listed in one variable, which Linux limits to 128 KiB.
const MOST_INPUTS_IN_A_JOB: usize = 400;

/// Each takes its index's line of the list. Kubernetes turns `$$` into `$`.
const SEARCH: &str = r#"line=$$(printf '%s\n' "$FOLD_INPUTS" | sed -n "$$((JOB_COMPLETION_INDEX + 1))p")
exec "$@" --json_path="$FOLD_FOLDER/$line"
"#;
/// Versions differ in whether they keep a name's case, and a search that was retried gets a dated folder.
const INFERENCE: &str = r#"line=$$(printf '%s\n' "$FOLD_INPUTS" | sed -n "$$((JOB_COMPLETION_INDEX + 1))p")
found=$$(find "$FOLD_FOLDER" -maxdepth 2 -iname "$line" | sort | tail -n 1)
test -n "$found" || echo "The search has not written $line." >&2
test -n "$found" || exit 1
exec "$@" --json_path="$found"
"#;

#[derive(clap::Args)]
pub struct Args {
    /// A folder of *.json inputs
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// A Job that runs run_alphafold.py on one GPU, with --input_dir and --output_dir as its pods see them
    #[arg(long, value_name = "FILE")]
    template: PathBuf,
    /// Print one stage alone [default: both, with inference suspended]
    #[arg(long)]
    stage: Option<Stage>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Stage {
    Search,
    Inference,
}

pub fn run(args: &Args) -> Result<()> {
    let template = super::manifest::read(&args.template).and_then(JobTemplate::new);
    let template = template.with_context(|| args.template.display().to_string())?;
    ensure!(
        args.stage.is_some() || !template.is_queued_by_kueue,
        "Kueue would resume inference before the search has run: print one --stage at a time"
    );
    ensure!(
        args.folder.is_dir(),
        "{}: it is no folder",
        args.folder.display()
    );
    let rows = count_all(&args.folder, &template.buckets)?;
    let by_bucket = data_files_by_bucket(&rows)?;
    let searched = format!("{}/search", template.output_dir.trim_end_matches('/'));
    let mut jobs = Vec::new();
    if args.stage != Some(Stage::Inference) {
        let input_dir = match &template.input_dir {
            Some(folder) => folder.clone(),
            None => std::path::absolute(&args.folder)?.display().to_string(),
        };
        let flags = [
            "--norun_inference".to_owned(),
            format!("--output_dir={searched}"),
        ];
        for (part, files) in parts(&file_names(&rows)?) {
            jobs.push(without_gpu(
                template.job("search", &part, SEARCH, &flags, &input_dir, files),
                &template,
            ));
        }
    }
    for (bucket, files) in by_bucket
        .iter()
        .filter(|_| args.stage != Some(Stage::Search))
    {
        let flags = [
            "--norun_data_pipeline".to_owned(),
            format!("--output_dir={}", template.output_dir),
        ];
        for (part, files) in parts(files) {
            let mut job = template.job(
                "inference",
                &format!("-{bucket}{part}"),
                INFERENCE,
                &flags,
                &searched,
                files,
            );
            let annotations =
                json!({names::SIZE: bucket.to_string(), names::WORKLOAD: template.workload});
            json_patch::merge(
                &mut job,
                &json!({"spec": {"template": {"metadata": {"annotations": annotations}}}}),
            );
            if args.stage.is_none() {
                job["spec"]["suspend"] = true.into();
            }
            jobs.push(job);
        }
    }
    super::print(&super::to_yaml(&jobs)?)
}

/// Each with the ending of its Job's name.
fn parts(files: &[String]) -> impl Iterator<Item = (String, &[String])> {
    let ending = |index| {
        if index == 0 {
            String::new()
        } else {
            format!("-{}", index + 1)
        }
    };
    files
        .chunks(MOST_INPUTS_IN_A_JOB)
        .enumerate()
        .map(move |(index, part)| (ending(index), part))
}

fn file_names(rows: &[TokenCount]) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for row in rows {
        ensure!(
            !row.file.contains(['\n', char::REPLACEMENT_CHARACTER]),
            "{:?}: its name is not one line of UTF-8",
            row.file
        );
        names.extend(
            Path::new(&row.file)
                .file_name()
                .map(|name| name.to_string_lossy().into_owned()),
        );
    }
    names.dedup();
    Ok(names)
}

/// What the search writes for each job: AlphaFold 3 names it after the job, not the file.
fn data_files_by_bucket(rows: &[TokenCount]) -> Result<BTreeMap<u64, Vec<String>>> {
    let mut by_bucket = BTreeMap::<_, Vec<_>>::new();
    let mut taken = BTreeMap::new();
    for row in rows {
        let mut name = row.name.replace(' ', "_");
        name.retain(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
        ensure!(
            !name.is_empty(),
            "{}: a job's name needs a letter or a digit in ASCII",
            row.file
        );
        if let Some(other) = taken.insert(name.to_ascii_lowercase(), &row.file) {
            bail!(
                "{other} and {}: two jobs are called {name}, and one's results would replace the other's",
                row.file
            );
        }
        by_bucket
            .entry(row.bucket)
            .or_default()
            .push(format!("{name}_data.json"));
    }
    Ok(by_bucket)
}

fn without_gpu(mut job: Value, template: &JobTemplate) -> Value {
    let mut drop_keys = |pointer: &str, is_dropped: &dyn Fn(&str) -> bool| {
        let map = job
            .pointer_mut(&format!("/spec/template/{pointer}"))
            .and_then(Value::as_object_mut);
        if let Some(map) = map {
            map.retain(|key, _| !is_dropped(key));
        }
    };
    for list in ["limits", "requests"] {
        drop_keys(
            &format!("spec/containers/{}/resources/{list}", template.container),
            &|key| Resource::parse(key).is_some(),
        );
    }
    drop_keys("spec/nodeSelector", &|key| key.starts_with("nvidia.com/"));
    drop_keys("metadata/annotations", &|key| {
        key.starts_with(names::PREFIX)
    });
    // CUDA images ask for all GPUs, and NVIDIA's runtime would oblige.
    template.set_variable(&mut job, NVIDIA_VISIBLE_DEVICES, "void");
    job
}
