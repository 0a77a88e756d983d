//! Failures on a shrunk device that no error text explains. Memory may have been their cause, so the
//! next run is tried on a full card.

use super::run::{Outcome, Run, covers};
use crate::units::Mib;

#[derive(Clone, Debug, Default)]
pub struct UnexplainedFailures {
    failures: Vec<Unexplained>,
    /// The size and the device of each success on a shrunk device.
    successes: Vec<(Option<f64>, Mib)>,
}

#[derive(Clone, Debug)]
struct Unexplained {
    size: Option<f64>,
    on: Mib,
    seconds: Option<u32>,
    /// No run on a full card has followed.
    is_open: bool,
    /// How often the run on a full card then succeeded.
    cured: u32,
}

impl UnexplainedFailures {
    /// Oldest first. `shrunk_to` is the device's memory, if migfit gave it less than a full card.
    pub fn add(&mut self, run: &Run, shrunk_to: Option<Mib>) {
        match shrunk_to {
            Some(on) if run.outcome == Outcome::Failed => self.add_failure(run, on),
            Some(on) if run.outcome.is_success() => {
                self.successes.push((run.size, on));
                // One that is open stays so: this may be a sibling with an easier input.
                self.failures.retain(|failure| {
                    failure.is_open || !covers(run.size, failure.size) || on > failure.on
                });
            }
            Some(_) => {}
            None => self.add_run_on_full_card(run),
        }
    }

    fn add_failure(&mut self, run: &Run, on: Mib) {
        let is_alike = |failure: &&mut Unexplained| failure.size == run.size && failure.on == on;
        match self.failures.iter_mut().find(is_alike) {
            Some(failure) => (failure.is_open, failure.seconds) = (true, run.seconds),
            None => self.failures.push(Unexplained {
                size: run.size,
                on,
                seconds: run.seconds,
                is_open: true,
                cured: 0,
            }),
        }
    }

    fn add_run_on_full_card(&mut self, run: &Run) {
        for failure in &mut self.failures {
            let says_nothing = run.outcome == Outcome::CutShort && run.seconds <= failure.seconds;
            if failure.is_open && covers(run.size, failure.size) && !says_nothing {
                failure.is_open = false;
                failure.cured += u32::from(run.outcome.is_success());
            }
        }
    }

    fn bearing_on(&self, size: Option<f64>) -> impl Iterator<Item = &Unexplained> {
        self.failures
            .iter()
            .filter(move |failure| covers(size, failure.size))
    }

    pub fn call_for_a_full_card(&self, size: Option<f64>) -> bool {
        self.bearing_on(size).any(|failure| failure.is_open)
    }

    /// The largest device whose failures a full card has cured too often for chance, whatever the peaks
    /// say. Once is too often, unless the pod will be retried or the device has served before.
    pub fn too_small(&self, size: Option<f64>, is_retried: bool) -> Option<Mib> {
        let is_beyond_chance = |failure: &&Unexplained| {
            let mut successes = self.successes.iter();
            let has_served =
                successes.any(|(size, on)| covers(*size, failure.size) && *on <= failure.on);
            failure.cured > u32::from(is_retried) + u32::from(has_served)
        };
        self.bearing_on(size)
            .filter(is_beyond_chance)
            .map(|failure| failure.on)
            .max()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLICE: Mib = Mib(9728);

    /// A letter for each run, in lower case on the slice: f failed, s succeeded, c was cut short at
    /// once, and l was cut short late.
    fn after(runs: &str) -> UnexplainedFailures {
        let mut failures = UnexplainedFailures::default();
        for letter in runs.chars() {
            let (outcome, seconds) = match letter.to_ascii_lowercase() {
                'f' => (Outcome::Failed, 60),
                's' => (Outcome::Succeeded, 100),
                'c' => (Outcome::CutShort, 1),
                _ => (Outcome::CutShort, 90),
            };
            let run = Run {
                outcome,
                seconds: Some(seconds),
                size: Some(8.0),
                ..Run::default()
            };
            failures.add(&run, letter.is_lowercase().then_some(SLICE));
        }
        failures
    }

    #[test]
    fn a_failure_on_a_slice_calls_for_a_full_card_until_one_has_been_tried() {
        for runs in ["f", "Sf", "fs", "fC", "fFf", "fSf"] {
            assert!(after(runs).call_for_a_full_card(Some(8.0)), "{runs}");
            assert!(after(runs).call_for_a_full_card(Some(9.0)), "{runs}");
            assert!(!after(runs).call_for_a_full_card(Some(7.0)), "{runs}");
        }
        for runs in ["", "F", "c", "fF", "fS", "fL", "fFF"] {
            assert!(!after(runs).call_for_a_full_card(Some(8.0)), "{runs}");
        }
    }

    #[test]
    fn a_slice_whose_failures_a_full_card_keeps_curing_is_too_small() {
        for (runs, for_one_try, with_retries) in [
            ("fFfFfF", false, false),
            ("fS", true, false),
            ("fSSS", true, false),
            ("fSfS", true, true),
            ("sfS", false, false),
            ("sfSfS", true, false),
            ("fSsfS", false, false),
        ] {
            let found =
                [false, true].map(|is_retried| after(runs).too_small(Some(8.0), is_retried));
            assert_eq!(
                found,
                [for_one_try, with_retries].map(|is| is.then_some(SLICE)),
                "{runs}"
            );
        }
    }
}
