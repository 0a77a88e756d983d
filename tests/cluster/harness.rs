//! Drives the `cluster` script. Each test has a cluster of its own.

use std::fmt::Debug;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

pub const GPU: &str = "nvidia.com/gpu";
pub const SMALL: &str = "nvidia.com/mig-1g.10gb";
pub const FULL: &str = "nvidia.com/mig-7g.80gb";

pub fn repo() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

pub fn state_folder(name: &str) -> PathBuf {
    std::env::temp_dir().join(format!("migfit-{name}-{}", std::process::id()))
}

pub fn command(mut command: Command, state: &Path) -> Command {
    let build = Path::new(env!("CARGO_BIN_EXE_migfit")).parent().unwrap();
    command
        .env("MIGFIT_CLUSTER", state)
        .env("MIGFIT_BUILD", build)
        .current_dir(repo());
    command
}

pub struct Output {
    pub succeeded: bool,
    pub stdout: String,
    pub stderr: String,
}

pub struct Cluster {
    pub state: PathBuf,
}

impl Cluster {
    /// Installs the chart, sets the default namespace to enforce, and waits for each GPU node's agent.
    pub fn start(name: &str, nodes: &str, helm_args: &str) -> Self {
        let cluster = Self {
            state: state_folder(name),
        };
        cluster.run(&format!("up {nodes}"));
        cluster.run(&format!("install --set agent.peakInterval=1s {helm_args}"));
        cluster.kubectl("label namespace default migfit.io/mode=enforce");
        let gpu_nodes = nodes.split(' ').filter(|cards| *cards != "none").count();
        cluster.until("agents report", gpu_nodes, || {
            cluster
                .list("gpunodes")
                .iter()
                .filter(|node| node["status"].is_object())
                .count()
        });
        cluster
    }

    /// As `start`, with node-1 handed to migfit and its full-size slice on offer.
    pub fn with_one_a100(name: &str, helm_args: &str) -> Self {
        Self::serving(name, "a100-80gb:mig", helm_args)
    }

    /// With a second node, on which a replica of the controller outlasts what befalls the first.
    pub fn with_a_spare_node(name: &str, helm_args: &str) -> Self {
        Self::serving(name, "a100-80gb:mig none", helm_args)
    }

    fn serving(name: &str, nodes: &str, helm_args: &str) -> Self {
        let cluster = Self::start(name, nodes, helm_args);
        cluster.kubectl("label node node-1 migfit.io/mig=keep");
        cluster.until("the card is offered", 1, || cluster.count("node-1", FULL));
        cluster
    }

    pub fn try_run(&self, args: &[&str], input: &str) -> Output {
        let mut command = command(
            Command::new(repo().join("tests/cluster/cluster")),
            &self.state,
        );
        let mut child = command
            .args(args)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        child
            .stdin
            .take()
            .unwrap()
            .write_all(input.as_bytes())
            .unwrap();
        let output = child.wait_with_output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Output {
            succeeded: output.status.success(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    pub fn run_with(&self, args: &str, input: &str) -> Output {
        let output = self.try_run(&args.split_whitespace().collect::<Vec<_>>(), input);
        assert!(output.succeeded, "cluster {args}: {}", output.stderr);
        output
    }

    pub fn run(&self, args: &str) -> String {
        self.run_with(args, "").stdout
    }

    pub fn kubectl(&self, args: &str) -> String {
        self.run(&format!("kubectl {args}"))
    }

    pub fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {what} -o json"))).unwrap()
    }

    pub fn list(&self, what: &str) -> Vec<Value> {
        self.get(what)["items"].as_array().unwrap().clone()
    }

    pub fn create(&self, objects: impl IntoIterator<Item = Value>) {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects.into_iter().collect::<Vec<_>>()});
        self.run_with("kubectl create -f -", &list.to_string());
    }

    /// The pod as the API server would store it, and the warnings.
    pub fn dry_run(&self, namespace: &str, pod: &Value) -> (Value, String) {
        let output = self.run_with(
            &format!("kubectl create -n {namespace} --dry-run=server -o json -f -"),
            &pod.to_string(),
        );
        (serde_json::from_str(&output.stdout).unwrap(), output.stderr)
    }

    #[track_caller]
    pub fn until<T: PartialEq<E> + Debug, E: Debug>(
        &self,
        what: &str,
        expected: E,
        look: impl Fn() -> T,
    ) {
        let give_up = Instant::now() + Duration::from_secs(300);
        loop {
            let found = look();
            if found == expected {
                return;
            }
            assert!(
                Instant::now() < give_up,
                "gave up waiting until {what}: {found:?}, not {expected:?}"
            );
            std::thread::sleep(Duration::from_millis(400));
        }
    }

    /// No pod of the default namespace may fail meanwhile.
    #[track_caller]
    pub fn until_pods(&self, phase: &str, count: usize) {
        self.until(&format!("pods are {phase}"), count, || {
            let pods = self.list("pods");
            let failed: Vec<_> = pods
                .iter()
                .map(|pod| &pod["status"])
                .filter(|status| status["phase"] == "Failed")
                .collect();
            assert!(failed.is_empty(), "pods failed: {failed:?}");
            pods.iter()
                .filter(|pod| pod["status"]["phase"] == phase)
                .count()
        });
    }

    #[track_caller]
    pub fn until_event(&self, reason: &str, text: &str) {
        self.until(&format!("a {reason} Event says {text:?}"), true, || {
            self.kubectl(&format!("get events --field-selector reason={reason}"))
                .contains(text)
        });
    }

    pub fn count(&self, node: &str, resource: &str) -> u32 {
        self.get(&format!("node {node}"))["status"]["allocatable"][resource]
            .as_str()
            .map_or(0, |count| count.parse().unwrap())
    }

    pub fn gpu_node(&self, node: &str) -> Value {
        self.get(&format!("gpunode {node}"))["status"].take()
    }

    pub fn driver(&self, node: &str) -> Value {
        serde_json::from_str(&self.run(&format!("gpu {node} show"))).unwrap()
    }

    /// The first card's slices, as the driver has them.
    pub fn layout(&self, node: &str) -> String {
        let mut slices = self.driver(node)["cards"][0]["instances"]
            .as_array()
            .unwrap()
            .clone();
        slices.sort_by_key(|slice| slice["start"].as_u64());
        slices
            .iter()
            .map(|slice| format!("{}@{}", text(&slice["profile"]), slice["start"]))
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// All runs of the default namespace, oldest first within each workload.
    pub fn history(&self) -> Vec<Value> {
        self.list("gpuworkloads")
            .iter()
            .flat_map(|workload| {
                workload["status"]["history"]
                    .as_array()
                    .cloned()
                    .unwrap_or_default()
            })
            .collect()
    }

    /// Waits until that many runs are recorded and no agent still reports one.
    #[track_caller]
    pub fn until_recorded(&self, runs: u64) {
        self.until("runs are recorded", (runs, true), || {
            let settled = self
                .list("gpunodes")
                .iter()
                .all(|node| node["status"]["finishedRuns"] == json!([]));
            (
                self.list("gpuworkloads")
                    .iter()
                    .filter_map(|workload| workload["status"]["totalRuns"].as_u64())
                    .sum::<u64>(),
                settled,
            )
        });
    }

    /// For the default namespace, in `/var/lib/cache` on each node.
    pub fn add_jax_cache(&self) {
        let storage = json!({"accessModes": ["ReadWriteMany"], "storageClassName": ""});
        let volume = json!({"capacity": {"storage": "1Gi"}, "hostPath": {"path": "/var/lib/cache", "type": "DirectoryOrCreate"}});
        self.create([
            json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "cache"}, "spec": merged(storage.clone(), volume)}),
            json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "cache"},
                "spec": merged(storage, json!({"resources": {"requests": {"storage": "1Gi"}}}))}),
        ]);
        self.kubectl("wait --for=jsonpath={.status.phase}=Bound pvc/cache --timeout=100s");
        self.kubectl("annotate namespace default migfit.io/jax-cache=cache");
    }

    pub fn restart_agents(&self) {
        self.kubectl("-n migfit-system rollout restart daemonset/migfit-agent");
        self.kubectl("-n migfit-system rollout status daemonset/migfit-agent --timeout=150s");
    }

    /// Returns once its container has been started again.
    pub fn kill_agent(&self, node: &str) {
        let agents = format!(
            "-n migfit-system pods -l app.kubernetes.io/component=agent --field-selector spec.nodeName={node}"
        );
        let status = || self.list(&agents)[0]["status"]["containerStatuses"][0].take();
        let container = text(&status()["containerID"])
            .trim_start_matches("containerd://")
            .to_owned();
        self.run(&format!(
            "on {node} ctr --namespace k8s.io tasks kill --signal SIGKILL {container}"
        ));
        self.until("the agent is back", true, || {
            let status = status();
            status["state"]["running"].is_object()
                && !text(&status["containerID"]).ends_with(&container)
        });
    }

    pub fn scale_controller(&self, replicas: usize) {
        self.kubectl(&format!(
            "-n migfit-system scale deployment/migfit-controller --replicas={replicas}"
        ));
        self.kubectl("-n migfit-system rollout status deployment/migfit-controller --timeout=150s");
        self.until("replicas are gone", replicas, || {
            self.list("-n migfit-system pods -l app.kubernetes.io/component=controller")
                .len()
        });
    }

    pub fn logs(&self) -> String {
        self.ask(
            "kubectl -n migfit-system logs -l app.kubernetes.io/name=migfit --prefix --tail=200",
        )
    }

    fn ask(&self, args: &str) -> String {
        self.try_run(&args.split(' ').collect::<Vec<_>>(), "")
            .stdout
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let (logs, failed) = (self.logs(), std::thread::panicking());
        if failed {
            eprintln!(
                "{logs}{}",
                self.ask("kubectl get pods,gpunodes,gpuworkloads -A -o wide")
            );
            eprintln!(
                "{}",
                self.ask("kubectl get events --field-selector type=Warning")
            );
        }
        self.ask("down");
        if !failed {
            assert_clean(&logs);
        }
    }
}

/// Whatever the test was about, migfit must have had the rights that it used, and must not have panicked.
pub fn assert_clean(logs: &str) {
    let signs = [
        "cannot list resource",
        "forbidden: User",
        "ValidatingAdmissionPolicy",
        "panicked",
    ];
    assert!(!signs.iter().any(|sign| logs.contains(sign)), "{logs}");
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn merged(mut base: Value, extra: Value) -> Value {
    json_patch::merge(&mut base, &extra);
    base
}

pub fn container(name: &str, resource: &str, args: &str) -> Value {
    json!({"name": name, "image": "stand-in:1.0", "args": args.split_whitespace().collect::<Vec<_>>(), "resources": {"limits": {resource: 1}}})
}

/// A stand-in JAX job that holds 6 GiB unless `args` say otherwise.
pub fn pod(name: &str, resource: &str, args: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name},
        "spec": {"restartPolicy": "Never", "containers": [container("main", resource, args)]}})
}

pub fn annotated(pod: Value, key: &str, value: &str) -> Value {
    merged(
        pod,
        json!({"metadata": {"annotations": {format!("migfit.io/{key}"): value}}}),
    )
}

pub fn job(pod: Value, spec: Value) -> Value {
    let spec = merged(
        json!({"template": {"metadata": {"annotations": pod["metadata"]["annotations"]}, "spec": pod["spec"]}}),
        spec,
    );
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": pod["metadata"]["name"]}, "spec": spec})
}

/// Of the pod's first container.
pub fn resource_of(pod: &Value) -> &str {
    pod["spec"]["containers"][0]["resources"]["limits"]
        .as_object()
        .unwrap()
        .keys()
        .next()
        .unwrap()
}
