//! A trace's runs as a queue, on cards that are shared in several ways.

mod fixed;
mod on_demand;
mod pooled;
mod queue;

use anyhow::Result;

use self::fixed::Fixed;
pub use self::fixed::SliceCounts;
use self::on_demand::{FirstFit, Planned};
use self::pooled::Pooled;
pub use self::queue::{QueueScore, Scenario, SimulatedJob};

/// One scenario's scores, for each way to share the cards.
pub struct Comparison {
    pub whole_cards: QueueScore,
    pub best_static: QueueScore,
    pub static_layout: SliceCounts,
    pub first_fit: QueueScore,
    pub migfit: QueueScore,
    pub no_rules: QueueScore,
}

pub fn compare(scenario: Scenario) -> Result<Comparison> {
    let (static_layout, best_static) = fixed::best(scenario)?;
    Ok(Comparison {
        whole_cards: scenario.play(Fixed::new(vec![(scenario.whole, scenario.cards())]))?,
        best_static,
        static_layout,
        first_fit: scenario.play(FirstFit::new(scenario))?,
        migfit: scenario.play(Planned::new(scenario))?,
        no_rules: scenario.play(Pooled::new(scenario))?,
    })
}
