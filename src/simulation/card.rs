//! The slices that a replay chooses among, and what each costs.

use anyhow::{Context, Result};

use crate::device::{Model, Profile};
use crate::policy::{self, Candidates, Limits, Requirement};
use crate::units::Mib;

/// A model of card in MIG mode.
pub struct MigCard<'a> {
    pub model: &'a Model,
    pub whole: &'a Profile,
    candidates: Candidates,
}

impl<'a> MigCard<'a> {
    pub fn new(model: &'a Model) -> Result<Self> {
        let whole = model
            .full_profile()
            .with_context(|| format!("{} has no MIG profiles", model.name))?;
        Ok(Self {
            model,
            whole,
            candidates: Candidates::slices_of(model),
        })
    }

    /// The slice that the webhook would give.
    pub fn select(&self, requirement: &Requirement) -> &'a Profile {
        let speeds = self
            .candidates
            .speeds(requirement.runs, requirement.query.size);
        let (assignment, _) = policy::select(
            requirement,
            &speeds,
            &self.candidates,
            None,
            &Limits::default(),
        );
        let name = assignment
            .device()
            .and_then(|device| device.resource.profile());
        name.and_then(|name| self.model.profile(name))
            .unwrap_or(self.whole)
    }

    /// For a pod that declares this much.
    pub fn slice_for(&self, need: Mib) -> &'a Profile {
        self.select(&Requirement::declared(need))
    }

    pub fn share_of(&self, slice: &Profile) -> f64 {
        f64::from(slice.slots) / f64::from(self.whole.slots)
    }
}
