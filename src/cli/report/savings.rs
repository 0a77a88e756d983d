//! What a workload's runs cost in card-hours, against a full card for each, and against the slice
//! that the policy gives when pods queue.

use std::collections::BTreeMap;

use super::records::{CountedRun, WorkloadRecords, never_ends};
use super::tally::{Saving, Tally};
use crate::api::decision::SizedBy;
use crate::device::{DeviceSize, Model, is_same_size};
use crate::policy::{self, Candidates, Limits, Load, Requirement};
use crate::sizing::{self, Evidence, Outcome, Run, Speeds};
use crate::units::Mib;

/// Of the cards, as held or asked for: so many that only the work that gets through counts.
const LONG_QUEUE: f64 = 1000.0;

pub struct Account<'a> {
    limits: &'a Limits,
    pub evidence: Vec<Run>,
    runs: &'a [CountedRun<'a>],
    /// By the name of a model, so that a slice is compared with its own card.
    speeds: BTreeMap<&'a str, Speeds>,
}

/// One run's part of an account.
pub struct Entry<'a> {
    pub run: &'a CountedRun<'a>,
    pub tally: Tally,
    /// Absent unless runs have proved it.
    pub need: Option<Mib>,
    /// The need that it declares keeps it from the slice that it would save on.
    pub declares_too_much: bool,
}

fn is_alike(a: &CountedRun, b: &CountedRun) -> bool {
    a.record.run.size == b.record.run.size
        && a.device.model.name == b.device.model.name
        && a.device.count == b.device.count
}

impl<'a> Account<'a> {
    pub fn new(workload: &'a WorkloadRecords, runs: &'a [CountedRun<'a>]) -> Self {
        let evidence = workload.evidence();
        let mut speeds = BTreeMap::new();
        for model in runs.iter().map(|run| run.device.model) {
            speeds
                .entry(model.name.as_str())
                .or_insert_with(|| Candidates::all_of(model).speeds(&evidence, None));
        }
        Self {
            limits: &workload.limits,
            evidence,
            runs,
            speeds,
        }
    }

    pub fn entry(&self, run: &'a CountedRun<'a>) -> Entry<'a> {
        let mut entry = Entry {
            run,
            tally: Tally::of(run),
            need: self.need(run.record.run.size),
            declares_too_much: false,
        };
        let model = run.device.model;
        let is_oom = run.record.run.outcome == Outcome::OutOfMemory;
        if !run.device.size.is_full_card() {
            entry.tally.saved = if is_oom {
                // On a full card it would not have had to run again.
                Saving::certain(-run.card_hours())
            } else {
                self.saving(run, &DeviceSize::of(model, None), &run.device.size)
            };
        }
        if !is_oom && !model.profiles.is_empty() && may_have_a_slice(run) {
            self.add_what_is_to_save(&mut entry);
        }
        entry
    }

    fn need(&self, size: Option<f64>) -> Option<Mib> {
        let need = sizing::need(&self.evidence, &self.limits.query(size));
        need.memory
            .filter(|_| !matches!(need.evidence, Evidence::Reserved { .. }))
    }

    fn add_what_is_to_save(&self, entry: &mut Entry) {
        let run = entry.run;
        let query = self.limits.query(run.record.run.size);
        let measured = entry
            .need
            .and_then(|_| self.in_a_queue(run, Requirement::from_runs(&self.evidence, query)));
        let declared = match run.record.sized_by() {
            SizedBy::Declaration(memory) => self.in_a_queue(run, Requirement::declared(memory)),
            _ => None,
        };
        let device = match (measured, declared) {
            (Some(measured), Some(declared)) if measured.card_share < declared.card_share => {
                entry.declares_too_much = true;
                measured
            }
            (_, Some(device)) | (Some(device), None) => device,
            (None, None) => {
                entry.tally.unsized_card_hours = run.card_hours();
                return;
            }
        };
        if device.card_share < run.device.size.card_share && !self.was_measuring(run) {
            let saving = self.saving(run, &run.device.size, &device);
            if saving.hours > 0.0 {
                entry.tally.to_save = saving;
            }
        }
    }

    /// What it gets on its own model of card, as if that were in MIG mode, while many pods wait.
    fn in_a_queue(&self, run: &CountedRun, mut requirement: Requirement) -> Option<DeviceSize> {
        let model = run.device.model;
        requirement.never_ends = never_ends(run.record);
        let candidates = Candidates::slices_of(model);
        let load = Load::assumed(&candidates, 1, LONG_QUEUE);
        let speeds = self.speeds_on(model)?;
        let (assignment, _) =
            policy::select(&requirement, speeds, &candidates, Some(&load), self.limits);
        let profile = model.profile(assignment.device()?.resource.profile()?)?;
        Some(DeviceSize::of(model, Some(profile)))
    }

    fn speeds_on(&self, model: &Model) -> Option<&Speeds> {
        self.speeds.get(model.name.as_str())
    }

    /// The first run of its kind, once a later one has had less. It will not come again.
    fn was_measuring(&self, run: &CountedRun) -> bool {
        let mut alike = self.runs.iter().filter(|other| is_alike(run, other));
        alike.next().is_some_and(|first| std::ptr::eq(first, run))
            && alike.any(|later| later.device.size.card_share < run.device.size.card_share)
    }

    /// The run's card-hours on the larger device, less those on the smaller. It had one of the two.
    fn saving(&self, run: &CountedRun, larger: &DeviceSize, smaller: &DeviceSize) -> Saving {
        let unslowed_hours = run.hours() * (larger.card_share - smaller.card_share);
        let speeds = self.speeds_on(run.device.model);
        let Some(speeds) = speeds.filter(|_| !never_ends(run.record)) else {
            return Saving {
                server_hours: unslowed_hours,
                ..Saving::certain(unslowed_hours)
            };
        };
        let on_a_full_card = run.hours() / speeds.slowdown(&run.device.size);
        let cost = |device| on_a_full_card * speeds.slowdown(device) * device.card_share;
        let hours = cost(larger) - cost(smaller);
        if self.has_timed(run, |a, b| {
            (a, b) == (larger.card_share, smaller.card_share)
        }) {
            return Saving {
                is_measured: true,
                ..Saving::certain(hours)
            };
        }
        Saving {
            hours,
            unslowed_hours,
            assumed_hours: hours,
            server_hours: 0.0,
            is_measured: self.has_timed(run, |a, b| a != b),
            is_assumed: true,
        }
    }

    /// Whether inputs of one size have succeeded on two such shares of this run's model of card.
    fn has_timed(&self, run: &CountedRun, are_the_shares: impl Fn(f64, f64) -> bool) -> bool {
        let model = run.device.model;
        let share = |timed: &Run| match timed.sm_count {
            None => timed
                .capacity
                .filter(|capacity| is_same_size(*capacity, model.memory))
                .map(|_| 1.0),
            Some(sm_count) => model
                .plain_profiles()
                .find(|it| it.sm_count == sm_count && Some(it.memory) == timed.capacity)
                .map(|profile| DeviceSize::of(model, Some(profile)).card_share),
        };
        let timed = self.evidence.iter();
        let timed = timed.filter(|run| run.outcome == Outcome::Succeeded && run.seconds.is_some());
        let timed: Vec<_> = timed
            .filter_map(|run| Some((run.size, share(run)?)))
            .collect();
        timed.iter().any(|(size, a)| {
            let mut alike = timed.iter().filter(|(other, _)| other == size);
            alike.any(|(_, b)| are_the_shares(*a, *b))
        })
    }
}

/// Not one that migfit never shrinks, or whose owner has ruled out smaller slices in a way that no
/// record keeps.
fn may_have_a_slice(run: &CountedRun) -> bool {
    run.device.count == 1
        && run.record.sized_by() != SizedBy::NeedOfFullCard
        && !run.record.was_held_to_speed()
}
