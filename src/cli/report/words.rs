//! Figures as people read them.

use jiff::Timestamp;

use crate::cli::table::count;

pub fn moment(time: Timestamp) -> String {
    time.strftime("%F %R").to_string()
}

pub fn hours(hours: f64) -> String {
    match hours {
        ..=0.0 => "0".into(),
        0.0..0.01 => "<0.01".into(),
        0.01..10.0 => format!("{hours:.2}"),
        10.0..1000.0 => format!("{hours:.1}"),
        _ => format!("{hours:.0}"),
    }
}

pub fn percent(share: f64) -> String {
    if share > 0.0 && share < 0.005 {
        "<1%".into()
    } else {
        format!("{:.0}%", share * 100.0)
    }
}

pub fn duration(seconds: u32) -> String {
    match seconds {
        ..120 => format!("{seconds} s"),
        120..7200 => format!("{} min", (seconds + 30) / 60),
        7200..172_800 => format!("{:.1} h", f64::from(seconds) / 3600.0),
        _ => format!("{:.1} days", f64::from(seconds) / 86_400.0),
    }
}

pub fn runs(number: u64) -> String {
    count(number as usize, "run")
}

/// Stands for a list of this many.
pub fn and_more(first: &str, number: usize) -> String {
    match number {
        ..=1 => first.into(),
        _ => format!("{first} and {} more", number - 1),
    }
}
