//! A table with named columns, in CSV as spreadsheets save it.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};
use csv::{Reader, ReaderBuilder, StringRecord};

const DELIMITERS: [u8; 4] = *b",;\t|";
/// How far down the header is looked for.
const MOST_TITLE_ROWS: usize = 100;

pub struct Sheet {
    text: String,
    pub delimiter: u8,
    header: StringRecord,
}

impl Sheet {
    /// The header is the first row that has the most of these columns.
    pub fn new(bytes: &[u8], columns: &[&str]) -> Result<Self> {
        let text = decode(bytes)?.replace("\r\n", "\n").replace('\r', "\n");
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
            delimiter,
            header,
        })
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
        let (mut reader, mut row) = (reader(&self.text, self.delimiter), StringRecord::new());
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

    /// The reader's own count stops short of the empty lines that it skipped to reach the row.
    fn line(&self, row: &StringRecord) -> u64 {
        let skipped = self
            .text
            .bytes()
            .skip(offset(row))
            .take_while(|byte| *byte == b'\n')
            .count();
        row.position().map_or(1, csv::Position::line) + skipped as u64
    }
}

pub fn cell(row: &StringRecord, column: usize) -> &str {
    trim(row.get(column).unwrap_or_default())
}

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

/// UTF-8, UTF-16 with a byte order mark, or else the code page of Excel's plain CSV.
fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(bytes);
    let text = if is_damaged {
        encoding_rs::WINDOWS_1252.decode(bytes).0
    } else {
        text
    };
    ensure!(!text.trim().is_empty(), "it is empty");
    ensure!(
        !text.contains('\0'),
        "it is not text: save it as CSV in UTF-8"
    );
    Ok(text)
}
