//! Clears room for a pod that others keep overtaking, by letting the slices in its way finish.

use std::borrow::Cow;
use std::ptr;
use std::time::Duration;

use super::card::{Card, Slots, Spot, Usage};
use super::host::{Demand, Host};

/// How long a pod waits before room is cleared for it.
pub const DRAIN_AFTER: Duration = Duration::from_secs(60);
const SHORTEST_DRAIN: Duration = Duration::from_secs(10 * 60);
const LONGEST_DRAIN: Duration = Duration::from_secs(6 * 60 * 60);

#[derive(Clone, Debug, PartialEq)]
pub struct Drain {
    pub host: usize,
    /// The pod's wait at which the drain is given up.
    pub until: Duration,
    pub(super) claim: Claim,
}

/// The slots wanted on each of a host's cards.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Claim(Vec<Slots>);

/// What must end first. The less the better, compared field by field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Burden {
    pods: u32,
    slots: u32,
}

impl Drain {
    /// It may last as long as the pod has waited, so that each try outlasts longer runs than the one before.
    pub(super) fn new(host: usize, claim: Claim, waited: Duration) -> Self {
        Self {
            host,
            claim,
            until: waited.saturating_add(waited.clamp(SHORTEST_DRAIN, LONGEST_DRAIN)),
        }
    }
}

impl Burden {
    /// Absent if waiting would not clear these slots.
    fn of(card: &Card, slots: Slots) -> Option<Self> {
        let mut in_the_way = card.spots.iter().filter(|spot| spot.slots.meets(slots));
        in_the_way.try_fold(Self::default(), |burden, spot| match spot.usage {
            Usage::Free => Some(burden),
            Usage::Busy => Some(burden.plus(Self {
                pods: 1,
                slots: spot.profile.slots,
            })),
            _ => None,
        })
    }

    fn plus(self, other: Self) -> Self {
        Self {
            pods: self.pods + other.pods,
            slots: self.slots.saturating_add(other.slots),
        }
    }
}

impl Claim {
    /// The room on this host that is cheapest to clear for the pod.
    pub fn cheapest(host: &Host, demand: &Demand) -> Option<(Burden, Self)> {
        if host.cards.iter().any(Card::is_draining) || !host.has_kinds_for(demand) {
            return None;
        }
        let (mut cards, mut total) = (Cow::from(&host.cards), Burden::default());
        let mut claim = Self(vec![Slots::default(); cards.len()]);
        for _ in host.room.whole_cards..demand.room.whole_cards {
            let switchable = cards
                .iter()
                .enumerate()
                .filter(|(_, card)| card.takes_slices() && card.is_switchable);
            let (burden, index) = switchable
                .filter_map(|(index, card)| Some((Burden::of(card, Slots::ALL)?, index)))
                .min()?;
            cards.to_mut()[index].switch();
            (claim.0[index], total) = (Slots::ALL, total.plus(burden));
        }
        let is_lone = demand.lone_slice().is_some();
        for name in host.largest_first(&demand.profiles) {
            let offers = host.cards_with(name).filter_map(|(index, _, profile)| {
                let card = &cards[index];
                let is_allowed = |start: u32| {
                    // A slice of the right name goes to the first in line as it is, with no drain.
                    let is_alike =
                        |spot: &Spot| spot.start == start && ptr::eq(spot.profile, profile);
                    let is_pointless = is_lone && card.spots.iter().any(is_alike);
                    !is_pointless && card.may_add(profile, Slots::of(profile, start))
                };
                let mut best = None;
                for &start in &profile.starts {
                    let found =
                        Burden::of(card, Slots::of(profile, start)).map(|burden| (burden, start));
                    if found.is_some() && (best.is_none() || found < best) && is_allowed(start) {
                        best = found;
                    }
                }
                let (burden, start) = best?;
                Some((burden, index, profile, start))
            });
            let (burden, index, profile, start) = offers.min_by_key(|(burden, ..)| *burden)?;
            if !is_lone {
                cards.to_mut()[index].take(profile, start, Usage::Promised);
            }
            (claim.0[index], total) = (
                claim.0[index].and(Slots::of(profile, start)),
                total.plus(burden),
            );
        }
        let hides_a_promise = || {
            let mut promised = host.spots().filter(|spot| spot.usage == Usage::Promised);
            promised.any(|spot| claim.hides(host, &spot.profile.name))
        };
        (total.pods > 0 && !hides_a_promise()).then_some((total, claim))
    }

    fn in_the_way<'h, 'a>(&'h self, host: &'h Host<'a>) -> impl Iterator<Item = &'h Spot<'a>> {
        let cards = host.cards.iter().zip(&self.0);
        cards.flat_map(|(card, slots)| card.spots.iter().filter(|spot| spot.slots.meets(*slots)))
    }

    /// Whether draining would keep the scheduler from seeing a free slice of this name on the host.
    fn hides(&self, host: &Host, name: &str) -> bool {
        self.in_the_way(host)
            .any(|spot| spot.has_pod() && spot.profile.name == name)
    }

    /// Whether a pod is still in the way, and nothing that will never leave.
    pub fn is_worth_waiting_for(&self, host: &Host) -> bool {
        let mut claimed = host
            .cards
            .iter()
            .zip(&self.0)
            .filter(|(_, slots)| **slots != Slots::default());
        claimed.all(|(card, _)| card.takes_slices())
            && self.in_the_way(host).any(Spot::has_pod)
            && !self
                .in_the_way(host)
                .any(|spot| matches!(spot.usage, Usage::Lasting | Usage::Broken))
    }

    /// Whether any of these pods would fit once the room was clear.
    pub fn holds_up(&self, host: &Host, others: &[&Demand]) -> bool {
        if others.is_empty() {
            return false;
        }
        let mut cleared = host.clone();
        cleared.release();
        cleared
            .cards
            .iter_mut()
            .zip(&self.0)
            .for_each(|(card, slots)| card.clear(*slots));
        others.iter().any(|other| cleared.price(other).is_some())
    }

    pub fn reserve(&self, host: &mut Host) {
        host.cards
            .iter_mut()
            .zip(&self.0)
            .for_each(|(card, slots)| card.reserved = *slots);
    }
}

impl Host<'_> {
    /// Ends its drain.
    pub(super) fn release(&mut self) {
        self.cards
            .iter_mut()
            .for_each(|card| card.reserved = Slots::default());
    }
}
