//! AlphaFold 3's input, in its own dialect (an object) and in the server's (an array of jobs).
//!
//! Keys that do not bear on the count are skipped unread, so inline MSAs take no memory. For that, nothing
//! here may be `untagged` or `flatten`, which buffer.

use std::fmt;
use std::io::{BufRead, BufReader};

use anyhow::{Result, anyhow, ensure};
use encoding_rs::{Encoding, UTF_8};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::text::decode;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an AlphaFold 3 job")]
pub struct FoldJob {
    #[serde(default)]
    pub name: String,
    pub(super) sequences: Vec<Entity>,
    /// Each end is a chain's ID, a residue's number and an atom's name.
    pub(super) bonded_atom_pairs: Option<Vec<[(String, usize, String); 2]>>,
    #[serde(rename = "userCCD")]
    pub(super) user_ccd: Option<String>,
    #[serde(rename = "userCCDPath")]
    pub(super) user_ccd_path: Option<String>,
    /// Where it lies in its file, as the start of a path: nothing, or `[2].`
    #[serde(skip)]
    pub place: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Entity {
    #[serde(alias = "proteinChain")]
    Protein(Polymer),
    #[serde(alias = "rnaSequence")]
    Rna(Polymer),
    #[serde(alias = "dnaSequence")]
    Dna(Polymer),
    #[serde(alias = "ion")]
    Ligand(Ligand),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "id must be a string or a list of strings")]
pub(super) enum Ids {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a sequence")]
pub(super) struct Polymer {
    pub id: Option<Ids>,
    #[serde(default, deserialize_with = "not_null")]
    pub count: Option<u32>,
    pub sequence: String,
    pub modifications: Option<Vec<Modification>>,
    pub glycans: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a type and a position")]
pub(super) struct Modification {
    #[serde(rename = "ptmType", alias = "modificationType")]
    pub code: String,
    #[serde(rename = "ptmPosition", alias = "basePosition")]
    pub position: usize,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object that names a ligand")]
pub(super) struct Ligand {
    pub id: Option<Ids>,
    #[serde(default, deserialize_with = "not_null")]
    pub count: Option<u32>,
    pub ccd_codes: Option<Vec<String>>,
    pub smiles: Option<String>,
    /// The server's single code.
    #[serde(alias = "ion")]
    pub ligand: Option<String>,
}

fn not_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u32>, D::Error> {
    u32::deserialize(deserializer).map(Some)
}

struct FoldJobs(Vec<FoldJob>);

impl<'de> Deserialize<'de> for FoldJobs {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(FoldJobs(Vec::new()))
    }
}

impl<'de> Visitor<'de> for FoldJobs {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an AlphaFold 3 job, or a list of jobs")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self, A::Error> {
        Ok(Self(vec![FoldJob::deserialize(
            MapAccessDeserializer::new(map),
        )?]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self, A::Error> {
        let jobs = Vec::<FoldJob>::deserialize(SeqAccessDeserializer::new(list))?
            .into_iter()
            .enumerate();
        Ok(Self(
            jobs.map(|(index, job)| FoldJob {
                place: format!("[{index}]."),
                ..job
            })
            .collect(),
        ))
    }
}

/// AlphaFold 3 tells these by a userCCD's first bytes, whatever the file's name.
pub enum Compression {
    Gzip,
    Xz,
    Zstd,
}

impl Compression {
    pub fn of(bytes: &[u8]) -> Option<Self> {
        match bytes {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0xfd, b'7', b'z', b'X', b'Z', ..] => Some(Self::Xz),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(Self::Zstd),
            _ => None,
        }
    }
}

pub fn read_jobs(mut json: impl BufRead) -> Result<Vec<FoldJob>> {
    let start = json.fill_buf()?;
    ensure!(!start.is_empty(), "it is empty");
    ensure!(
        Encoding::for_bom(start).is_none_or(|(marked, _)| marked == UTF_8),
        "it is in UTF-16, which AlphaFold 3 cannot read: save it as UTF-8"
    );
    let mut reader = serde_json::Deserializer::from_reader(BufReader::new(decode(json, UTF_8)));
    let FoldJobs(jobs) =
        serde_path_to_error::deserialize(&mut reader).map_err(|error| anyhow!("{error}"))?;
    reader.end()?;
    for job in &jobs {
        ensure!(
            !job.name.contains(char::REPLACEMENT_CHARACTER),
            "{}name: it is not in UTF-8: save the file as UTF-8",
            job.place
        );
    }
    Ok(jobs)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(before: &[u8], fields: &[u8]) -> Result<String> {
        let json = [before, b"{\"sequences\": [], ", fields, b"}"].concat();
        Ok(read_jobs(&json[..])?.remove(0).name)
    }

    #[test]
    fn a_byte_order_mark_is_skipped_and_a_garbled_name_is_refused() {
        assert_eq!(
            name(b"\xef\xbb\xbf", b"\"name\": \"\xc3\xa9\"").unwrap(),
            "é"
        );
        assert_eq!(
            name(b"", b"\"name\": \"a\", \"description\": \"\xe9\"").unwrap(),
            "a"
        );
        for (before, cause) in [
            (&b""[..], "name: it is not in UTF-8"),
            (b"\xff\xfe", "it is in UTF-16"),
        ] {
            let error = name(before, b"\"name\": \"\xe9\"").unwrap_err().to_string();
            assert!(error.starts_with(cause), "{error}");
        }
    }
}
