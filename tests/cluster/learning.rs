//! Evidence reaches pods that already exist, and does them no harm.

use serde_json::{Value, json};

use crate::harness::*;

#[test]
#[ignore = "needs root"]
fn of_forty_jobs_submitted_at_once_all_but_the_first_few_run_on_slices() {
    let cluster = Cluster::start("backlog", "a100-80gb:mig,a100-80gb:mig none", "");
    cluster.kubectl("label node node-1 migfit.io/mig=keep");
    cluster.until("the cards are offered", 2, || cluster.count("node-1", FULL));
    let like = |name: &str| job(pod(name, GPU, "--seconds=6"), json!({"backoffLimit": 0}));
    let queued = merged(
        like("queued"),
        json!({"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "q"}}}),
    );
    cluster.create(
        (0..40)
            .map(|number| like(&format!("j{number}")))
            .chain([queued]),
    );
    cluster.until("all Jobs are complete", 41, || {
        let jobs = cluster.list(Kind::Job);
        assert!(
            jobs.iter().all(|job| job["status"]["failed"].is_null()),
            "{jobs:?}"
        );
        jobs.iter()
            .filter(|job| job["status"]["succeeded"] == 1)
            .count()
    });
    let on_slices = cluster
        .list(Kind::Pod)
        .iter()
        .filter(|pod| resource_of(pod) == SMALL)
        .count();
    println!("{on_slices} of 40 ran on slices");
    assert!(on_slices >= 34, "{on_slices}");
    assert!(
        !cluster
            .kubectl("get jobs -o yaml")
            .contains("migfit.io/resume")
    );
    assert_eq!(
        cluster.get(Kind::Job, "queued")["metadata"]["annotations"]["migfit.io/remade"],
        Value::Null
    );
    cluster.until_event("Resizing", "Chose nvidia.com/mig-1g.10gb");
}

#[test]
#[ignore = "needs root"]
fn a_server_is_measured_once_steady_and_evicted_within_its_budget_when_it_outgrows_its_slice() {
    let cluster =
        Cluster::with_one_a100("evict", "--set agent.steadyAfter=1s --set logLevel=debug");
    let deployment = |name: &str, args| {
        let metadata =
            json!({"labels": {"app": name}, "annotations": {"migfit.io/workload": "serve"}});
        let spec = json!({"terminationGracePeriodSeconds": 1, "containers": [container("main", GPU, args)]});
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name},
            "spec": {"selector": {"matchLabels": {"app": name}}, "template": {"metadata": metadata, "spec": spec}}})
    };
    cluster.create([deployment("small", "--seconds=600")]);
    cluster.until_event("Measured", "has run steadily on gpu0/7g.80gb@0");
    cluster.kubectl("delete deployment small --cascade=foreground");

    let large = "--seconds=600 --activations-mib=8000";
    let bare = merged(
        annotated(pod("bare", GPU, large), "workload", "serve"),
        json!({"spec": {"restartPolicy": "OnFailure"}}),
    );
    cluster.kubectl("create pdb large --selector=app=large --min-available=1");
    cluster.create([deployment("large", large), bare]);
    cluster.until_event("StuckOutOfMemory", "its disruption budget");
    cluster.until_event("StuckOutOfMemory", "no owner would replace it");
    let resources = || {
        cluster
            .list(Kind::Pod)
            .iter()
            .map(|pod| resource_of(pod).to_owned())
            .collect::<Vec<_>>()
    };
    assert_eq!(resources(), [SMALL; 2]);

    cluster.kubectl("delete pdb large");
    cluster.until(
        "it is replaced",
        [SMALL, "nvidia.com/mig-2g.20gb"],
        resources,
    );
    cluster.until("the new pod has its pool", true, || {
        cluster
            .try_run(&["kubectl", "logs", "deployment/large"], "")
            .stdout
            .contains("pool: ")
    });
    cluster.until_event("Evicted", "Evicted large-");

    let log = cluster.log_of("controller");
    let lines: Vec<Value> = log
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    for (message, field, part) in [
        ("decided", "resource", "nvidia.com/mig-2g.20gb"),
        ("planned", "slices", "2g.20gb@"),
        ("evicting", "pod", "large-"),
    ] {
        let shows_it = |line: &Value| {
            line["level"] == "DEBUG"
                && line["message"] == message
                && text(&line[field]).contains(part)
        };
        assert!(lines.iter().any(shows_it), "no {message:?} with {part:?}");
    }

    cluster.kubectl("delete deployments,pods --all");
    a_server_shrinks_logs_an_oom_stays_up_and_comes_back_larger(&cluster);
}

fn a_server_shrinks_logs_an_oom_stays_up_and_comes_back_larger(cluster: &Cluster) {
    cluster.kubectl("annotate namespace default migfit.io/shrink-servers=true");
    cluster.run("gpu node-1 hold");
    let args = "--weights-mib=512 --activations-mib=1000 --request-mib=12000 --on-oom=carry-on";
    let labels = json!({"app": "api"});
    let spec =
        json!({"terminationGracePeriodSeconds": 1, "containers": [container("main", GPU, args)]});
    cluster.create([
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "api"},
            "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}}}),
    ]);
    let until_it_runs_on = |resource: &str, allocations: usize| {
        cluster.until(
            "the server has its memory",
            (vec![resource.to_owned()], allocations),
            || {
                let pods = cluster.pods_labelled("app=api");
                let resources = pods.iter().map(|pod| resource_of(pod).to_owned());
                let log = cluster.try_run(&["kubectl", "logs", "deployment/api"], "");
                (
                    resources.collect::<Vec<_>>(),
                    log.stdout.matches("pool: ").count(),
                )
            },
        );
    };
    let runs = |outcome: &str| {
        let mut runs = cluster.history();
        runs.retain(|run| run["owner"] == "Deployment/api" && run["outcome"] == outcome);
        runs
    };
    until_it_runs_on(FULL, 1);
    cluster.until("it is steady", false, || runs("Steady").is_empty());
    cluster.kubectl("delete pod --selector=app=api");
    until_it_runs_on(SMALL, 1);

    cluster.run("gpu node-1 release");
    until_it_runs_on("nvidia.com/mig-3g.40gb", 2);
    cluster.until_event("Evicted", "Evicted api-");
    let [oom] = &runs("OutOfMemory")[..] else {
        panic!("{:?}", cluster.history())
    };
    assert_eq!(
        json!([oom["carriedOn"], oom["failedAllocation"]]),
        json!([true, "12000Mi"])
    );
}

#[test]
#[ignore = "needs root"]
fn an_owners_limits_and_a_quota_hold_and_what_does_not_fit_is_told_so() {
    let cluster = SharedCluster::namespace("limits");
    let named = |name, workload, args| annotated(pod(name, GPU, args), "workload", workload);
    let workload = |spec| json!({"apiVersion": "migfit.io/v1alpha1", "kind": "GpuWorkload", "metadata": {"name": "fit"}, "spec": spec});
    for bad in [
        json!({"maxSlowdown": 0.5}),
        json!({"minMemory": "8GB"}),
        json!({"profile": "small"}),
        json!({"marginPercent": -1}),
    ] {
        assert!(
            !cluster
                .try_run(
                    &["kubectl", "create", "-f", "-"],
                    &workload(bad.clone()).to_string()
                )
                .succeeded,
            "{bad}"
        );
    }
    cluster.create([workload(json!({"profile": "3g.40gb"}))]);
    let advice = || cluster.get(Kind::GpuWorkload, "fit")["status"]["advice"]["resource"].clone();
    cluster.until(
        "the advice follows the spec",
        "nvidia.com/mig-3g.40gb",
        advice,
    );
    cluster.create([
        named("pinned", "fit", ""),
        named("huge", "huge", "--activations-mib=90000"),
    ]);
    cluster.until_recorded(2);
    assert_eq!(
        cluster.get(Kind::GpuWorkload, "fit")["status"]["sizes"][0]["times"][0]["profile"],
        "3g.40gb"
    );
    cluster.until_event("DoesNotFit", "pod/huge");
    cluster.kubectl(r#"patch gpuworkload fit --type=merge -p {"spec":{"profile":null}}"#);
    cluster.until("the advice follows the history", SMALL, advice);

    // A quota on whole cards alone would not count a slice, so the pod keeps its request and is held to it.
    let under_quota = |hard: &str| {
        cluster.kubectl("delete quota --all");
        cluster.kubectl(&format!("create quota gpus --hard={hard}"));
        cluster.until("the quota has a status", true, || {
            cluster.get(Kind::Quota, "gpus")["status"]["used"].is_object()
        });
        cluster.create([named("first", "fit", "--seconds=600")]);
        let second = cluster.try_run(
            &["kubectl", "create", "-f", "-"],
            &named("second", "fit", "--seconds=600").to_string(),
        );
        assert!(
            second.stderr.contains("exceeded quota"),
            "{hard}: {}",
            second.stderr
        );
        let resource = resource_of(&cluster.get(Kind::Pod, "first")).to_owned();
        cluster.kubectl("delete pod first");
        resource
    };
    assert_eq!(under_quota(&format!("requests.{GPU}=1")), GPU);
    assert_eq!(
        under_quota(&format!("requests.{GPU}=1,requests.{SMALL}=1")),
        SMALL
    );
}
