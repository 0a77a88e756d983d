//! The files that ConfigMaps put into a container.

use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::{ConfigMap, Container, KeyToPath, Pod, VolumeMount};

use crate::cluster::config_maps::{self, ConfigMaps};
use crate::frameworks::MountedFiles;

pub fn mounted_files<'a>(
    pod: &Pod,
    container: &Container,
    config_maps: &'a ConfigMaps,
) -> MountedFiles<'a> {
    let mut files = MountedFiles {
        working_dir: container.working_dir.clone().unwrap_or_default().into(),
        ..MountedFiles::default()
    };
    let mut mounts: Vec<_> = container.volume_mounts.iter().flatten().collect();
    // A deeper mount hides what lies under it.
    mounts.sort_by_key(|mount| mount.mount_path.len());
    for mount in mounts {
        files.mount_paths.push(mount.mount_path.clone().into());
        files
            .by_path
            .retain(|path, _| !path.starts_with(&mount.mount_path));
        if mount.sub_path_expr.is_some() {
            continue;
        }
        let volumes = pod
            .spec
            .iter()
            .flat_map(|spec| spec.volumes.iter().flatten());
        let volumes = volumes.filter(|volume| volume.name == mount.name);
        for (name, items) in volumes.flat_map(config_maps::in_volume) {
            for (key, bytes) in config_maps.get(name).into_iter().flat_map(entries) {
                for path in paths_of(key, items, mount) {
                    files.by_path.insert(path, bytes);
                }
            }
        }
    }
    files
}

fn entries(config_map: &ConfigMap) -> impl Iterator<Item = (&String, &[u8])> {
    let texts = config_map.data.iter().flatten();
    let binaries = config_map.binary_data.iter().flatten();
    texts
        .map(|(key, text)| (key, text.as_bytes()))
        .chain(binaries.map(|(key, bytes)| (key, &bytes.0[..])))
}

/// Where in the container a key appears. With no `items`, every key does, under its own name.
fn paths_of(key: &String, items: &[KeyToPath], mount: &VolumeMount) -> Vec<PathBuf> {
    let renamed = items
        .iter()
        .filter(|item| item.key == *key)
        .map(|item| &item.path);
    let mut paths = Vec::new();
    for in_volume in renamed.chain(items.is_empty().then_some(key)) {
        let sub_path = mount.sub_path.as_deref().unwrap_or_default();
        if let Ok(in_mount) = Path::new(in_volume).strip_prefix(sub_path) {
            paths.push(
                Path::new(&mount.mount_path)
                    .join(in_mount)
                    .components()
                    .collect(),
            );
        }
    }
    paths
}
