//! Joins the probe's reports with the samples, process by process.
//!
//! A report is of one process, and a sample is of them all. So reports count only where processes took turns.

use std::collections::BTreeMap;

use super::probe_report::ProbeReport;
use crate::frameworks::DetectedFramework;
use crate::sizing::{CONTEXT_RESERVE, Outcome, Probed};
use crate::units::Mib;

const MOST_PROCESSES: usize = 256;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProcessPeaks {
    by_pid: BTreeMap<u32, ProcessPeak>,
    overlapped: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct ProcessPeak {
    peak: Mib,
    report: Option<ProbeReport>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AllocatorStats {
    pub probed: Probed,
    pub seen: DetectedFramework,
}

impl ProcessPeaks {
    pub fn sample(&mut self, pids: &[u32], memory: Mib) {
        match pids {
            [pid] if self.by_pid.len() < MOST_PROCESSES => {
                let process = self.by_pid.entry(*pid).or_default();
                process.peak = process.peak.max(memory);
            }
            [] => {}
            _ => self.overlapped = true,
        }
    }

    /// A process that was never sampled is not heard.
    pub fn report(&mut self, pid: u32, report: ProbeReport) {
        if let Some(process) = self.by_pid.get_mut(&pid) {
            process.report = Some(report);
        }
    }

    /// Of the process that needed most.
    pub fn allocator_stats(&self, outcome: Outcome) -> Option<AllocatorStats> {
        if self.overlapped {
            return None;
        }
        let need = |process: &&ProcessPeak| match process.allocator_stats(outcome) {
            Some(stats) => stats.probed.demand(),
            None => process.peak,
        };
        self.by_pid
            .values()
            .max_by_key(need)?
            .allocator_stats(outcome)
    }
}

impl ProcessPeak {
    /// A success bounds the need from above, so then the report must be the process's last.
    fn allocator_stats(&self, outcome: Outcome) -> Option<AllocatorStats> {
        let report = self.report.as_ref()?;
        let counts = report.is_exact && (report.is_last || outcome != Outcome::Succeeded);
        counts.then(|| held_to_sample(report, self.peak))
    }
}

/// A report comes from inside the container, so it is held to what the driver showed.
fn held_to_sample(report: &ProbeReport, sampled: Mib) -> AllocatorStats {
    let live = Mib::from_bytes(report.live_bytes).min(sampled);
    let pool = report
        .pool_bytes
        .map_or(sampled.less(CONTEXT_RESERVE), Mib::from_bytes)
        .clamp(live, sampled);
    AllocatorStats {
        probed: Probed::new(live, pool, sampled),
        seen: DetectedFramework {
            pool_of: Some(report.framework),
            ..DetectedFramework::of("", &report.env)
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frameworks::Framework;

    fn report(live_mib: u64, pool_mib: u64) -> ProbeReport {
        let (live_bytes, pool_bytes) = (live_mib << 20, Some(pool_mib << 20));
        ProbeReport {
            framework: Framework::Jax,
            live_bytes,
            pool_bytes,
            is_last: true,
            is_exact: true,
            env: [].into(),
        }
    }

    fn after(report: ProbeReport) -> ProcessPeaks {
        let mut peaks = ProcessPeaks::default();
        peaks.sample(&[1], Mib(10640));
        peaks.report(1, report);
        peaks
    }

    fn demand(peaks: &ProcessPeaks) -> Option<u64> {
        peaks
            .allocator_stats(Outcome::Succeeded)
            .map(|stats| stats.probed.demand().0)
    }

    #[test]
    fn the_need_is_the_live_peak_and_what_lay_outside_the_pool() {
        let probed = after(report(5500, 10240))
            .allocator_stats(Outcome::Succeeded)
            .unwrap()
            .probed;
        assert_eq!(
            (probed.fragmentation, probed.demand()),
            (Mib(4740), Mib(5900))
        );
        assert_eq!(
            demand(&after(ProbeReport {
                pool_bytes: None,
                ..report(5500, 0)
            })),
            Some(6524)
        );
        assert_eq!(
            demand(&after(report(1 << 40, 1))),
            Some(10640),
            "no more than the driver showed"
        );
    }

    #[test]
    fn a_report_that_could_miss_a_peak_bounds_nothing_from_above() {
        let early = after(ProbeReport {
            is_last: false,
            ..report(5500, 10240)
        });
        assert_eq!(
            (
                demand(&early),
                early.allocator_stats(Outcome::Failed).is_some()
            ),
            (None, true)
        );
        assert_eq!(
            demand(&after(ProbeReport {
                is_exact: false,
                ..report(5500, 10240)
            })),
            None
        );
    }

    proptest::proptest! {
        #[test]
        fn no_report_claims_more_than_was_sampled(live_bytes: u64, pool_bytes: Option<u64>) {
            let peaks = after(ProbeReport { live_bytes, pool_bytes, ..report(0, 0) });
            proptest::prop_assert!(demand(&peaks) <= Some(10640));
        }
    }

    #[test]
    fn other_processes_must_take_turns_and_need_less() {
        for (pids, mib, expected) in [
            (&[2][..], 3000, Some(5900)),
            (&[2], 7000, None),
            (&[1, 2], 3000, None),
        ] {
            let mut peaks = after(report(5500, 10240));
            peaks.sample(pids, Mib(mib));
            assert_eq!(demand(&peaks), expected, "{pids:?} {mib}");
        }
    }
}
