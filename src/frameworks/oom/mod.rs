//! Finds in a program's output that the GPU's memory ran out.

mod allocation;
#[cfg(test)]
mod tests;
mod texts;

use std::sync::LazyLock;

use regex::bytes::{RegexSet, RegexSetBuilder};
use serde::{Deserialize, Serialize};

use self::allocation::failed_allocation;
use self::texts::{Meaning, TEXTS};
use crate::units::Mib;

/// How many lines may lie between an error and the line that calls it a trial.
const LINES_OF_A_TRIAL: u32 = 8;

#[expect(
    clippy::expect_used,
    reason = "the table is constant, and its tests compile it"
)]
static PATTERNS: LazyLock<RegexSet> = LazyLock::new(|| {
    RegexSetBuilder::new(TEXTS.iter().map(|(_, pattern)| pattern))
        .case_insensitive(true)
        .unicode(false)
        .build()
        .expect("the table holds valid expressions")
});

/// All that is kept of the text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Oom {
    /// The largest that is named.
    pub failed_allocation: Option<Mib>,
}

/// Takes a program's output line by line, and keeps none of it.
#[derive(Debug, Default)]
pub struct OomScanner {
    certain: Option<Oom>,
    /// It may yet turn out to be a trial.
    recent: Option<Oom>,
    lines_since_recent: u32,
    /// TensorFlow names the size in a warning, and not in the error that follows.
    size_in_warning: Option<Mib>,
}

impl OomScanner {
    pub fn add_line(&mut self, line: &[u8]) {
        let size = || failed_allocation(&String::from_utf8_lossy(line));
        match meaning(line) {
            Some(Meaning::Gpu) => {
                let failed_allocation = size().or(self.size_in_warning.take());
                self.recent = self.recent.max(Some(Oom { failed_allocation }));
                self.lines_since_recent = 0;
            }
            Some(Meaning::Trial) => self.recent = None,
            other => {
                if other == Some(Meaning::Harmless) {
                    self.size_in_warning = size();
                }
                self.lines_since_recent = self.lines_since_recent.saturating_add(1);
                if self.lines_since_recent > LINES_OF_A_TRIAL {
                    self.certain = self.certain.max(self.recent.take());
                }
            }
        }
    }

    pub fn found(&self) -> Option<Oom> {
        self.certain.max(self.recent)
    }
}

fn meaning(line: &[u8]) -> Option<Meaning> {
    // Nearly all lines match nothing, and this way they cost no allocation.
    if !PATTERNS.is_match(line) {
        return None;
    }
    let row = PATTERNS.matches(line).into_iter().next()?;
    Some(TEXTS[row].0)
}

pub fn find_oom(text: &str) -> Option<Oom> {
    let mut scanner = OomScanner::default();
    for line in text.split(['\n', '\r']) {
        scanner.add_line(line.as_bytes());
    }
    scanner.found()
}
