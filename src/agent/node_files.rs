//! The device nodes that the kubelet passes to a container beside NVIDIA_VISIBLE_DEVICES.
//!
//! Without them the container runtime does not know of the container's access, and takes it away when
//! it next updates the cgroup. They are made here because the host may have none for a new slice.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use super::device_id::DeviceId;
use super::device_nodes::{CharDevice, KernelTables};
use super::files;
use super::last_error::LastError;
use crate::nvml::NvmlCard;

/// By path in the container, the path on the host.
pub type NodePaths = BTreeMap<String, PathBuf>;

/// A folder for each device.
#[derive(Clone)]
pub struct NodeFiles {
    folder: PathBuf,
    host_folder: PathBuf,
    /// Allocate reads it, so it is never held while the disk is in use.
    made: Arc<Mutex<BTreeMap<DeviceId, NodePaths>>>,
    /// By card index.
    errors: Arc<Mutex<BTreeMap<u32, LastError>>>,
}

impl NodeFiles {
    pub fn within(state_dir: &Path, host_state_dir: &Path) -> Self {
        Self {
            folder: state_dir.join("dev"),
            host_folder: host_state_dir.join("dev"),
            made: Arc::default(),
            errors: Arc::default(),
        }
    }

    /// Devices share some nodes, and each comes once.
    pub fn of(&self, ids: &[DeviceId]) -> NodePaths {
        let made = self.made.lock();
        let known = ids.iter().filter_map(|id| made.get(id));
        known.flat_map(Clone::clone).collect()
    }

    pub fn remove(&self, id: &DeviceId) {
        self.made.lock().remove(id);
        match fs::remove_dir_all(self.folder.join(id.file_name())) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                tracing::warn!(%error, %id, "stale device nodes remain")
            }
            _ => {}
        }
    }

    /// A failure keeps no device off offer, since the variable alone starts its container.
    pub fn update(&self, card: &NvmlCard) {
        let result = self.try_update(card);
        if result.is_err() {
            self.made.lock().retain(|id, _| id.card_uuid != card.uuid);
        }
        let mut errors = self.errors.lock();
        if let Some(error) = errors.entry(card.index).or_default().if_new(&result) {
            tracing::warn!(card = card.index, error, "passing no device nodes");
        }
    }

    fn try_update(&self, card: &NvmlCard) -> Result<()> {
        let ready = DeviceId::of_ready(card);
        self.made
            .lock()
            .retain(|id, _| id.card_uuid != card.uuid || ready.contains_key(id));
        let of_card = format!("{}_", card.uuid);
        for path in files::list(&self.folder)? {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if name.starts_with(&of_card) && ready.keys().all(|id| id.file_name() != name) {
                fs::remove_dir_all(&path).with_context(|| format!("cannot remove {name}"))?;
            }
        }
        let kernel = KernelTables::read()?;
        for (id, device) in ready {
            let paths = self.make(&id, kernel.nodes(card.numbers(device)?)?)?;
            self.made.lock().insert(id, paths);
        }
        Ok(())
    }

    /// Named by position and not by number. The kubelet gives a restarted container the same paths,
    /// which must then lead to its own slice.
    fn make(&self, id: &DeviceId, nodes: Vec<CharDevice>) -> Result<NodePaths> {
        let mut paths = NodePaths::new();
        for (position, node) in nodes.into_iter().enumerate() {
            let name = Path::new(&id.file_name()).join(position.to_string());
            let path = self.folder.join(&name);
            make_node(&path, &node).with_context(|| format!("cannot make {}", path.display()))?;
            paths.insert(node.path, self.host_folder.join(name));
        }
        Ok(paths)
    }
}

/// A container's node takes the mode of this one, so it is the folder that keeps the host's users out.
fn make_node(path: &Path, node: &CharDevice) -> std::io::Result<()> {
    let number = makedev(node.major, node.minor);
    if path.metadata().is_ok_and(|made| made.rdev() == number) {
        return Ok(());
    }
    if let Some(folder) = path.parent() {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)?;
    }
    let new = path.with_added_extension("new");
    files::remove_if_present(&new)?;
    mknodat(CWD, &new, FileType::CharacterDevice, Mode::empty(), number)?;
    fs::set_permissions(&new, Permissions::from_mode(0o666))?;
    fs::rename(new, path)
}
