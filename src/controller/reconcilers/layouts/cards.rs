//! Reads a card from its status and its last plan, and writes its next plan.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::patience::{GIVE_UP_AFTER, TRY_AGAIN_AFTER};
use crate::api::gpu_node::{CardStatus, DeviceStatus, WantedCard};
use crate::device::{Model, Slice};
use crate::planner::{Card, Usage};

/// How long a card keeps the mode that it was switched to.
const KEEP_MODE_FOR: Duration = Duration::from_secs(120);

/// What is remembered of cards, by UUID.
#[derive(Default)]
pub struct History {
    behind: HashMap<String, Behind>,
    switched: HashMap<String, Instant>,
}

/// A card that is not as planned.
struct Behind {
    present: Vec<Slice>,
    since: Instant,
    last_seen: Instant,
}

#[derive(Clone, Copy)]
pub struct Known<'a> {
    pub status: &'a CardStatus,
    pub model: &'a Model,
    pub wanted: Option<&'a WantedCard>,
}

impl<'a> Known<'a> {
    fn present(self) -> impl Iterator<Item = (&'a Slice, &'a DeviceStatus)> {
        self.status
            .devices
            .iter()
            .filter_map(|device| Some((device.slice.as_ref()?, device)))
    }

    fn is_in_use(self) -> bool {
        self.status
            .devices
            .iter()
            .any(|device| device.busy || device.unhealthy.is_some())
    }

    pub fn is_healthy(self) -> bool {
        self.status.unhealthy.is_none()
            && self
                .status
                .devices
                .iter()
                .all(|device| device.unhealthy.is_none())
    }

    fn is_as(self, wanted: &WantedCard) -> bool {
        wanted.whole != self.status.mig_enabled
            && self.present().count() == wanted.slices.len()
            && self
                .present()
                .all(|(slice, _)| wanted.slices.contains(slice))
    }

    /// The last plan stands while the agent works on it, unless what it would destroy has become busy.
    fn unfinished_plan(self) -> Option<&'a WantedCard> {
        let wanted = self
            .wanted
            .filter(|wanted| !self.is_as(wanted) && self.status.unhealthy.is_none())?;
        let is_possible = if wanted.whole == self.status.mig_enabled {
            self.status.switchable && !self.is_in_use()
        } else {
            let mut kept = self
                .present()
                .filter(|(_, device)| device.busy || device.unhealthy.is_some());
            kept.all(|(slice, _)| wanted.slices.contains(slice))
        };
        let is_sound =
            wanted.whole == wanted.slices.is_empty() && Card::is_legal(self.model, &wanted.slices);
        (is_possible && is_sound).then_some(wanted)
    }

    /// The planner's card, as the agent is to make it. A card that is not named is left as it is.
    pub fn next_plan(self, card: &Card) -> Option<WantedCard> {
        let uuid = self.status.uuid.clone();
        if card.is_whole {
            let is_switched =
                self.status.switchable && (self.status.mig_enabled || self.wanted.is_some());
            return is_switched.then(|| WantedCard {
                uuid,
                whole: true,
                ..WantedCard::default()
            });
        }
        if self
            .present()
            .any(|(slice, _)| self.model.profile(&slice.profile).is_none())
        {
            return None;
        }
        Some(WantedCard {
            uuid,
            slices: card.slices(),
            draining: card.draining(),
            whole: false,
        })
    }
}

impl History {
    pub fn starting_point<'a>(
        &mut self,
        known: Known<'a>,
        is_lasting: impl Fn(&DeviceStatus) -> bool,
        now: Instant,
    ) -> Card<'a> {
        let Known { status, model, .. } = known;
        let usage = |device: &DeviceStatus| match device.busy {
            _ if device.unhealthy.is_some() || status.unhealthy.is_some() => Usage::Broken,
            true if is_lasting(device) => Usage::Lasting,
            true => Usage::Busy,
            false => Usage::Free,
        };
        let plan = known.unfinished_plan();
        let mut card = match plan {
            Some(plan) => {
                let device = |slice| known.present().find(|(present, _)| *present == slice);
                let usage = |slice| device(slice).map_or(Usage::Free, |(_, device)| usage(device));
                Card::new(model, plan.slices.iter().map(|slice| (slice, usage(slice))))
            }
            None => Card::new(
                model,
                known
                    .present()
                    .map(|(slice, device)| (slice, usage(device))),
            ),
        };
        card.is_whole = plan.map_or(!status.mig_enabled, |plan| plan.whole);
        card.is_switchable = status.switchable
            && !(card.is_whole && known.is_in_use())
            && !self.switched.contains_key(&status.uuid);
        card.is_closed |=
            status.unhealthy.is_some() || (plan.is_some() && self.is_silent(known, now));
        card
    }

    /// Whether the agent has left a plan undone for too long. Its slices look ready, and would draw every pod.
    fn is_silent(&mut self, known: Known, now: Instant) -> bool {
        let present: Vec<_> = known.present().map(|(slice, _)| slice.clone()).collect();
        let is_same = |behind: &&Behind| {
            behind.present == present && now - behind.since < GIVE_UP_AFTER + TRY_AGAIN_AFTER
        };
        let since = self
            .behind
            .get(&known.status.uuid)
            .filter(is_same)
            .map_or(now, |behind| behind.since);
        self.behind.insert(
            known.status.uuid.clone(),
            Behind {
                present,
                since,
                last_seen: now,
            },
        );
        now - since >= GIVE_UP_AFTER
    }

    pub fn note_switch(&mut self, known: Known, now: Instant) {
        self.switched.insert(known.status.uuid.clone(), now);
    }

    /// At the end of a pass.
    pub fn forget_old(&mut self, now: Instant) {
        self.behind.retain(|_, behind| behind.last_seen == now);
        self.switched.retain(|_, when| now - *when < KEEP_MODE_FOR);
    }
}
