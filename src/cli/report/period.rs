//! The period of a report, from `--since` and `--until`.

use anyhow::{Context, Result, bail, ensure};
use jiff::civil::{Date, DateTime};
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp, ToSpan};

use super::words::moment;
use crate::text::one_line;

#[derive(Clone, Copy, Debug)]
pub struct Period {
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub now: Timestamp,
}

/// What was typed: a day or a month has a start and an end, and a moment has them alike.
struct Stretch {
    start: Timestamp,
    end: Timestamp,
}

impl Period {
    pub fn parse(since: Option<&str>, until: Option<&str>, now: Timestamp) -> Result<Self> {
        let now = Timestamp::from_second(now.as_second())?;
        let read = |flag: &str, text: Option<&str>| {
            let with_flag = |text| {
                parse_time(text, now).with_context(|| format!("{flag} {:?}", one_line(text, 40)))
            };
            text.map(with_flag).transpose()
        };
        let period = Self {
            since: read("--since", since)?.map(|stretch| stretch.start),
            until: read("--until", until)?.map(|stretch| stretch.end.min(now)),
            now,
        };
        if let Some(since) = period.since {
            ensure!(
                since <= now,
                "--since is {} UTC, which is in the future",
                moment(since)
            );
            if let Some(until) = period.until {
                ensure!(
                    since < until,
                    "--since is {} UTC, which is not before --until, {} UTC",
                    moment(since),
                    moment(until)
                );
            }
        }
        Ok(period)
    }

    pub fn is_given(&self) -> bool {
        self.since.is_some() || self.until.is_some()
    }

    /// How many seconds of a run lie within it. Absent if the run lies outside.
    pub fn seconds_of(&self, start: Timestamp, end: Timestamp) -> Option<u32> {
        let from = self.since.map_or(start, |since| since.max(start));
        let to = self.until.map_or(end, |until| until.min(end));
        let seconds = u32::try_from(to.as_second() - from.as_second()).ok()?;
        // A run that only touches an edge belongs to one of two adjoining periods.
        let is_within = seconds > 0 || start == end && self.until != Some(end);
        is_within.then_some(seconds)
    }
}

fn parse_time(text: &str, now: Timestamp) -> Result<Stretch> {
    let text = text.trim();
    let lower = text.to_lowercase();
    let lower = lower.trim_end_matches("utc").trim_end();
    let at = |time| Stretch {
        start: time,
        end: time,
    };
    let utc_now = now.to_zoned(TimeZone::UTC);
    match lower {
        "now" => return Ok(at(now)),
        "today" => return days(utc_now.date(), 1.day()),
        "yesterday" => return days(utc_now.date().yesterday()?, 1.day()),
        _ => {}
    }
    let number = text.strip_suffix('M');
    if number.is_some_and(|number| number.trim().parse::<i64>().is_ok()) {
        bail!("M could be minutes or months: write min or mo");
    }
    if let Ok(span) = lower.parse::<Span>() {
        let time = utc_now.checked_sub(span.abs());
        return Ok(at(time.ok().context("that is too long ago")?.timestamp()));
    }

    let date = lower.replace('/', "-").to_uppercase();
    if let Ok(time) = date.parse() {
        return Ok(at(time));
    }
    if date.contains(':')
        && let Ok(time) = date.parse::<DateTime>()
    {
        return Ok(at(TimeZone::UTC.to_timestamp(time)?));
    }
    // With a shorter year, 01-02-03 would pass.
    if date.split('-').next().is_some_and(|year| year.len() == 4) {
        if let Ok(day) = Date::strptime("%Y-%m-%d", &date) {
            return days(day, 1.day());
        }
        if let Ok(month) = Date::strptime("%Y-%m-%d", format!("{date}-01")) {
            return days(month, 1.month());
        }
    }
    bail!(
        "expected a time ago such as 7d, 36h or 2w, or a date that exists, with the year first: \
         2030-01-31, \"2030-01-31 08:00\" or 2030-01"
    )
}

fn days(first: Date, length: Span) -> Result<Stretch> {
    let start = first.to_zoned(TimeZone::UTC)?;
    Ok(Stretch {
        start: start.timestamp(),
        end: start.checked_add(length)?.timestamp(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(since: Option<&str>, until: Option<&str>) -> Result<Period> {
        Period::parse(since, until, "2030-03-10T12:00:00.5Z".parse().unwrap())
    }

    #[test]
    fn times_are_read_as_people_type_them() {
        for (texts, expected) in [
            (
                &["7d", "7D", "1w", "-7d", "7 days", " 1 week ago ", "168h"][..],
                "2030-03-03 12:00",
            ),
            (&["90m", "1h30m", "1.5h", "90 min"], "2030-03-10 10:30"),
            (&["1mo", "1 month"], "2030-02-10 12:00"),
            (&["Yesterday"], "2030-03-09 00:00"),
            (
                &["2030-02-01", "2030/02/01", "2030-2-1", "2030-02"],
                "2030-02-01 00:00",
            ),
            (
                &[
                    "2030-02-01 08:30",
                    "2030-02-01 08:30 UTC",
                    "2030-02-01T08:30:00Z",
                    "2030-02-01T09:30+01:00",
                ],
                "2030-02-01 08:30",
            ),
        ] {
            for text in texts {
                let since = parse(Some(text), None).unwrap().since.unwrap();
                assert_eq!(moment(since), expected, "{text}");
            }
        }
    }

    #[test]
    fn until_includes_its_day_or_month_and_stops_at_now() {
        for (text, expected) in [
            ("2030-01-31", "2030-02-01 00:00"),
            ("2030-02", "2030-03-01 00:00"),
            ("today", "2030-03-10 12:00"),
        ] {
            let until = parse(None, Some(text)).unwrap().until.unwrap();
            assert_eq!(moment(until), expected, "{text}");
        }
    }

    #[test]
    fn a_bad_time_is_refused_with_its_flag_and_the_cause() {
        let error = |since, until| format!("{:#}", parse(Some(since), until).unwrap_err());
        for text in [
            "",
            "7",
            "soon",
            "01/02/2030",
            "01-02-03",
            "2030-02-30",
            "七",
        ] {
            let error = error(text, None);
            assert!(
                error.starts_with(&format!("--since {text:?}: expected a time ago")),
                "{error}"
            );
        }
        for (since, until, cause) in [
            ("1M", None, "minutes or months"),
            ("19000y", None, "too long ago"),
            ("2031-01-01", None, "in the future"),
            ("1d", Some("2d"), "not before --until"),
            ("1d", Some("x"), "--until \"x\""),
        ] {
            assert!(error(since, until).contains(cause), "{since}");
        }
    }
}
