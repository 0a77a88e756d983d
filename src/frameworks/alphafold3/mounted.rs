//! Counts the tokens of the inputs that are mounted into a container.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{Command, Compression, InputPath, count_tokens, read_jobs};
use crate::frameworks::{MountedFiles, Program};
use crate::text::decode_unicode;

/// Of the largest input. Absent unless all of them are among the files.
pub(super) fn most_tokens(program: &Program, files: &MountedFiles) -> Result<Option<f64>> {
    let mut most = None;
    for input in Command::of(program).inputs().unwrap_or_default() {
        let found = find(&input, files);
        if found.is_empty() {
            return Ok(None);
        }
        for (path, json) in found {
            let tokens = count_file(path, json, files)
                .with_context(|| format!("cannot count {}", path.display()))?;
            most = most.max(tokens);
        }
    }
    Ok(most.map(|tokens| tokens as f64))
}

fn find<'a>(input: &InputPath, files: &'a MountedFiles) -> Vec<(&'a PathBuf, &'a [u8])> {
    let is_input = |path: &Path| match input {
        InputPath::File(file) => path == files.working_dir.join(file),
        InputPath::Folder(folder) => {
            let folder = files.working_dir.join(folder);
            path.parent() == Some(&folder)
                && path
                    .extension()
                    .is_some_and(|extension| extension == "json")
                && files.cover(&folder)
        }
    };
    let all = files.by_path.iter().map(|(path, bytes)| (path, *bytes));
    all.filter(|(path, _)| is_input(path)).collect()
}

/// A packed userCCD is not opened here: a small one can unpack to gigabytes.
fn count_file(path: &Path, json: &[u8], files: &MountedFiles) -> Result<Option<u64>> {
    let read = |name: &str| {
        let bytes = files
            .by_path
            .get(&path.with_file_name(name))
            .context("it is in no ConfigMap")?;
        ensure!(Compression::of(bytes).is_none(), "it is packed");
        decode_unicode(bytes)
    };
    let mut most = None;
    for job in read_jobs(json)? {
        most = most.max(Some(count_tokens(&job, read)?));
    }
    Ok(most)
}
