//! A trace's runs as a queue, on cards that are shared in several ways.

mod cards;
mod first_fit;
mod fixed;
mod measured;
mod planned;
mod pooled;
mod queue;
mod scenario;
mod score;
#[cfg(test)]
mod tests;
mod webhook;

use anyhow::Result;

use self::first_fit::FirstFit;
use self::fixed::Fixed;
pub use self::fixed::SliceCounts;
pub use self::measured::Schedule;
use self::planned::Planned;
use self::pooled::Pooled;
use self::queue::play;
pub use self::scenario::{Scenario, Slowdown, jobs};
pub use self::score::{QueueScore, ratio};
use self::webhook::Webhook;
use super::card::MigCard;
use crate::policy::Limits;

/// What can be had without migfit.
pub struct Baselines {
    pub whole_cards: QueueScore,
    pub best_static: QueueScore,
    pub static_layout: SliceCounts,
}

/// Ways to make slices on demand, for jobs that each ask for the smallest that holds their peak.
pub struct Placements {
    pub first_fit: QueueScore,
    pub migfit: QueueScore,
    pub no_rules: QueueScore,
}

pub fn baselines(scenario: Scenario) -> Result<Baselines> {
    let (static_layout, best_static) = fixed::best(scenario)?;
    let whole_cards = vec![(scenario.whole, scenario.cards())];
    Ok(Baselines {
        whole_cards: play(scenario, Fixed::new(whole_cards, scenario))?,
        best_static,
        static_layout,
    })
}

pub fn placements(scenario: Scenario) -> Result<Placements> {
    Ok(Placements {
        first_fit: play(scenario, FirstFit::new(scenario))?,
        migfit: play(scenario, Planned::with_smallest_slices(scenario))?,
        no_rules: play(scenario, Pooled::new(scenario))?,
    })
}

/// What a cluster with migfit would do, knowing nothing at the start.
pub fn schedule<'a>(
    scenario: Scenario<'a>,
    card: &'a MigCard<'a>,
    limits: &'a Limits,
) -> Result<Schedule<'a>> {
    measured::play(scenario, Webhook::new(card, limits))
}
