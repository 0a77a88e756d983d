//! What one workload's runs cost in card-hours, against a full card for each, and against the slice that fits.

use super::hardware::{Hardware, Placed, less_than_full, share_of_card};
use super::tally::{Saving, Tally};
use crate::api::gpu_workload::{GpuWorkloadSpec, GpuWorkloadStatus};
use crate::device::Profile;
use crate::policy::{self, Candidates, Limits};
use crate::sizing::{self, Evidence, Outcome, Run};

pub struct Account<'a> {
    limits: Limits,
    status: &'a GpuWorkloadStatus,
    evidence: Vec<Run>,
    /// Oldest first.
    pub runs: Vec<Placed<'a>>,
}

fn hours(run: &Placed) -> f64 {
    f64::from(run.record.run.seconds.unwrap_or(0)) * run.devices as f64 / 3600.0
}

fn is_alike(a: &Placed, b: &Placed) -> bool {
    (a.record.run.size, &a.model.name, a.devices) == (b.record.run.size, &b.model.name, b.devices)
}

impl<'a> Account<'a> {
    pub fn new(
        spec: &GpuWorkloadSpec,
        status: &'a GpuWorkloadStatus,
        hardware: &'a Hardware,
    ) -> Self {
        let runs = status
            .history
            .iter()
            .filter_map(|record| hardware.place(record))
            .collect();
        Self {
            limits: spec.limits(),
            status,
            evidence: status.runs(),
            runs,
        }
    }

    pub fn tally(&self) -> Tally {
        let mut tally: Tally = self.runs.iter().map(|run| self.count(run)).sum();
        tally.total_runs = self.status.total_runs;
        tally
    }

    fn count(&self, run: &Placed) -> Tally {
        let card_hours = hours(run) * share_of_card(run.model, run.slice);
        let saved = match run.slice {
            None => Saving::default(),
            // On a full card it would not have had to run again.
            Some(_) if run.record.run.outcome == Outcome::OutOfMemory => {
                Saving::certain(-card_hours)
            }
            Some(_) => -self.saving_on(run, None),
        };
        let mut tally = Tally {
            card_hours,
            saved,
            ..Tally::of(run.record, run.devices)
        };
        if run.devices == 1
            && !run.model.profiles.is_empty()
            && run.record.run.outcome != Outcome::OutOfMemory
        {
            match self.fitting(run) {
                Some(profile) => tally.to_save = self.still_to_save(run, profile),
                None => tally.unsized_card_hours = card_hours,
            }
        }
        tally
    }

    /// The profile that the history proves for this run's size, within the owner's limits.
    pub fn fitting(&self, run: &Placed<'a>) -> Option<&'a Profile> {
        let query = self.limits.query(run.record.run.size);
        let need = sizing::need(&self.evidence, &query);
        let is_known = need.memory.is_some() && !matches!(need.evidence, Evidence::Reserved { .. });
        if !is_known || run.devices > 1 {
            return None;
        }
        // As if the card were in MIG mode, whether or not it is today.
        let candidates = Candidates::slices_of(run.model);
        let resource = policy::advise(&self.evidence, query, &candidates, &self.limits)?;
        run.model.profile(resource.profile()?)
    }

    /// Nothing, once such runs get that slice: the measuring runs before them will not come again.
    fn still_to_save(&self, run: &Placed, profile: &Profile) -> Saving {
        let is_too_large = |run: &Placed| {
            share_of_card(run.model, run.slice) > share_of_card(run.model, Some(profile))
        };
        let mut alike = self.runs.iter().filter(|other| is_alike(run, other));
        if is_too_large(run) && alike.next_back().is_some_and(is_too_large) {
            self.saving_on(run, less_than_full(run.model, Some(profile)))
        } else {
            Saving::default()
        }
    }

    /// What the run would have saved on another part of its card.
    fn saving_on(&self, run: &Placed, other: Option<&Profile>) -> Saving {
        let saved = |time_factor: f64| {
            hours(run)
                * (share_of_card(run.model, run.slice)
                    - share_of_card(run.model, other) * time_factor)
        };
        if let Some((here, there)) = self
            .median_seconds(run, run.slice)
            .zip(self.median_seconds(run, other))
        {
            return Saving {
                is_measured: true,
                ..Saving::certain(saved(there / here))
            };
        }
        let sm_count = |slice: Option<&Profile>| {
            f64::from(
                slice
                    .or(run.model.full_profile())
                    .map_or(1, |profile| profile.sm_count.max(1)),
            )
        };
        let hours = saved(sm_count(run.slice) / sm_count(other));
        Saving {
            hours,
            unslowed_hours: saved(1.0),
            is_assumed: true,
            is_measured: false,
        }
    }

    /// Of the successful runs like this one on that part of a card.
    fn median_seconds(&self, run: &Placed, slice: Option<&Profile>) -> Option<f64> {
        let alike = self
            .runs
            .iter()
            .filter(|other| is_alike(run, other) && other.slice == slice);
        let succeeded = alike
            .map(|other| &other.record.run)
            .filter(|run| run.outcome == Outcome::Succeeded);
        let mut seconds: Vec<_> = succeeded.filter_map(|run| run.seconds).collect();
        seconds.sort_unstable();
        seconds
            .get(seconds.len() / 2)
            .filter(|median| **median > 0)
            .map(|median| f64::from(*median))
    }
}
