//! Adds runs to a trace.

use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;

use crate::text::one_line;
use crate::units::Mib;

const HEADER: &str = "workload,size,peak_mib,seconds,start_s";

pub struct Trace(File);

impl Trace {
    /// Before the command runs, so that no long run is lost to a wrong path.
    pub fn open(path: &Path) -> Result<Self> {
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
            match String::from_utf8_lossy(&bytes)
                .trim_start_matches('\u{feff}')
                .lines()
                .next()
            {
                None => writeln!(file, "{HEADER}")?,
                Some(first) => {
                    ensure!(
                        first.trim().eq_ignore_ascii_case(HEADER),
                        "its first line is not {HEADER}"
                    )
                }
            }
            let last_row = String::from_utf8_lossy(&bytes)
                .lines()
                .rfind(|line| !line.trim().is_empty())
                .map(str::to_lowercase);
            let is_total = |row: String| {
                ["total", "totals", "grand total", "sum"]
                    .iter()
                    .any(|word| row.starts_with(&format!("{word},")))
            };
            ensure!(
                !last_row.is_some_and(is_total),
                "it ends in a row of totals, which would then pass for a run"
            );
            if bytes.last().is_some_and(|last| *last != b'\n') {
                writeln!(file)?;
            }
            file.unlock()?;
            Ok(Self(file))
        };
        open().with_context(|| format!("cannot add to {}", path.display()))
    }

    pub fn append(
        mut self,
        workload: &str,
        size: Option<f64>,
        peak: Mib,
        time: Duration,
        start: Timestamp,
    ) -> Result<()> {
        // A spreadsheet would run a cell that starts like a formula.
        let quote = if workload.trim_start().starts_with(['=', '+', '-', '@']) {
            "'"
        } else {
            ""
        };
        let mut row = csv::Writer::from_writer(Vec::new());
        row.write_record([
            format!("{quote}{}", one_line(workload, 200)),
            size.map(|size| size.to_string()).unwrap_or_default(),
            peak.0.to_string(),
            format!("{:.1}", time.as_secs_f64()),
            start.as_second().to_string(),
        ])?;
        Ok(self.0.write_all(&row.into_inner()?)?)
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
