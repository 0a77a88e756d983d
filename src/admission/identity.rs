//! Names the workload that a container belongs to.
//!
//! Stored histories are found by these names, so a change to the hash orphans them.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, Pod};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::annotations::Annotations;
use super::program::{self, is_managed};
use crate::api::names::{is_object_name, short_hash};
use crate::cluster::config_maps::{self, ConfigMaps};
use crate::cluster::history::Origin;
use crate::cluster::pods;
use crate::frameworks::{Argv, Program};

/// These differ from run to run and do not change the work.
const NOISY_VARIABLES: [&str; 8] = [
    "ARGO_NODE_ID",
    "ARGO_DEADLINE",
    "ARGO_WORKFLOW_NAME",
    "ARGO_WORKFLOW_UID",
    "JOB_COMPLETION_INDEX",
    "WANDB_NAME",
    "WANDB_RUN_ID",
    "MLFLOW_RUN_ID",
];
const CREDENTIAL_ENDINGS: [&str; 4] = ["_TOKEN", "_API_KEY", "_PASSWORD", "_SECRET"];
const NOISY_FLAGS: [&str; 4] = ["--exp-name", "--exp_name", "--run-name", "--run_name"];

pub const NEXTFLOW_PROCESS: &str = "nextflow.io/processName";

/// With a `shape`, the program's memory follows from that and its size, whatever else differs.
pub fn workload_name(
    pod: &Pod,
    container: &Container,
    program: &Program,
    annotations: &Annotations,
    shape: Option<&str>,
    config_maps: &ConfigMaps,
) -> String {
    let Some(given) = &annotations.workload else {
        let image_name = program.repository().rsplit('/').next().unwrap_or_default();
        let (group, scripts) = (launcher_group(pod), scripts(pod, program));
        return match (shape, group) {
            (Some(shape), group) => hashed(
                image_name,
                &json!([program.image, shape, group, scripts]).to_string(),
            ),
            (None, Some(group)) => hashed(
                &format!("{image_name}-{group}"),
                &json!([program.image, group + &scripts]).to_string(),
            ),
            (None, None) => hashed(
                image_name,
                &fingerprint(pod, container, program, config_maps),
            ),
        };
    };
    let name = match pods::gpu_containers(pod).count() {
        2.. if !annotations.workload_is_own => format!("{given}-{}", container.name),
        _ => given.clone(),
    };
    if is_object_name(&name) {
        name
    } else {
        hashed(&name, &name)
    }
}

/// What a launcher calls the step, where each task's own spec is unique and hides its input.
pub fn launcher_group(pod: &Pod) -> Option<String> {
    let argo_step =
        argo_template(pod).filter(|template| template["inputs"]["artifacts"].get(0).is_some());
    pod.labels()
        .get(NEXTFLOW_PROCESS)
        .cloned()
        .or_else(|| Some(argo_step?["name"].as_str()?.to_owned()))
}

/// Newer versions of Argo give it to their init container alone.
fn argo_template(pod: &Pod) -> Option<Value> {
    let mut variables = pods::containers(pod).flat_map(|container| container.env.iter().flatten());
    serde_json::from_str(
        variables
            .find(|variable| variable.name == "ARGO_TEMPLATE")?
            .value
            .as_ref()?,
    )
    .ok()
}

/// What is run, without what it is run on.
fn scripts(pod: &Pod, program: &Program) -> String {
    let files = program
        .argv
        .joined_words()
        .filter(|word| word.ends_with(".py") || word.ends_with(".sh"));
    let inline = argo_template(pod)
        .and_then(|template| Some(template["script"]["source"].as_str()?.to_owned()));
    files
        .filter_map(|file| file.rsplit('/').next())
        .chain(inline.as_deref())
        .flat_map(|script| [" ", script])
        .collect()
}

pub fn origin(container: &Container, program: &Program) -> Origin {
    let secrets: Vec<_> = container
        .env_from
        .iter()
        .flatten()
        .filter_map(|source| source.secret_ref.as_ref())
        .collect();
    let first = program
        .argv
        .joined_words()
        .next()
        .and_then(|word| word.rsplit('/').next());
    let is_direct = secrets.is_empty()
        && first.is_none_or(|name| name.starts_with("python") || name.starts_with('-'));
    let launch = if is_direct {
        String::new()
    } else {
        short_hash(&json!([quiet_words(&program.argv), secrets]).to_string())
    };
    Origin {
        image: short_hash(&program.image),
        launch,
        reads_secrets: !secrets.is_empty(),
    }
}

/// Whether the command uses a variable whose value only the kubelet knows, such as the pod's name.
pub fn command_uses_hidden_value(program: &Program) -> bool {
    let hidden = program
        .env
        .iter()
        .filter(|(name, value)| *value == Program::HIDDEN && changes_the_work(name, value));
    // A run's own name may well hold the date.
    let command = quiet_words(&program.argv).join(" ");
    let mut names = hidden
        .map(|(name, _)| name.as_str())
        .chain(["HOSTNAME", "hostname", "date"]);
    names.any(|name| {
        ["$", "$(", "${", "`"]
            .iter()
            .any(|opening| command.contains(&format!("{opening}{name}")))
    })
}

fn fingerprint(
    pod: &Pod,
    container: &Container,
    program: &Program,
    config_maps: &ConfigMaps,
) -> String {
    let env: BTreeMap<_, _> = program
        .env
        .iter()
        .filter(|(name, value)| changes_the_work(name, value))
        .collect();
    let keyed_secrets = container
        .env
        .iter()
        .flatten()
        .filter(|variable| env.contains_key(&variable.name))
        .filter_map(|variable| {
            let secret = variable.value_from.as_ref()?.secret_key_ref.as_ref()?;
            Some(format!("{}/{}", secret.name, secret.key))
        });
    let whole_secrets = container
        .env_from
        .iter()
        .flatten()
        .filter_map(|source| Some(source.secret_ref.as_ref()?.name.clone()));
    let secrets: Vec<_> = keyed_secrets.chain(whole_secrets).collect();
    let contents = |name: &String| {
        config_maps
            .get(name)
            .map(|config_map| (&config_map.data, &config_map.binary_data))
    };
    let mounted: Vec<_> = config_maps::mounted_by(pod, container)
        .iter()
        .map(contents)
        .collect();
    let command = quiet_words(&program.argv);
    json!([
        program.image,
        command,
        container.working_dir,
        env,
        secrets,
        mounted,
        data_sources(pod, container, config_maps)
    ])
    .to_string()
}

/// One command can be given other input by another volume, or by an init container that fetches it.
fn data_sources(pod: &Pod, container: &Container, config_maps: &ConfigMaps) -> Vec<String> {
    let volumes = container
        .volume_mounts
        .iter()
        .flatten()
        .filter_map(|mount| {
            let volume = pod
                .spec
                .as_ref()?
                .volumes
                .as_ref()?
                .iter()
                .find(|volume| volume.name == mount.name)?;
            let claim = volume
                .persistent_volume_claim
                .as_ref()
                .map(|source| &source.claim_name);
            let source = claim
                .or(volume.host_path.as_ref().map(|source| &source.path))
                .or(volume.nfs.as_ref().map(|source| &source.path));
            let is_other_data = volume.csi.is_some()
                || volume.image.is_some()
                || volume.secret.is_some()
                || volume.git_repo.is_some();
            let source = source
                .cloned()
                .or_else(|| is_other_data.then(|| json!(volume).to_string()))?;
            Some(format!(
                "{source}/{}",
                mount
                    .sub_path
                    .as_deref()
                    .or(mount.sub_path_expr.as_deref())
                    .unwrap_or_default()
            ))
        });
    let mounts_of = |container: &Container| {
        container
            .volume_mounts
            .iter()
            .flatten()
            .map(|mount| mount.name.clone())
            .collect::<Vec<_>>()
    };
    // The API server mounts its token in every container.
    let shares_a_volume = |init: &&Container| {
        mounts_of(init)
            .iter()
            .any(|name| !name.starts_with("kube-api-access") && mounts_of(container).contains(name))
    };
    let inits = pod
        .spec
        .iter()
        .flat_map(|spec| spec.init_containers.iter().flatten())
        .filter(shares_a_volume);
    let fetches = inits.map(|init| {
        let Program {
            image,
            argv,
            mut env,
            ..
        } = program::program(pod, init, config_maps);
        env.retain(|name, value| changes_the_work(name, value));
        json!([image, quiet_words(&argv), env]).to_string()
    });
    volumes.chain(fetches).collect()
}

fn changes_the_work(variable: &str, value: &str) -> bool {
    // MAX_TOKEN=512 is no credential.
    let is_credential = CREDENTIAL_ENDINGS
        .iter()
        .any(|ending| variable.ends_with(ending))
        && value.parse::<u32>().is_err();
    !(is_managed(variable) || NOISY_VARIABLES.contains(&variable) || is_credential)
}

fn quiet_words(argv: &Argv) -> Vec<&str> {
    let mut words = argv.joined_words();
    let mut kept = Vec::new();
    while let Some(word) = words.next() {
        match word.split_once('=') {
            Some((flag, _)) if NOISY_FLAGS.contains(&flag) => {}
            None if NOISY_FLAGS.contains(&word) => drop(words.next()),
            _ => kept.push(word),
        }
    }
    kept
}

fn hashed(readable: &str, identity: &str) -> String {
    let lower = readable.to_ascii_lowercase();
    let parts: Vec<_> = lower
        .split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|part| !part.is_empty())
        .collect();
    let slug: String = parts.join("-").chars().take(40).collect();
    match slug.trim_end_matches('-') {
        "" => format!("workload-{}", short_hash(identity)),
        slug => format!("{slug}-{}", short_hash(identity)),
    }
}
