//! What a device costs in a Kueue quota.

use std::collections::BTreeMap;
use std::fmt;
use std::iter::Sum;

use serde::{Deserialize, Serialize};

use super::{DeviceSize, Model, Resource};

/// An amount of `migfit.io/gpu-shares`.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Shares(pub u64);

impl Shares {
    /// Sevenths and quarters of it are whole numbers.
    pub const CARD: Self = Self(28);

    pub fn times(self, count: u32) -> Self {
        Self(self.0.saturating_mul(count.into()))
    }

    /// Rounded down.
    pub fn divided_among(self, count: u32) -> Self {
        Self(self.0 / u64::from(count.max(1)))
    }

    pub fn plus(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }

    pub fn less(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Sum for Shares {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self(0), Self::plus)
    }
}

impl fmt::Display for Shares {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.0 == 1 { "" } else { "s" };
        write!(f, "{} share{plural}", self.0)
    }
}

/// Kueue knows a slice only by its name, so a name that several models have costs the most that it does on any.
#[derive(Clone, Debug, Default)]
pub struct Prices(BTreeMap<Resource, Shares>);

impl Prices {
    pub fn new<'a>(models: impl IntoIterator<Item = &'a Model>) -> Self {
        let mut prices = BTreeMap::<Resource, Shares>::new();
        for model in models {
            for profile in &model.profiles {
                let part = DeviceSize::of(model, Some(profile)).card_share.min(1.0);
                let shares = Shares((part * Shares::CARD.0 as f64).round() as u64);
                let price = prices.entry(Resource::Slice(profile.name.clone()));
                let price = price.or_default();
                *price = shares.max(*price);
            }
        }
        Self(prices)
    }

    /// A profile that no model has costs a card.
    pub fn of(&self, resource: &Resource) -> Shares {
        self.0.get(resource).copied().unwrap_or(Shares::CARD)
    }

    pub fn total(&self, counts: &BTreeMap<Resource, u32>) -> Shares {
        let of_kind = |(resource, count): (_, &u32)| self.of(resource).times(*count);
        counts.iter().map(of_kind).sum()
    }

    pub fn slices(&self) -> impl Iterator<Item = (&Resource, Shares)> {
        self.0.iter().map(|(resource, shares)| (resource, *shares))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::catalog;

    fn prices(keys: &[&str], profiles: &[&str]) -> Vec<u64> {
        let models = keys.iter().map(|key| catalog::model(key).unwrap());
        let prices = Prices::new(&models.collect::<Vec<_>>());
        let of = |name: &&str| prices.of(&Resource::Slice(name.to_string())).0;
        profiles.iter().map(of).collect()
    }

    #[test]
    fn a_slice_costs_the_larger_of_its_parts_of_compute_and_memory() {
        let profiles = [
            "1g.10gb", "1g.20gb", "2g.20gb", "3g.40gb", "4g.40gb", "7g.80gb", "9g.1gb",
        ];
        assert_eq!(prices(&["a100-80gb"], &profiles), [4, 7, 8, 14, 16, 28, 28]);
        assert_eq!(prices(&["a30"], &["1g.6gb", "2g.12gb"]), [7, 14]);
    }

    #[test]
    fn a_name_costs_the_most_that_it_does_on_any_model() {
        assert_eq!(prices(&["a100-40gb", "a100-80gb"], &["1g.10gb"]), [7]);
    }
}
