//! Containers that wait for work: notebooks, shells and workers.

use std::collections::BTreeMap;

use crate::frameworks::Program;
use crate::frameworks::Sign::{self, Image, Publisher, Runs, Variable};

#[rustfmt::skip]
const NOTEBOOKS: &[Sign] = &[
    Runs("jupyter lab"), Runs("jupyter notebook"), Runs("jupyter server"), Runs("jupyter nbclassic"),
    Runs("jupyter labhub"), Runs("jupyter kernel"), Runs("jupyter kernelgateway"), Runs("jupyter enterprisegateway"),
    Runs("jupyter-lab*"), Runs("jupyter-notebook"), Runs("jupyter-server"), Runs("jupyter-nbclassic"),
    Runs("jupyterlab"), Runs("jupyter_server"), Runs("notebook"), Runs("ipykernel"), Runs("ipykernel_launcher"),
    Runs("jupyterhub"), Runs("jupyterhub-singleuser"),
    Runs("start-notebook*"), Runs("start-singleuser*"), Runs("run_jupyter.sh"), Runs("start-jupyter*"), Runs("start_jupyter*"),
    Runs("code-server"), Runs("openvscode-server"), Runs("code tunnel"), Runs("code serve-web"), Runs("coder agent"),
    Runs("rserver"), Runs("rstudio-server"), Runs("marimo edit"), Runs("zeppelin.sh"),
    Variable("JUPYTERHUB_API_URL"), Variable("JUPYTERHUB_API_TOKEN"), Variable("NB_PREFIX"), Variable("CODER_AGENT_TOKEN"),
];
/// These count only where the pod leaves the program to the image. Many Jobs run a script in such an image.
#[rustfmt::skip]
const NOTEBOOK_IMAGES: &[Sign] = &[
    Image("jupyter"), Image("jupyterlab"), Image("jupyterhub"), Image("singleuser"),
    Image("notebook"), Image("notebooks"), Image("workbench"), Image("workbench-images"),
    Image("code-server"), Image("codeserver"), Image("vscode"), Image("openvscode"),
    Image("rstudio"), Image("marimo"), Image("zeppelin"),
    Publisher("jupyter"), Publisher("kubeflownotebookswg"), Publisher("notebook-servers"),
    Publisher("colab-images"), Publisher("deeplearning-platform-release"), Publisher("rocker"),
    Variable("JUPYTER_TOKEN"), Variable("JUPYTER_ENABLE_LAB"), Variable("NOTEBOOK_ARGS"),
];
/// With no value, any will do.
const NOTEBOOK_LABELS: &[(&str, Option<&str>)] = &[
    ("notebook-name", None),
    ("component", Some("singleuser-server")),
    ("app.kubernetes.io/component", Some("singleuser-server")),
    ("notebooks.kubeflow.org/workspace-name", None),
];

/// They run whatever they are sent.
#[rustfmt::skip]
const WORKERS: &[Sign] = &[
    Runs("ray start"),
    Runs("dask worker"), Runs("dask-worker"), Runs("dask-cuda-worker"),
    Runs("distributed.cli.dask_worker"), Runs("distributed.cli.dask_spec"), Runs("dask_cuda.cli*"),
    Runs("celery worker"), Runs("celery multi"), Runs("airflow worker"),
    Runs("rq worker"), Runs("dramatiq"), Runs("prefect worker"),
    Runs("clearml-agent daemon"), Runs("clearml_agent daemon"), Runs("wandb agent"),
    Runs("slurmd"), Runs("condor_master"), Runs("gitlab-runner run"),
];
const WORKER_LABELS: &[(&str, Option<&str>)] = &[
    ("ray.io/node-type", None),
    ("dask.org/component", Some("worker")),
    ("spark-role", Some("executor")),
];

/// Each keeps a container alive, whatever else it runs.
#[rustfmt::skip]
const SHELLS: &[Sign] = &[
    Runs("sleep infinity"), Runs("sleep inf"), Runs("tail -f /dev/null"), Runs("tail -F /dev/null"),
    Runs("sshd"), Runs("dropbear"), Runs("ttyd"),
];

type Labels = BTreeMap<String, String>;

fn has_one_of(labels: &Labels, known: &[(&str, Option<&str>)]) -> bool {
    known.iter().any(|(key, value)| {
        labels
            .get(*key)
            .is_some_and(|own| value.is_none_or(|value| own == value))
    })
}

pub fn is_worker(labels: &Labels, program: &Program) -> bool {
    has_one_of(labels, WORKER_LABELS) || program.shows(WORKERS)
}

pub fn is_notebook(labels: &Labels, program: &Program) -> bool {
    has_one_of(labels, NOTEBOOK_LABELS)
        || program.shows(NOTEBOOKS)
        || program.invocations().is_empty() && program.shows(NOTEBOOK_IMAGES)
}

pub fn only_idles(program: &Program) -> bool {
    let names = program.program_names();
    let waits = |name: &String| ["sleep", "cat", "tail", "wait"].contains(&name.as_str());
    let does_nothing = |name: &String| {
        waits(name) || ["trap", "while", "true", "done", "echo"].contains(&name.as_str())
    };
    names.iter().any(waits) && names.iter().all(does_nothing) || program.shows(SHELLS)
}
