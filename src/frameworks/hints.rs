//! What a framework can tell of a program's memory before any run.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Program;
use crate::units::Mib;

#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryHints {
    pub estimate: Option<SizeEstimate>,
    /// migfit can have it use the host's memory, where no card is large enough.
    pub may_spill: bool,
    /// What its authors say that it needs, as a clause.
    pub published_need: Option<&'static str>,
}

/// The memory that an input of one size takes, by a formula.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SizeEstimate {
    pub memory: Mib,
    pub size: f64,
    pub unit: &'static str,
    /// The program's flags are those for which the formula holds.
    pub is_reliable: bool,
}

/// For a program whose memory follows from the size of its input, whatever else differs.
pub struct SizedInput {
    /// The size of the largest input. Absent unless all of them are among the files.
    pub count: fn(&Program, &MountedFiles) -> Result<Option<f64>>,
    /// The size that the program pads an input to.
    pub pad: fn(f64, &Program) -> f64,
    /// Runs that agree in this take the same memory for the same padded size.
    pub shape: fn(&Program) -> String,
    /// For a padded size.
    pub estimate: fn(f64, &Program) -> SizeEstimate,
}

/// The files in a container whose contents can be read before it starts.
#[derive(Default)]
pub struct MountedFiles<'a> {
    pub by_path: BTreeMap<PathBuf, &'a [u8]>,
    /// Of every volume, readable or not.
    pub mount_paths: Vec<PathBuf>,
    pub working_dir: PathBuf,
}

impl MountedFiles<'_> {
    /// Whether the files here are all that the folder holds.
    pub fn cover(&self, folder: &Path) -> bool {
        self.mount_paths.iter().any(|path| folder.starts_with(path))
            && self
                .mount_paths
                .iter()
                .all(|path| path.parent() != Some(folder))
    }
}
