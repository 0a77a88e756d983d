//! Keeps one CDI spec on the node for each device that exists.

mod spec;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

pub use self::spec::qualified_name;
use self::spec::{Kernel, Template};
use super::devices::DeviceId;
use crate::nvml::{Driver, NvmlCard};

const OWN_FOLDER: &str = "/var/run/cdi";
/// A runtime lets the second override the first.
const FOLDERS: [&str; 2] = ["/etc/cdi", OWN_FOLDER];
/// What `nvidia-ctk cdi generate` writes, and what the GPU Operator's toolkit does. The later is preferred.
const TEMPLATE_KINDS: [&str; 2] = ["management.nvidia.com/gpu", "nvidia.com/gpu"];
const PREFIX: &str = "migfit.io-";
/// It changes only with the driver, and every card is read at once.
const TEMPLATE_LIFETIME: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Specs {
    /// The last that could be read, since the toolkit removes its file while it restarts.
    template: Option<(Instant, Template)>,
    written: BTreeSet<DeviceId>,
}

fn path_of(id: &DeviceId) -> PathBuf {
    Path::new(OWN_FOLDER).join(format!("{PREFIX}{}.json", spec::device_name(id)))
}

fn files_in(folder: &str) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}

fn has_prefix(path: &Path, prefix: &str) -> bool {
    path.file_name()
        .is_some_and(|name| name.to_string_lossy().starts_with(prefix))
}

fn read_template() -> Option<Template> {
    let is_theirs = |path: &PathBuf| {
        path.extension()
            .is_some_and(|extension| extension == "json" || extension == "yaml")
            && !has_prefix(path, PREFIX)
    };
    let ranked = FOLDERS
        .into_iter()
        .flat_map(files_in)
        .filter(is_theirs)
        .filter_map(|path| {
            let template: Template =
                serde_saphyr::from_str(&fs::read_to_string(path).ok()?).ok()?;
            Some((
                TEMPLATE_KINDS
                    .iter()
                    .position(|kind| *kind == template.kind)?,
                template,
            ))
        });
    ranked
        .max_by_key(|(rank, _)| *rank)
        .map(|(_, template)| template)
}

impl Specs {
    pub fn has(&self, id: &DeviceId) -> bool {
        self.written.contains(id)
    }

    /// Before a slice is destroyed: its numbers will pass to another.
    pub fn remove(&mut self, id: &DeviceId) {
        self.written.remove(id);
        let _ = fs::remove_file(path_of(id));
    }

    pub fn update(&mut self, driver: Driver, card: &NvmlCard) -> Result<()> {
        let ready = card.devices.iter().filter(|device| device.uuid().is_some());
        let ready: BTreeMap<_, _> = ready
            .map(|device| (DeviceId::of(card, device), device))
            .collect();
        self.written
            .retain(|id| id.card_uuid != card.uuid || ready.contains_key(id));
        let of_card = format!("{PREFIX}{}_", card.uuid);
        for path in files_in(OWN_FOLDER).filter(|path| has_prefix(path, &of_card)) {
            if !ready.keys().any(|id| path_of(id) == path) {
                fs::remove_file(&path)
                    .with_context(|| format!("cannot remove {}", path.display()))?;
            }
        }

        if self
            .template
            .as_ref()
            .is_none_or(|(at, _)| at.elapsed() > TEMPLATE_LIFETIME)
        {
            self.template = read_template()
                .map(|template| (Instant::now(), template))
                .or(self.template.take());
        }
        let (_, template) = self.template.as_ref().with_context(|| {
            format!(
                "{} have no CDI spec of NVIDIA's, which names the driver's files",
                FOLDERS.join(" and ")
            )
        })?;
        let kernel = Kernel {
            majors: fs::read_to_string("/proc/devices").context("cannot read /proc/devices")?,
            // A driver with no MIG has none.
            capabilities: fs::read_to_string("/proc/driver/nvidia-caps/mig-minors")
                .unwrap_or_default(),
        };
        for (id, device) in ready {
            let text = spec::spec(&id, driver.address(card.index, device)?, template, &kernel)?
                .to_string();
            let path = path_of(&id);
            if !fs::read(&path).is_ok_and(|stored| stored == text.as_bytes()) {
                write(&path, &text).with_context(|| format!("cannot write {}", path.display()))?;
            }
            self.written.insert(id);
        }
        Ok(())
    }
}

/// A runtime reads only `.json` and `.yaml`, so it never sees half a file.
fn write(path: &Path, text: &str) -> std::io::Result<()> {
    let new = path.with_extension("new");
    fs::write(&new, text)?;
    fs::rename(new, path)
}
