//! Searches the logs of all runs, a bounded part of each at a time.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::cri::CriDecoder;
use super::files::LogFiles;
use super::{LogFinding, WantedLog};
use crate::agent::metering::cgroup::RunId;
use crate::frameworks::OomScanner;

/// Of one log in one pass, so that a program that floods its own holds up no other.
const BYTES_PER_PASS: usize = 1024 * 1024;
/// How long a run that has ended may wait for the rest of its log to be read.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// Most programs exit within this time of an OOM, and their end then tells of it.
const STAYS_UP_AFTER: Duration = Duration::from_secs(5);

pub struct LogReader {
    /// The kubelet's. With none, no log is read.
    folder: Option<PathBuf>,
    logs: BTreeMap<RunId, FollowedLog>,
    has_told_of_error: bool,
}

struct FollowedLog {
    files: LogFiles,
    decoder: CriDecoder,
    scanner: OomScanner,
    is_behind: bool,
    oom_since: Option<Instant>,
    ended_at: Option<Instant>,
}

impl LogReader {
    pub fn new(folder: Option<PathBuf>) -> Self {
        Self {
            folder,
            logs: BTreeMap::new(),
            has_told_of_error: false,
        }
    }

    /// Whether the last pass left something unread.
    pub fn is_behind(&self) -> bool {
        self.logs.values().any(|log| log.is_behind)
    }

    pub fn pass(&mut self, wanted: &[WantedLog], now: Instant) -> Vec<(RunId, LogFinding)> {
        self.logs
            .retain(|id, _| wanted.iter().any(|log| log.run == *id));
        let findings = wanted
            .iter()
            .map(|log| (log.run.clone(), self.read(log, now)));
        findings.collect()
    }

    fn read(&mut self, wanted: &WantedLog, now: Instant) -> LogFinding {
        let Some(folder) = &self.folder else {
            return LogFinding {
                is_final: wanted.has_ended,
                ..LogFinding::default()
            };
        };
        let path = folder.join(&wanted.path);
        let log = self.logs.entry(wanted.run.clone());
        let log = log.or_insert_with(|| FollowedLog::new(path.clone()));
        if let Err(error) = log.read_on()
            && !std::mem::replace(&mut self.has_told_of_error, true)
        {
            tracing::info!(%error, path = %path.display(), "cannot read a container's log");
        }
        if wanted.has_ended {
            log.finding_after_end(now)
        } else {
            log.finding_so_far(now)
        }
    }
}

impl FollowedLog {
    fn new(path: PathBuf) -> Self {
        Self {
            files: LogFiles::new(path),
            decoder: CriDecoder::default(),
            scanner: OomScanner::default(),
            is_behind: false,
            oom_since: None,
            ended_at: None,
        }
    }

    /// A damaged file is passed over, but a second error ends the pass.
    fn read_on(&mut self) -> std::io::Result<()> {
        let mut buffer = [0; 16 * 1024];
        let mut outcome = Ok(());
        let mut bytes_read = 0;
        while bytes_read < BYTES_PER_PASS {
            match self.files.read(&mut buffer) {
                Ok(0) => break,
                Ok(count) => {
                    bytes_read += count;
                    self.decoder
                        .feed(&buffer[..count], &mut |line| self.scanner.add_line(line));
                }
                Err(error) if outcome.is_ok() => outcome = Err(error),
                Err(_) => break,
            }
        }
        self.is_behind = bytes_read >= BYTES_PER_PASS;
        outcome
    }

    fn finding_so_far(&mut self, now: Instant) -> LogFinding {
        let oom = self.scanner.found();
        self.oom_since = oom.and(self.oom_since.or(Some(now)));
        let has_stayed_up = self
            .oom_since
            .is_some_and(|since| now - since >= STAYS_UP_AFTER);
        LogFinding {
            oom: oom.filter(|_| has_stayed_up),
            is_whole: self.files.is_whole(),
            is_final: false,
        }
    }

    fn finding_after_end(&mut self, now: Instant) -> LogFinding {
        let waited = now - *self.ended_at.get_or_insert(now);
        if self.is_behind && waited < LONGEST_WAIT {
            return LogFinding::default();
        }
        self.decoder.finish(&mut |line| self.scanner.add_line(line));
        LogFinding {
            oom: self.scanner.found(),
            is_whole: self.files.is_whole() && !self.is_behind,
            is_final: true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frameworks::Oom;
    use crate::units::Mib;

    const ERROR: &str = "T stderr P CUDA out of mem\nT stderr F ory. Tried to allocate 2.00 GiB\n";
    const OOM: Option<Oom> = Some(Oom {
        failed_allocation: Some(Mib(2048)),
    });

    /// What passes at these seconds find in the log.
    fn findings(text: &str, has_ended: bool, seconds: &[u64]) -> Vec<(Option<Oom>, bool, bool)> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("0.log"), text).unwrap();
        let mut reader = LogReader::new(Some(folder.path().into()));
        let wanted = [WantedLog {
            run: "a".into(),
            path: "0.log".into(),
            has_ended,
        }];
        let start = Instant::now();
        let pass = |second: &u64| {
            let found = reader.pass(&wanted, start + Duration::from_secs(*second))[0].1;
            (found.oom, found.is_whole, found.is_final)
        };
        seconds.iter().map(pass).collect()
    }

    fn traceback(bytes: usize) -> String {
        let line = format!("T stderr F {}\n", "frame ".repeat(100));
        line.repeat(bytes / line.len())
    }

    #[test]
    fn a_long_log_is_read_over_several_passes_before_its_run_is_let_go() {
        let half = traceback(BYTES_PER_PASS * 3 / 4);
        assert_eq!(
            findings(&format!("{half}{ERROR}{half}"), true, &[0, 1]),
            [(None, false, false), (OOM, true, true)]
        );
    }

    #[test]
    fn a_run_waits_only_so_long_for_its_log() {
        let log = format!("{ERROR}{}", traceback(3 * BYTES_PER_PASS));
        assert_eq!(findings(&log, true, &[0, 30])[1], (OOM, false, true));
    }

    #[test]
    fn a_running_containers_oom_is_told_once_it_has_stayed_up() {
        assert_eq!(
            findings(ERROR, false, &[0, 4, 5]),
            [(None, true, false), (None, true, false), (OOM, true, false)]
        );
    }

    #[test]
    fn a_run_with_no_log_to_read_is_let_go_at_once() {
        let folder = tempfile::tempdir().unwrap();
        for folder in [None, Some(folder.path().into())] {
            let wanted = WantedLog {
                run: "a".into(),
                path: "gone/main/0.log".into(),
                has_ended: true,
            };
            let found = LogReader::new(folder).pass(&[wanted], Instant::now())[0].1;
            assert!(found.is_final && !found.is_whole);
        }
    }
}
