//! Numbers as they are written in different countries.

use anyhow::{Result, bail};

/// Which decimal marks a file has shown that it uses.
#[derive(Clone, Copy, Default)]
pub struct Marks {
    point: bool,
    comma: bool,
}

impl Marks {
    /// Learns from a cell that can be read only one way.
    pub fn note(&mut self, cell: &str) {
        if cell.contains(['.', ',']) {
            match (read(cell, '.'), read(cell, ',')) {
                (Some(_), None) => self.point = true,
                (None, Some(_)) => self.comma = true,
                _ => {}
            }
        }
    }

    /// `1.234` and `1,234` go by the file's other cells. Failing that, a mark is decimal where that is the
    /// custom: a point between commas or tabs, a comma between semicolons.
    pub fn parse(self, cell: &str, delimiter: u8) -> Result<f64> {
        match (read(cell, '.'), read(cell, ',')) {
            (None, None) => bail!("is not a number"),
            (Some(by_point), Some(by_comma)) if by_point != by_comma => {
                match (self.point, self.comma) {
                    (true, false) => Ok(by_point),
                    (false, true) => Ok(by_comma),
                    _ if delimiter != b';' && cell.contains('.') => Ok(by_point),
                    _ if delimiter == b';' && cell.contains(',') => Ok(by_comma),
                    _ => bail!(
                        "could be {by_point} or {by_comma}: write it without a thousands separator, or with a fourth decimal"
                    ),
                }
            }
            (Some(value), _) | (_, Some(value)) => Ok(value),
        }
    }
}

/// With this decimal mark, and with the other mark, spaces or apostrophes between thousands.
fn read(cell: &str, mark: char) -> Option<f64> {
    if cell.bytes().all(|byte| byte.is_ascii_digit()) {
        return cell.parse().ok().filter(|value: &f64| value.is_finite());
    }
    let (whole, fraction) = cell
        .split_once(mark)
        .map_or((cell, None), |(whole, rest)| (whole, Some(rest)));
    let mut groups =
        whole.split(|c: char| matches!(c, '.' | ',' | '\'' | '’') || c.is_whitespace());
    let mut plain = groups.next()?.to_owned();
    let may_be_grouped = (1..=3).contains(&plain.len()) && !plain.starts_with('0');
    for group in groups {
        if !may_be_grouped || group.len() != 3 || !group.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        plain += group;
    }
    plain.extend(fraction.into_iter().flat_map(|fraction| [".", fraction]));
    plain.parse().ok().filter(|value: &f64| value.is_finite())
}
