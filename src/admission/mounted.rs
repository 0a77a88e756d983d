//! The files that ConfigMaps put into a container.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::{ConfigMap, Container, KeyToPath, Pod, Volume};

/// Each ConfigMap in the volume, with the keys that it is limited to.
pub fn sources(volume: &Volume) -> impl Iterator<Item = (&String, &[KeyToPath])> {
    let projected = volume
        .projected
        .iter()
        .flat_map(|projected| projected.sources.iter().flatten());
    let projected = projected
        .filter_map(|source| source.config_map.as_ref())
        .map(|source| (&source.name, &source.items));
    let all = projected.chain(
        volume
            .config_map
            .iter()
            .map(|source| (&source.name, &source.items)),
    );
    all.map(|(name, items)| (name, items.as_deref().unwrap_or_default()))
}

pub struct Files<'a> {
    pub by_path: BTreeMap<PathBuf, &'a [u8]>,
    mount_paths: Vec<&'a Path>,
}

impl<'a> Files<'a> {
    pub fn of(
        pod: &'a Pod,
        container: &'a Container,
        config_maps: &'a BTreeMap<String, ConfigMap>,
    ) -> Self {
        let mut mounts: Vec<_> = container.volume_mounts.iter().flatten().collect();
        mounts.sort_by_key(|mount| mount.mount_path.len());
        let mut by_path = BTreeMap::<PathBuf, &[u8]>::new();
        for mount in &mounts {
            by_path.retain(|path, _| !path.starts_with(&mount.mount_path));
            let volumes = pod
                .spec
                .iter()
                .flat_map(|spec| spec.volumes.iter().flatten());
            let volumes =
                volumes.filter(|volume| volume.name == mount.name && mount.sub_path_expr.is_none());
            for (name, items) in volumes.flat_map(sources) {
                for (key, bytes) in config_maps.get(name).into_iter().flat_map(entries) {
                    let renamed = items
                        .iter()
                        .filter(|item| item.key == *key)
                        .map(|item| &item.path);
                    let paths = renamed.chain(items.is_empty().then_some(key));
                    let within = paths.filter_map(|path| {
                        Path::new(path)
                            .strip_prefix(mount.sub_path.as_deref().unwrap_or(""))
                            .ok()
                    });
                    by_path.extend(within.map(|path| {
                        (
                            Path::new(&mount.mount_path)
                                .join(path)
                                .components()
                                .collect(),
                            bytes,
                        )
                    }));
                }
            }
        }
        Self {
            by_path,
            mount_paths: mounts
                .iter()
                .map(|mount| Path::new(&mount.mount_path))
                .collect(),
        }
    }

    /// Whether the files here are all that the folder holds.
    pub fn covers(&self, folder: &Path) -> bool {
        self.mount_paths.iter().any(|path| folder.starts_with(path))
            && self
                .mount_paths
                .iter()
                .all(|path| path.parent() != Some(folder))
    }
}

fn entries(config_map: &ConfigMap) -> impl Iterator<Item = (&String, &[u8])> {
    let texts = config_map
        .data
        .iter()
        .flatten()
        .map(|(key, text)| (key, text.as_bytes()));
    texts.chain(
        config_map
            .binary_data
            .iter()
            .flatten()
            .map(|(key, bytes)| (key, &bytes.0[..])),
    )
}
