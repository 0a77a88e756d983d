//! A workload's memory curve against the slice sizes, as SVG.

use std::collections::BTreeMap;

use maud::{Markup, html};

use crate::api::gpu_workload::RunRecord;
use crate::api::names;
use crate::device::Profile;
use crate::sizing::Outcome;
use crate::text::one_line;
use crate::units::Mib;

const WIDTH: f64 = 520.0;
const HEIGHT: f64 = 270.0;
// The plot's edges. Outside them lie the labels.
const LEFT: f64 = 58.0;
const RIGHT: f64 = 420.0;
const TOP: f64 = 14.0;
const BOTTOM: f64 = 228.0;
const INSET: f64 = 16.0;
const LINE_HEIGHT: f64 = 12.0;
const LEAST_TICK_GAP: f64 = 40.0;
/// Sizes that span a larger ratio go on a logarithmic axis.
const WIDEST_LINEAR: f64 = 20.0;

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Peak,
    Unfinished,
    Reserved,
    OutOfMemory,
}

struct PlottedRun<'a> {
    record: &'a RunRecord,
    /// Its size, or else its place in the history.
    place: f64,
    mark: Mark,
    memory: Mib,
    held: Mib,
}

impl Mark {
    fn label(self) -> &'static str {
        match self {
            Self::Peak => "peak",
            Self::Unfinished => "peak of a run that has not succeeded",
            Self::Reserved => "reserved up front",
            Self::OutOfMemory => "out of memory",
        }
    }

    /// Around the origin.
    fn shape(self) -> Markup {
        html! {
            @match self {
                Self::Peak => circle.peak r="3.5" {}
                Self::Unfinished => circle.unfinished r="3.5" {}
                Self::Reserved => path.reserved d="M0 -5L5 0L0 5L-5 0Z" {}
                Self::OutOfMemory => path.oom d="M-4 -4L4 4M-4 4L4 -4" {}
            }
        }
    }
}

impl<'a> PlottedRun<'a> {
    fn new(record: &'a RunRecord, place: f64) -> Option<Self> {
        let run = &record.run;
        let held = record.run.capacity?;
        let (mark, memory) = match run.used() {
            _ if run.outcome == Outcome::OutOfMemory => (Mark::OutOfMemory, held),
            Some(used) if run.outcome.is_success() => (Mark::Peak, used),
            Some(used) => (Mark::Unfinished, used),
            None => (Mark::Reserved, run.peak?),
        };
        Some(Self {
            record,
            place,
            mark,
            memory,
            held,
        })
    }

    fn tooltip(&self) -> String {
        let RunRecord {
            pod, slice, run, ..
        } = self.record;
        let device = slice
            .as_ref()
            .map(|slice| format!(" on {slice}"))
            .unwrap_or_default();
        let time = run
            .seconds
            .map(|seconds| format!(", for {seconds} s"))
            .unwrap_or_default();
        one_line(
            &format!(
                "{pod}: {}, {}{device}{time}",
                self.mark.label(),
                self.memory
            ),
            400,
        )
    }
}

pub fn legend() -> Markup {
    let entry = |shape: Markup, label: &str| {
        html! { span { svg viewBox="-7 -7 14 14" aria-hidden="true" { (shape) } (label) } }
    };
    html! {
        p.legend.quiet {
            @for mark in [Mark::Peak, Mark::Unfinished, Mark::Reserved, Mark::OutOfMemory] {
                (entry(mark.shape(), mark.label()))
            }
            (entry(html! { path.unused d="M0 -7V7" {} }, "held and not used"))
        }
    }
}

pub fn memory(history: &[RunRecord], profiles: &[Profile]) -> Markup {
    let size = |record: &RunRecord| {
        record
            .run
            .size
            .filter(|size| size.is_normal() && *size > 0.0)
    };
    // One size makes no curve, and runs without one would have no place on it.
    let has_sizes = history.iter().all(|record| size(record).is_some())
        && history
            .iter()
            .any(|record| size(record) != history.first().and_then(size));
    let place = |index: usize, record| {
        size(record)
            .filter(|_| has_sizes)
            .unwrap_or(index as f64 + 1.0)
    };
    let points = history
        .iter()
        .enumerate()
        .filter_map(|(index, record)| PlottedRun::new(record, place(index, record)));
    let mut points: Vec<_> = points.collect();
    points.sort_by(|a, b| a.place.total_cmp(&b.place).then(b.memory.cmp(&a.memory)));
    let (Some(first), Some(last)) = (points.first(), points.last()) else {
        return html! { p { "No run was seen on a GPU." } };
    };
    let is_logarithmic = has_sizes && last.place / first.place > WIDEST_LINEAR;
    let along = |place: f64| if is_logarithmic { place.ln() } else { place };
    let x = |point: &PlottedRun| {
        let span = along(last.place) - along(first.place);
        let part = if span > 0.0 {
            (along(point.place) - along(first.place)) / span
        } else {
            0.5
        };
        (LEFT + INSET + part * (RIGHT - LEFT - 2.0 * INSET)).round()
    };
    let levels = levels(&points, profiles);
    let top = points
        .iter()
        .map(|point| point.memory.max(point.held))
        .chain(levels.keys().copied())
        .max();
    let y = |memory: Mib| {
        (BOTTOM - (BOTTOM - TOP) * memory.0 as f64 / top.map_or(1, |top| top.0.max(1)) as f64)
            .round()
    };

    let mut peaks: Vec<_> = points
        .iter()
        .filter(|point| point.mark == Mark::Peak)
        .collect();
    peaks.dedup_by(|a, b| a.place == b.place);
    let curve: Vec<_> = peaks
        .iter()
        .map(|point| format!("{},{}", x(point), y(point.memory)))
        .collect();
    let mut ticks: Vec<_> = points.iter().collect();
    ticks.dedup_by(|next, kept| x(next) - x(kept) < LEAST_TICK_GAP);
    let mut levels: Vec<_> = levels.iter().collect();
    levels.dedup_by(|next, kept| y(*kept.0) - y(*next.0) < LINE_HEIGHT);
    let axis = match (has_sizes, is_logarithmic) {
        (false, _) => "run, oldest first".to_owned(),
        (true, false) => names::SIZE.to_owned(),
        (true, true) => format!("{}, logarithmic", names::SIZE),
    };
    html! {
        svg.chart viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label={ "Memory against " (axis) } {
            @for (memory, name) in levels {
                path.level d={ "M" (LEFT) " " (y(*memory)) "H" (RIGHT) } {}
                text.end x=(LEFT - 6.0) y=(y(*memory) + 4.0) { (memory) }
                text x=(RIGHT + 6.0) y=(y(*memory) + 4.0) { (one_line(name, 24)) }
            }
            path.axis d={ "M" (LEFT) " " (BOTTOM) "H" (RIGHT) } {}
            @for point in ticks { text.middle x=(x(point)) y=(BOTTOM + 16.0) { (tick(point.place)) } }
            text.middle x=((LEFT + RIGHT) / 2.0) y=(HEIGHT - 6.0) { (axis) }
            @for point in points.iter().filter(|point| matches!(point.mark, Mark::Peak | Mark::Unfinished)) {
                path.unused d={ "M" (x(point)) " " (y(point.memory)) "V" (y(point.held)) } {}
            }
            polyline.curve points=(curve.join(" ")) {}
            @for point in &points {
                g transform={ "translate(" (x(point)) " " (y(point.memory)) ")" } {
                    title { (point.tooltip()) }
                    (point.mark.shape())
                }
            }
        }
    }
}

/// The slice sizes up to the largest that a run held, with their names. A card with no MIG has just its own.
fn levels(points: &[PlottedRun], profiles: &[Profile]) -> BTreeMap<Mib, String> {
    let most = points
        .iter()
        .map(|point| point.held)
        .max()
        .unwrap_or_default();
    let mut levels = BTreeMap::<_, Vec<_>>::new();
    for profile in profiles.iter().filter(|profile| profile.memory <= most) {
        levels
            .entry(profile.memory)
            .or_default()
            .push(profile.name.as_str());
    }
    levels.entry(most).or_insert_with(|| vec!["whole card"]);
    levels
        .into_iter()
        .map(|(memory, names)| (memory, names.join(", ")))
        .collect()
}

fn tick(place: f64) -> String {
    let plain = place.to_string();
    if plain.len() <= 6 {
        plain
    } else {
        format!("{place:.1e}")
    }
}
