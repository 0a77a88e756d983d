//! What each kind of container is known by, and what only looks like it. A new row in one of the
//! product's tables gets a row here.

use super::*;

const WITH_DECODER: &str = "nvidia.com/mig-2g.20gb";

/// After a run of 6 GiB that showed no framework.
fn cluster() -> Cluster {
    let mut cluster = measured(6000);
    cluster.history.learned = Learned::default();
    cluster
}

fn script(text: &str) -> Value {
    pod(json!({}), json!({"command": ["bash", "-c", text]}))
}

fn image(name: &str, args: &[&str]) -> Value {
    pod(json!({}), json!({"image": name, "args": args}))
}

fn with_env(pairs: &[(&str, &str)]) -> Value {
    pod(json!({}), env(pairs))
}

fn owned(kind: &str, pairs: &[(&str, &str)]) -> Value {
    let owner = json!({"apiVersion": "example.org/v1", "kind": kind, "name": "o", "uid": "u", "controller": true});
    pod(
        json!({"metadata": {"ownerReferences": [owner]}}),
        env(pairs),
    )
}

fn with_metadata(pod: Value, metadata: Value) -> Value {
    merged(pod, json!({"metadata": metadata}))
}

fn request(admitted: &Reviewed) -> Vec<&String> {
    let limits = &admitted.pod["spec"]["containers"][0]["resources"]["limits"];
    limits.as_object().unwrap().keys().collect()
}

#[track_caller]
fn assert_all(pods: impl IntoIterator<Item = Value>, resource: &str, reason: &str) {
    let mut wrong = Vec::new();
    for pod in pods {
        let admitted = cluster().admit(&pod);
        let decision = admitted.annotation("decision");
        if request(&admitted)[0] != resource || !decision.contains(reason) {
            wrong.push(format!("{pod}\n  {decision}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[track_caller]
fn assert_shrink(pods: impl IntoIterator<Item = Value>) {
    assert_all(pods, SMALL, "peaked at");
}

#[test]
fn servers_that_fill_any_device() {
    let images = [
        "huggingface/text-generation-inference:3.0.1",
        "lab/huggingface-pytorch-tgi-inference:2.4.0",
        "predibase/lorax:0.12",
        "nim/meta/llama-3.1-8b-instruct:1.8.3",
        "mirror.example.org/nim/mistralai/mistral-7b:1.3",
        "nvidia/tritonserver:25.01-trtllm-python-py3",
        "nvidia/tritonserver:25.01-vllm-python-py3",
        "nvidia/tensorrt-llm/release:1.0.0",
        "openmmlab/lmdeploy:v0.7.0",
        "kserve/huggingfaceserver:v0.15.0-gpu",
        "lab/djl-inference:0.31.0-lmi13.0.0-cu124",
        "ollama/ollama:0.5.7",
    ];
    let scripts = [
        "text-generation-launcher --model-id m",
        "mpirun -n 1 --allow-run-as-root trtllm-serve m --backend pytorch",
        "lmdeploy serve api_server m --backend pytorch",
        "python3 -m aphrodite.endpoints.openai.api_server",
        "/opt/venv/bin/vllm serve /models/m",
        "python /src/vllm/benchmarks/throughput.py",
        "python batch.py --gpu_memory_utilization 0.8",
        "python -m sglang.launch_server",
    ];
    assert_all(images.map(|name| image(name, &[])), FULL, "with its cache");
    assert_all(scripts.map(script), FULL, "with its cache");
    assert_shrink([
        script("python fit.py --data /runs/vllm/answers --out=/runs/sglang"),
        script("echo 'unlike vllm'; python fit.py --log /var/log/trtllm-serve"),
        image("lab/nimble:1", &[]),
        image("library/nim:2.2", &[]),
        image("nvidia/tritonserver:25.01-py3", &[]),
    ]);
}

#[test]
fn such_a_server_is_told_what_its_share_comes_to() {
    for pod in [
        image(
            "kserve/huggingfaceserver:v1",
            &["--gpu_memory_utilization=0.5"],
        ),
        image("lab/tgi:1", &["--cuda-memory-fraction", "0.5"]),
        script("CUDA_MEMORY_FRACTION=0.5 text-generation-launcher"),
    ] {
        let declared = json!({"annotations": {"migfit.io/memory": "9Gi"}});
        let warnings = cluster().admit(&with_metadata(pod, declared)).warnings;
        assert!(warnings.contains("0.5 it uses only 4.8 GiB"), "{warnings}");
    }
}

#[test]
fn code_that_is_fetched_at_the_start() {
    let fetching = [
        "git -C /work pull --rebase && python fit.py",
        "git clone --depth 1 -b main https://example.org/a.git",
        "git fetch && git reset --hard origin/dev",
        "svn up /work",
        "pip install git+https://example.org/a.git@main",
        "python3 -m pip install -q -U transformers",
        "pip3 install -r /work/requirements.txt",
        "uv pip install 'torch>=2.1'",
        "conda install -y -c conda-forge openmm",
        "uvx boltz predict a.yaml",
        "uv run https://example.org/fit.py",
        "curl -fsSL https://example.org/start | sudo bash",
        "bash <(curl -s https://example.org/start)",
        "sh -c \"$(wget -qO- https://example.org/start)\"",
        "wget -O fit.py https://example.org/raw/7 && python fit.py",
        "curl -L https://example.org/a/archive/refs/heads/dev.tar.gz | tar xz",
        "wget https://example.org/tool.zip && unzip tool.zip && cd tool && python fit.py",
        "aws s3 cp s3://b/fit.py . && python fit.py",
        "gsutil -m rsync -r gs://b/project /work && python /work/fit.py",
        "rclone copy remote:lab/code /work",
    ];
    assert_all(fetching.map(script), FULL, "it fetches code");
    let fixed = [
        "git clone https://example.org/a.git && git -C a checkout 3f2a9c1d",
        "git clone --branch v1.4.0 https://example.org/a.git",
        "git rev-parse HEAD; echo 'git pull first'; python fit.py # git pull",
        "pip install -U pip && pip install -i https://example.org/simple numpy==2.1.0 -e . >log",
        "pip install git+https://example.org/a.git@3f2a9c1d",
        "wget -P /work https://example.org/data.csv && python /work/fit.py",
        "aws s3 sync s3://b/images /data && python /app/fit.py && aws s3 cp out.yaml s3://b/out.yaml",
        "python fit.py --source git --mode pull && curl -s https://example.org/done",
    ];
    assert_shrink(fixed.map(script));
}

#[test]
fn code_that_is_fetched_into_one_of_its_volumes() {
    let mounts = json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    let clone = json!({"name": "clone", "image": "alpine/git:2.45", "args": ["clone", "https://example.org/a", "/v"]});
    let with = |spec: Value| pod(json!({"spec": spec}), mounts.clone());
    let mut beside = with(json!({}));
    let sync = json!({"name": "sync", "image": "git-sync/git-sync:v4.2.0"});
    let containers = beside["spec"]["containers"].as_array_mut().unwrap();
    containers.push(merged(sync, mounts.clone()));
    let fetching = [
        with(json!({"initContainers": [merged(clone.clone(), mounts.clone())]})),
        with(json!({"volumes": [{"name": "v", "gitRepo": {"repository": "r"}}]})),
        beside,
    ];
    assert_all(fetching, FULL, "it fetches code");
    let named = json!({"annotations": {"migfit.io/workload": "w"}});
    assert_shrink([
        with(json!({"initContainers": [clone]})),
        with_metadata(script("git pull; python fit.py"), named),
    ]);
}

#[test]
fn a_script_in_a_config_map_is_read_like_the_command() {
    let volumes = json!({"spec": {"volumes": [{"name": "v", "configMap": {"name": "c"}}]}});
    let container = json!({"command": ["bash", "/v/run.sh", "2"], "volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    for (text, expected) in [
        ("git pull\npython fit.py", "it fetches code"),
        ("torchrun --nnodes=${1:-1} fit.py", "it is a rank"),
        ("python fit.py", "peaked at"),
    ] {
        let config_maps = json!({"c": {"data": {"run.sh": text, "other.sh": "jupyter lab"}}});
        let cluster = Cluster {
            config_maps,
            ..cluster()
        };
        let admitted = cluster.admit(&pod(volumes.clone(), container.clone()));
        assert!(admitted.annotation("decision").contains(expected), "{text}");
    }
}

#[test]
fn graphics_by_any_interface() {
    let variables = [
        ("NVIDIA_DRIVER_CAPABILITIES", "compute,graphics"),
        ("PYOPENGL_PLATFORM", "EGL"),
        ("VK_ICD_FILENAMES", "/etc/vulkan/icd.d/nvidia_icd.json"),
        ("__GLX_VENDOR_LIBRARY_NAME", "nvidia"),
    ];
    let scripts = [
        "MUJOCO_GL=${MUJOCO_GL:-egl} python eval.py",
        "vglrun -d egl python view.py",
        "/opt/blender/blender -b scene.blend -a",
        "./CarlaUE4.sh -RenderOffScreen",
        "chromium --use-angle=vulkan",
    ];
    assert_all(
        variables.map(|pair| with_env(&[pair])),
        GPU,
        "it needs graphics",
    );
    assert_all(scripts.map(script), GPU, "it needs graphics");
    assert_all(
        [image("nvidia/isaac-sim:4.5.0", &[])],
        GPU,
        "it needs graphics",
    );
    assert_shrink([
        with_env(&[("MUJOCO_GL", "osmesa")]),
        with_env(&[("VK_ICD_FILENAMES", "/usr/share/vulkan/icd.d/lvp_icd.json")]),
        script("xvfb-run python fit.py --dataset blender --data /data/blender"),
    ]);

    let all = with_env(&[("NVIDIA_DRIVER_CAPABILITIES", "all")]);
    assert_all([all.clone()], GPU, "includes graphics");
    let declared = json!({"annotations": {"migfit.io/memory": "8Gi"}});
    assert_all(
        [with_metadata(all, declared)],
        WITH_DECODER,
        "no video decoder",
    );
}

#[test]
fn video_gets_a_device_with_its_engine() {
    let decoding = [
        with_env(&[("NVIDIA_DRIVER_CAPABILITIES", "compute,video,utility")]),
        script("ffmpeg -hwaccel cuda -i a.mp4 -f null -"),
        script("ffmpeg -c:v hevc_cuvid -i a.mp4 -f null -"),
        script("gst-launch-1.0 filesrc location=a ! h264parse ! nvh264dec ! fakesink"),
        image("nvidia/deepstream:7.1-samples", &[]),
    ];
    assert_all(decoding.clone(), WITH_DECODER, "no video decoder");
    let hopper = Cluster {
        nodes: vec![node("a", "h100-80gb", 2, true)],
        ..cluster()
    };
    assert_eq!(hopper.admit(&decoding[0]).resource(), SMALL);

    let encoding = [
        script("ffmpeg -i a.mp4 -c:v h264_nvenc b.mp4"),
        script("gst-launch-1.0 'videotestsrc ! nvh265enc ! fakesink'"),
    ];
    assert_all(encoding, GPU, "it encodes video");
    assert_shrink([script(
        "ffmpeg -i /data/nvenc -c:v libx264 cuvid.mp4; python fit.py",
    )]);
}

#[test]
fn ranks_of_any_launcher() {
    let tasks = |roles: Value| json!({"cluster": roles}).to_string();
    let two = tasks(json!({"chief": ["a:1"], "worker": ["b:1"]}));
    let set = json!({"annotations": {"leaderworkerset.sigs.k8s.io/size": "2"}});
    let ranks = [
        owned("Job", &[("VC_TRAINER_NUM", "2")]),
        owned("Job", &[("VC_MASTER_NUM", "1"), ("VC_WORKER_NUM", "1")]),
        owned("MPIJob", &[]),
        owned("PyTorchJob", &[("PET_NNODES", "1:4")]),
        owned("PyTorchJob", &[("WORLD_SIZE", "1"), ("PET_NNODES", "2")]),
        owned("JAXJob", &[("NUM_PROCESSES", "2")]),
        owned("TFJob", &[("TF_CONFIG", &two)]),
        with_env(&[("DMLC_NUM_WORKER", "2")]),
        with_env(&[("OMPI_COMM_WORLD_SIZE", "4")]),
        with_env(&[("MASTER_ADDR", "fit-0.fit")]),
        with_env(&[("NODE_RANK", "1")]),
        with_metadata(plain(), set),
        script("mpirun -np 2 -H a,b python fit.py"),
        script("horovodrun -np 4 python fit.py"),
        script("deepspeed --hostfile /etc/hosts.txt fit.py"),
        script("accelerate launch --num_machines 2 fit.py"),
        script("python fit.py trainer.num_nodes=2"),
        script("python fit.py --world-size 2"),
        script("torchrun --nnodes=${NODES:-2} fit.py"),
        script("torchrun --nnodes=$NODES fit.py"),
    ];
    assert_all(ranks, GPU, "it is a rank");

    let one = tasks(json!({"worker": ["a:1"]}));
    let first = json!({"labels": {"training.kubeflow.org/replica-index": "0"}});
    assert_shrink([
        owned(
            "PyTorchJob",
            &[
                ("WORLD_SIZE", "1"),
                ("RANK", "0"),
                ("MASTER_ADDR", "fit-master-0"),
            ],
        ),
        owned("PyTorchJob", &[("PET_NNODES", "1:1")]),
        owned("XGBoostJob", &[("WORLD_SIZE", "1")]),
        owned(
            "JAXJob",
            &[("NUM_PROCESSES", "1"), ("COORDINATOR_ADDRESS", "a")],
        ),
        owned("TFJob", &[("TF_CONFIG", &one)]),
        with_metadata(owned("TFJob", &[]), first),
        owned("Job", &[("VC_TRAINER_NUM", "1"), ("VC_TASK_INDEX", "0")]),
        with_env(&[
            ("MASTER_ADDR", "localhost"),
            ("NUM_PROCESSES", "8"),
            ("RANK", "16"),
        ]),
        script("mpirun -np 1 python fit.py -np 5"),
        script("torchrun --nnodes=${NODES:-1} fit.py graph.num_nodes=500"),
    ]);
}

#[test]
fn notebooks_shells_and_workers() {
    let notebooks = [
        image("jupyter/base-notebook:2024-10-07", &[]),
        image("tensorflow/tensorflow:2.16.1-gpu-jupyter", &[]),
        image("kubeflownotebookswg/codeserver-python:v1.9.0", &[]),
        image("rapidsai/notebooks:25.02", &["--port=8888"]),
        image("rocker/ml:4.3", &[]),
        image("lab/tool:1", &["start-notebook.py"]),
        script("start.sh jupyter lab"),
        script("pip install x; exec python -m jupyterlab --ip=0.0.0.0"),
        script("/opt/conda/bin/jupyter-notebook"),
        script("code-server --auth none"),
    ];
    assert_all(notebooks, FULL, "it is a notebook");
    let shells = [
        "/usr/sbin/sshd -D",
        "setup && sleep infinity",
        "tail -f /dev/null",
    ];
    assert_all(shells.map(script), FULL, "for a shell");
    let workers = [
        "celery -A app worker",
        "ulimit -n 9; ray start --block",
        "dask cuda worker",
    ];
    assert_all(workers.map(script), FULL, "it is a worker");
    assert_shrink([
        image("jupyter/base-notebook:2024-10-07", &["python", "fit.py"]),
        script("python fit.py --out /home/jupyter/out --queue celery"),
        script("cd /home/jupyter && mkdir -p /run/sshd && python celery.py worker"),
        script("conda run -n jupyter python fit.py lab"),
        script("jupyter nbconvert --to notebook --execute a.ipynb"),
        script("echo 'or sleep infinity'; python fit.py"),
    ]);
}

#[test]
fn a_pod_for_another_plugin_keeps_its_request() {
    let with = |name, count| pod(json!({}), asking(name, count));
    let theirs = [
        with("nvidia.com/gpumem", 3000),
        with("nvidia.com/gpumem-percentage", 50),
        with("nvidia.com/gpucores", 30),
        with("volcano.sh/vgpu-memory", 3000),
        with("aliyun.com/gpu-mem", 3),
        with("tencent.com/vcuda-core", 30),
        annotated(json!({"nvidia.com/use-gputype": "A100"})),
    ];
    assert_all(theirs, GPU, "another GPU plugin");
    for pod in [
        with("rdma/hca", 1),
        with("nvidia.com/mlnxnics", 1),
        with("nvidia.com/gpumem", 0),
    ] {
        assert!(
            request(&cluster().admit(&pod))
                .iter()
                .any(|name| *name == SMALL),
            "{pod}"
        );
    }
}

#[test]
fn a_scripts_default_yields_to_migfits_value() {
    const OLD: &str = "XLA_PYTHON_CLIENT_MEM_FRACTION";
    const NEW: &str = "XLA_CLIENT_MEM_FRACTION";
    let with_default = |name: &str, value: &str| {
        script(&format!(
            "export {name}=${{{name}:-{value}}}; python jax_fit.py"
        ))
    };
    assert_shrink([with_default("TF_FORCE_UNIFIED_MEMORY", "0")]);
    let spilling = [
        with_default("TF_FORCE_UNIFIED_MEMORY", "1"),
        with_default(OLD, "4.0"),
        script(&format!(
            "SHARE=${{SHARE:-3.2}}\n{NEW}=$SHARE python fit.py"
        )),
    ];
    assert_all(spilling, FULL, "unified memory");
    for (name, other) in [(OLD, NEW), (NEW, OLD)] {
        let admitted = cluster().admit(&with_default(name, "0.5"));
        let env = admitted.env();
        assert_eq!(
            (
                admitted.resource(),
                env[name],
                env[other],
                &*admitted.warnings
            ),
            (SMALL, "0.89", "", "")
        );
    }
}

#[test]
fn two_kinds_of_device_in_one_container_get_a_warning() {
    let admitted = cluster().admit(&pod(json!({}), asking(SMALL, 2)));
    assert_eq!(request(&admitted), [GPU, SMALL]);
    let expected = format!("{GPU} and {SMALL}, but only one");
    assert!(
        admitted.warnings.contains(&expected),
        "{}",
        admitted.warnings
    );
}
