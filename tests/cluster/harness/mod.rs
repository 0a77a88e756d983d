//! Starts clusters through the `cluster` script, acts on them, and takes them down.

mod api;
mod logs;
mod objects;
mod queries;
mod shared;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::sync::{Semaphore, SemaphorePermit};

use self::api::ApiClient;
pub use self::api::{Kind, client, enter_control_network, runtime_in_control_network};
use self::logs::Logs;
pub use self::objects::*;
pub use self::shared::SharedCluster;

pub const OWN_NAMESPACE: &str = "migfit-system";

/// A test mostly waits for its cluster, so this many keep two cores busy. The limit is here, and not on the
/// test threads, so that a test which waits for the shared cluster holds up no other.
static CLUSTERS: Semaphore = Semaphore::const_new(5);

pub fn wait_for_room() -> SemaphorePermit<'static> {
    futures::executor::block_on(CLUSTERS.acquire()).unwrap()
}

/// Straight to standard error, since what `eprintln!` prints is shown only if the test fails.
pub fn print_time(started: Instant) {
    let thread = std::thread::current();
    let line = format!(
        "{:>5} s  {}\n",
        started.elapsed().as_secs(),
        thread.name().unwrap()
    );
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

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

/// The cluster's processes and files, which go when this is dropped, even if it never came up.
struct Hosts {
    state: PathBuf,
    _room: SemaphorePermit<'static>,
}

impl Hosts {
    fn run(&self, args: &[&str], input: &str) -> Output {
        let mut child = command(
            Command::new(repo().join("tests/cluster/cluster")),
            &self.state,
        )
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
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.run(&["down"], "");
    }
}

pub struct Cluster {
    api: ApiClient,
    logs: Arc<Logs>,
    /// What no line of those logs may hold.
    signs_of_trouble: &'static [&'static str],
    /// Where kubectl and the queries look, unless they are told another.
    namespace: String,
    /// `None` once it is shared, as each test then times itself.
    started: Option<Instant>,
    hosts: Hosts,
}

impl Cluster {
    /// Kubernetes alone. `nodes` names each node's cards, as `cluster up` takes them.
    pub fn without_migfit(name: &str, nodes: &str) -> Self {
        let hosts = Hosts {
            state: state_folder(name),
            _room: wait_for_room(),
        };
        let started = Instant::now();
        let args: Vec<_> = ["up"].into_iter().chain(nodes.split(' ')).collect();
        let output = hosts.run(&args, "");
        assert!(output.succeeded, "cluster up {nodes}: {}", output.stderr);
        Self {
            api: ApiClient::connect(&hosts.state),
            logs: Logs::follow(&hosts.state),
            signs_of_trouble: logs::TROUBLE,
            namespace: "default".into(),
            started: Some(started),
            hosts,
        }
    }

    /// Installs the chart, sets the default namespace to enforce, and waits for each GPU node's agent.
    /// Unless `helm_args` sets another, the policy is `smallest`, under which a pod's device does not hang on the load.
    pub fn start(name: &str, nodes: &str, helm_args: &str) -> Self {
        let cluster = Self::without_migfit(name, nodes);
        cluster.run(&format!(
            "install --set agent.peakInterval=1s,defaultPolicy=smallest {helm_args}"
        ));
        cluster.kubectl("label namespace default migfit.io/mode=enforce");
        let gpu_nodes = nodes.split(' ').filter(|cards| *cards != "none").count();
        cluster.until("agents report", gpu_nodes, || {
            cluster
                .list(Kind::GpuNode)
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

    /// The folder with the cluster's files.
    pub fn state(&self) -> &Path {
        &self.hosts.state
    }

    pub fn try_run(&self, args: &[&str], input: &str) -> Output {
        self.hosts.run(args, input)
    }

    pub fn run_with(&self, args: &str, input: &str) -> Output {
        let output = self.try_run(&args.split_whitespace().collect::<Vec<_>>(), input);
        assert!(output.succeeded, "cluster {args}: {}", output.stderr);
        output
    }

    pub fn run(&self, args: &str) -> String {
        self.run_with(args, "").stdout
    }

    /// As `run`, and meanwhile the webhook must decide on one pod after another.
    pub fn run_missing_no_pod(&self, args: &str) {
        std::thread::scope(|scope| {
            let command = scope.spawn(|| self.run(args));
            while !command.is_finished() {
                let admitted = self.dry_run(&pod("p", GPU, ""));
                let decision = &admitted["metadata"]["annotations"]["migfit.io/decision"];
                assert!(decision.is_string(), "a pod was missed during: {args}");
                std::thread::sleep(Duration::from_millis(20));
            }
        });
    }

    pub fn kubectl(&self, args: &str) -> String {
        self.run(&format!("kubectl {args}"))
    }

    #[track_caller]
    pub fn create(&self, objects: impl IntoIterator<Item = Value>) {
        for object in objects {
            let namespace = object["metadata"]["namespace"].as_str();
            self.api
                .create(namespace.unwrap_or(&self.namespace), &object);
        }
    }

    #[track_caller]
    pub fn apply_status(&self, object: &Value, manager: &str) {
        self.api.apply_status(&self.namespace, object, manager);
    }

    /// What kubectl would print as warnings, if it created the pod.
    pub fn warnings(&self, pod: &Value) -> String {
        self.run_with("kubectl create --dry-run=server -f -", &pod.to_string())
            .stderr
    }

    /// Sets it to enforce, and returns once pods can be created in it.
    pub fn add_namespace(&self, name: &str) {
        let metadata = json!({"name": name, "labels": {"migfit.io/mode": "enforce"}});
        self.create([json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})]);
        self.until("the namespace has its ServiceAccount", true, || {
            !self.list_in(name, Kind::ServiceAccount).is_empty()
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
        let status = || self.agent_on(node)["status"]["containerStatuses"][0].take();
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
            self.own_pods("controller").len()
        });
    }

    /// All that the `agent` or `controller` containers have logged, those that are gone too.
    pub fn log_of(&self, container: &str) -> String {
        let logs = self.logs.read().into_iter();
        logs.filter(|log| log.container == container)
            .map(|log| log.text)
            .collect()
    }

    #[track_caller]
    fn assert_clean_logs(&self) {
        let complaints = logs::complaints(&self.logs.read(), self.signs_of_trouble);
        assert!(complaints.is_empty(), "{}", complaints.join("\n"));
    }

    /// Helm takes migfit's rights away while its pods still run, so from here on only a panic is trouble.
    pub fn expect_uninstall(&mut self) {
        self.assert_clean_logs();
        self.signs_of_trouble = &[logs::PANIC];
    }

    fn print_evidence(&self) {
        for log in self.logs.read() {
            let lines: Vec<_> = log.text.lines().collect();
            let last = &lines[lines.len().saturating_sub(200)..];
            eprintln!("--- {}\n{}", log.pod, last.join("\n"));
        }
        for args in [
            "kubectl get pods,gpunodes,gpuworkloads -A -o wide",
            "kubectl get events --field-selector type=Warning",
        ] {
            eprintln!(
                "{}",
                self.try_run(&args.split(' ').collect::<Vec<_>>(), "")
                    .stdout
            );
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if let Some(started) = self.started {
            print_time(started);
        }
        if std::thread::panicking() {
            self.print_evidence();
        } else {
            self.assert_clean_logs();
        }
    }
}
