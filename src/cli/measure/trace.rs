//! Adds runs to a trace.

use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use jiff::Timestamp;

use crate::simulation::trace::{COLUMNS, check_room_for};
use crate::text::one_line;
use crate::units::Mib;

pub struct TraceFile {
    file: File,
    workload: String,
}

impl TraceFile {
    /// Before the command runs, so that no long run is lost to a wrong path.
    pub fn open(path: &Path, workload: String) -> Result<Self> {
        let open = || {
            let mut file = File::options()
                .read(true)
                .append(true)
                .create(true)
                .open(path)?;
            // Several measurements may start at once.
            file.lock()?;
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes)?;
            // An editor may have saved an empty file with a byte order mark.
            if bytes.is_empty() || bytes == "\u{feff}".as_bytes() {
                writeln!(file, "{}", COLUMNS.join(","))?;
            } else {
                check_room_for(&workload, &bytes)?;
                if !bytes.ends_with(b"\n") {
                    writeln!(file)?;
                }
            }
            file.unlock()?;
            anyhow::Ok(Self { file, workload })
        };
        open().with_context(|| format!("cannot add to {}", path.display()))
    }

    pub fn append(
        mut self,
        size: Option<f64>,
        peak: Mib,
        time: Duration,
        start: Timestamp,
    ) -> Result<()> {
        // A spreadsheet would run a cell that starts like a formula.
        let quote = if self.workload.trim_start().starts_with(['=', '+', '-', '@']) {
            "'"
        } else {
            ""
        };
        let mut row = csv::Writer::from_writer(Vec::new());
        row.write_record([
            format!("{quote}{}", one_line(&self.workload, 200)),
            size.map(|size| size.to_string()).unwrap_or_default(),
            peak.0.to_string(),
            format!("{:.1}", time.as_secs_f64()),
            start.as_second().to_string(),
        ])?;
        Ok(self.file.write_all(&row.into_inner()?)?)
    }
}

/// The script's name, so that `python a.py` and `python b.py` are two workloads.
pub fn name_of(command: &[OsString]) -> String {
    let is_script = |word: &&OsString| {
        Path::new(word)
            .extension()
            .is_some_and(|ending| ending == "py" || ending == "sh")
    };
    let module = command
        .windows(2)
        .find(|pair| pair[0] == "-m")
        .map(|pair| pair[1].as_os_str());
    let file = command
        .iter()
        .find(is_script)
        .or(command.first())
        .and_then(|word| Path::new(word).file_stem());
    module
        .or(file)
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}
