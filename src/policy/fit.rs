//! From a need to a device: which devices hold it within the owner's limits, and which of them it gets.

use super::assignment::{Assignment, DeviceRequest};
use super::balance::{balanced, first_free, pool_for, smallest};
use super::candidates::Candidate;
use super::limits::Policy;
use super::load::Load;
use super::reason::{LoadCause, Reason, SpeedLimit};
use super::select::Selector;
use crate::sizing::{CONTEXT_RESERVE, Evidence};
use crate::units::Mib;

/// A slowdown that is not worth a word.
const ABOUT_AS_FAST: f64 = 1.1;
const SPEED_LIMITS: [SpeedLimit; 4] = [
    SpeedLimit::VideoDecoder,
    SpeedLimit::MinCompute,
    SpeedLimit::MaxSlowdown,
    SpeedLimit::Deadline,
];

impl<'a> Selector<'a> {
    pub(super) fn fit(&self, mut need: Mib, mut reason: Reason) -> (Assignment, Reason) {
        if let Some(cause) = self.requirement.after_failure {
            return self.largest_allowed(Reason::AfterFailure(cause));
        }
        need = self.candidates.without_reserved(need);
        if let Some(on) = self.requirement.too_small.filter(|on| *on >= need) {
            need = on.plus(CONTEXT_RESERVE);
            reason = Reason::FailedOnLess(reason.into(), on);
        }
        if let Some(least) = self.limits.min_memory
            && least > need
            && !self.requirement.is_declared()
        {
            need = least;
            reason = Reason::MinMemory(reason.into());
        }

        let mut devices = [self.candidates.slices(), self.candidates.whole_cards()].concat();
        devices.retain(|device| device.memory >= need);
        for limit in SPEED_LIMITS {
            let is_fast_enough = |device: &&Candidate| self.is_fast_enough(device, limit);
            if devices.first().is_some_and(|least| !is_fast_enough(least)) {
                reason = Reason::TooSlowOnLess(reason.into(), limit);
            }
            let is_strict = matches!(limit, SpeedLimit::MinCompute | SpeedLimit::VideoDecoder);
            if is_strict || devices.iter().any(is_fast_enough) {
                devices.retain(is_fast_enough);
            } else {
                let slowdown = |device: &Candidate| self.speeds.slowdown(&device.size);
                let fastest = devices
                    .into_iter()
                    .min_by(|a, b| slowdown(a).total_cmp(&slowdown(b)));
                devices = fastest.into_iter().collect();
            }
        }

        if let Some(least) = devices.first() {
            if let Some(load) = self.load
                && let Some(selected) = self.by_load(&devices, load, need, &reason)
            {
                return selected;
            }
            let device = self.limits.or_within_quota(least.request(), &devices);
            if device.resource != least.resource {
                reason = Reason::ByLoad {
                    memory: reason.into(),
                    cause: LoadCause::Quota,
                    least: Some(least.resource.clone()),
                };
            }
            return (Assignment::Sized { device, need }, reason);
        }
        if self.requirement.is_declared()
            && let Some(assignment) = self.spill(need)
        {
            return (assignment, reason);
        }
        if let Reason::Measured(evidence) = reason
            && evidence.is_guess()
        {
            let evidence = match evidence {
                Evidence::Estimate { .. } => Evidence::NoSuccessAtSize,
                other => other,
            };
            let published = self.requirement.hints.published_need;
            return self.full_card(Reason::Measuring {
                evidence,
                published,
            });
        }
        self.full_card(Reason::NoDeviceLargeEnough(reason.into(), need))
    }

    /// Of the largest size, and where those have several names, one that is free.
    pub(super) fn full_card(&self, reason: Reason) -> (Assignment, Reason) {
        let mut cards = self.candidates.full_cards_by_size();
        cards.retain(|card| self.candidates.is_largest(card));
        let free = self.first_to_start(cards).map(Candidate::request);
        match free.or_else(|| self.largest_within_quota()) {
            Some(device) => (Assignment::FullCard(device), reason),
            None => (Assignment::Unchanged, Reason::NoFullCard(reason.into())),
        }
    }

    pub(super) fn largest_within_quota(&self) -> Option<DeviceRequest> {
        let commonest = self.candidates.largest_full_card()?;
        Some(
            self.limits
                .or_within_quota(commonest, &self.candidates.largest()),
        )
    }

    /// A full card, or else the largest slice. For a pod that has been running on slices, which a fixed
    /// layout or a quota may be all that it can have.
    pub(super) fn largest_allowed(&self, reason: Reason) -> (Assignment, Reason) {
        let is_allowed = |resource| self.limits.allows(resource);
        let full_card = self.full_card(reason.clone());
        if full_card
            .0
            .device()
            .is_some_and(|card| is_allowed(&card.resource))
        {
            return full_card;
        }
        let mut slices = self.candidates.slices();
        let Some(largest) = slices
            .iter()
            .copied()
            .rfind(|slice| is_allowed(&slice.resource))
        else {
            return full_card;
        };
        slices.retain(|slice| slice.memory == largest.memory);
        let slice = self.limits.or_within_quota(largest.request(), &slices);
        (Assignment::Imposed(slice), reason)
    }

    /// A free card of any model that holds the need: the least for a pod that never ends, and
    /// otherwise the largest.
    pub(super) fn any_full_card_with(&self, need: Mib, reason: Reason) -> (Assignment, Reason) {
        if self.requirement.after_failure.is_some() || self.requirement.too_small.is_some() {
            return self.full_card(reason);
        }
        let need = need.max(self.limits.min_memory.unwrap_or_default());
        let mut cards = self.candidates.full_cards_by_size();
        cards.retain(|card| {
            card.memory >= need
                && SPEED_LIMITS
                    .iter()
                    .all(|limit| self.is_fast_enough(card, *limit))
        });
        if !self.requirement.never_ends {
            cards.reverse();
        }
        let has_room = |card: &&Candidate| self.limits.has_room_for(&card.resource);
        let mut chosen = self.first_to_start(cards.clone()).map(|card| {
            (
                card,
                self.cause_by_preemption(card).unwrap_or(LoadCause::Free),
            )
        });
        if chosen.is_none() && !self.candidates.largest().iter().any(has_room) {
            chosen = cards
                .into_iter()
                .find(has_room)
                .map(|card| (card, LoadCause::Quota));
        }
        match chosen {
            Some((card, cause)) if !self.candidates.is_largest(card) => {
                let device = card.request();
                let reason = Reason::ByLoad {
                    memory: reason.into(),
                    cause,
                    least: None,
                };
                (Assignment::Sized { device, need }, reason)
            }
            _ => self.full_card(reason),
        }
    }

    /// One that is free, or else that the pod can preempt for. Absent if the load is unknown, or the quota has
    /// room for no such device.
    pub(super) fn first_to_start(&self, mut devices: Vec<&'a Candidate>) -> Option<&'a Candidate> {
        devices.retain(|device| {
            self.limits.has_room_for(&device.resource) && !self.limits.leaves_out(&device.resource)
        });
        let load = self.load?;
        let devices = load.least_preempting(&devices);
        let by_preemption = devices
            .iter()
            .find(|device| load.victims_of(device).is_some());
        first_free(&devices, load).or(by_preemption.copied())
    }

    fn cause_by_preemption(&self, device: &Candidate) -> Option<LoadCause> {
        self.load?.victims_of(device)?;
        Some(LoadCause::LeastPreemption)
    }

    /// `devices` all fit, and the least is the first. Absent if the limits allow none now.
    fn by_load(
        &self,
        devices: &[&'a Candidate],
        load: &Load,
        need: Mib,
        reason: &Reason,
    ) -> Option<(Assignment, Reason)> {
        let least = *devices.first()?;
        let is_least = |device: &Candidate| std::ptr::eq(device, least);
        let mut devices = devices.to_vec();
        if let Some(most) = self.limits.max_memory
            && !self.requirement.is_declared()
        {
            devices.retain(|device| device.memory <= most);
        }
        let is_balanced = self.limits.policy == Policy::Balanced && !self.requirement.never_ends;
        let choose = |devices: &[&'a Candidate]| {
            if is_balanced {
                balanced(devices, self.speeds, load)
            } else {
                smallest(devices, load)
            }
        };
        let without_quota = choose(&devices)?;
        let pool = pool_for(&devices, load);
        let mut allowed = self.limits.within_quota(&devices);
        let without_kueue = choose(&allowed)?;
        if let Some(allowance) = &self.limits.allowance {
            allowed = allowance.within(allowed);
        }
        let without_priority = choose(&allowed)?;
        let chosen = choose(&load.least_preempting(&allowed))?;

        let is_full_card = self.candidates.is_largest(chosen);
        let starts_now = load.can_start(chosen) || load.promised_among(&[chosen]).is_some();
        let busy_share = pool.busy_share();
        let cause = if chosen.resource != without_priority.resource {
            Some(
                self.cause_by_preemption(chosen)
                    .unwrap_or(LoadCause::NoPreemption),
            )
        } else if chosen.resource != without_kueue.resource {
            Some(LoadCause::KueueQuota)
        } else if chosen.resource != without_quota.resource {
            Some(LoadCause::Quota)
        } else if is_least(chosen) && (!is_balanced || is_full_card) {
            None
        } else if let Some(cause) = self
            .cause_by_preemption(chosen)
            .filter(|_| !is_least(chosen))
        {
            Some(cause)
        } else if is_balanced && is_full_card && load.has_empty_card_for(chosen) {
            let (empty, cards) = (pool.empty_cards, pool.cards);
            Some(LoadCause::SpareCards { empty, cards })
        } else if !is_balanced || chosen.size.is_full_card() && starts_now {
            Some(LoadCause::Free)
        } else if load.is_long_queue {
            Some(LoadCause::LongQueue)
        } else if is_full_card {
            Some(LoadCause::WorthTheWait { busy_share })
        } else if self.speeds.slowdown(&chosen.size) <= ABOUT_AS_FAST {
            Some(LoadCause::AsFast)
        } else {
            Some(LoadCause::MostWork { busy_share })
        };
        let reason = match cause {
            None => reason.clone(),
            Some(cause) => Reason::ByLoad {
                memory: reason.clone().into(),
                cause,
                least: (chosen.resource != least.resource).then(|| least.resource.clone()),
            },
        };
        let device = chosen.request();
        if is_full_card && !is_least(chosen) {
            return Some((Assignment::FullCard(device), reason));
        }
        Some((Assignment::Sized { device, need }, reason))
    }

    fn is_fast_enough(&self, device: &Candidate, limit: SpeedLimit) -> bool {
        // Nothing is faster.
        if self.candidates.is_largest(device) {
            return true;
        }
        match limit {
            SpeedLimit::MinCompute => self.limits.min_compute_slices.is_none_or(|least| {
                // A smaller whole card has no compute slices to count.
                let profile = device.profile.as_ref();
                profile.map_or(1, |profile| profile.compute_slices) >= least
            }),
            SpeedLimit::VideoDecoder => {
                device.has_video_decoder || !self.limits.needs_video_decoder
            }
            SpeedLimit::MaxSlowdown => self
                .limits
                .max_slowdown
                .is_none_or(|most| self.speeds.slowdown(&device.size) <= most.max(1.0)),
            SpeedLimit::Deadline => self.limits.deadline.is_none_or(|deadline| {
                match self.speeds.longest_time(&device.size) {
                    Some(time) => time <= deadline,
                    // Nothing says how much time it has to spare. Asking for the least is the owner's word.
                    None => self.load.is_none() || self.limits.policy == Policy::Smallest,
                }
            }),
        }
    }
}
