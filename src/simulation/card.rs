//! The slices that a replay chooses among, and what each costs.

use anyhow::{Context, Result};

use crate::device::{Model, Profile};
use crate::policy::{self, Candidates, Limits, Load, Requirement};
use crate::sizing::Speeds;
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

    /// The least slice that may be used.
    pub fn select(&self, requirement: &Requirement) -> &'a Profile {
        // With no load and no limits, speed has no bearing.
        self.select_under(requirement, &Speeds::default(), None, &Limits::default())
    }

    pub fn speeds(&self, requirement: &Requirement) -> Speeds {
        self.candidates
            .speeds(requirement.runs, requirement.query.size)
    }

    /// The slice that the webhook would give.
    pub fn select_under(
        &self,
        requirement: &Requirement,
        speeds: &Speeds,
        load: Option<&Load>,
        limits: &Limits,
    ) -> &'a Profile {
        let (assignment, _) = policy::select(requirement, speeds, &self.candidates, load, limits);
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
