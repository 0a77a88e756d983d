//! Names the workload that a container belongs to.
//!
//! Stored histories are found by these names, so a change to the hash orphans them.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, Pod, VolumeMount};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::annotations::Annotations;
use super::program::{self, is_managed};
use crate::api::names::{is_object_name, short_hash};
use crate::cluster::config_maps::{self, ConfigMaps};
use crate::cluster::history::Origin;
use crate::cluster::pods;
use crate::frameworks::{Argv, Program, SpecValue};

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

/// What stands in a hash for a value that cannot be seen.
const HIDDEN_IN_HASH: &str = "<hidden>";

const NEXTFLOW_PROCESS: &str = "nextflow.io/processName";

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
        let scripts = scripts(pod, program);
        return match (shape, launcher_group(pod)) {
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
    let variables = work_variables(program).into_keys();
    let hidden = variables.filter(|name| program.env.get(*name) == Some(&SpecValue::Hidden));
    // A run's own name may well hold the date.
    let command = quiet_words(&program.argv).join(" ");
    let mut names = hidden.chain(["HOSTNAME", "hostname", "date"]);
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
    let env = work_variables(program);
    let keyed_secrets = container
        .env
        .iter()
        .flatten()
        .filter(|variable| env.contains_key(variable.name.as_str()))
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
    let mounts = container.volume_mounts.iter().flatten();
    let mut sources: Vec<_> = mounts
        .filter_map(|mount| mounted_data(pod, mount))
        .collect();
    for init in pod
        .spec
        .iter()
        .flat_map(|spec| spec.init_containers.iter().flatten())
    {
        if share_a_volume(init, container) {
            let fetch = program::program(pod, init, config_maps);
            sources.push(
                json!([
                    fetch.image,
                    quiet_words(&fetch.argv),
                    work_variables(&fetch)
                ])
                .to_string(),
            );
        }
    }
    sources
}

/// Absent for a volume that brings no data of its own, such as an emptyDir.
fn mounted_data(pod: &Pod, mount: &VolumeMount) -> Option<String> {
    let volumes = pod.spec.as_ref()?.volumes.as_ref()?;
    let volume = volumes.iter().find(|volume| volume.name == mount.name)?;
    let source = if let Some(claim) = &volume.persistent_volume_claim {
        claim.claim_name.clone()
    } else if let Some(host_path) = &volume.host_path {
        host_path.path.clone()
    } else if let Some(nfs) = &volume.nfs {
        nfs.path.clone()
    } else if volume.csi.is_some()
        || volume.image.is_some()
        || volume.secret.is_some()
        || volume.git_repo.is_some()
    {
        json!(volume).to_string()
    } else {
        return None;
    };
    let sub_path = mount.sub_path.as_deref().or(mount.sub_path_expr.as_deref());
    Some(format!("{source}/{}", sub_path.unwrap_or_default()))
}

fn share_a_volume(a: &Container, b: &Container) -> bool {
    let is_in_b = |name: &str| {
        b.volume_mounts
            .iter()
            .flatten()
            .any(|mount| mount.name == name)
    };
    let mut names = a.volume_mounts.iter().flatten().map(|mount| &mount.name);
    // The API server mounts its token in every container.
    names.any(|name| !name.starts_with("kube-api-access") && is_in_b(name))
}

/// The variables that can change the work, as they are hashed.
fn work_variables(program: &Program) -> BTreeMap<&str, &str> {
    let mut variables = BTreeMap::new();
    for (name, value) in &program.env {
        let value = value.known().unwrap_or(HIDDEN_IN_HASH);
        // MAX_TOKEN=512 is no credential.
        let is_credential = CREDENTIAL_ENDINGS
            .iter()
            .any(|ending| name.ends_with(ending))
            && value.parse::<u32>().is_err();
        if !(is_managed(name) || NOISY_VARIABLES.contains(&name.as_str()) || is_credential) {
            variables.insert(name.as_str(), value);
        }
    }
    variables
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
