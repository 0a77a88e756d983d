//! Names the workload that a container belongs to.
//!
//! Stored histories are found by these names, so a change to the hash orphans them.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, Pod, Volume};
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

/// Of a volume's spec. Any other key names a source of data.
const KEYS_OF_NO_DATA: [&str; 5] = ["name", "emptyDir", "configMap", "projected", "downwardAPI"];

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
        relation: None,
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

pub fn fingerprint(
    pod: &Pod,
    container: &Container,
    program: &Program,
    config_maps: &ConfigMaps,
) -> String {
    let contents = |name: &String| contents(name, config_maps);
    let mounted: Vec<_> = config_maps::mounted_by(pod, container)
        .iter()
        .map(contents)
        .collect();
    json!([
        program.image,
        quiet_words(&program.argv),
        container.working_dir,
        work_variables(program),
        secrets(container, program),
        mounted,
        data_sources(pod, container, config_maps)
    ])
    .to_string()
}

fn contents(name: &str, config_maps: &ConfigMaps) -> Value {
    json!(
        config_maps
            .get(name)
            .map(|config_map| (&config_map.data, &config_map.binary_data))
    )
}

/// The names of those that its variables come from.
fn secrets(container: &Container, program: &Program) -> Vec<String> {
    let env = work_variables(program);
    let keyed = container
        .env
        .iter()
        .flatten()
        .filter(|variable| env.contains_key(variable.name.as_str()))
        .filter_map(|variable| {
            let secret = variable.value_from.as_ref()?.secret_key_ref.as_ref()?;
            Some(format!("{}/{}", secret.name, secret.key))
        });
    let whole = container
        .env_from
        .iter()
        .flatten()
        .filter_map(|source| Some(source.secret_ref.as_ref()?.name.clone()));
    keyed.chain(whole).collect()
}

/// One command can be given other input by another volume, or by an init container that fetches it.
///
/// A kind of source adds nothing for a pod that has none of it, so that pod's name stays the same.
fn data_sources(pod: &Pod, container: &Container, config_maps: &ConfigMaps) -> Vec<String> {
    let own = mounted_data(pod, container, config_maps);
    let own_config_maps = config_maps::mounted_by(pod, container);
    let mut sources = own.clone();
    for init in pods::feeding_init_containers(pod, container) {
        let fetch = program::program(pod, init, config_maps);
        sources.push(
            json!([
                fetch.image,
                quiet_words(&fetch.argv),
                work_variables(&fetch)
            ])
            .to_string(),
        );
        if init.name == container.name {
            continue;
        }
        let data = mounted_data(pod, init, config_maps).into_iter();
        sources.extend(data.filter(|source| !own.contains(source)));
        for name in config_maps::mounted_by(pod, init).difference(&own_config_maps) {
            sources.push(contents(name, config_maps).to_string());
        }
        sources.extend(secrets(init, &fetch));
    }
    // A missing key already shows in the hash, as a value that cannot be seen.
    let missing = config_maps::missing(pod, container, config_maps);
    sources.extend(&missing - &config_maps::used_by_key(pod, container));
    sources
}

fn mounted_data(pod: &Pod, container: &Container, config_maps: &ConfigMaps) -> Vec<String> {
    let mut sources = Vec::new();
    for mount in container.volume_mounts.iter().flatten() {
        let Some(volume) = pods::volume(pod, mount) else {
            continue;
        };
        let sub_path = mount.sub_path.as_deref().or(mount.sub_path_expr.as_deref());
        let source = data_of(volume).or_else(|| chosen_keys(volume, sub_path, config_maps));
        sources.extend(source.map(|source| format!("{source}/{}", sub_path.unwrap_or_default())));
    }
    sources
}

/// Absent for a volume that brings no data from outside the pod, and for ConfigMaps.
fn data_of(volume: &Volume) -> Option<String> {
    if let Some(claim) = &volume.persistent_volume_claim {
        Some(claim.claim_name.clone())
    } else if let Some(host_path) = &volume.host_path {
        Some(host_path.path.clone())
    } else if let Some(nfs) = &volume.nfs {
        Some(nfs.path.clone())
    } else if let Some(ephemeral) = &volume.ephemeral {
        let claim = &ephemeral.volume_claim_template.as_ref()?.spec;
        let is_filled = claim.data_source.is_some() || claim.data_source_ref.is_some();
        is_filled.then(|| json!([claim.data_source, claim.data_source_ref]).to_string())
    } else {
        let whole = json!(volume);
        let is_source = |key: &String| !KEYS_OF_NO_DATA.contains(&key.as_str());
        whole
            .as_object()?
            .keys()
            .any(is_source)
            .then(|| whole.to_string())
    }
}

/// Present where a mount shows only some of a ConfigMap's keys, as one of several configurations.
fn chosen_keys(
    volume: &Volume,
    sub_path: Option<&str>,
    config_maps: &ConfigMaps,
) -> Option<String> {
    let mut chosen = Vec::new();
    for (name, items) in config_maps::in_volume(volume) {
        let Some(config_map) = config_maps.get(name) else {
            continue;
        };
        let keys = config_map.data.as_ref().map_or(0, BTreeMap::len)
            + config_map.binary_data.as_ref().map_or(0, BTreeMap::len);
        if keys > 1 && (sub_path.is_some() || (1..keys).contains(&items.len())) {
            chosen.push(items);
        }
    }
    (!chosen.is_empty()).then(|| json!(chosen).to_string())
}

/// The variables that can change the work, as they are hashed.
pub fn work_variables(program: &Program) -> BTreeMap<&str, &str> {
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

pub fn quiet_words(argv: &Argv) -> Vec<&str> {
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
