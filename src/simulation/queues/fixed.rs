//! Cards that are partitioned once, and the search for the best way to do so.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use anyhow::Result;

use super::queue::{PodId, Queue, SharingPolicy, play};
use super::scenario::{Scenario, Slowdown};
use super::score::QueueScore;
use crate::device::Profile;
use crate::planner::{CardLayout, Occupancy};

/// How many slices of each profile the cluster has.
pub type SliceCounts = BTreeMap<String, usize>;

/// A pod takes the first free slice in the list that is large enough.
pub struct Fixed<'a> {
    free: Vec<(&'a Profile, usize)>,
    /// For each pod that has started, which of `free` it took.
    taken: Vec<usize>,
}

impl<'a> Fixed<'a> {
    pub fn new(mut free: Vec<(&'a Profile, usize)>, scenario: Scenario) -> Self {
        match scenario.slowdown {
            Slowdown::Measured => {
                free.sort_by_key(|(profile, _)| (Reverse(profile.compute_slices), profile.memory));
            }
            _ => free.sort_by_key(|(profile, _)| (profile.memory, Reverse(profile.sm_count))),
        }
        Self {
            free,
            taken: vec![0; scenario.jobs.len()],
        }
    }
}

impl<'a> SharingPolicy<'a> for Fixed<'a> {
    fn fill(&mut self, queue: &mut Queue<'a>, _: Duration) {
        queue.start_each(|pod, need| {
            let kind = self
                .free
                .iter()
                .position(|(slice, free)| *free > 0 && slice.memory >= need.memory)?;
            self.free[kind].1 -= 1;
            self.taken[pod] = kind;
            Some(self.free[kind].0)
        });
    }

    fn end(&mut self, pod: PodId) {
        self.free[self.taken[pod]].1 += 1;
    }
}

/// Knows the whole trace. Starts from whole cards, and gives cards another layout for as long as that helps,
/// many at a time and then fewer.
pub fn best(scenario: Scenario) -> Result<(SliceCounts, QueueScore)> {
    let layouts = full_layouts(scenario);
    let score_of = |cards: &[usize]| {
        let slices = slice_counts(&layouts, cards)
            .into_iter()
            .filter_map(|(name, count)| Some((scenario.model.profile(&name)?, count)));
        play(scenario, Fixed::new(slices.collect(), scenario))
    };
    let all_whole = |layout: &Vec<String>| {
        if layout.contains(&scenario.whole.name) {
            scenario.cards()
        } else {
            0
        }
    };
    // How many cards have each layout.
    let mut cards: Vec<_> = layouts.iter().map(all_whole).collect();
    let mut score = score_of(&cards)?;
    let mut step = scenario.cards();
    let mut tried = HashSet::new();
    while step > 0 {
        let before = cards.clone();
        for from in (0..layouts.len()).filter(|from| before[*from] >= step) {
            for to in (0..layouts.len()).filter(|to| *to != from) {
                let mut moved = before.clone();
                moved[from] -= step;
                moved[to] += step;
                // Layouts with no slice for some run fail, and are no candidates.
                if tried.insert(slice_counts(&layouts, &moved))
                    && let Ok(other) = score_of(&moved)
                    && is_better(scenario, other, score)
                {
                    cards = moved;
                    score = other;
                }
            }
        }
        if cards == before {
            step /= 2;
        }
    }
    Ok((slice_counts(&layouts, &cards), score))
}

/// Measured speeds are judged by turnaround, and the assumed ones by when the queue is finished.
fn is_better(scenario: Scenario, score: QueueScore, than: QueueScore) -> bool {
    let order = |score: QueueScore| match scenario.slowdown {
        Slowdown::Measured => [score.mean_turnaround, score.completion, score.longest_wait],
        _ => [score.completion, score.mean_wait, score.longest_wait],
    };
    order(score) < order(than)
}

fn slice_counts(layouts: &[Vec<String>], cards_of_each: &[usize]) -> SliceCounts {
    let mut counts = SliceCounts::new();
    for (layout, &cards) in layouts.iter().zip(cards_of_each) {
        if cards > 0 {
            for profile in layout {
                *counts.entry(profile.clone()).or_default() += cards;
            }
        }
    }
    counts
}

/// The profiles of each legal layout to which nothing can be added.
fn full_layouts(scenario: Scenario) -> Vec<Vec<String>> {
    let mut found = Vec::new();
    let mut open = vec![(CardLayout::empty(scenario.model), 0)];
    while let Some((card, from)) = open.pop() {
        let mut is_full = true;
        for profile in scenario.model.plain_profiles() {
            for start in card.open_starts(profile) {
                is_full = false;
                // Going from left to right reaches each layout once.
                if start >= from {
                    let mut next = card.clone();
                    next.take(profile, start, Occupancy::Busy);
                    open.push((next, start));
                }
            }
        }
        if is_full {
            let mut profiles: Vec<_> = card
                .slices()
                .into_iter()
                .map(|slice| slice.profile)
                .collect();
            profiles.sort();
            found.push(profiles);
        }
    }
    found.sort();
    found.dedup();
    found
}
