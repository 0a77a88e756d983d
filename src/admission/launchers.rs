//! Kinds of pod that launchers make, known by their commands and variables.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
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

pub fn is_rank(pod: &Pod, program: &Program) -> bool {
    // A range, or a value that cannot be seen, may be above one.
    let is_several = |size: &str| !["", "0", "1", "1:1"].contains(&size);
    let is_size_flag = |word: &str| {
        word.starts_with('-')
            && word
                .replace('-', "_")
                .rsplit('.')
                .next()
                .is_some_and(|name| GROUP_SIZE_FLAGS.contains(&name.trim_start_matches('_')))
    };
    let tensorflow = program
        .value("TF_CONFIG")
        .and_then(|text| serde_json::from_str::<Value>(text).ok())
        .unwrap_or_default();
    let tasks = tensorflow["cluster"]
        .as_object()
        .into_iter()
        .flat_map(|roles| roles.values())
        .filter_map(Value::as_array);
    pod.owner_references()
        .iter()
        .any(|owner| RANK_OWNERS.contains(&owner.kind.as_str()))
        || GROUP_SIZES
            .iter()
            .filter_map(|name| program.value(name))
            .any(is_several)
        || program
            .flag_where(is_size_flag)
            .is_some_and(|size| is_several(&size))
        || tasks.map(Vec::len).sum::<usize>() > 1
        || program.value("JAX_COORDINATOR_ADDRESS").is_some()
        || program.mentions("coordinator_address")
}

pub fn is_worker(pod: &Pod, program: &Program) -> bool {
    pod.labels().contains_key("ray.io/node-type")
        || WORKERS.iter().any(|words| program.mentions(words))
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
