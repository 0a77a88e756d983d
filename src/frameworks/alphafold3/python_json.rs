//! Reads JSON as Python does: `NaN` and `Infinity` are numbers, and of two equal keys the last counts.

use std::fmt;
use std::io::{self, BufReader, Read};

use serde::de::{IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

/// These do not bear on the count. They are skipped unread, so that inline MSAs take no memory.
const SKIPPED_KEYS: [&str; 5] = [
    "unpairedMsa",
    "pairedMsa",
    "templates",
    "description",
    "modelSeeds",
];

pub fn read(json: impl Read) -> serde_json::Result<Value> {
    let finite = WithoutNan {
        inner: json,
        state: State::Outside,
    };
    let Pruned(value) = serde_json::from_reader(BufReader::new(finite))?;
    Ok(value)
}

/// Turns `NaN` and `Infinity` into a 0 of the same width.
struct WithoutNan<R> {
    inner: R,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    Outside,
    InString,
    AfterBackslash,
    /// With the letters that are still to come.
    InWord(&'static [u8]),
}

impl<R: Read> Read for WithoutNan<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        for byte in &mut buffer[..length] {
            (self.state, *byte) = match (self.state, *byte) {
                (State::InString, b'\\') => (State::AfterBackslash, b'\\'),
                (State::InString, b'"') => (State::Outside, b'"'),
                (State::InString | State::AfterBackslash, other) => (State::InString, other),
                (State::InWord([next, rest @ ..]), own) if *next == own => {
                    (State::InWord(rest), b' ')
                }
                (State::InWord([_, ..]), _) => (State::Outside, b'?'),
                (_, b'"') => (State::InString, b'"'),
                (_, b'N') => (State::InWord(b"aN"), b'0'),
                (_, b'I') => (State::InWord(b"nfinity"), b'0'),
                (_, other) => (State::Outside, other),
            };
        }
        Ok(length)
    }
}

struct Pruned(Value);

impl<'de> Deserialize<'de> for Pruned {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Pruner).map(Self)
    }
}

struct Pruner;

impl<'de> Visitor<'de> for Pruner {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    /// To Python it is a number.
    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(u8::from(value).into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(Pruned(item)) = list.next_element()? {
            items.push(item);
        }
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        while let Some(key) = map.next_key::<String>()? {
            if SKIPPED_KEYS.contains(&key.as_str()) {
                map.next_value::<IgnoredAny>()?;
            } else {
                fields.insert(key, map.next_value::<Pruned>()?.0);
            }
        }
        Ok(fields.into())
    }
}
