//! The slices that a replay chooses among, and what each costs.

use anyhow::{Context, Result};

use crate::device::{Model, Profile};
use crate::sizing::{self, Candidate, Limits};
use crate::units::Mib;

pub struct Card<'a> {
    pub model: &'a Model,
    pub whole: &'a Profile,
    candidates: Vec<Candidate>,
}

impl<'a> Card<'a> {
    pub fn new(model: &'a Model) -> Result<Self> {
        let whole = model
            .full_profile()
            .with_context(|| format!("{} has no MIG profiles", model.name))?;
        Ok(Self {
            model,
            whole,
            candidates: model.plain_profiles().map(Profile::to_candidate).collect(),
        })
    }

    /// The whole card where the need is unknown, or more than any slice has.
    pub fn slice_for(&self, need: Option<Mib>) -> &'a Profile {
        let chosen =
            need.and_then(|need| sizing::choose(need, Limits::default(), &self.candidates));
        chosen
            .and_then(|chosen| self.model.profile(&chosen.profile))
            .unwrap_or(self.whole)
    }

    pub fn share_of(&self, slice: &Profile) -> f64 {
        f64::from(slice.slots) / f64::from(self.whole.slots)
    }
}
