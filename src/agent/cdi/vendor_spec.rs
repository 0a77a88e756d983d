//! The spec that NVIDIA's toolkit wrote. Its devices go stale with each change of layout, so only
//! what is common to them is read.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use semver::Version;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::agent::files;

/// The GPU Operator's toolkit writes it for the Operator's own pods, so it has no graphics files.
pub const MANAGEMENT_VENDOR: &str = "management.nvidia.com";
/// That one, what NVIDIA's device plugin leaves behind, and what `nvidia-ctk cdi generate` writes. The
/// later is preferred.
const KINDS: [&str; 3] = [
    "management.nvidia.com/gpu",
    "k8s.device-plugin.nvidia.com/gpu",
    "nvidia.com/gpu",
];

pub struct VendorSpec {
    pub version: Version,
    /// The driver's libraries, and the hooks that link them.
    pub common: ContainerEdits,
}

/// Fields that migfit does not read pass through as they are.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ContainerEdits {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub env: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device_nodes: Option<Vec<DeviceNode>>,
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceNode {
    pub path: String,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub file_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub major: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub minor: Option<u32>,
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

#[derive(Deserialize)]
struct SpecKind {
    kind: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SpecCommonPart {
    cdi_version: String,
    container_edits: ContainerEdits,
}

/// The parser's later lines quote the file, which may set variables.
fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_saphyr::from_str(text).map_err(|error| {
        let message = error.to_string();
        anyhow!("{}", message.lines().next().unwrap_or_default())
    })
}

impl VendorSpec {
    /// Of two specs of one kind, that in the later folder wins, as it does in a runtime.
    pub fn find(folders: &[&str], driver_version: &str) -> Result<Self> {
        let mut found = Vec::new();
        let mut problems = Vec::new();
        for folder in folders {
            let paths = files::list(Path::new(folder)).unwrap_or_else(|error| {
                problems.push(format!("; {error:#}"));
                Vec::new()
            });
            for path in paths {
                match Self::read(&path, driver_version) {
                    Ok(ranked) => found.extend(ranked),
                    Err(error) => {
                        problems.push(format!("; cannot use {}: {error:#}", path.display()))
                    }
                }
            }
        }
        let problems = problems.concat();
        let Some((_, spec)) = found.into_iter().max_by_key(|(rank, _)| *rank) else {
            let folders = folders.join(" and ");
            bail!(
                "{folders} have no CDI spec of NVIDIA's, which names the driver's files{problems}"
            );
        };
        if !problems.is_empty() {
            tracing::debug!("found NVIDIA's CDI spec{problems}");
        }
        Ok(spec)
    }

    /// With the rank of its kind. A file that is no spec, or is another's, gives nothing.
    fn read(path: &Path, driver_version: &str) -> Result<Option<(usize, Self)>> {
        if !path
            .extension()
            .is_some_and(|extension| extension == "json" || extension == "yaml")
        {
            return Ok(None);
        }
        let text = fs::read_to_string(path)?;
        let SpecKind { kind } = parse(&text)?;
        let Some(rank) = KINDS.iter().position(|known| *known == kind) else {
            return Ok(None);
        };
        let part: SpecCommonPart = parse(&text)?;
        let version = Version::parse(part.cdi_version.trim_start_matches('v'))
            .context("its cdiVersion is no version")?;
        let common = part.container_edits;
        // Nothing may rewrite it after an upgrade, and a mount of a missing file fails every container.
        let versions = common.driver_versions();
        ensure!(
            versions.is_empty() || versions.contains(&driver_version),
            "it is for driver {}, not {driver_version}",
            versions.join(" and ")
        );
        Ok(Some((rank, Self { version, common })))
    }
}

impl ContainerEdits {
    /// From the names of the libraries that it mounts.
    fn driver_versions(&self) -> Vec<&str> {
        let mounts = self.other.get("mounts").and_then(Value::as_array);
        let paths = mounts.into_iter().flatten();
        paths
            .filter_map(|mount| mount["hostPath"].as_str()?.rsplit_once("/libnvidia-ml.so."))
            .map(|(_, version)| version)
            .filter(|version| version.contains('.'))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const NVIDIAS: &str = include_str!("../../../tests/data/nvidia-cdi.yaml");

    fn find_among(files: &[(&str, &str)]) -> Result<VendorSpec> {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            fs::write(folder.path().join(name), text).unwrap();
        }
        let missing = folder.path().join("missing");
        let folders = [missing.to_str().unwrap(), folder.path().to_str().unwrap()];
        VendorSpec::find(&folders, "580.65.06")
    }

    #[test]
    fn nvidias_spec_is_found_among_others_and_its_common_edits_are_kept_whole() {
        let management = NVIDIAS
            .replace("kind: nvidia", "kind: management.nvidia")
            .replace("0.5.0", "0.3.0");
        let spec = find_among(&[
            ("a.yaml", &management),
            ("b.yaml", NVIDIAS),
            ("c.json", r#"{"kind": "example.com/fpga"}"#),
            ("d.json", "{"),
        ])
        .unwrap();
        assert_eq!(spec.version, Version::new(0, 5, 0));
        assert_eq!(
            json!(spec.common),
            parse::<Value>(NVIDIAS).unwrap()["containerEdits"]
        );
    }

    #[test]
    fn the_device_plugins_spec_is_preferred_to_the_operators_unless_it_is_of_another_driver() {
        let spec = |vendor: &str, version: &str, driver: &str| {
            let mounts =
                ["1", driver].map(|end| json!({"hostPath": format!("/lib/libnvidia-ml.so.{end}")}));
            let kind = format!("{vendor}.nvidia.com/gpu");
            json!({"cdiVersion": version, "kind": kind, "containerEdits": {"mounts": mounts}})
                .to_string()
        };
        let operators = spec("management", "0.5.0", "580.65.06");
        let [current, stale] =
            ["580.65.06", "570.86.15"].map(|driver| spec("k8s.device-plugin", "0.6.0", driver));
        for (plugins, minor) in [(&current, 6), (&stale, 5)] {
            let found = find_among(&[("a.json", plugins), ("b.json", &operators)]);
            assert_eq!(found.unwrap().version.minor, minor);
        }
        let error = find_among(&[("a.json", &stale)]).err().unwrap();
        assert!(
            error
                .to_string()
                .ends_with("it is for driver 570.86.15, not 580.65.06")
        );
    }

    #[test]
    fn a_spec_that_cannot_be_parsed_is_named_with_the_cause() {
        for (text, cause) in [
            (
                NVIDIAS.replace("0.5.0", "latest"),
                "cdiVersion is no version",
            ),
            (
                NVIDIAS.replace("\ncontainerEdits", "\nedits"),
                "containerEdits",
            ),
        ] {
            let error = find_among(&[("nvidia.yaml", &text)])
                .err()
                .unwrap()
                .to_string();
            assert!(
                error.contains("nvidia.yaml") && error.contains(cause),
                "{error}"
            );
        }
    }
}
