//! Amounts of memory, and Kubernetes' way of writing quantities.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};

const BYTES_PER_MIB: u64 = 1 << 20;

/// Memory in whole mebibytes. It is stored as a quantity (`6554Mi`) and displayed for people (`6.4 GiB`).
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(try_from = "String", into = "String")]
pub struct Mib(pub u64);

impl Mib {
    /// For a device that is only assumed, and limits nothing.
    pub const UNLIMITED: Self = Self(u64::MAX);

    pub fn from_bytes(bytes: u64) -> Self {
        Self(bytes.div_ceil(BYTES_PER_MIB))
    }

    pub fn bytes(self) -> u64 {
        self.0.saturating_mul(BYTES_PER_MIB)
    }

    pub fn times(self, factor: f64) -> Self {
        Self((self.0 as f64 * factor).ceil() as u64)
    }

    pub fn plus(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }

    pub fn less(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }

    pub fn quantity(self) -> String {
        format!("{}Mi", self.0)
    }

    /// Reads an amount that a person typed, where a bare `8` is a slip and not eight bytes.
    pub fn from_user(text: &str) -> Result<Self, NotMemory> {
        match parse_quantity(text.trim()) {
            Some(bytes) if bytes >= BYTES_PER_MIB as f64 => text.trim().parse(),
            _ => Err(NotMemory(text.to_owned())),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an amount of memory such as 8Gi or 512Mi")]
pub struct NotMemory(String);

impl FromStr for Mib {
    type Err = NotMemory;

    fn from_str(text: &str) -> Result<Self, NotMemory> {
        let bytes = parse_quantity(text).ok_or_else(|| NotMemory(text.to_owned()))?;
        Ok(Self::from_bytes(bytes.ceil() as u64))
    }
}

impl TryFrom<String> for Mib {
    type Error = NotMemory;

    fn try_from(text: String) -> Result<Self, NotMemory> {
        text.parse()
    }
}

impl From<Mib> for String {
    fn from(memory: Mib) -> Self {
        memory.quantity()
    }
}

impl fmt::Display for Mib {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            mib @ ..1024 => write!(f, "{mib} MiB"),
            mib => write!(f, "{:.1} GiB", mib as f64 / 1024.0),
        }
    }
}

impl JsonSchema for Mib {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Mib".into()
    }

    // The API server holds values to this pattern, since one unreadable object would stop a whole watch.
    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        schemars::json_schema!({"type": "string", "pattern": r"^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$"})
    }
}

/// The value of a Kubernetes quantity that is not negative, in its base unit.
pub fn parse_quantity(text: &str) -> Option<f64> {
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let factor = match &text[number.len()..] {
        "n" => 1e-9,
        "u" => 1e-6,
        "m" => 1e-3,
        "" => 1.0,
        "k" => 1e3,
        "M" => 1e6,
        "G" => 1e9,
        "T" => 1e12,
        "P" => 1e15,
        "E" => 1e18,
        "Ki" => 1024f64,
        "Mi" => 1024f64.powi(2),
        "Gi" => 1024f64.powi(3),
        "Ti" => 1024f64.powi(4),
        "Pi" => 1024f64.powi(5),
        "Ei" => 1024f64.powi(6),
        _ => return None,
    };
    let value = number.parse::<f64>().ok()? * factor;
    (value.is_finite() && value >= 0.0).then_some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_people_type() {
        for (text, mib) in [
            ("8Gi", 8192),
            (" 1.5Gi ", 1536),
            ("512Mi", 512),
            ("8G", 7630),
            ("2e9", 1908),
        ] {
            assert_eq!(Mib::from_user(text).unwrap(), Mib(mib), "{text}");
        }
    }

    #[test]
    fn refuses_what_is_probably_a_slip() {
        for text in [
            "", "8", "8m", "8GB", "8gi", "8 Gi", "-1Gi", "0Gi", "1,5Gi", "NaN", "inf", "1e999",
            "八",
        ] {
            assert!(Mib::from_user(text).is_err(), "{text}");
        }
    }

    #[test]
    fn is_stored_exactly_and_shown_rounded() {
        assert_eq!(serde_json::to_string(&Mib(6554)).unwrap(), r#""6554Mi""#);
        assert_eq!(serde_json::from_str::<Mib>(r#""0Mi""#).unwrap(), Mib(0));
        assert_eq!(Mib(6554).to_string(), "6.4 GiB");
        assert_eq!(Mib(900).to_string(), "900 MiB");
    }
}
