//! Text that comes from users.

use std::io::Read;

use anyhow::{Result, bail};
use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;

/// The one way from a file's bytes to text. It streams, as an AlphaFold 3 input can be very large.
///
/// A byte order mark outranks `encoding`: PowerShell's `>` writes UTF-16. A bad byte becomes U+FFFD.
pub fn decode(bytes: impl Read, encoding: &'static Encoding) -> impl Read {
    DecodeReaderBytesBuilder::new()
        .encoding(Some(encoding))
        .bom_override(true)
        .strip_bom(true)
        .build(bytes)
}

pub fn decode_all(bytes: &[u8], encoding: &'static Encoding) -> std::io::Result<String> {
    std::io::read_to_string(decode(bytes, encoding))
}

/// For a file in which every character counts, so that one bad byte refuses it.
pub fn decode_unicode(bytes: &[u8]) -> Result<String> {
    let text = decode_all(bytes, UTF_8)?;
    // Sound UTF-8 may hold that character itself.
    if let Some(at) = text.find(char::REPLACEMENT_CHARACTER)
        && str::from_utf8(bytes).is_err()
    {
        let line = text[..at].matches('\n').count() + 1;
        bail!(
            "it is not text in UTF-8, or in UTF-16 with a byte order mark: line {line} has a bad byte"
        );
    }
    Ok(text)
}

/// At most `limit` characters of a user's text, on one line.
pub fn one_line(text: &str, limit: usize) -> String {
    // These would turn the text that follows from right to left.
    let sets_direction = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let is_unsafe = |c: char| c.is_control() || sets_direction(c);
    let mut chars = text.chars().map(|c| if is_unsafe(c) { ' ' } else { c });
    let mut line: String = chars.by_ref().take(limit).collect();
    if chars.next().is_some() {
        line.push_str("...");
    }
    line
}

/// For comparing sentences apart from their figures.
pub fn without_digits(text: &str) -> String {
    text.replace(|c: char| c.is_ascii_digit(), "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unicode_is_read_by_its_mark_and_a_bad_byte_is_named_by_its_line() {
        for bytes in [
            &b"\xc3\xa9"[..],
            b"\xef\xbb\xbf\xc3\xa9",
            b"\xff\xfe\xe9\0",
            b"\xfe\xff\0\xe9",
        ] {
            assert_eq!(decode_unicode(bytes).unwrap(), "é");
        }
        assert_eq!(decode_unicode("\u{fffd}".as_bytes()).unwrap(), "\u{fffd}");
        for bytes in [&b"a\n\xe9b"[..], b"a\n\xc3", b"\xff\xfe\n\0a"] {
            let error = decode_unicode(bytes).unwrap_err().to_string();
            assert!(error.ends_with("line 2 has a bad byte"), "{error}");
        }
    }
}
