//! A waiting pod whose answer has changed is replaced, and no other. The checks share two clusters.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::harness::*;
use crate::rival;

const MIGFIT: &str = env!("CARGO_BIN_EXE_migfit");
const INDEX: &str = "batch.kubernetes.io/job-completion-index";
const FAILURES: &str = "batch.kubernetes.io/job-index-failure-count";
const FOR_GOOD: &str = "--seconds=600";

#[test]
#[ignore = "needs root"]
fn pods_are_replaced_after_evidence_a_new_node_or_an_outage_and_by_a_new_leader() {
    let cluster = Cluster::start("replace", "a100-80gb:mig,a100-80gb:mig", "");
    pods_that_came_before_their_node(&cluster);
    an_indexed_job_shrinks_beside_its_running_pods(&cluster);
    a_pod_that_the_webhook_missed(&cluster);
    a_new_leader_finishes_what_is_marked(&cluster);
    the_controller_deletes_no_pod_that_has_a_node(&cluster);
}

#[test]
#[ignore = "needs root"]
fn pods_are_replaced_for_an_empty_card_or_after_restore_and_not_while_nothing_changes() {
    let cluster = Cluster::start("refill", "a100-80gb l40s", "--set defaultPolicy=balanced");
    cluster.kubectl("label node node-1 migfit.io/mig=enable");
    cluster.kubectl("label node node-2 migfit.io/mig=keep");
    cluster.until("the cards are offered", (1, 1), || {
        (cluster.count("node-1", FULL), cluster.count("node-2", GPU))
    });
    cluster.create([
        on("node-1", pod("holds-node-1", FULL, FOR_GOOD)),
        on("node-2", pod("holds-node-2", GPU, FOR_GOOD)),
    ]);
    cluster.until_pods("Running", 2);
    an_empty_card_is_filled(&cluster);
    restore_leaves_no_pod_asking_for_a_slice(&cluster);
}

fn on(node: &str, pod: Value) -> Value {
    let selector = json!({"kubernetes.io/hostname": node});
    merged(pod, json!({"spec": {"nodeSelector": selector}}))
}

fn small(name: &str, args: &str) -> Value {
    annotated(pod(name, GPU, args), "memory", "8Gi")
}

fn indexed(pod: Value, count: usize) -> Value {
    let spec = json!({"completionMode": "Indexed", "completions": count, "parallelism": count, "backoffLimit": 0});
    job(pod, spec)
}

fn server(kind: &str, name: &str) -> Value {
    let metadata = json!({"labels": {"app": name}, "annotations": {"migfit.io/memory": "8Gi"}});
    let spec = json!({"containers": [container("main", GPU, FOR_GOOD)]});
    json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": {"app": name}}, "template": {"metadata": metadata, "spec": spec}}})
}

fn pods_of(cluster: &Cluster, job: &str) -> Vec<Value> {
    cluster.pods_labelled(&format!("job-name={job}"))
}

fn condition<'a>(object: &'a Value, type_: &str) -> &'a Value {
    let mut conditions = object["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten();
    conditions
        .find(|condition| condition["type"] == type_)
        .unwrap_or(&Value::Null)
}

fn uids(pods: &[Value]) -> BTreeSet<String> {
    let uid = |pod: &Value| text(&pod["metadata"]["uid"]).to_owned();
    pods.iter().map(uid).collect()
}

#[track_caller]
fn until_unschedulable(cluster: &Cluster, count: usize) -> Vec<Value> {
    let unschedulable = || {
        let mut pods = cluster.pods_in_phase("Pending");
        pods.retain(|pod| condition(pod, "PodScheduled")["reason"] == "Unschedulable");
        pods
    };
    cluster.until("pods wait", count, || unschedulable().len());
    unschedulable()
}

#[track_caller]
fn until_serving(cluster: &Cluster, app: &str) -> Value {
    let pods = || cluster.pods_labelled(&format!("app={app}"));
    cluster.until("the server runs", true, || {
        pods().iter().any(|pod| pod["status"]["phase"] == "Running")
    });
    pods().remove(0)
}

/// With no failure counted, and one pod for each index.
#[track_caller]
fn until_complete(cluster: &Cluster, name: &str) -> Vec<Value> {
    cluster.until("the Job is complete", true, || {
        let job = cluster.get(Kind::Job, name);
        assert!(job["status"]["failed"].is_null(), "{job}");
        condition(&job, "Complete")["status"] == "True"
    });
    let pods = pods_of(cluster, name);
    let index = |pod: &Value| text(&pod["metadata"]["labels"][INDEX]).parse().unwrap();
    let mut indices: Vec<u64> = pods.iter().map(index).collect();
    indices.sort();
    let completions = cluster.get(Kind::Job, name)["spec"]["completions"].as_u64();
    assert_eq!(indices, Vec::from_iter(0..completions.unwrap()));
    pods
}

fn replacements(cluster: &Cluster) -> usize {
    let scrapes = cluster.scrape();
    let lines = scrapes.iter().flat_map(|text| text.lines());
    let counts = lines.filter_map(|line| line.strip_prefix("migfit_replaced_pods_total "));
    counts.map(|count| count.parse::<usize>().unwrap()).sum()
}

fn clear(cluster: &Cluster) {
    cluster.kubectl("delete jobs,deployments,statefulsets,pods --all");
    cluster.until("the pods are gone", 0, || cluster.list(Kind::Pod).len());
}

fn pods_that_came_before_their_node(cluster: &Cluster) {
    let last_try = merged(
        indexed(small("last-try", "--seconds=1 --exit-code=1"), 1),
        json!({"spec": {"backoffLimit": null, "backoffLimitPerIndex": 1}}),
    );
    cluster.create([
        indexed(small("early", "--seconds=1"), 2),
        last_try,
        server("StatefulSet", "set"),
        small("bare", ""),
    ]);
    let waiting = until_unschedulable(cluster, 5);
    assert!(waiting.iter().all(|pod| resource_of(pod) == GPU));
    // As its Job would have written it after one failure.
    cluster.kubectl(&format!(
        "annotate --overwrite pods -l job-name=last-try {FAILURES}=1"
    ));
    let first_of_set = cluster.get(Kind::Pod, "set-0");
    cluster.kubectl("label node node-1 migfit.io/mig=keep");

    until_complete(cluster, "early");
    cluster.until("the successor has the first one's place", true, || {
        let queued = condition(&until_serving(cluster, "set"), "migfit.io/Queued").clone();
        queued["lastTransitionTime"] == first_of_set["metadata"]["creationTimestamp"]
    });
    cluster.until("the index has used up its retries", true, || {
        cluster.get(Kind::Job, "last-try")["status"]["failedIndexes"] == "0"
    });
    assert_eq!(pods_of(cluster, "last-try").len(), 1);

    cluster.until_event(
        "NotReplaced",
        "pod/bare A new pod should ask for nvidia.com/mig-1g.10gb",
    );
    let mut events = cluster.list(Kind::Event);
    events.retain(|event| event["reason"] == "NotReplaced");
    assert_eq!(events.len(), 1, "{events:?}");
    assert_eq!(replacements(cluster), 4);
    clear(cluster);
}

fn an_indexed_job_shrinks_beside_its_running_pods(cluster: &Cluster) {
    let sweep = annotated(pod("sweep", GPU, "--seconds=5"), "workload", "sweep");
    cluster.create([indexed(sweep, 10)]);
    let pods = until_complete(cluster, "sweep");
    // Two run before anything is known, and two more start before those are recorded.
    let on_slices = pods.iter().filter(|pod| resource_of(pod) == SMALL).count();
    assert!(on_slices >= 4, "{on_slices}");
    let remade =
        cluster.get(Kind::Job, "sweep")["metadata"]["annotations"]["migfit.io/remade"].take();
    assert_eq!(remade, on_slices.to_string());
    cluster.until_event("Resizing", "job/sweep Replaced the waiting pod sweep-");
    clear(cluster);
}

fn a_pod_that_the_webhook_missed(cluster: &Cluster) {
    let set_port = |port: u16| {
        let patch = json!([{"op": "replace", "path": "/webhooks/0/clientConfig/service/port", "value": port}]);
        cluster.kubectl(&format!(
            "patch mutatingwebhookconfiguration migfit --type=json -p {patch}"
        ));
    };
    // The Service has no such port.
    set_port(444);
    cluster.until("pods pass unchanged", GPU, || {
        resource_of(&cluster.dry_run(&small("p", ""))).to_owned()
    });
    let before = replacements(cluster);
    cluster.create([server("Deployment", "missed")]);
    cluster.until("the leader has checked twice", true, || {
        let log = cluster.log_of("controller");
        log.matches("does not reach the webhook").count() >= 2
    });
    assert_eq!(replacements(cluster), before);

    set_port(443);
    assert_eq!(resource_of(&until_serving(cluster, "missed")), SMALL);
    assert_eq!(replacements(cluster), before + 1);
    clear(cluster);
}

/// The pods are left as by a leader that died after it had marked them, and one was then bound.
fn a_new_leader_finishes_what_is_marked(cluster: &Cluster) {
    cluster.run("gpu node-1 hold");
    cluster.create([indexed(pod("marked", FULL, "--seconds=1"), 3)]);
    cluster.until_pods("Running", 2);
    let waiting = until_unschedulable(cluster, 1).remove(0);
    let bound = cluster.pods_in_phase("Running").remove(0);
    cluster.scale_controller(0);
    for pod in [&waiting, &bound] {
        let mark = json!({"migfit.io/replacing": pod["metadata"]["uid"]});
        let patch = json!({"metadata": {"annotations": mark, "finalizers": null}});
        let name = text(&pod["metadata"]["name"]);
        cluster.kubectl(&format!("patch pod {name} --type=merge -p {patch}"));
    }
    cluster.scale_controller(1);
    cluster.until("no pod is marked", false, || {
        json!(cluster.list(Kind::Pod))
            .to_string()
            .contains("migfit.io/replacing")
    });
    cluster.run("gpu node-1 release");
    let completed = uids(&until_complete(cluster, "marked"));
    assert!(completed.is_superset(&uids(&[bound])) && completed.is_disjoint(&uids(&[waiting])));
}

fn the_controller_deletes_no_pod_that_has_a_node(cluster: &Cluster) {
    let pod = pods_of(cluster, "marked").remove(0);
    let user = "--as=system:serviceaccount:migfit-system:migfit-controller";
    let args = [
        "kubectl",
        user,
        "delete",
        "pod",
        text(&pod["metadata"]["name"]),
    ];
    let refusal = cluster.try_run(&args, "").stderr;
    assert!(refusal.contains("only a pod that has no node"), "{refusal}");
}

/// Both cards are held, and the pods fit either.
fn an_empty_card_is_filled(cluster: &Cluster) {
    cluster.create([indexed(small("queue", FOR_GOOD), 8)]);
    until_unschedulable(cluster, 8);
    // The first came to a shorter queue than they are now in.
    cluster.until("the queue has settled", true, || {
        let before = uids(&pods_of(cluster, "queue"));
        sleep(Duration::from_secs(4));
        before == uids(&until_unschedulable(cluster, 8))
    });
    let settled = replacements(cluster);
    sleep(Duration::from_secs(12));
    assert_eq!(replacements(cluster), settled);
    let waiting = pods_of(cluster, "queue");
    let asked: Vec<_> = waiting.iter().map(resource_of).collect();
    assert!(!asked.contains(&GPU), "{asked:?}");

    let emptied = Timestamp::now();
    cluster.kubectl("delete pod holds-node-2");
    let on_node_2 = || {
        let mut pods = pods_of(cluster, "queue").into_iter();
        pods.find(|pod| pod["spec"]["nodeName"] == "node-2")
    };
    cluster.until("a pod has the card", true, || on_node_2().is_some());
    let seconds = Timestamp::now().duration_since(emptied).as_secs();
    println!("the empty card was taken after {seconds} s");
    assert!(seconds <= 30, "{seconds}");
    sleep(Duration::from_secs(4));
    assert_eq!(replacements(cluster), settled + 1);
    assert!(cluster.get(Kind::Job, "queue")["status"]["failed"].is_null());
    cluster.kubectl("delete job queue");
}

/// The first card is still held.
fn restore_leaves_no_pod_asking_for_a_slice(cluster: &Cluster) {
    cluster.until("the queue is gone", 1, || cluster.list(Kind::Pod).len());
    let large = |name| on("node-1", pod(name, GPU, "--seconds=1"));
    cluster.create([indexed(large("stranded"), 2), large("bare")]);
    let waiting = until_unschedulable(cluster, 3);
    assert!(waiting.iter().all(|pod| resource_of(pod) == FULL));
    cluster.kubectl("label --overwrite namespace default migfit.io/mode=observe");
    let migfit = |args: &str| {
        let command = format!("on control {MIGFIT} {args}");
        let args: Vec<_> = command.split(' ').collect();
        cluster.try_run(&args, "").stdout
    };
    let foretold = migfit("restore node-1 --dry-run");
    for part in ["replaces 2 waiting pods", "1 waiting pod (default/bare)"] {
        assert!(foretold.contains(part), "{foretold}");
    }
    assert_eq!(uids(&until_unschedulable(cluster, 3)), uids(&waiting));

    migfit("restore node-1 --timeout 1s");
    cluster.until("the node offers nothing", 0, || {
        cluster.count("node-1", FULL)
    });
    cluster.kubectl("delete pod holds-node-1");
    let done = migfit("restore node-1");
    assert!(
        done.contains("handed back") && !done.contains("default/stranded"),
        "{done}"
    );
    for said in [done, migfit("doctor")] {
        assert!(said.contains("1 waiting pod (default/bare)"), "{said}");
    }
    let uuid = cluster.driver("node-1")["cards"][0]["uuid"].take();
    let _other_plugin = rival::start(cluster, GPU, text(&uuid));
    let pods = until_complete(cluster, "stranded");
    assert!(pods.iter().all(|pod| resource_of(pod) == GPU));
    cluster.until_event("NotReplaced", "pod/bare");
}
