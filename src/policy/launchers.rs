//! Kinds of pod that launchers make, known by their commands and variables.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::frameworks::Program;

const RANK_OWNERS: [&str; 6] = [
    "PyTorchJob",
    "MPIJob",
    "TFJob",
    "JAXJob",
    "PaddleJob",
    "XGBoostJob",
];
const GROUP_SIZES: [&str; 8] = [
    "WORLD_SIZE",
    "NNODES",
    "PET_NNODES",
    "JAX_NUM_PROCESSES",
    "LWS_GROUP_SIZE",
    "PADDLE_TRAINERS_NUM",
    "VC_WORKER_NUM",
    "SKYPILOT_NUM_NODES",
];
const GROUP_SIZE_FLAGS: [&str; 3] = ["nnodes", "num_machines", "num_nodes"];
/// They run whatever they are sent.
const WORKERS: [&str; 5] = [
    "ray start",
    "dask worker",
    "dask-worker",
    "dask-cuda-worker",
    "celery",
];
const NOTEBOOKS: [&str; 4] = ["jupyter", "jupyterhub", "jupyterlab", "code-server"];

type Labels = BTreeMap<String, String>;

/// Whether it is one of several processes of a distributed job.
pub fn is_rank(owner_kinds: &[&str], program: &Program) -> bool {
    // A range, or a value that cannot be seen, may be above one.
    let is_several = |size: &str| !["", "0", "1", "1:1"].contains(&size);
    owner_kinds.iter().any(|kind| RANK_OWNERS.contains(kind))
        || GROUP_SIZES
            .iter()
            .any(|name| program.is_hidden(name) || program.value(name).is_some_and(is_several))
        || program
            .flag_where(is_group_size_flag)
            .is_some_and(|size| is_several(&size))
        || tensorflow_tasks(program) > 1
        || program.is_set("JAX_COORDINATOR_ADDRESS")
        || program.mentions("coordinator_address")
}

/// Such as `--nnodes` or `--trainer.num-nodes`.
fn is_group_size_flag(word: &str) -> bool {
    let name = word.rsplit('.').next().unwrap_or(word).replace('-', "_");
    word.starts_with('-') && GROUP_SIZE_FLAGS.contains(&name.trim_start_matches('_'))
}

fn tensorflow_tasks(program: &Program) -> usize {
    let text = program.value("TF_CONFIG").unwrap_or_default();
    let config: Value = serde_json::from_str(text).unwrap_or_default();
    let Some(roles) = config["cluster"].as_object() else {
        return 0;
    };
    roles
        .values()
        .filter_map(Value::as_array)
        .map(Vec::len)
        .sum()
}

pub fn is_worker(labels: &Labels, program: &Program) -> bool {
    labels.contains_key("ray.io/node-type") || WORKERS.iter().any(|words| program.mentions(words))
}

pub fn is_notebook(labels: &Labels, program: &Program) -> bool {
    NOTEBOOKS.iter().any(|word| program.mentions(word))
        || labels.contains_key("notebook-name")
        || labels
            .get("component")
            .is_some_and(|component| component == "singleuser-server")
}

pub fn only_idles(program: &Program) -> bool {
    let names = program.program_names();
    let waits = |name: &String| ["sleep", "cat", "tail", "wait"].contains(&name.as_str());
    let does_nothing = |name: &String| {
        waits(name) || ["trap", "while", "true", "done", "echo"].contains(&name.as_str())
    };
    names.iter().any(waits) && names.iter().all(does_nothing)
        || ["sleep infinity", "sleep inf", "tail -f /dev/null", "sshd"]
            .iter()
            .any(|words| program.mentions(words))
}
