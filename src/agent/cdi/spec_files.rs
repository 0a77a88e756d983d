//! Keeps one CDI spec on the node for each device that exists.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::spec::DeviceSpec;
use super::vendor_spec::{MANAGEMENT_VENDOR, VendorSpec};
use crate::agent::device_id::DeviceId;
use crate::agent::device_nodes::KernelTables;
use crate::agent::files;
use crate::agent::last_error::LastError;
use crate::nvml::NvmlCard;

const OWN_FOLDER: &str = "/var/run/cdi";
const FOLDERS: [&str; 2] = ["/etc/cdi", OWN_FOLDER];
const PREFIX: &str = "migfit.io-";
/// It changes only with the driver, and every card is read at once.
const REREAD_VENDOR_SPEC: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct SpecFiles {
    driver_version: String,
    /// The last that could be read, since the toolkit removes its file while it restarts.
    vendor: Option<(Instant, VendorSpec)>,
    vendor_error: LastError,
    written: BTreeSet<DeviceId>,
}

/// The toolkit names the file after the spec's kind.
pub fn has_management_spec() -> bool {
    let paths = files::list(Path::new(OWN_FOLDER)).unwrap_or_default();
    let mut names = paths.iter().filter_map(|path| path.file_name()?.to_str());
    names.any(|name| name.starts_with(MANAGEMENT_VENDOR))
}

fn path_of(id: &DeviceId) -> PathBuf {
    Path::new(OWN_FOLDER).join(format!("{PREFIX}{}.json", id.file_name()))
}

fn remove(path: &Path) -> Result<()> {
    files::remove_if_present(path).with_context(|| format!("cannot remove {}", path.display()))
}

impl SpecFiles {
    pub fn for_driver(version: &str) -> Self {
        Self {
            driver_version: version.into(),
            ..Self::default()
        }
    }

    pub fn has(&self, id: &DeviceId) -> bool {
        self.written.contains(id)
    }

    /// Before a slice is destroyed: its numbers will pass to another.
    pub fn remove(&mut self, id: &DeviceId) {
        self.written.remove(id);
        if let Err(error) = remove(&path_of(id)) {
            tracing::warn!(error = format!("{error:#}"), "a stale CDI spec remains");
        }
    }

    pub fn update(&mut self, card: &NvmlCard) -> Result<()> {
        let ready = DeviceId::of_ready(card);
        self.written
            .retain(|id| id.card_uuid != card.uuid || ready.contains_key(id));
        let of_card = format!("{OWN_FOLDER}/{PREFIX}{}_", card.uuid);
        for path in files::list(Path::new(OWN_FOLDER))? {
            if path.to_string_lossy().starts_with(&of_card)
                && !ready.keys().any(|id| path_of(id) == path)
            {
                remove(&path)?;
            }
        }

        // NVIDIA's toolkit can write no spec until the card has its first slice.
        if ready.is_empty() {
            return Ok(());
        }
        self.reread_vendor_spec()?;
        let (_, vendor) = self
            .vendor
            .as_ref()
            .context("no CDI spec of NVIDIA's has been read")?;
        let kernel = KernelTables::read()?;
        for (id, device) in ready {
            let spec = DeviceSpec::new(&id, card.numbers(device)?, vendor, &kernel)?;
            let bytes = serde_json::to_vec(&spec)?;
            let path = path_of(&id);
            if !fs::read(&path).is_ok_and(|stored| stored == bytes) {
                // A runtime reads only `.json` and `.yaml`, so it never sees the temporary file.
                files::replace(&path, &bytes)
                    .with_context(|| format!("cannot write {}", path.display()))?;
            }
            self.written.insert(id);
        }
        Ok(())
    }

    /// Fails only if there is no earlier one to go on with.
    fn reread_vendor_spec(&mut self) -> Result<()> {
        if self
            .vendor
            .as_ref()
            .is_some_and(|(at, _)| at.elapsed() < REREAD_VENDOR_SPEC)
        {
            return Ok(());
        }
        let found = VendorSpec::find(&FOLDERS, &self.driver_version);
        let new_error = self.vendor_error.if_new(&found);
        match found {
            Ok(vendor) => self.vendor = Some((Instant::now(), vendor)),
            Err(error) if self.vendor.is_none() => return Err(error),
            Err(_) => {}
        }
        if let Some(error) = new_error {
            tracing::warn!(error, "going on with the CDI spec that was read before");
        }
        Ok(())
    }
}
