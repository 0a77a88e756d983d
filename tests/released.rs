//! Whatever the release offered is still offered. Each line of the stored file is a kind and a name.

#[path = "support/api_server.rs"]
mod api_server;
mod support;

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use self::api_server::ApiServer;

const REPO: &str = env!("CARGO_MANIFEST_DIR");
const RELEASED: &str = include_str!("stored/released-7dd37c0.txt");

type Names = BTreeSet<String>;

fn released(kind: &str) -> impl Iterator<Item = &str> {
    RELEASED
        .lines()
        .filter_map(move |line| line.strip_prefix(kind)?.strip_prefix(' '))
}

fn missing<'a>(kind: &'a str, offered: &Names) -> Vec<&'a str> {
    assert!(released(kind).next().is_some(), "the release has no {kind}");
    released(kind)
        .filter(|name| !offered.contains(*name))
        .collect()
}

#[track_caller]
fn assert_offers(kind: &str, offered: &Names) {
    let missing = missing(kind, offered);
    assert!(
        missing.is_empty(),
        "{kind}: no longer offered: {missing:#?}"
    );
}

fn migfit(args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_migfit"));
    command.args(args.split(' ')).current_dir(REPO);
    command
        .env("KUBECONFIG", "/nonexistent")
        .env_remove("KUBERNETES_SERVICE_HOST");
    command
}

fn printed(command: &mut Command) -> String {
    support::outcome(command.output().unwrap()).unwrap()
}

/// The dotted path of each key. A list adds nothing to the path.
fn add_keys(path: &str, value: &Value, keys: &mut Names) {
    match value {
        Value::Array(items) => {
            for item in items {
                add_keys(path, item, keys);
            }
        }
        Value::Object(fields) => {
            for (key, field) in fields {
                let path = format!("{path}.{key}");
                add_keys(&path, field, keys);
                keys.insert(path);
            }
        }
        _ => {}
    }
}

fn add_fields(path: &str, schema: &Value, fields: &mut Names) {
    for value in schema["enum"].as_array().into_iter().flatten() {
        fields.insert(format!("{path}={}", value.as_str().unwrap_or("None")));
    }
    if let Some(items) = schema.get("items") {
        add_fields(path, items, fields);
    }
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        let path = format!("{path}.{name}");
        add_fields(&path, property, fields);
        fields.insert(path);
    }
}

fn words(text: &str, is_part: fn(char) -> bool) -> Names {
    text.split(|c| !is_part(c)).map(String::from).collect()
}

/// The Rust below a folder, without its comments and its tests.
fn product_source(folder: &Path) -> String {
    let mut source = String::new();
    for entry in folder.read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.file_stem().is_some_and(|stem| stem == "tests") {
            continue;
        }
        if path.is_dir() {
            source += &product_source(&path);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = std::fs::read_to_string(path).unwrap();
            let lines = text
                .split_inclusive('\n')
                .take_while(|line| *line != "mod tests {\n");
            source.extend(lines.filter(|line| !line.trim_start().starts_with("//")));
        }
    }
    source
}

/// The stored GpuNode and GpuWorkload, a pod that waits, and what the chart installs for the webhook.
fn cluster() -> ApiServer {
    let stored: Value =
        serde_json::from_str(include_str!("stored/resources-v1alpha1.json")).unwrap();
    let limits = json!({"nvidia.com/mig-1g.10gb": "1"});
    ApiServer::with(vec![
        stored["gpuNode"].clone(),
        stored["gpuWorkload"].clone(),
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-1", "labels": {"migfit.io/mig": "keep"}}}),
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "lab", "labels": {"migfit.io/mode": "enforce"}}}),
        json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": "fit-4", "namespace": "lab", "uid": "uid-4", "creationTimestamp": "2026-01-01T00:00:00Z"},
            "spec": {"containers": [{"name": "main", "resources": {"limits": limits}}]},
            "status": {"phase": "Pending"},
        }),
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "migfit", "namespace": "migfit"}}),
        json!({
            "apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration",
            "metadata": {"name": "migfit"},
            "webhooks": [{"name": "pods.migfit.io", "admissionReviewVersions": ["v1"], "sideEffects": "None", "clientConfig": {}}],
        }),
    ])
}

struct Controller {
    process: Child,
    health_address: SocketAddr,
}

impl Controller {
    fn start(cluster: &ApiServer) -> Self {
        let health_address = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap();
        let mut command =
            migfit("controller --namespace=migfit --identity=one --webhook-address=127.0.0.1:0");
        command
            .arg(format!("--health-address={health_address}"))
            .env("KUBECONFIG", cluster.kubeconfig());
        Self {
            process: command.spawn().unwrap(),
            health_address,
        }
    }

    fn scrape(&self) -> std::io::Result<String> {
        let mut stream = TcpStream::connect(self.health_address)?;
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        let mut text = String::new();
        stream.read_to_string(&mut text)?;
        Ok(text)
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

#[track_caller]
fn assert_comes_to_offer(kind: &str, offered: impl Fn() -> Names) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !missing(kind, &offered()).is_empty() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(100));
    }
    assert_offers(kind, &offered());
}

#[test]
fn every_kind_of_line_has_a_test_below() {
    let kinds: BTreeSet<_> = RELEASED
        .lines()
        .map(|line| line.split_once(' ').unwrap().0)
        .collect();
    assert_eq!(
        kinds,
        [
            "event", "field", "flag", "json", "metric", "name", "value", "workload"
        ]
        .into()
    );
}

#[test]
fn fields_of_the_custom_resources() {
    let definitions: Vec<Value> =
        serde_saphyr::from_multiple(&printed(&mut migfit("crds"))).unwrap();
    let mut fields = Names::new();
    for definition in &definitions {
        let kind = definition["spec"]["names"]["kind"].as_str().unwrap();
        for version in definition["spec"]["versions"].as_array().unwrap() {
            let path = format!("{kind}/{}", version["name"].as_str().unwrap());
            add_fields(&path, &version["schema"]["openAPIV3Schema"], &mut fields);
        }
    }
    assert_offers("field", &fields);
}

#[test]
fn flags() {
    let commands: BTreeSet<_> = released("flag")
        .map(|line| line.split_once(' ').unwrap().0)
        .collect();
    let mut flags = Names::new();
    for command in commands {
        let help = printed(&mut migfit(&format!("{command} --help")));
        for line in help
            .lines()
            .filter(|line| line.trim_start().starts_with('-'))
        {
            let spellings = line
                .split_whitespace()
                .take_while(|word| word.starts_with('-'));
            flags.extend(spellings.map(|flag| format!("{command} {}", flag.trim_end_matches(','))));
        }
    }
    assert_offers("flag", &flags);
}

#[test]
fn json_keys() {
    let cluster = cluster();
    let trace = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &trace,
        "workload,size,peak_mib,seconds,start_s\na,1,70000,60,0\n",
    )
    .unwrap();
    let mut keys = Names::new();
    for args in [
        "replay - --gpu a100-80gb",
        "simulate - --gpu a100-80gb --nodes 1",
        "explain -f examples/jax-job.yaml --gpu a100-80gb --peak 6Gi",
        "doctor",
        "status",
        "report",
    ] {
        let mut command = migfit(&format!("{args} -o json"));
        command
            .env("KUBECONFIG", cluster.kubeconfig())
            .stdin(trace.reopen().unwrap());
        // `doctor` prints its findings and then fails, since this cluster lacks much.
        let output = command.output().unwrap();
        let mut document: Value =
            serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{args}: {output:?}"));
        let name = args.split(' ').next().unwrap();
        // The rest of what `explain` prints is the user's own manifest.
        if name == "explain" {
            document = document["spec"]["template"]["metadata"]["annotations"].take();
            let admitted = document["migfit.io/admitted"].as_str().unwrap();
            document["migfit.io/admitted"] = serde_json::from_str(admitted).unwrap();
        }
        add_keys(name, &document, &mut keys);
    }

    let input = json!({"name": "a", "modelSeeds": [1], "dialect": "alphafold3", "version": 1,
        "sequences": [{"protein": {"id": "A", "sequence": "MKV"}}]});
    std::fs::write(&trace, input.to_string()).unwrap();
    let tokens = printed(migfit("tokens -o json").arg(trace.path()));
    add_keys("tokens", &serde_json::from_str(&tokens).unwrap(), &mut keys);
    assert_offers("json", &keys);
}

#[test]
fn metrics() {
    let cluster = cluster();
    let controller = Controller::start(&cluster);
    assert_comes_to_offer("metric", || {
        let text = controller.scrape().unwrap_or_default();
        let types = text
            .lines()
            .filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
        types.map(String::from).collect()
    });
    assert!(!cluster.list("leases").is_empty());
}

/// This finds a name that was changed or dropped. The tests in `tests/cluster` show what each one does.
#[test]
fn labels_annotations_and_event_reasons_are_still_in_the_source() {
    let source = product_source(&Path::new(REPO).join("src"));
    assert_offers(
        "name",
        &words(&source, |c| c.is_alphanumeric() || "./-".contains(c)),
    );
    assert_offers(
        "event",
        &words(&source, |c| c.is_alphanumeric() || c == '_'),
    );
}

#[test]
fn chart_values() {
    let values = serde_saphyr::from_str(include_str!("../charts/migfit/values.yaml")).unwrap();
    let mut keys = Names::new();
    add_keys("", &values, &mut keys);
    assert_offers("value", &keys);
}

#[test]
fn workload_names() {
    let files: BTreeSet<_> = released("workload")
        .map(|line| line.split_once(' ').unwrap().0)
        .collect();
    let mut workloads = Names::new();
    for file in files {
        // The stored names are those of images with a registry, and the hash covers that.
        let manifest = std::fs::read_to_string(format!("{REPO}/tests/data/pods/{file}")).unwrap();
        let copy = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(
            &copy,
            manifest.replace(" image: ", " image: registry.example.org/"),
        )
        .unwrap();
        let report = printed(migfit("explain --gpu a100-80gb -f").arg(copy.path()));
        let names = report
            .lines()
            .filter_map(|line| line.trim().strip_prefix("Workload:"));
        workloads.extend(names.map(|name| format!("{file} {}", name.trim())));
    }
    assert_offers("workload", &workloads);
}
