//! The cells of the report's table, for the terminal and for the page.

use super::summary::{Fit, Workload};
use super::tally::Tally;
use super::words::{duration, hours, percent};
use crate::text::one_line;

pub const FIGURES: [&str; 7] = ["Runs", "Held", "Used", "Fits", "Wait", "Card-h", "To save"];

pub fn figures(tally: &Tally, fits: &[Fit]) -> [String; 7] {
    let used = match tally.mean_used().zip(tally.used_share()) {
        Some((used, share)) => Some(format!("{used} ({})", percent(share))),
        None => (tally.reserved_runs > 0).then(|| "reserved".into()),
    };
    let to_save = match tally.known_to_save() {
        Some(saving) if saving.is_assumed && saving.hours >= 0.01 => {
            format!("~{}", hours(saving.hours))
        }
        Some(saving) => hours(saving.hours),
        None => "unknown".into(),
    };
    [
        Some(tally.runs.to_string()),
        tally.mean_held().map(|held| held.to_string()),
        used,
        range(fits),
        tally.waits.percentile(50).map(duration),
        Some(hours(tally.card_hours)),
        Some(to_save),
    ]
    .map(|cell| cell.unwrap_or_else(|| "-".into()))
}

/// From the least that a size fits to the least that all do.
pub fn range(fits: &[Fit]) -> Option<String> {
    let name = |fit: &Fit| one_line(fit.resource.profile().unwrap_or("whole card"), 20);
    let (least, most) = (name(fits.first()?), name(fits.last()?));
    Some(if least == most {
        least
    } else {
        format!("{least} to {most}")
    })
}

pub fn owner(workload: &Workload, most_characters: usize) -> String {
    let latest = one_line(&workload.owner, most_characters);
    match workload.owners {
        0 => "-".into(),
        1 => latest,
        owners => format!("{latest} +{}", owners - 1),
    }
}
