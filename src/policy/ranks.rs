//! Whether a container is one of several processes of a distributed job.

use serde_json::Value;

use super::eligibility::ContainerTraits;
use crate::frameworks::Program;
use crate::frameworks::Sign::{self, Flag, Variable};

/// Their pods are ranks, unless a size shows that there is only one.
const OWNERS: [&str; 9] = [
    "ElasticJob",
    "JAXJob",
    "MPIJob",
    "MXJob",
    "PaddleJob",
    "PyTorchJob",
    "TFJob",
    "TrainJob",
    "XGBoostJob",
];
/// The same holds for a container with one of these, which tell it of peers.
#[rustfmt::skip]
const PEERS: &[Sign] = &[
    Variable("JAX_COORDINATOR_ADDRESS"), Variable("COORDINATOR_ADDRESS"),
    Variable("DMLC_PS_ROOT_URI"), Variable("PADDLE_MASTER"), Variable("MS_SCHED_HOST"),
    Variable("OMPI_MCA_orte_default_hostfile"), Variable("I_MPI_HYDRA_HOST_FILE"), Variable("HYDRA_HOST_FILE"),
    Flag("--hostfile"), Flag("-hostfile"), Flag("--machinefile"), Flag("-machinefile"),
];
/// And for one that names another host than its own in one of these.
const LEADER_VARIABLES: [&str; 3] = ["MASTER_ADDR", "PET_MASTER_ADDR", "PET_RDZV_ENDPOINT"];
const LEADER_FLAGS: [&str; 4] = [
    "master_addr",
    "rdzv_endpoint",
    "main_process_ip",
    "dist_init_addr",
];

/// How many processes or nodes the job has.
const SIZE_VARIABLES: [&str; 20] = [
    "DMLC_NUM_WORKER",
    "GROUP_WORLD_SIZE",
    "HOROVOD_SIZE",
    "JAX_NUM_PROCESSES",
    "JAX_PROCESS_COUNT",
    "LWS_GROUP_SIZE",
    "MF_PARALLEL_NUM_NODES",
    "MS_WORKER_NUM",
    "NNODES",
    "NUM_NODES",
    "OMPI_COMM_WORLD_SIZE",
    "PADDLE_NNODES",
    "PADDLE_TRAINERS_NUM",
    "PET_NNODES",
    "PMI_SIZE",
    "SKYPILOT_NUM_NODES",
    "SLURM_JOB_NUM_NODES",
    "SLURM_NNODES",
    "SLURM_NTASKS",
    "WORLD_SIZE",
];
const SIZE_FLAGS: [&str; 4] = ["nnodes", "num_machines", "num_nodes", "world_size"];
/// The same, where the flag means that only to this launcher.
const LAUNCHERS_SIZE_FLAGS: [(&str, &str); 7] = [
    ("horovodrun", "-np"),
    ("horovodrun", "--num-proc"),
    ("mpiexec", "-n"),
    ("mpiexec", "-np"),
    ("mpirun", "-n"),
    ("mpirun", "-np"),
    ("mpirun", "--np"),
];
const SIZE_ANNOTATIONS: [&str; 1] = ["leaderworkerset.sigs.k8s.io/size"];
/// Other programs count their data loaders under this name, so it tells only of a job with peers.
const PROCESS_COUNT: &str = "NUM_PROCESSES";
/// Any number but 0 shows that there are others.
const RANK_VARIABLES: [&str; 3] = ["NODE_RANK", "PET_NODE_RANK", "JAX_PROCESS_ID"];
const RANK_FLAGS: [&str; 2] = ["node_rank", "machine_rank"];

const REPLICA_INDEX_LABEL: &str = "training.kubeflow.org/replica-index";

pub fn is_rank(container: &ContainerTraits) -> bool {
    let program = container.program;
    let mut ranks = values(program, &RANK_VARIABLES, &RANK_FLAGS).into_iter();
    if ranks.any(|rank| rank.parse().is_ok_and(|rank: u32| rank > 0)) {
        return true;
    }
    let mut sizes = sizes(container);
    if sizes.is_empty() && has_peers(container) {
        let counts = values(program, &[PROCESS_COUNT], &["num_processes"]);
        if counts.is_empty() {
            return !is_local_tensorflow_job(container);
        }
        sizes = counts;
    }
    // A range, or a value that cannot be seen, may be above one.
    let is_one = |size: &String| ["0", "1", "1:1", "-1"].contains(&size.as_str());
    !sizes.iter().all(is_one)
}

fn has_peers(container: &ContainerTraits) -> bool {
    let program = container.program;
    let is_own_host = |address: &String| {
        let host = address.split(':').next().unwrap_or_default();
        ["localhost", "127.0.0.1", "0.0.0.0"].contains(&host)
    };
    let leaders = values(program, &LEADER_VARIABLES, &LEADER_FLAGS);
    let mut owners = container.owner_kinds.iter();
    owners.any(|kind| OWNERS.contains(kind))
        || program.shows(PEERS)
        || program.mentions("coordinator_address")
        || !leaders.iter().all(is_own_host)
}

/// Kubeflow gives TF_CONFIG to every pod of a TFJob, unless there is only one.
fn is_local_tensorflow_job(container: &ContainerTraits) -> bool {
    let index = container.pod_labels.get(REPLICA_INDEX_LABEL);
    container.owner_kinds == ["TFJob"]
        && index.is_some_and(|index| index == "0")
        && !container.program.is_set("TF_CONFIG")
}

fn sizes(container: &ContainerTraits) -> Vec<String> {
    let program = container.program;
    let mut sizes = values(program, &SIZE_VARIABLES, &SIZE_FLAGS);
    for (launcher, flag) in LAUNCHERS_SIZE_FLAGS {
        for run in program.invocations().iter().filter(|run| run.is(launcher)) {
            // The launcher's own flags come before those of its program.
            let pairs = run.arguments.windows(2);
            let mut flagged = pairs.filter(|pair| pair[0] == flag);
            sizes.extend(flagged.next().map(|pair| pair[1].clone()));
        }
    }
    let annotated = SIZE_ANNOTATIONS.map(|key| container.pod_annotations.get(key).cloned());
    sizes.extend(annotated.into_iter().flatten());
    let counted = [tensorflow_tasks(program), volcano_pods(program)];
    sizes.extend(counted.iter().flatten().map(usize::to_string));
    sizes
}

/// Of those that are given. One that cannot be seen is `?`.
fn values(program: &Program, variables: &[&str], flags: &[&str]) -> Vec<String> {
    let given = variables.iter().filter(|name| program.is_set(name));
    let mut values: Vec<_> = given
        .map(|name| program.value(name).unwrap_or("?").to_owned())
        .collect();
    for flag in flags {
        values.extend(program.flag_where(|word| is_spelling_of(flag, word)));
    }
    values.retain(|value| !value.is_empty());
    values
}

/// Such as `--num-nodes`, `--trainer.num_nodes` or Hydra's `trainer.num_nodes`.
fn is_spelling_of(flag: &str, word: &str) -> bool {
    let name = word.rsplit('.').next().unwrap_or(word);
    (word.starts_with('-') || word.contains("trainer."))
        && crate::frameworks::is_same_flag(name.trim_start_matches('-'), flag)
}

fn tensorflow_tasks(program: &Program) -> Option<usize> {
    let config: Value = serde_json::from_str(program.value("TF_CONFIG")?).ok()?;
    let roles = config.get("cluster").or(config.get("sparseCluster"))?;
    let tasks = |role: &Value| match role {
        Value::Array(hosts) => hosts.len(),
        // A sparse cluster lists only some of its workers.
        _ => 2,
    };
    Some(roles.as_object()?.values().map(tasks).sum())
}

/// Volcano counts the pods of each task in `VC_<TASK>_NUM`.
fn volcano_pods(program: &Program) -> Option<usize> {
    let is_count = |name: &&String| name.starts_with("VC_") && name.ends_with("_NUM");
    let count = |name: &String| program.value(name)?.trim().parse().ok();
    let counts = program.env.keys().filter(is_count);
    counts
        .map(|name| count(name).unwrap_or(2))
        .reduce(usize::saturating_add)
}
