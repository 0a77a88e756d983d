//! The spec that NVIDIA's toolkit wrote. Its devices go stale with each change of layout, so only
//! what is common to them is read.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use semver::Version;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// What the GPU Operator's toolkit writes, and what `nvidia-ctk cdi generate` does. The later is
/// preferred.
const KINDS: [&str; 2] = ["management.nvidia.com/gpu", "nvidia.com/gpu"];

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

/// A folder that does not exist is empty.
pub fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths: io::Result<_> = match fs::read_dir(folder) {
        Ok(entries) => entries.map(|entry| Ok(entry?.path())).collect(),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(error),
    };
    paths.with_context(|| format!("cannot list {}", folder.display()))
}

impl VendorSpec {
    /// Of two specs of one kind, that in the later folder wins, as it does in a runtime.
    pub fn find(folders: &[&str]) -> Result<Self> {
        let mut found = Vec::new();
        let mut problems = Vec::new();
        for folder in folders {
            let paths = files_in(Path::new(folder)).unwrap_or_else(|error| {
                problems.push(format!("; {error:#}"));
                Vec::new()
            });
            for path in paths {
                match Self::read(&path) {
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
    fn read(path: &Path) -> Result<Option<(usize, Self)>> {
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
        Ok(Some((rank, Self { version, common })))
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
        VendorSpec::find(&[missing.to_str().unwrap(), folder.path().to_str().unwrap()])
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
