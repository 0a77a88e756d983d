//! Writes on a pod where it ran and what it used.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::api::{admitted, names};
use crate::cluster::is_gone_or_changed;
use crate::units::Mib;

pub struct Usage<'a> {
    pub container: &'a str,
    pub slice: String,
    pub peak: Option<Mib>,
}

/// The annotations that differ from the pod's. With several GPU containers, each holds `name=value` pairs.
fn changes(pod: &Pod, usages: &[Usage]) -> BTreeMap<&'static str, String> {
    let record = admitted::with_gpus(pod);
    let merged = |key: &'static str, value: &dyn Fn(&Usage) -> Option<String>| {
        let old = pod.annotations().get(key);
        let new = usages
            .iter()
            .filter(|usage| record.contains_key(usage.container))
            .filter_map(|usage| Some((usage.container, value(usage)?)));
        let text = if record.len() == 1 {
            new.into_iter().next_back()?.1
        } else {
            let kept = old
                .iter()
                .flat_map(|text| text.split(", "))
                .filter_map(|pair| pair.split_once('='));
            let pairs: BTreeMap<_, _> = kept
                .map(|(name, value)| (name, value.to_owned()))
                .chain(new)
                .collect();
            pairs
                .iter()
                .map(|(name, value)| format!("{name}={value}"))
                .collect::<Vec<_>>()
                .join(", ")
        };
        (!text.is_empty() && old != Some(&text)).then_some((key, text))
    };
    let slice = merged(names::SLICE, &|usage| Some(usage.slice.clone()));
    slice
        .into_iter()
        .chain(merged(names::PEAK, &|usage| usage.peak.map(Mib::quantity)))
        .collect()
}

pub async fn annotate(client: &Client, pod: &Pod, usages: &[Usage<'_>]) -> Result<()> {
    let changes = changes(pod, usages);
    if changes.is_empty() {
        return Ok(());
    }
    let api = Api::<Pod>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
    // With the UID in it, the patch cannot land on a later pod of the same name.
    let patch = Patch::Merge(json!({"metadata": {"uid": pod.uid(), "annotations": changes}}));
    match api
        .patch(&pod.name_any(), &PatchParams::default(), &patch)
        .await
    {
        Ok(_) => Ok(()),
        Err(error) if is_gone_or_changed(&error) => Ok(()),
        // Some policy forbids the change. A webhook that denies it may give only a code.
        Err(kube::Error::Api(status)) if matches!(status.code, 400 | 403 | 422) => Ok(()),
        Err(error) => Err(error).context("cannot annotate a pod"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peak_after(record: &str, old: &str) -> Option<String> {
        let pod = json!({"metadata": {"annotations": {names::ADMITTED: record, names::PEAK: old}}});
        let usage = Usage {
            container: "b",
            slice: "gpu0".into(),
            peak: Some(Mib(7)),
        };
        changes(&serde_json::from_value(pod).unwrap(), &[usage]).remove(names::PEAK)
    }

    #[test]
    fn several_containers_share_one_annotation() {
        let (one, two) = (
            r#"{"b": {"workload": "w"}}"#,
            r#"{"a": {"workload": "w"}, "b": {"workload": "w"}}"#,
        );
        assert_eq!(peak_after(one, "1Mi").as_deref(), Some("7Mi"));
        assert_eq!(peak_after(one, "7Mi"), None);
        assert_eq!(
            peak_after(two, "a=1Mi, b=2Mi").as_deref(),
            Some("a=1Mi, b=7Mi")
        );
        assert_eq!(
            peak_after("{}", ""),
            None,
            "a pod that migfit did not admit is left alone"
        );
    }
}
