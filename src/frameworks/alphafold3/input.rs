//! AlphaFold 3's input, in its own dialect (an object) and in the server's (an array of jobs).

use std::io::BufRead;

use anyhow::{Result, anyhow, bail, ensure};
use encoding_rs::{Encoding, UTF_8};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use super::python_json;
use crate::text::decode;

/// In the server's dialect the first of these counts, and other keys beside it are ignored.
const SERVERS_ENTITIES: [&str; 5] = [
    "proteinChain",
    "rnaSequence",
    "dnaSequence",
    "ion",
    "ligand",
];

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

/// Takes out what AlphaFold 3's reader passes over.
fn tidy(job: &mut Value) {
    let Some(job) = job.as_object_mut() else {
        return;
    };
    remove_if_empty(job, &["bondedAtomPairs", "userCCD", "userCCDPath"]);
    for entity in objects_in(job, "sequences") {
        if let Some(kind) = SERVERS_ENTITIES
            .iter()
            .find(|kind| entity.contains_key(**kind))
            && !["protein", "rna", "dna"]
                .iter()
                .any(|own| entity.contains_key(*own))
        {
            entity.retain(|key, _| key == kind);
        }
        for (kind, fields) in entity {
            if let Some(fields) = fields.as_object_mut() {
                tidy_entity(fields, kind.starts_with("protein"));
            }
        }
    }
}

fn tidy_entity(fields: &mut Map<String, Value>, is_protein: bool) {
    remove_if_empty(fields, &["modifications", "ccdCodes", "smiles"]);
    if fields.contains_key("ligand") {
        fields.remove("ion");
    }
    if let Some(count) = fields.get_mut("count")
        && count.as_i64().is_some_and(|count| count < 0)
    {
        *count = 0.into();
    }
    for modification in objects_in(fields, "modifications") {
        if modification.contains_key("ptmType") && modification.contains_key("modificationType") {
            modification.retain(|key, _| key.starts_with("ptm") == is_protein);
        }
    }
}

fn objects_in<'a>(
    object: &'a mut Map<String, Value>,
    key: &str,
) -> impl Iterator<Item = &'a mut Map<String, Value>> + use<'a> {
    let list = object.get_mut(key).and_then(Value::as_array_mut);
    list.into_iter().flatten().filter_map(Value::as_object_mut)
}

/// If Python takes it for false.
fn remove_if_empty(object: &mut Map<String, Value>, keys: &[&str]) {
    let is_empty = |value: &Value| match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        other => other.is_null() || other == "" || other == 0,
    };
    object.retain(|key, value| !(keys.contains(&key.as_str()) && is_empty(value)));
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
    let mut document = python_json::read(decode(json, UTF_8))?;
    let named = |error| anyhow!("{error}");
    let mut jobs: Vec<FoldJob>;
    if let Some(list) = document.as_array_mut() {
        list.iter_mut().for_each(tidy);
        jobs = serde_path_to_error::deserialize(document).map_err(named)?;
        for (index, job) in jobs.iter_mut().enumerate() {
            job.place = format!("[{index}].");
        }
    } else if document.is_object() {
        tidy(&mut document);
        jobs = vec![serde_path_to_error::deserialize(document).map_err(named)?];
    } else {
        bail!("it is neither an AlphaFold 3 job nor a list of jobs");
    }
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
