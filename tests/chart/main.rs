//! The chart through real Helm.

mod monitoring;
mod platforms;
#[path = "../support/mod.rs"]
mod support;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

const REPO: &str = env!("CARGO_MANIFEST_DIR");
const EVERYTHING: &str = "certManager.enabled=true,metrics.serviceMonitor.enabled=true,\
    metrics.prometheusRule.enabled=true,metrics.prometheusRule.longWaitMinutes=10,metrics.dashboard.enabled=true";

fn read(path: &str) -> String {
    std::fs::read_to_string(Path::new(REPO).join(path)).unwrap()
}

fn run(program: &str, args: &[&str], folder: &Path) -> Result<String, String> {
    let path = format!(
        "{}:{REPO}/.tools/conda/bin:{REPO}/.tools/prometheus/usr/bin",
        std::env::var("PATH").unwrap()
    );
    let output = Command::new(program)
        .args(args)
        .env("PATH", path)
        .current_dir(folder)
        .output();
    support::outcome(output.expect("run `tests/cluster/fetch-tools chart` first"))
}

fn template(flags: &[&str]) -> Result<String, String> {
    let args = [
        "template",
        "migfit",
        "charts/migfit",
        "--namespace=gpu",
        "--kube-version=1.34.0",
    ];
    run("helm", &[&args, flags].concat(), Path::new(REPO))
}

/// By `Kind/name`.
fn objects(flags: &[&str]) -> BTreeMap<String, Value> {
    let objects: Vec<Value> = serde_saphyr::from_multiple(&template(flags).unwrap()).unwrap();
    let key = |object: &Value| {
        format!("{}/{}", object["kind"], object["metadata"]["name"]).replace('"', "")
    };
    objects
        .into_iter()
        .map(|object| (key(&object), object))
        .collect()
}

#[test]
fn every_render_is_the_same_and_leaves_the_certificate_to_others() {
    for flags in [&[][..], &["--set", EVERYTHING]] {
        let first = template(flags).unwrap();
        assert_eq!(template(flags).unwrap(), first);
        assert_eq!(
            template(&[flags, &["--is-upgrade"]].concat()).unwrap(),
            first
        );
        assert!(
            objects(flags)["MutatingWebhookConfiguration/migfit"]["webhooks"][0]["clientConfig"]["caBundle"]
                .is_null()
        );
    }
    assert!(objects(&[])["Secret/migfit"]["data"].is_null());
}

#[test]
fn without_a_cluster_the_webhook_has_a_token_only_if_one_is_given() {
    let path = |setting: &str| {
        let webhook = &objects(&["--set", setting])["MutatingWebhookConfiguration/migfit"];
        webhook["webhooks"][0]["clientConfig"]["service"]["path"].clone()
    };
    // As with the values of an earlier release.
    assert_eq!(path("webhook=null"), "/mutate");
    let token = "a1".repeat(16);
    assert_eq!(
        path(&format!("webhook.token={token}")),
        format!("/mutate/{token}")
    );
}

#[test]
fn a_typo_or_a_bad_value_is_refused_by_name() {
    for (setting, name) in [
        ("loglevel=debug", "loglevel"),
        ("logFormat=xml", "logFormat"),
        ("agent.peakIntervall=1m", "peakIntervall"),
        ("agent.peakInterval=120", "peakInterval"),
        ("agent.steadyAfter=1d", "steadyAfter"),
        ("agent.recoverAfter=0m", "recoverAfter"),
        ("agent.recoverAfter=", "recoverAfter"),
        ("agent.deviceStrategy=CDI", "deviceStrategy"),
        ("agent.stateDir=migfit", "stateDir"),
        ("agent.driverRoot=nvidia", "driverRoot"),
        ("agent.extraVolumes[0].hostPath.path=/dev", "name"),
        ("agent.extraVolumeMounts[0].name=dev", "mountPath"),
        ("priorityClassQuota=yes", "priorityClassQuota"),
        ("agent.resources.limit.cpu=1", "limit"),
        ("agent.nodeSelector.gpu=true", "gpu"),
        ("controller.replicas=-1", "replicas"),
        ("controller.certificateLifetime=null", "certificateLifetime"),
        ("webhook.token=short", "token"),
        ("certManager.issuerRef.kind=ClusterIssuer", "name"),
        ("networkPolicy.webhookFrom[0].cidr=10.0.0.0/8", "cidr"),
        (
            "metrics.prometheusRule.longWaitMinutes=30m",
            "longWaitMinutes",
        ),
    ] {
        let error = template(&["--set", setting]).expect_err(setting);
        assert!(
            error.contains("schema") && error.contains(name),
            "{setting}: {error}"
        );
    }
    let unset = "agent.nodeSelector=null,agent.podLabels=null,agent.tolerations=null,metrics.dashboard.labels=null";
    template(&[
        "--set",
        EVERYTHING,
        "--set",
        unset,
        "--set",
        "global.team=a,agent.steadyAfter=1h30m",
    ])
    .unwrap();
}

/// The keys that the schema spells out, each with its default. `issuerRef` is one value, though it has parts.
fn settings(prefix: &str, schema: &Value, values: &Value) -> BTreeMap<String, Value> {
    let keys = |object: &Value| {
        object
            .as_object()
            .into_iter()
            .flat_map(|map| map.keys().cloned())
            .collect::<BTreeSet<_>>()
    };
    if schema["properties"].is_null() || *values == json!({}) {
        return [(prefix.trim_start_matches('.').to_owned(), values.clone())].into();
    }
    assert_eq!(
        keys(values),
        &keys(&schema["properties"]) - &["global".into()].into(),
        "under {prefix:?}"
    );
    assert_eq!(schema["additionalProperties"], false, "under {prefix:?}");
    let below = |key: String| {
        settings(
            &format!("{prefix}.{key}"),
            &schema["properties"][&key],
            &values[&key],
        )
    };
    keys(values).into_iter().flat_map(below).collect()
}

#[test]
fn the_values_the_schema_and_the_manual_have_the_same_keys_and_defaults() {
    let values = serde_saphyr::from_str(&read("charts/migfit/values.yaml")).unwrap();
    let schema = serde_json::from_str(&read("charts/migfit/values.schema.json")).unwrap();
    let manual = read("docs/values.md");
    let rows = manual
        .lines()
        .filter(|line| line.starts_with("| `"))
        .map(|row| {
            let cells: Vec<_> = row.split('`').collect();
            (
                cells[1].to_owned(),
                serde_saphyr::from_str(cells[3]).unwrap(),
            )
        });
    assert_eq!(
        rows.collect::<BTreeMap<_, Value>>(),
        settings("", &schema, &values)
    );
}

#[test]
fn both_pods_take_an_administrators_additions_and_keep_their_selectors() {
    let affinity = json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}});
    let additions = json!({
        "podLabels": {"team": "1", "app.kubernetes.io/component": "other"}, "podAnnotations": {"a": "b: c"},
        "extraEnv": [{"name": "NO_PROXY", "value": "*"}], "affinity": affinity,
    });
    let objects = objects(&[
        "--set-json",
        &format!("agent={additions},controller={additions}"),
        "--set=logFormat=text",
    ]);
    for (name, component) in [
        ("DaemonSet/migfit-agent", "agent"),
        ("Deployment/migfit-controller", "controller"),
    ] {
        let pod = &objects[name]["spec"]["template"];
        let labels = json!({"team": "1", "app.kubernetes.io/name": "migfit", "app.kubernetes.io/component": component});
        assert_eq!(
            pod["metadata"],
            json!({"labels": labels, "annotations": {"a": "b: c"}})
        );
        assert_eq!(pod["spec"]["affinity"], affinity);
        let last = |list: &str| {
            pod["spec"]["containers"][0][list]
                .as_array()
                .unwrap()
                .last()
                .unwrap()
        };
        assert_eq!(
            (last("env"), last("args")),
            (&additions["extraEnv"][0], &json!("--log-format=text"))
        );
    }
}

#[test]
fn logs_are_mounted_read_only_and_not_at_all_when_turned_off() {
    let off = template(&["--set=agent.readLogs=false"]).unwrap();
    assert!(!off.contains("pod-logs") && !off.contains("/var/log"));
    let as_reused = template(&["--set=agent.readLogs=null,agent.podLogsDir=null"]).unwrap();
    assert_eq!(as_reused, template(&[]).unwrap());
    let moved = template(&["--set=agent.podLogsDir=/data/logs"]).unwrap();
    for part in [
        "--pod-logs-dir=/var/log/pods",
        "{name: pod-logs, mountPath: /var/log/pods, readOnly: true}",
        r#"hostPath: {path: "/data/logs""#,
    ] {
        assert!(moved.contains(part), "{part}");
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

fn agent_pod(objects: &BTreeMap<String, Value>) -> &Value {
    &objects["DaemonSet/migfit-agent"]["spec"]["template"]
}

/// The node's folder that the agent has at this path, and whether it may write there.
fn mounted<'a>(objects: &'a BTreeMap<String, Value>, path: &str) -> Option<(&'a str, bool)> {
    let spec = &agent_pod(objects)["spec"];
    let mount =
        items(&spec["containers"][0]["volumeMounts"]).find(|mount| mount["mountPath"] == path)?;
    let volume = items(&spec["volumes"]).find(|volume| volume["name"] == mount["name"]);
    let folder = volume.unwrap()["hostPath"]["path"].as_str().unwrap();
    Some((folder, mount["readOnly"] != true))
}

fn uses_cdi(objects: &BTreeMap<String, Value>) -> bool {
    items(&agent_pod(objects)["spec"]["containers"][0]["args"])
        .any(|arg| arg == "--device-strategy=cdi")
}

#[test]
fn only_the_cdi_strategy_lets_the_agent_write_specs_and_their_folders_can_move() {
    let cdi = "--set=agent.deviceStrategy=cdi";
    let talos = "--set=agent.staticCdiDir=/var/cdi/static,agent.dynamicCdiDir=/var/cdi/dynamic";
    for (flags, fixed, generated) in [
        (&[][..], None, ("/var/run/cdi", false)),
        (&[cdi], Some(("/etc/cdi", false)), ("/var/run/cdi", true)),
        (
            &[cdi, talos],
            Some(("/var/cdi/static", false)),
            ("/var/cdi/dynamic", true),
        ),
    ] {
        let objects = objects(flags);
        assert_eq!(uses_cdi(&objects), !flags.is_empty());
        assert_eq!(mounted(&objects, "/etc/cdi"), fixed);
        assert_eq!(mounted(&objects, "/var/run/cdi"), Some(generated));
        let volumes = items(&agent_pod(&objects)["spec"]["volumes"]);
        for volume in volumes.filter(|volume| volume["name"].to_string().contains("cdi")) {
            assert_eq!(volume["hostPath"]["type"], "DirectoryOrCreate");
        }
    }
}

/// `helm upgrade --reuse-values` leaves out the default of each value that the installed release lacked.
#[test]
fn nothing_concerns_kueue_until_one_value_turns_it_on() {
    let concerned = |flags| {
        let mut all = objects(flags);
        all.retain(|_, object| object.to_string().contains("kueue"));
        all.into_keys().collect::<Vec<_>>()
    };
    assert_eq!(concerned(&[]), [""; 0]);
    assert_eq!(
        concerned(&["--set=kueue.enabled=true"]),
        [
            "ClusterRole/migfit-controller",
            "Deployment/migfit-controller",
            "MutatingWebhookConfiguration/migfit"
        ]
    );
}

#[test]
fn the_released_values_alone_render_what_the_defaults_do() {
    let released = read("tests/stored/released-7dd37c0.txt");
    let values = serde_saphyr::from_str(&read("charts/migfit/values.yaml")).unwrap();
    let schema = serde_json::from_str(&read("charts/migfit/values.schema.json")).unwrap();
    let unset: Vec<_> = settings("", &schema, &values)
        .into_keys()
        .filter(|key| !released.contains(&format!("\nvalue .{key}")))
        .map(|key| format!("{key}=null"))
        .collect();
    assert!(unset.contains(&"agent.extraVolumes=null".into()));
    let cdi = "--set=agent.deviceStrategy=cdi";
    assert_eq!(
        template(&[cdi, "--set", &unset.join(",")]).unwrap(),
        template(&[cdi]).unwrap()
    );
}

#[test]
fn the_network_policy_opens_each_port_of_the_controller_to_all_until_callers_are_listed() {
    let plain = objects(&[]);
    let ports = &plain["Deployment/migfit-controller"]["spec"]["template"]["spec"]["containers"][0]
        ["ports"];
    let open = |index: usize| json!({"ports": [{"port": ports[index]["containerPort"], "protocol": "TCP"}]});
    let policy = &plain["NetworkPolicy/migfit-controller"]["spec"];
    assert_eq!(
        (&policy["ingress"], &policy["policyTypes"]),
        (&json!([open(1), open(0)]), &json!(["Ingress"]))
    );
    assert!(plain["NetworkPolicy/migfit-agent"]["spec"]["ingress"].is_null());

    let callers = json!([{"ipBlock": {"cidr": "10.0.0.0/28"}}]);
    let egress = json!([{"ports": [{"port": 443}]}]);
    let narrow = objects(&[
        "--set-json",
        &format!("networkPolicy.webhookFrom={callers},networkPolicy.egress={egress}"),
    ]);
    let ingress = &narrow["NetworkPolicy/migfit-controller"]["spec"]["ingress"];
    assert_eq!((&ingress[0], &ingress[1]["from"]), (&open(1), &callers));
    let agent = &narrow["NetworkPolicy/migfit-agent"]["spec"];
    assert_eq!(
        (&agent["egress"], &agent["policyTypes"]),
        (&egress, &json!(["Ingress", "Egress"]))
    );
}

#[test]
fn cert_manager_gets_a_whole_chain_of_issuers_unless_one_is_named() {
    let own = objects(&["--set", EVERYTHING]);
    let issuer_of = |certificate: &str| {
        let issuer = &own[certificate]["spec"]["issuerRef"]["name"];
        &own[&format!("Issuer/{}", issuer.as_str().unwrap())]["spec"]
    };
    assert_eq!(
        issuer_of("Certificate/migfit")["ca"]["secretName"],
        own["Certificate/migfit-ca"]["spec"]["secretName"]
    );
    assert_eq!(
        *issuer_of("Certificate/migfit-ca"),
        json!({"selfSigned": {}})
    );
    let annotations = &own["MutatingWebhookConfiguration/migfit"]["metadata"]["annotations"];
    assert_eq!(annotations["cert-manager.io/inject-ca-from"], "gpu/migfit");

    let named = objects(&[
        "--set=certManager.enabled=true,certManager.issuerRef.name=lab,certManager.issuerRef.kind=ClusterIssuer",
    ]);
    assert_eq!(
        named["Certificate/migfit"]["spec"]["issuerRef"],
        json!({"name": "lab", "kind": "ClusterIssuer"})
    );
    assert!(!named.keys().any(|key| key.starts_with("Issuer/")
        || key.starts_with("Secret/")
        || key.ends_with("-ca")));
}

#[test]
fn a_daemon_that_cannot_start_says_why_in_the_format_of_its_log() {
    let fail = |args: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_migfit"));
        let output = command
            .args(args.split(' '))
            .env_clear()
            .env("KUBECONFIG", "/no/such/file")
            .output();
        support::outcome(output.unwrap()).unwrap_err()
    };
    for daemon in [
        "agent --node-name=a",
        "controller --namespace=a --identity=a",
    ] {
        assert!(fail(daemon).starts_with("migfit: cannot find a cluster"));
        let line: Value =
            serde_json::from_str(&fail(&format!("{daemon} --log-format=json"))).unwrap();
        assert_eq!(line["level"], "ERROR");
        assert!(
            line["error"]
                .as_str()
                .unwrap()
                .starts_with("cannot find a cluster"),
            "{line}"
        );
    }
}
