//! The Job that a campaign's Jobs are made from.

use anyhow::{Context, Result, anyhow, ensure};
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::admission;
use crate::api::kueue;
use crate::api::names::{self, is_object_name, short_hash};
use crate::cluster::pods;
use crate::frameworks::alphafold3::{Command, SCRIPT, split_flag};
use crate::frameworks::{Argv, Program, SpecEnv};

/// Each stage sets these itself, and the paths.
const STAGE_FLAGS: [&str; 4] = [
    "run_inference",
    "norun_inference",
    "run_data_pipeline",
    "norun_data_pipeline",
];
/// A pod's host name is its Job's, with the stage, the bucket and the index.
const LONGEST_NAME: usize = 36;
const DEFAULT_RETRIES: u64 = 2;

pub struct JobTemplate {
    job: Value,
    name: String,
    /// The index of the container that asks for a GPU.
    pub container: usize,
    words: Vec<String>,
    pub input_dir: Option<String>,
    pub output_dir: String,
    pub buckets: Vec<u64>,
    pub workload: String,
    pub is_queued_by_kueue: bool,
}

impl JobTemplate {
    pub fn new(objects: Vec<Value>) -> Result<Self> {
        let [mut job] = <[Value; 1]>::try_from(objects)
            .map_err(|all| anyhow!("it has {} objects, not one Job", all.len()))?;
        ensure!(
            job["kind"] == "Job" && job["spec"]["template"].is_object(),
            "it is no Job with a spec.template"
        );
        let name = job["metadata"]["name"]
            .as_str()
            .or(job["metadata"]["generateName"].as_str())
            .unwrap_or_default();
        let name = name.trim_end_matches('-').to_owned();
        ensure!(
            is_object_name(&name) && name.len() <= LONGEST_NAME,
            "its name must be up to {LONGEST_NAME} lower-case letters, digits and dashes"
        );
        let (pod, _) = admission::read_pod(&job["spec"]["template"])?;
        let containers = pod
            .spec
            .iter()
            .flat_map(|spec| spec.containers.iter().enumerate());
        let with_gpus: Vec<_> = containers
            .filter(|(_, container)| !pods::container_gpus(container).is_empty())
            .collect();
        let [(index, container)] = with_gpus[..] else {
            anyhow::bail!("exactly one of its containers must ask for a GPU")
        };

        let mut given: Vec<_> = [&container.command, &container.args]
            .into_iter()
            .flatten()
            .flatten()
            .cloned()
            .collect();
        if given.first().is_some_and(|word| word.starts_with('-')) {
            given.splice(0..0, ["python".to_owned(), SCRIPT.to_owned()]);
        }
        ensure!(
            given
                .iter()
                .any(|word| word.ends_with(SCRIPT) && !word.contains(' ')),
            "its command must run {SCRIPT} with each flag as an argument of its own, not inside a shell string"
        );
        let command = Command::of(&Program::new(
            String::new(),
            Argv(given.clone()),
            SpecEnv::new(),
        ));
        let buckets = command
            .buckets()
            .context("its --buckets is no list of numbers")?;
        let TemplateCommand {
            words,
            input_dir,
            output_dir,
        } = TemplateCommand::of(given);
        let output_dir = output_dir.context("its command has no --output_dir")?;
        let shape = short_hash(&format!("{:?} {}", container.image, command.shape()));
        let workload = pod
            .annotations()
            .get(names::WORKLOAD)
            .cloned()
            .unwrap_or(format!("{name}-{shape}"));
        // These would outrank each bucket's own size.
        let annotations = job
            .pointer_mut("/spec/template/metadata/annotations")
            .and_then(Value::as_object_mut);
        if let Some(annotations) = annotations {
            annotations
                .retain(|key, _| !key.starts_with(names::SIZE) && !key.starts_with(names::MEMORY));
        }
        let mut labels = job["metadata"]["labels"]
            .as_object()
            .into_iter()
            .flat_map(|labels| labels.keys());
        let is_queued_by_kueue = labels.any(|label| label.starts_with(kueue::PREFIX));
        Ok(Self {
            job,
            name,
            container: index,
            words,
            input_dir,
            output_dir,
            buckets,
            workload,
            is_queued_by_kueue,
        })
    }

    /// An Indexed Job in which `script` runs the command on one of the files.
    pub fn job(
        &self,
        stage: &str,
        ending: &str,
        script: &str,
        flags: &[String],
        folder: &str,
        files: &[String],
    ) -> Value {
        let mut job = self.job.clone();
        let spec = &self.job["spec"];
        let retries = spec["backoffLimitPerIndex"]
            .as_u64()
            .or(spec["backoffLimit"].as_u64())
            .unwrap_or(DEFAULT_RETRIES);
        let labels = json!({"migfit.io/campaign": self.name, "migfit.io/stage": stage});
        let changes = json!({
            "metadata": {"name": format!("{}-{stage}{ending}", self.name), "generateName": null, "labels": labels},
            "spec": {
                "completionMode": "Indexed",
                "completions": files.len(),
                "parallelism": spec["parallelism"].as_u64().unwrap_or(u64::MAX).min(files.len() as u64),
                // One bad input must not end the rest.
                "backoffLimit": null,
                "backoffLimitPerIndex": retries,
                "template": {"spec": {"restartPolicy": "Never"}},
            },
        });
        json_patch::merge(&mut job, &changes);
        let command = json!({"command": ["sh", "-c", script, stage], "args": ([&self.words, flags].concat())});
        json_patch::merge(self.container_in(&mut job), &command);
        self.set_variable(&mut job, "FOLD_FOLDER", folder);
        self.set_variable(
            &mut job,
            "FOLD_INPUTS",
            &files.join("\n").replace('$', "$$"),
        );
        job
    }

    fn container_in<'a>(&self, job: &'a mut Value) -> &'a mut Value {
        &mut job["spec"]["template"]["spec"]["containers"][self.container]
    }

    pub fn set_variable(&self, job: &mut Value, name: &str, value: &str) {
        let container = self.container_in(job);
        let others = container["env"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|variable| variable["name"] != name);
        container["env"] = others
            .cloned()
            .chain([json!({"name": name, "value": value})])
            .collect();
    }
}

/// The template's command, with what each stage sets itself taken out.
#[derive(Default)]
struct TemplateCommand {
    words: Vec<String>,
    input_dir: Option<String>,
    output_dir: Option<String>,
}

impl TemplateCommand {
    fn of(given: Vec<String>) -> Self {
        let mut command = Self::default();
        let mut given = given.into_iter();
        while let Some(word) = given.next() {
            let mut value =
                |attached: Option<&str>| attached.map(String::from).or_else(|| given.next());
            match split_flag(&word) {
                Some(("input_dir", attached)) => command.input_dir = value(attached),
                Some(("output_dir", attached)) => command.output_dir = value(attached),
                Some(("json_path", attached)) => drop(value(attached)),
                Some((name, _)) if STAGE_FLAGS.contains(&name) => {}
                _ => command.words.push(word),
            }
        }
        command
    }
}
