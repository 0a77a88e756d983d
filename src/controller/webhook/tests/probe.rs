//! When the probe is turned on, and what follows from its reports.

use super::*;
use crate::sizing::Probed;

fn knowing(path: &str) -> Cluster {
    let mut cluster = measured(6000);
    cluster.history.learned.python_path = Some(path.into());
    cluster
}

fn path(cluster: &Cluster, pod: &Value) -> Option<String> {
    cluster
        .admit(pod)
        .env()
        .get("PYTHONPATH")
        .map(|path| path.to_string())
}

#[test]
fn it_extends_a_path_that_is_known_and_guesses_none() {
    let own = pod(json!({}), env(&[("PYTHONPATH", "/own:$(MORE)")]));
    assert_eq!(
        path(&knowing("/image"), &own).unwrap(),
        "/migfit-probe:/own:$(MORE)"
    );
    assert_eq!(
        path(&knowing("/image"), &plain()).unwrap(),
        "/migfit-probe:/image"
    );
    assert_eq!(path(&knowing(""), &plain()).unwrap(), "/migfit-probe");
    assert_eq!(path(&measured(6000), &plain()), None);
    assert_eq!(
        path(
            &knowing("/image"),
            &pod(json!({}), json!({"image": "lab/tool:latest"}))
        ),
        None
    );
    assert_eq!(path(&knowing("/image").in_mode("observe"), &plain()), None);
    assert_eq!(knowing("/image").admit(&own).warnings, "");
}

#[test]
fn the_annotation_turns_it_on_or_off() {
    let probe = |value| json!({"metadata": {"annotations": {"migfit.io/probe": value}}});
    let asked = measured(6000).admit(&pod(probe("true"), json!({})));
    assert_eq!(asked.env()["PYTHONPATH"], "/migfit-probe");
    assert!(asked.warnings.contains("hides any PYTHONPATH"));

    let extended = knowing("")
        .admit(&pod(json!({}), env(&[("PYTHONPATH", "/own")])))
        .pod;
    assert_eq!(
        path(&knowing(""), &merged(extended, probe("false"))).unwrap(),
        "/own"
    );

    let secret =
        json!([{"name": "PYTHONPATH", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}]);
    let hidden = knowing("").admit(&pod(probe("true"), json!({"env": secret})));
    assert_eq!(hidden.pod["spec"]["containers"][0]["env"][0], secret[0]);
    assert!(hidden.warnings.contains("cannot be extended"));
}

#[test]
fn preallocation_is_on_once_the_probe_has_reported_on_jaxs_pool() {
    let probed = Probed::new(Mib(5530), Mib(10240), Mib(10500));
    let mut cluster = measured(10500);
    cluster.history.runs[0].probed = Some(probed);
    let preallocates = |cluster: &Cluster| {
        cluster.admit(&plain()).env()["XLA_PYTHON_CLIENT_PREALLOCATE"] == "true"
    };
    assert_eq!(cluster.admit(&plain()).resource(), SMALL);
    assert!(!preallocates(&cluster), "the pool was another framework's");
    cluster.history.learned.jax_pool = Some(probed);
    assert!(preallocates(&cluster));
    assert!(!preallocates(&cluster.in_mode("measure")));
}
