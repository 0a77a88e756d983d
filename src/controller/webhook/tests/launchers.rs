//! The manifests in tests/data/pods, each held to the MUST and MUST NOT lines at its top.
//!
//! Lines about what happens after admission are tested with the ledger, the backlog and the evictor.

use super::*;
use crate::cli::manifest::{self, WorkloadPod};

const NEW: &str = "XLA_CLIENT_MEM_FRACTION";
const OLD: &str = "XLA_PYTHON_CLIENT_MEM_FRACTION";
const A100: &str = "NVIDIA-A100-SXM4-80GB";

#[derive(Clone)]
struct Launched {
    pod: Value,
    cluster: Cluster,
}

/// Every workload has had a run that peaked at 6 GiB, so any pod that could shrink would.
fn launch(name: &str) -> Launched {
    let path = format!("{}/tests/data/pods/{name}.yaml", env!("CARGO_MANIFEST_DIR"));
    let template = WorkloadPod::of(&manifest::read(path.as_ref()).unwrap()[0])
        .unwrap()
        .unwrap();
    let mut pod = template.pod.clone();
    // As the API server fills them in.
    for container in pod["spec"]["containers"].as_array_mut().unwrap() {
        if let Some(count) = container
            .pointer("/resources/limits/nvidia.com~1gpu")
            .map(|count| count.to_string().replace('"', ""))
        {
            json_patch::merge(
                container,
                &json!({"resources": {"requests": {GPU: count}, "limits": {GPU: count}}}),
            );
        }
    }
    let mut cluster = Cluster {
        owner: template.owner(&from_json(&pod)),
        ..measured(6000)
    };
    cluster.history.learned = Learned::default();
    cluster.nodes[0]
        .0
        .metadata
        .labels
        .get_or_insert_default()
        .insert("nvidia.com/gpu.product".into(), A100.into());
    Launched { pod, cluster }
}

impl Launched {
    fn admit(&self) -> Reviewed {
        self.cluster.admit(&self.pod)
    }

    fn edited(&self, from: &str, to: &str) -> Self {
        assert!(self.pod.to_string().contains(from), "{from}");
        Self {
            pod: serde_json::from_str(&self.pod.to_string().replace(from, to)).unwrap(),
            ..self.clone()
        }
    }

    fn annotated(&self, key: &str, value: &str) -> Self {
        let annotations = json!({"metadata": {"annotations": {format!("migfit.io/{key}"): value}}});
        Self {
            pod: merged(self.pod.clone(), annotations),
            ..self.clone()
        }
    }

    fn with(&self, change: impl FnOnce(&mut Cluster)) -> Self {
        let mut changed = self.clone();
        change(&mut changed.cluster);
        changed
    }

    fn workload(&self) -> Value {
        let record: Value = serde_json::from_str(self.admit().annotation("admitted")).unwrap();
        record.as_object().unwrap().values().next().unwrap()["workload"].clone()
    }

    fn keeps(&self, pointer: &str) -> bool {
        self.admit().pod["spec"].pointer(pointer)
            == Some(self.pod["spec"].pointer(pointer).unwrap())
    }
}

impl Reviewed {
    fn gpu_of(&self, index: usize) -> String {
        let gpus = |list: &str| {
            let names = self.pod["spec"]["containers"][index]["resources"][list]
                .as_object()
                .unwrap();
            names
                .iter()
                .filter(|(name, _)| name.starts_with("nvidia.com/"))
                .map(|(name, _)| name.clone())
                .collect::<String>()
        };
        assert_eq!(gpus("requests"), gpus("limits"));
        gpus("limits")
    }

    fn gpu(&self) -> String {
        self.gpu_of(0)
    }

    fn says(&self, text: &str) -> bool {
        self.annotation("decision").contains(text)
    }

    fn sets_xla(&self) -> bool {
        self.env().keys().any(|name| name.starts_with("XLA_"))
    }
}

#[test]
fn af3_indexed_kueue() {
    let job = launch("af3-indexed-kueue")
        .with(|cluster| cluster.nodes.push(node("big", "h200-141gb", 8, true)));
    let admitted = job.admit();
    assert_eq!(admitted.gpu(), FULL);
    assert!(admitted.says("its input is hidden") && admitted.says("Kueue has charged a whole GPU"));
    let env = admitted.env();
    assert_eq!(
        (env[NEW], env[OLD], env.get("XLA_FLAGS")),
        ("0.98", "", None)
    );
}

#[test]
fn af3_two_stage_no_retry() {
    let job = launch("af3-two-stage-no-retry").with(|cluster| {
        cluster.history.runs.clear();
        cluster.nodes = vec![
            node("a", "a100-80gb", 1, false),
            node("half", "a100-40gb", 8, false),
            node("old", "v100-32gb", 8, false),
        ];
    });
    let admitted = job.admit();
    assert!(
        admitted.pod["spec"]["affinity"]
            .to_string()
            .contains(r#""operator":"NotIn","values":["half","old"]"#)
    );
    assert!(
        admitted.warnings.contains("idles through")
            && admitted.annotation("admitted").contains("idles through")
    );
    assert!(job.keeps("/initContainers") && !job.cluster.owner.will_retry);
    assert_ne!(
        job.edited("c17_data", "c18_data").workload(),
        job.workload()
    );
    assert!(
        job.with(|cluster| *cluster = cluster.clone().in_mode("observe"))
            .keeps("")
    );
}

#[test]
fn af3_unified_memory() {
    let admitted = launch("af3-unified-memory")
        .with(|cluster| cluster.history.runs[0].size = Some(6100.0))
        .admit();
    let own = [
        ("TF_FORCE_UNIFIED_MEMORY", "true"),
        (NEW, "3.2"),
        ("XLA_PYTHON_CLIENT_PREALLOCATE", "false"),
    ];
    assert_eq!(
        (&*admitted.gpu(), admitted.env()),
        (
            FULL,
            own.into_iter()
                .chain([("CUDA_VISIBLE_DEVICES", "0")])
                .collect()
        )
    );
}

#[test]
fn argo_step() {
    let step = launch("argo-step");
    assert_eq!(step.admit().gpu_of(1), FULL);
    assert!(
        step.keeps("/containers/0")
            && step.keeps("/initContainers")
            && !step.cluster.owner.will_retry
    );
    let unnamed = step
        .edited("jax-embed", "embed")
        .edited("embed.py", "jax_embed.py");
    assert!(
        unnamed.admit().pod.to_string().contains(OLD),
        "the program is found behind the wrapper"
    );

    let next = step
        .edited("1180427733", "77")
        .edited("2027-01-10", "2027-01-11")
        .edited("shard-03", "shard-04");
    assert_eq!(next.workload(), step.workload());
    assert_ne!(
        step.edited(r#"\"infer\""#, r#"\"score\""#).workload(),
        step.workload()
    );
    let script = step.edited(r#"\"artifacts\""#, r#"\"script\""#);
    assert_eq!(
        script
            .edited("1180427733", "77")
            .edited("2027-01-10", "2027-01-11")
            .workload(),
        script.workload()
    );
    assert_ne!(
        script.edited("shard-03", "shard-04").workload(),
        script.workload()
    );
}

#[test]
fn jax_cron_configmap() {
    let settings =
        |batch| json!({"surrogate-settings": {"data": {"POOL_SHARE": "0.5", "BATCH_SIZE": batch}}});
    let job = launch("jax-cron-configmap").with(|cluster| cluster.config_maps = settings("8"));
    let admitted = job.admit();
    let env = admitted.env();
    assert_eq!(
        (
            env[OLD],
            env["CUDA_VISIBLE_DEVICES"],
            env.get("NVIDIA_VISIBLE_DEVICES")
        ),
        ("0.98", "0", None)
    );
    assert_eq!(
        (env["PYTHONPATH"], &*admitted.gpu()),
        ("/migfit-probe:/opt/surrogate", FULL)
    );
    assert!(admitted.says("CUDA_VISIBLE_DEVICES, NVIDIA_VISIBLE_DEVICES"));

    let pinned = job.edited(":latest", "@sha256:aa");
    assert_eq!(pinned.admit().gpu(), SMALL);
    assert_ne!(
        pinned.edited("sha256:aa", "sha256:bb").workload(),
        pinned.workload()
    );
    assert_ne!(
        pinned
            .with(|cluster| cluster.config_maps = settings("16"))
            .workload(),
        pinned.workload()
    );
    let quota =
        json!([{"metadata": {"name": "q"}, "spec": {"hard": {"requests.nvidia.com/gpu": "1"}}}]);
    assert_eq!(
        pinned.with(|cluster| cluster.quotas = quota).admit().gpu(),
        GPU
    );
}

#[test]
fn jupyterhub_user() {
    let notebook = launch("jupyterhub-user");
    let with_default = notebook.with(|cluster| {
        cluster.namespace["metadata"]["annotations"] = json!({"migfit.io/default-memory": "15Gi"})
    });
    let admitted = with_default.admit();
    assert_eq!(admitted.gpu(), "nvidia.com/mig-2g.20gb");
    assert!(!format!("{}{}", admitted.pod["metadata"], admitted.warnings).contains("fake-value"));
    assert_eq!(
        notebook.edited("fake-value", "other").workload(),
        notebook.workload()
    );
    assert!(
        crate::cluster::pods::is_waiting(&from_json(&admitted.pod)),
        "its slice is carved whatever its scheduler"
    );

    let nodes = vec![
        node("big", "a100-80gb", 1, false),
        node("small", "l4", 4, false),
    ];
    let anywhere = notebook.with(|cluster| cluster.nodes = nodes).admit();
    assert_eq!(
        (&*anywhere.gpu(), &anywhere.pod["spec"]["affinity"]),
        (GPU, &Value::Null)
    );
}

#[test]
fn kubeflow_ddp_worker() {
    let rank = launch("kubeflow-ddp-worker").annotated("memory", "8Gi");
    for rank in [
        rank.edited("WORLD_SIZE", "N"),
        rank.edited("PyTorchJob", "Other"),
        rank,
    ] {
        let admitted = rank.admit();
        assert_eq!(
            (&*admitted.gpu(), admitted.env().get("CUDA_VISIBLE_DEVICES")),
            (GPU, None)
        );
        assert!(!rank.cluster.owner.will_retry && !rank.cluster.owner.will_replace);
    }
}

#[test]
fn nextflow_task() {
    let task = launch("nextflow-task");
    let admitted = task.admit();
    assert!(admitted.gpu() == FULL && admitted.says("suggests migfit.io/memory"));
    assert!(
        ![NEW, OLD]
            .iter()
            .any(|name| admitted.env().contains_key(name)),
        "the image holds one of them"
    );
    assert_eq!(
        task.edited("41e09ab2", "ffffffff")
            .edited("example_run", "next")
            .edited("212", "213")
            .workload(),
        task.workload()
    );
    assert_ne!(
        task.edited(r#""FOLD_INFERENCE""#, r#""EMBED""#).workload(),
        task.workload()
    );

    let sized = task
        .annotated("size", "500")
        .with(|cluster| cluster.history.runs[0].size = Some(500.0));
    assert_eq!(
        [
            sized.admit().gpu(),
            task.annotated("memory", "8Gi").admit().gpu()
        ],
        [SMALL; 2]
    );
    assert_eq!(
        sized
            .with(|cluster| cluster.history.runs[0].seconds = Some(1500))
            .admit()
            .gpu(),
        "nvidia.com/mig-3g.40gb"
    );
}

#[test]
fn openpi_lora() {
    let job = launch("openpi-lora");
    let admitted = job.admit();
    assert_eq!((&*admitted.gpu(), admitted.env()[NEW]), (SMALL, ""));
    assert!(admitted.warnings.contains("that value wins") && job.keeps("/containers/0/args"));
    let declared = job.annotated("memory", "9Gi");
    assert_eq!(
        declared.admit().gpu(),
        "nvidia.com/mig-2g.20gb",
        "0.9 of the smallest is under 9 GiB"
    );

    assert_eq!(
        job.edited("towel-0412", "towel-0413").workload(),
        job.workload()
    );
    assert_ne!(
        job.edited("towel_lora", "cup_lora").workload(),
        job.workload()
    );
    assert_ne!(job.edited("size=16", "size=32").workload(), job.workload());
    assert_eq!(
        job.with(|cluster| cluster.history.runs[0].seconds = Some(30000))
            .admit()
            .gpu(),
        "nvidia.com/mig-3g.40gb"
    );

    let failure = Run {
        outcome: Outcome::OutOfMemory,
        capacity: Some(Mib(9728)),
        ..Run::default()
    };
    let after_failure = job.with(|cluster| cluster.history.add_oom(&failure));
    assert_eq!(
        [
            after_failure.admit().gpu(),
            after_failure
                .edited("--overwrite", "--resume")
                .admit()
                .gpu()
        ],
        [FULL, "nvidia.com/mig-2g.20gb"]
    );
}

#[test]
fn openpi_sim_egl() {
    let apart = launch("openpi-sim-egl")
        .with(|cluster| cluster.nodes.push(node("whole", "a100-80gb", 2, false)));
    assert_eq!(
        [0, 1].map(|index| apart.admit().gpu_of(index)),
        [GPU; 2],
        "no node has a slice beside a whole card"
    );
    let together = apart
        .with(|cluster| cluster.nodes[0].1.status.as_mut().unwrap().cards[1].mig_enabled = false);
    let admitted = together.admit();
    assert_eq!([0, 1].map(|index| admitted.gpu_of(index)), [SMALL, GPU]);
    assert!(
        admitted.says("sim: Kept nvidia.com/gpu: it needs graphics")
            && together.keeps("/containers/1/env/0")
    );
    assert_ne!(
        together.edited("LIBERO", "DROID").workload(),
        together.workload()
    );
}

#[test]
fn openpi_two_gpus() {
    let job = launch("openpi-two-gpus")
        .with(|cluster| cluster.nodes.push(node("whole", "a100-80gb", 2, false)));
    let admitted = job.admit();
    assert!(job.keeps("/containers/0/resources"));
    assert_eq!(
        (
            admitted.env().get("CUDA_VISIBLE_DEVICES"),
            admitted.env()[OLD],
            &*admitted.warnings
        ),
        (None, "0.9", "")
    );
}

#[test]
fn paddleocr_service() {
    let server = launch("paddleocr-service")
        .with(|cluster| cluster.history.runs[0].outcome = Outcome::Steady);
    assert!(server.admit().gpu() == FULL && server.admit().says("suggests migfit.io/memory"));
    let named = server.annotated("workload", "ocr");
    let admitted = named.admit();
    assert_eq!(
        (
            &*admitted.gpu(),
            admitted.env()["FLAGS_allocator_strategy"],
            admitted.sets_xla()
        ),
        (SMALL, "auto_growth", false)
    );
    assert_eq!(
        named
            .with(|cluster| cluster.history.runs[0].outcome = Outcome::CutShort)
            .admit()
            .gpu(),
        FULL
    );
    assert_eq!(
        server.annotated("memory", "9Gi").admit().gpu(),
        SMALL,
        "its fraction is no cap"
    );
}

#[test]
fn ray_worker() {
    let worker = launch("ray-worker").annotated("workload", "ray");
    assert_eq!(
        [
            worker.admit().gpu(),
            worker.annotated("memory", "8Gi").admit().gpu()
        ],
        [FULL, SMALL]
    );
    assert!(worker.keeps("/containers/0/args") && worker.keeps("/initContainers"));
}

#[test]
fn vllm_server() {
    let server = launch("vllm-server")
        .edited("vllm-openai", "engine")
        .annotated("workload", "chat");
    let admitted = server.admit();
    assert!(admitted.gpu() == FULL && admitted.says("only migfit.io/memory can size it"));
    assert_eq!(admitted.env(), [("CUDA_VISIBLE_DEVICES", "0")].into());
    let declared = server.annotated("memory", "39Gi");
    let warnings = declared.admit().warnings;
    assert!(
        warnings.contains("KV cache and throughput shrink") && warnings.contains("only 17.7 GiB"),
        "{warnings}"
    );
    assert!(declared.keeps("/containers/0/args"));
}
