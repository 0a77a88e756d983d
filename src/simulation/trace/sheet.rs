//! A table with named columns, in CSV as spreadsheets save it.

use anyhow::{Context, Result, bail, ensure};
use csv::{Reader, ReaderBuilder, StringRecord};
use encoding_rs::Encoding;

use super::encoding::encoding_of;
use crate::text::decode_all;

const DELIMITERS: [u8; 4] = *b",;\t|";
/// How far down the header is looked for.
const MOST_TITLE_ROWS: usize = 100;

pub struct Sheet {
    text: String,
    pub encoding: &'static Encoding,
    pub delimiter: u8,
    header: StringRecord,
}

impl Sheet {
    /// The header is the first row that has the most of these columns.
    pub fn new(bytes: &[u8], columns: &[&str]) -> Result<Self> {
        let encoding = encoding_of(bytes);
        let text = decode_all(bytes, encoding)?;
        ensure!(!text.trim().is_empty(), "it is empty");
        ensure!(
            !text.contains('\0'),
            "it is not text: save it as CSV in UTF-8"
        );
        let mut best = None;
        let mut most = 0;
        for delimiter in DELIMITERS {
            for row in reader(&text, delimiter)
                .records()
                .take(MOST_TITLE_ROWS)
                .flatten()
            {
                let found = columns
                    .iter()
                    .filter(|name| row.iter().any(|cell| is_name(cell, name)))
                    .count();
                if found > most {
                    (most, best) = (found, Some((delimiter, row)));
                }
            }
        }
        let (delimiter, header) =
            best.with_context(|| format!("it has no header such as {}", columns.join(",")))?;
        Ok(Self {
            text,
            encoding,
            delimiter,
            header,
        })
    }

    /// Whether the file starts with these columns, between commas.
    pub fn starts_with(&self, columns: &[&str]) -> bool {
        let header = self.header.iter().map(|cell| trim(cell).to_lowercase());
        let has_them = header.take(columns.len()).eq(columns.iter().copied());
        offset(&self.header) == 0 && self.delimiter == b',' && has_them
    }

    pub fn column(&self, name: &str) -> Result<Option<usize>> {
        let mut found = self
            .header
            .iter()
            .enumerate()
            .filter(|(_, cell)| is_name(cell, name));
        let first = found.next();
        ensure!(
            found.next().is_none(),
            "line {}: the header has {name} twice",
            self.line(&self.header)
        );
        Ok(first.map(|(index, _)| index))
    }

    pub fn required_column(&self, name: &str) -> Result<usize> {
        self.column(name)?
            .with_context(|| format!("line {}: the header has no {name}", self.line(&self.header)))
    }

    /// Visits each row under the header that holds data. An error gains its line.
    pub fn for_each_row(&self, mut visit: impl FnMut(&StringRecord) -> Result<()>) -> Result<()> {
        let mut reader = reader(&self.text, self.delimiter);
        let mut row = StringRecord::new();
        while reader.read_record(&mut row)? {
            let is_blank_from = |column| row.iter().skip(column).all(|cell| cell.trim().is_empty());
            // Files that were joined repeat the header.
            let is_header = row.iter().map(trim).eq(self.header.iter().map(trim));
            if offset(&row) <= offset(&self.header) || is_header || is_blank_from(0) {
                continue;
            }
            if !is_blank_from(self.header.len()) {
                bail!(
                    "line {}: it has more cells than the header; quote any that hold {:?}",
                    self.line(&row),
                    char::from(self.delimiter)
                );
            }
            visit(&row).with_context(|| format!("line {}", self.line(&row)))?;
        }
        Ok(())
    }

    /// The reader's own count misses lines that end in CR alone, and the empty ones just before the row.
    fn line(&self, row: &StringRecord) -> usize {
        let from_row = self.text[offset(row)..].trim_start_matches(['\r', '\n']);
        let before = &self.text[..self.text.len() - from_row.len()];
        before.matches(['\r', '\n']).count() - before.matches("\r\n").count() + 1
    }
}

pub fn cell(row: &StringRecord, column: usize) -> &str {
    trim(row.get(column).unwrap_or_default())
}

/// Files that were joined keep a byte order mark in the middle, and pasted text brings zero-width spaces.
fn trim(cell: &str) -> &str {
    cell.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}'))
}

fn offset(row: &StringRecord) -> usize {
    row.position()
        .map_or(0, |position| position.byte() as usize)
}

fn reader(text: &str, delimiter: u8) -> Reader<&[u8]> {
    ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes())
}

/// `Peak (MiB)` is `peak_mib`.
fn is_name(cell: &str, name: &str) -> bool {
    let letters = |text: &str| {
        text.to_lowercase()
            .replace(|c: char| !c.is_alphanumeric(), "")
    };
    letters(cell) == letters(name)
}
