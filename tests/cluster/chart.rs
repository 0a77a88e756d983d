//! What the chart promises an administrator. The first test's checks build on each other, in one cluster.

use serde_json::{Value, json};

use crate::harness::*;

const OWN: &str = "-n migfit-system";

#[test]
#[ignore = "needs root"]
fn the_chart_keeps_its_promises_on_pod_security_rights_metrics_and_certificates() {
    let cluster = Cluster::with_one_a100("chart", "");
    what_the_controller_fills_in_is_no_drift(&cluster);
    a_mutated_pod_is_still_restricted(&cluster);
    viewers_read_only_their_own_workloads(&cluster);
    trouble_is_counted_once(&cluster);
    for line in (cluster.log_of("agent") + &cluster.log_of("controller")).lines() {
        assert!(
            serde_json::from_str::<Value>(line).is_ok_and(|line| line["message"].is_string()),
            "{line}"
        );
    }
    // Each replica from here on is admitted under that level.
    let warnings = cluster
        .run_with(
            "kubectl label namespace migfit-system pod-security.kubernetes.io/enforce=restricted",
            "",
        )
        .stderr;
    assert!(
        warnings.contains("migfit-agent") && !warnings.contains("migfit-controller"),
        "{warnings}"
    );
    cert_manager_can_be_turned_on_and_off(&cluster);
}

#[test]
#[ignore = "needs root"]
fn gkes_values_start_both_parts_under_its_limit_on_priority_classes_and_find_a_driver_that_no_runtime_mounts()
 {
    let cluster = Cluster::without_migfit("gke", "t4");
    limit_the_system_priority_classes(&cluster);
    cluster.kubectl("label node node-1 cloud.google.com/gke-accelerator=nvidia-tesla-t4");
    cluster.run("on node-1 mkdir -p /var/lib/nvidia/lib64");
    cluster.run("on node-1 mv /run/nvidia-sim/libnvidia-ml.so.1 /var/lib/nvidia/lib64");

    // The simulated driver's folder stands for the device files.
    cluster.run(
        "install --values examples/gke-values.yaml --set agent.driverRoot=/var/lib/nvidia --set-json \
        agent.extraVolumes=[{\"name\":\"dev\",\"hostPath\":{\"path\":\"/run/nvidia-sim\"}}],\
        agent.extraVolumeMounts=[{\"name\":\"dev\",\"mountPath\":\"/run/nvidia-sim\"}]",
    );
    cluster.until("the agent reports the card", true, || {
        let nodes = cluster.list(Kind::GpuNode);
        nodes
            .iter()
            .any(|node| node["status"]["cards"].to_string().contains("T4"))
    });
}

fn limit_the_system_priority_classes(cluster: &Cluster) {
    let classes = ["system-node-critical", "system-cluster-critical"];
    let scope = json!({"scopeName": "PriorityClass", "operator": "In", "values": classes});
    let version = "apiserver.config.k8s.io/v1";
    let quota = json!({"apiVersion": version, "kind": "ResourceQuotaConfiguration",
        "limitedResources": [{"resource": "pods", "matchScopes": [scope]}]});
    let admission = json!({"apiVersion": version, "kind": "AdmissionConfiguration",
        "plugins": [{"name": "ResourceQuota", "configuration": quota}]});
    std::fs::write(
        cluster.state().join("admission.json"),
        admission.to_string(),
    )
    .unwrap();
    cluster.run("restart-apiserver 0");
    for class in classes {
        let critical = merged(
            pod("p", GPU, ""),
            json!({"spec": {"priorityClassName": class}}),
        );
        let refusal = cluster
            .try_run(&["kubectl", "create", "-f", "-"], &critical.to_string())
            .stderr;
        assert!(refusal.contains("insufficient quota"), "{refusal}");
    }
}

/// `kubectl diff` fails if applying the manifests again, as another tool than Helm, would change anything.
fn what_the_controller_fills_in_is_no_drift(cluster: &Cluster) {
    let manifests = cluster.run(&format!("helm {OWN} get manifest migfit"));
    cluster.run_with(
        "kubectl diff --server-side --force-conflicts -f -",
        &manifests,
    );
}

fn restricted(mut pod: Value) -> Value {
    pod["spec"]["containers"][0]["securityContext"] = json!({
        "runAsNonRoot": true, "runAsUser": 1000, "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"},
    });
    annotated(annotated(pod, "memory", "8Gi"), "framework", "jax")
}

fn a_mutated_pod_is_still_restricted(cluster: &Cluster) {
    cluster.kubectl("label namespace default pod-security.kubernetes.io/enforce=restricted");
    cluster.add_jax_cache();
    let probed = annotated(restricted(pod("probed", GPU, "")), "probe", "true");
    cluster.until("the cache is mounted", true, || {
        cluster
            .dry_run(&probed)
            .to_string()
            .contains("jax-cache-default")
    });
    let refusal = cluster
        .try_run(
            &["kubectl", "create", "-f", "-"],
            &pod("lax", GPU, "").to_string(),
        )
        .stderr;
    assert!(refusal.contains("violates PodSecurity"), "{refusal}");

    cluster.create([probed]);
    cluster.until_pods("Succeeded", 1);
    let stored = cluster.get(Kind::Pod, "probed");
    assert!(
        resource_of(&stored) == SMALL && stored["spec"].to_string().contains("/migfit-probe"),
        "{stored}"
    );
    cluster.until_recorded(1);
}

fn viewers_read_only_their_own_workloads(cluster: &Cluster) {
    cluster.kubectl("create rolebinding viewer --clusterrole=view --user=ada");
    let as_ada = |args: &str| {
        cluster.try_run(
            &format!("kubectl --as=ada {args}")
                .split(' ')
                .collect::<Vec<_>>(),
            "",
        )
    };
    let own = cluster.kubectl("get gpuworkloads -o name");
    cluster.until("the binding counts", own.as_str(), || {
        as_ada("get gpuworkloads -o name").stdout
    });
    for args in [
        "get gpuworkloads -n kube-public",
        "get gpuworkloads -A",
        "get gpunodes",
        "delete gpuworkloads --all",
    ] {
        assert!(as_ada(args).stderr.contains("Forbidden"), "{args}");
    }
}

/// From each replica that has the series.
fn samples(scrapes: &[String], series: &str) -> Vec<u64> {
    let prefix = format!("migfit_{series} ");
    scrapes
        .iter()
        .flat_map(|text| text.lines())
        .filter_map(|line| line.strip_prefix(&prefix)?.parse().ok())
        .collect()
}

fn trouble_is_counted_once(cluster: &Cluster) {
    assert_eq!(
        samples(&cluster.scrape(), "ooms_after_shrink_total"),
        [0, 0]
    );
    cluster.create([
        restricted(pod("outgrown", GPU, "--activations-mib=20000")),
        restricted(pod("holder", GPU, "--seconds=600")),
        restricted(pod("stuck", "nvidia.com/mig-made-up", "")),
    ]);
    cluster.until_recorded(2);
    cluster.run("gpu node-1 event 0 --xid 79");
    let expected = [
        ("leader", 1),
        (r#"runs_total{outcome="succeeded"}"#, 1),
        (r#"runs_total{outcome="out_of_memory"}"#, 1),
        ("ooms_after_shrink_total", 1),
        (r#"admissions_total{outcome="kept"}"#, 1),
        (r#"waiting_pods{profile="unknown"}"#, 1),
        (r#"nodes{role="serving"}"#, 1),
        (r#"gpu_memory_held_bytes{node="node-1"}"#, 9728 << 20),
        (r#"gpu_memory_peak_bytes{node="node-1"}"#, 6340 << 20),
        (
            r#"unhealthy_devices{node="node-1"}"#,
            cluster.layout("node-1").split(' ').count() as u64,
        ),
    ];
    cluster.until("the sums over both replicas are right", expected, || {
        let scrapes = cluster.scrape();
        expected.map(|(series, _)| (series, samples(&scrapes, series).iter().sum::<u64>()))
    });
    let scrapes = cluster.scrape();
    assert!(
        samples(&scrapes, "layout_changes_total")
            .iter()
            .sum::<u64>()
            > 0
    );
    let promtool = repo().join(".tools/prometheus/usr/bin/promtool");
    for text in scrapes {
        cluster.run_with(
            &format!("on control {} check metrics", promtool.display()),
            &text,
        );
    }
}

/// Their schemas are open, so only the names of the kinds are checked.
fn add_cert_managers_kinds(cluster: &Cluster) {
    cluster.create([("Certificate", "certificates"), ("Issuer", "issuers")].map(|(kind, plural)| {
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.cert-manager.io")},
            "spec": {"group": "cert-manager.io", "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}]}})
    }));
    cluster.kubectl("wait --for=condition=Established crd --all");
}

/// Does what cert-manager would for the chart's Certificate, through an intermediate authority.
fn issue(cluster: &Cluster, days: u32) -> Value {
    let spec = cluster.kubectl_get(&format!("{OWN} certificate migfit"))["spec"].take();
    let file = |name: &str| format!("{}/issued-{name}", cluster.state().display());
    let make = |name: &str, rest: String| {
        let (key, certificate) = (file(&format!("{name}.key")), file(name));
        let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
        cluster.run(&format!(
            "on control {new} -subj /CN={name} -keyout {key} -out {certificate} {rest}"
        ));
    };
    let signed_by = |name: &str| format!("-CA {0} -CAkey {0}.key", file(name));
    if !std::fs::exists(file("root")).unwrap() {
        make("root", String::new());
        make("middle", signed_by("root"));
    }
    let names = format!(
        "-addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:{}",
        text(&spec["dnsNames"][0])
    );
    make(
        "leaf",
        format!("-days {days} {} {names}", signed_by("middle")),
    );
    let read = |name: &str| std::fs::read_to_string(file(name)).unwrap();
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/tls", "metadata": {"name": spec["secretName"]},
        "stringData": {"tls.crt": read("leaf") + &read("middle"), "tls.key": read("leaf.key"), "ca.crt": read("root")}});
    serde_json::from_str(
        &cluster
            .run_with(
                &format!("kubectl {OWN} apply -o json -f -"),
                &secret.to_string(),
            )
            .stdout,
    )
    .unwrap()
}

fn cert_manager_can_be_turned_on_and_off(cluster: &Cluster) {
    let mutates = || resource_of(&cluster.dry_run(&restricted(pod("p", GPU, "")))) == SMALL;
    let until_rolled_out = || {
        cluster.scale_controller(2);
        cluster.until("the webhook answers", true, mutates);
    };
    let days_left = || {
        let now = jiff::Timestamp::now().as_second() as u64;
        let expiries = samples(&cluster.scrape(), "certificate_expiry_timestamp_seconds");
        expiries
            .iter()
            .map(|expiry| (expiry - now).div_ceil(24 * 3600))
            .collect::<Vec<_>>()
    };

    add_cert_managers_kinds(cluster);
    cluster.run(&format!(
        "helm {OWN} upgrade migfit charts/migfit --reuse-values --set certManager.enabled=true"
    ));
    let secret = issue(cluster, 10);
    cluster.until("a new replica says what it lacks", true, || {
        cluster
            .log_of("controller")
            .contains("caBundle does not hold")
    });
    assert!(mutates(), "the old replicas serve meanwhile");
    let inject = json!({"webhooks": [{"name": "pods.migfit.io", "clientConfig": {"caBundle": secret["data"]["ca.crt"]}}]});
    cluster.kubectl(&format!(
        "patch mutatingwebhookconfiguration migfit -p {inject}"
    ));
    until_rolled_out();
    assert_eq!(days_left(), [10, 10]);
    for action in [
        "update secret/migfit-issued",
        "patch mutatingwebhookconfiguration/migfit",
    ] {
        let args = format!(
            "kubectl {OWN} auth can-i --as=system:serviceaccount:migfit-system:migfit-controller {action}"
        );
        assert_eq!(
            cluster
                .try_run(&args.split(' ').collect::<Vec<_>>(), "")
                .stdout,
            "no\n",
            "{action}"
        );
    }

    issue(cluster, 20);
    cluster.until(
        "both replicas serve the renewed certificate",
        [20, 20],
        || {
            assert!(mutates());
            days_left()
        },
    );

    cluster.run("install --set agent.peakInterval=1s,defaultPolicy=smallest");
    until_rolled_out();
    assert_eq!(days_left(), [90, 90]);
}
