//! The ServiceMonitor, and the alerts and dashboard through real promtool.

use super::*;

#[test]
fn the_service_monitor_finds_the_metrics_port() {
    let objects = objects(&[
        "--set",
        EVERYTHING,
        "--set=metrics.serviceMonitor.labels.release=main",
    ]);
    let monitor = &objects["ServiceMonitor/migfit"];
    let service = &objects["Service/migfit"];
    assert_eq!(monitor["metadata"]["labels"]["release"], "main");
    for (label, value) in monitor["spec"]["selector"]["matchLabels"]
        .as_object()
        .unwrap()
    {
        assert_eq!(service["metadata"]["labels"][label], *value);
    }
    let port = &service["spec"]["ports"][1];
    assert_eq!(
        (&port["name"], &port["targetPort"]),
        (&monitor["spec"]["endpoints"][0]["port"], &json!("health"))
    );
}

/// Checks the rules, and runs the tests, which know them as `alerts.json`.
fn promtool(rules: &Value, tests: &str) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("alerts.json"), rules.to_string()).unwrap();
    std::fs::write(folder.path().join("tests.yaml"), tests).unwrap();
    for command in [
        "check rules --lint-fatal alerts.json",
        "test rules tests.yaml",
    ] {
        let result = run(
            "sh",
            &["-c", &format!("promtool {command} >&2")],
            folder.path(),
        );
        result.unwrap_or_else(|error| panic!("promtool {command}: {error}"));
    }
}

#[test]
fn each_alert_fires_when_it_should_and_is_otherwise_quiet() {
    let rules = &objects(&["--set", EVERYTHING])["PrometheusRule/migfit"]["spec"];
    let tests = read("tests/data/alerts-test.yaml");
    promtool(rules, &tests);
    for rule in rules["groups"][0]["rules"].as_array().unwrap() {
        let name = rule["alert"].as_str().unwrap();
        assert!(
            tests.contains(name) && read("docs/metrics.md").contains(name),
            "{name}"
        );
    }
}

#[test]
fn the_dashboards_queries_parse_and_a_second_leaders_gauges_change_none() {
    let text = objects(&["--set", EVERYTHING])["ConfigMap/migfit-dashboard"]["data"]["migfit.json"]
        .clone();
    let text = text
        .as_str()
        .unwrap()
        .replace("$__range", "1h")
        .replace("$__rate_interval", "2m");
    let dashboard: Value = serde_json::from_str(&text).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries: Vec<_> = targets
        .map(|target| target["expr"].as_str().unwrap())
        .collect();
    let rules = queries
        .iter()
        .enumerate()
        .map(|(index, query)| json!({"record": format!("query{index}"), "expr": query}));

    let gauges = "nodes devices unhealthy_devices gpu_memory_bytes gpu_memory_held_bytes gpu_memory_peak_bytes waiting_pods longest_wait_seconds";
    let gauges: Vec<_> = gauges
        .split(' ')
        .map(|name| format!("migfit_{name}"))
        .collect();
    let series = gauges.iter().flat_map(|gauge| {
        [("a", "3x10"), ("b", "_x5 3x5")].map(|(pod, values)| {
            json!({"series": format!("{gauge}{{pod='{pod}',role='serving',state='busy'}}"), "values": values})
        })
    });
    let of_gauges = queries
        .iter()
        .filter(|query| gauges.iter().any(|gauge| query.contains(gauge)));
    let checks = of_gauges.map(|query| {
        json!({"expr": format!("sum(changes(({query})[10m:1m]))"), "eval_time": "10m", "exp_samples": [{"labels": "{}", "value": 0}]})
    });
    let test = json!({"interval": "1m", "input_series": series.collect::<Value>(), "promql_expr_test": checks.collect::<Value>()});
    assert!(test["promql_expr_test"][9].is_object());
    let rules = json!({"groups": [{"name": "dashboard", "rules": rules.collect::<Value>()}]});
    promtool(&rules, &json!({"tests": [test]}).to_string());
}
