//! Cards that are carved once, and the search for the best way to carve them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::Result;

use super::queue::{Cluster, JobId, Queue, Score, Setting};
use crate::device::Profile;
use crate::planner::{Card, Usage};

/// How many slices of each profile the cluster has.
pub type Stock = BTreeMap<String, usize>;

/// A job takes the smallest free slice that is large enough.
pub struct Fixed<'a> {
    free: Vec<(&'a Profile, usize)>,
    running: HashMap<JobId, usize>,
}

impl<'a> Fixed<'a> {
    pub fn new(mut free: Vec<(&'a Profile, usize)>) -> Self {
        free.sort_by_key(|(profile, _)| (profile.memory, Reverse(profile.sm_count)));
        Self {
            free,
            running: HashMap::new(),
        }
    }
}

impl<'a> Cluster<'a> for Fixed<'a> {
    fn fill(&mut self, queue: &mut Queue<'a>, _: Duration) {
        queue.start_each(|job, need| {
            let kind = self
                .free
                .iter()
                .position(|(slice, free)| *free > 0 && slice.memory >= need.memory)?;
            self.free[kind].1 -= 1;
            self.running.insert(job, kind);
            Some(self.free[kind].0)
        });
    }

    fn end(&mut self, job: JobId) {
        if let Some(kind) = self.running.remove(&job) {
            self.free[kind].1 += 1;
        }
    }
}

/// Knows the whole trace. Starts from whole cards, and gives cards another layout for as long as that helps,
/// many at a time and then fewer.
pub fn best(setting: Setting) -> Result<(Stock, Score)> {
    let layouts = full_layouts(setting);
    let stock = |cards: &[usize]| {
        let mut stock = Stock::new();
        for (layout, cards) in layouts.iter().zip(cards).filter(|(_, cards)| **cards > 0) {
            layout
                .iter()
                .for_each(|profile| *stock.entry(profile.clone()).or_default() += cards);
        }
        stock
    };
    let play = |cards: &[usize]| {
        let slices = stock(cards)
            .into_iter()
            .filter_map(|(name, count)| Some((setting.model.profile(&name)?, count)));
        setting.play(Fixed::new(slices.collect()))
    };
    let all_whole = |layout: &Vec<String>| {
        if layout.contains(&setting.whole.name) {
            setting.cards()
        } else {
            0
        }
    };
    let mut cards: Vec<_> = layouts.iter().map(all_whole).collect();
    let (mut score, mut step) = (play(&cards)?, setting.cards());
    while step > 0 {
        let before = cards.clone();
        for from in (0..layouts.len()).filter(|from| before[*from] >= step) {
            for to in (0..layouts.len()).filter(|to| *to != from) {
                let mut moved = before.clone();
                moved[from] -= step;
                moved[to] += step;
                // Layouts with no slice for some run fail, and are no candidates.
                if let Some(better) = play(&moved).ok().filter(|other| *other < score) {
                    (cards, score) = (moved, better);
                }
            }
        }
        if cards == before {
            step /= 2;
        }
    }
    Ok((stock(&cards), score))
}

/// The profiles of each legal layout to which nothing can be added.
fn full_layouts(setting: Setting) -> Vec<Vec<String>> {
    let (mut found, mut open) = (Vec::new(), vec![(Card::empty(setting.model), 0)]);
    while let Some((card, from)) = open.pop() {
        let mut is_full = true;
        for profile in setting.model.plain_profiles() {
            for start in card.open_starts(profile) {
                is_full = false;
                // Going from left to right reaches each layout once.
                if start >= from {
                    let mut next = card.clone();
                    next.take(profile, start, Usage::Busy);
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
