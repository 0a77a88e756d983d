//! Limits how much of a node's time its drains may idle.

use std::time::Duration;

use super::card::{Card, Usage};
use super::host::Host;

/// Half of the tenth that the planner may lose to cards with no placement rules.
const IDLE_SHARE: f64 = 0.05;
/// So that a few short drains in a row need no pause.
const ALLOWANCE: Duration = Duration::from_secs(5 * 60);
/// So that a backlog of small pods cannot keep a large one waiting for days.
const LONGEST_REST: Duration = Duration::from_secs(6 * 60 * 60);

/// One host's. Times count from any fixed moment.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DrainBudget {
    /// What drains have idled beyond their share, as time of the whole host.
    overdrawn: Duration,
    /// The part of the host that has been idled since `as_of`.
    idled: f64,
    as_of: Duration,
}

impl DrainBudget {
    fn overdrawn_at(&self, now: Duration) -> Duration {
        let passed = now.saturating_sub(self.as_of);
        let charged = self.overdrawn.saturating_add(passed.mul_f64(self.idled));
        charged
            .saturating_sub(passed.mul_f64(IDLE_SHARE))
            .min(ALLOWANCE + LONGEST_REST.mul_f64(IDLE_SHARE))
    }

    pub fn is_spent(&self, now: Duration) -> bool {
        self.overdrawn_at(now) > ALLOWANCE
    }

    pub fn is_untouched(&self) -> bool {
        self.overdrawn.is_zero() && self.idled == 0.0
    }

    /// If it is spent: the second by which it no longer is, should nothing more be idled.
    pub fn renewal(&self) -> Option<Duration> {
        let wait = self.overdrawn.checked_sub(ALLOWANCE)?.div_f64(IDLE_SHARE);
        Some(
            self.as_of
                .saturating_add(Duration::from_secs(wait.as_secs() + 1)),
        )
    }

    /// Takes the host as the latest plan has left it.
    pub fn note(&mut self, host: &Host, now: Duration) {
        let idled = host.cards.iter().map(idled_part).sum::<f64>() / host.cards.len().max(1) as f64;
        *self = Self {
            overdrawn: self.overdrawn_at(now),
            idled,
            as_of: now,
        };
    }
}

fn idled_part(card: &Card) -> f64 {
    let hidden = card.spots.iter().filter(|spot| spot.usage == Usage::Idled);
    let idle = hidden.fold(card.reserved, |slots, spot| slots.and(spot.slots));
    let idle = card
        .spots
        .iter()
        .filter(|spot| spot.has_pod())
        .fold(idle, |slots, spot| slots.without(spot.slots));
    f64::from(idle.count_below(card.size)) / f64::from(card.size.max(1))
}
