//! Chooses among the devices that a pod could run on, by speed and load.
//!
//! A device costs the pod its run time, and costs the others the share of a card that it holds for
//! that time. The busier the cards, the more the second counts.

use std::cmp::Reverse;
use std::ptr;

use crate::device::Resource;
use crate::policy::candidates::Candidate;
use crate::policy::load::{CardPool, Load};
use crate::sizing::Speeds;

/// Holding a card is nearly free until most are held.
const LOAD_POWER: i32 = 3;
/// The wait for a device that is not free, as a share of what a run on a full card costs.
const WAIT: f64 = 0.25;
/// The part of the rest of its card that a slice leaves idle, if no other pod uses slices.
const LEFT_IDLE: f64 = 0.3;
/// The most that load counts until a slice has been timed. The first slice is then half a card, where
/// work that scales well loses little.
const PRESSURE_FOR_A_TRIAL: f64 = 6.0;
/// With no timed run the costs are rough, and a smaller slice is preferred up to this times the least.
const AS_GOOD_UNTIMED: f64 = 1.2;
/// A waiting pod keeps its request, if that costs at most this times the least.
const NOT_WORTH_A_NEW_POD: f64 = 1.05;

/// Absent if there are no devices.
pub(super) fn balanced<'a>(
    devices: &[&'a Candidate],
    speeds: &Speeds,
    load: &Load,
) -> Option<&'a Candidate> {
    if let Some(promised) = load.promised_among(devices) {
        return Some(promised);
    }
    let costs = costs(devices, speeds, load);
    let least = costs.iter().map(|(_, cost)| *cost).reduce(f64::min)?;
    let as_good = if speeds.is_untimed() {
        AS_GOOD_UNTIMED
    } else {
        1.0
    };
    let within = |times: f64| {
        let good = costs.iter().filter(move |(_, cost)| *cost <= least * times);
        good.map(|(device, _)| *device)
    };
    let chosen = match load.current_among(devices) {
        Some(current)
            if within(as_good * NOT_WORTH_A_NEW_POD).any(|good| ptr::eq(good, current)) =>
        {
            current
        }
        _ => {
            // A free card is split only for a gain.
            let is_full_card_best =
                within(1.0).any(|device| device.size.is_full_card() && load.can_start(device));
            let good = within(as_good);
            good.filter(|device| !is_full_card_best || device.size.is_full_card())
                .min_by_key(|device| order_of_size(device))?
        }
    };
    if chosen.resource == Resource::Card && !load.can_start(chosen) {
        // It takes whichever whole card comes free first, as it would without migfit.
        let cards = devices.iter().copied();
        return cards
            .filter(|device| device.resource == Resource::Card)
            .min_by_key(|device| device.memory);
    }
    Some(chosen)
}

/// In run times on a full card.
fn costs<'a>(devices: &[&'a Candidate], speeds: &Speeds, load: &Load) -> Vec<(&'a Candidate, f64)> {
    let pool = pool_for(devices, load);
    let mut pressure = pool.busy_share().powi(LOAD_POWER);
    if speeds.awaits_a_trial() && !load.is_assumed {
        pressure = pressure.min(PRESSURE_FOR_A_TRIAL);
    }
    // It weighs against a measured gain. An assumed one is too rough for it.
    let left_idle = if speeds.is_untimed() {
        0.0
    } else {
        LEFT_IDLE / (1.0 + pool.sliced.max(0.0))
    };
    // No pod waits beside an empty card that it could use.
    let may_wait = !devices.iter().any(|device| load.has_empty_card_for(device));
    let cost = |device: &Candidate| {
        let held = device.size.card_share;
        let share = (held + left_idle * (1.0 - held)).max(load.least_share);
        let running = speeds.slowdown(&device.size) * (1.0 + pressure * share);
        match (load.can_start(device), may_wait) {
            (true, _) => running,
            (false, true) => running + WAIT * (1.0 + pressure),
            (false, false) => f64::INFINITY,
        }
    };
    let devices = devices.iter();
    devices.map(|device| (*device, cost(device))).collect()
}

/// The first of `devices`, unless an empty card has less memory, or is all that is free.
pub(super) fn smallest<'a>(devices: &[&'a Candidate], load: &Load) -> Option<&'a Candidate> {
    let first = devices.first().copied()?;
    let on_empty_cards = devices.iter().copied();
    let on_empty_cards = on_empty_cards.filter(|device| load.has_empty_card_for(device));
    let free = load.can_start(first).then_some(first);
    let least = free.into_iter().chain(on_empty_cards);
    load.promised_among(devices)
        .or(least.min_by_key(|device| device.memory))
        .or(Some(first))
}

/// Absent if none is free.
pub(super) fn first_free<'a>(devices: &[&'a Candidate], load: &Load) -> Option<&'a Candidate> {
    let free = devices.iter().find(|device| load.can_start(device));
    load.promised_among(devices).or(free.copied())
}

/// The cards that have any of these devices, less what the pod itself asks for.
pub(super) fn pool_for(devices: &[&Candidate], load: &Load) -> CardPool {
    let card_sizes = devices.iter().map(|device| device.size.card_memory);
    let mut pool = load.on_cards_with(card_sizes.min().unwrap_or_default());
    if let Some(current) = load.current_among(devices) {
        pool.busy -= current.size.card_share;
        if !current.size.is_full_card() {
            pool.sliced -= current.size.card_share;
        }
    }
    pool
}

/// Of two full cards, the one that needs no switch of MIG mode goes first.
fn order_of_size(device: &Candidate) -> impl Ord {
    let needs_a_switch = device.size.is_full_card() && device.full_cards == 0;
    // Positive floats sort as their bits do.
    let share = device.size.card_share.to_bits();
    (
        share,
        needs_a_switch,
        device.memory,
        Reverse(device.full_cards),
    )
}

#[cfg(test)]
mod tests;
