//! The layout from which each card starts a pass, given its devices, its last plan and its past.

use std::collections::HashMap;
use std::time::Duration;

use super::backoff::{GIVE_UP_AFTER, TRY_AGAIN_AFTER};
use super::card::{CardAccess, CardLayout, Occupancy};
use super::input::{CardInput, DeviceInput};
use super::plan::CardPlan;
use crate::device::{MigMode, Slice};

/// How long a card keeps the mode that it was switched to.
const KEEP_MODE_FOR: Duration = Duration::from_secs(120);

/// What is remembered of cards, by UUID.
#[derive(Default)]
pub struct CardHistory {
    lagging: HashMap<String, Lag>,
    switched_at: HashMap<String, Duration>,
}

/// Of a card that is not as planned.
struct Lag {
    slices: Vec<Slice>,
    /// Since when it has had these slices.
    since: Duration,
    last_seen: Duration,
}

impl CardHistory {
    pub fn starting_layout<'a>(
        &mut self,
        card: &CardInput<'a>,
        is_lasting: impl Fn(&DeviceInput) -> bool,
        now: Duration,
    ) -> CardLayout<'a> {
        let occupancy = |device: &DeviceInput| {
            if device.fault.is_some() || card.fault.is_some() {
                Occupancy::Unhealthy
            } else if !device.is_busy {
                Occupancy::Free
            } else if is_lasting(device) {
                Occupancy::Lasting
            } else {
                Occupancy::Busy
            }
        };
        let plan = unfinished_plan(card);
        let mut layout = match plan {
            Some(plan) => {
                let of_slice = |slice| card.device(slice).map_or(Occupancy::Free, occupancy);
                let slices = plan.slices.iter().map(|slice| (slice, of_slice(slice)));
                CardLayout::new(card.model, slices)
            }
            None => {
                let slices = card
                    .slices()
                    .map(|(slice, device)| (slice, occupancy(device)));
                CardLayout::new(card.model, slices)
            }
        };
        layout.mode = plan.map_or(card.mode, |plan| plan.mode);
        if card.fault.is_some() || (plan.is_some() && self.is_stalled(card, now)) {
            layout.access = CardAccess::Closed;
        }
        if layout.access != CardAccess::Closed && self.may_switch(card, layout.mode) {
            layout.access = CardAccess::SwitchMode;
        }
        layout
    }

    /// A card with MIG off has no slices by which its layout could show that it is in use.
    fn may_switch(&self, card: &CardInput, from: MigMode) -> bool {
        card.is_switchable
            && !self.switched_at.contains_key(card.uuid)
            && (from == MigMode::Enabled || !card.is_in_use())
    }

    /// Whether the agent has left a plan undone for too long. Its slices look ready, and would draw every pod.
    fn is_stalled(&mut self, card: &CardInput, now: Duration) -> bool {
        let slices: Vec<_> = card.slices().map(|(slice, _)| slice.clone()).collect();
        let mut since = now;
        if let Some(lag) = self.lagging.get(card.uuid)
            && lag.slices == slices
            && now.saturating_sub(lag.since) < GIVE_UP_AFTER + TRY_AGAIN_AFTER
        {
            since = lag.since;
        }
        let lag = Lag {
            slices,
            since,
            last_seen: now,
        };
        self.lagging.insert(card.uuid.into(), lag);
        now.saturating_sub(since) >= GIVE_UP_AFTER
    }

    pub fn note_switch(&mut self, card: &CardInput, now: Duration) {
        self.switched_at.insert(card.uuid.into(), now);
    }

    /// At the end of a pass.
    pub fn forget_old(&mut self, now: Duration) {
        self.lagging.retain(|_, lag| lag.last_seen == now);
        self.switched_at
            .retain(|_, when| now.saturating_sub(*when) < KEEP_MODE_FOR);
    }
}

/// The last plan stands while the agent works on it, unless what it would destroy has become busy.
fn unfinished_plan<'c>(card: &'c CardInput) -> Option<&'c CardPlan> {
    let plan = card.last_plan.as_ref()?;
    if card.fault.is_some() || is_carried_out(plan, card) {
        return None;
    }
    let is_possible = if plan.mode == card.mode {
        card.slices()
            .all(|(slice, device)| !device.must_stay() || plan.slices.contains(slice))
    } else {
        card.is_switchable && !card.is_in_use()
    };
    let is_valid = match plan.mode {
        MigMode::Disabled => plan.slices.is_empty(),
        MigMode::Enabled => {
            !plan.slices.is_empty() && CardLayout::is_legal(card.model, &plan.slices)
        }
    };
    (is_possible && is_valid).then_some(plan)
}

fn is_carried_out(plan: &CardPlan, card: &CardInput) -> bool {
    plan.mode == card.mode
        && card.slices().count() == plan.slices.len()
        && card.slices().all(|(slice, _)| plan.slices.contains(slice))
}
