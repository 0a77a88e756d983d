//! Turns a container's log file back into the lines that the program wrote, in constant memory.
//!
//! The runtime writes records such as `2030-01-01T00:00:00.5Z stderr F text`. With `P` in place of `F`,
//! the line goes on in that stream's next record.

const LONGEST_HEADER: usize = 64;
/// A longer line is given in pieces.
const LONGEST_LINE: usize = 16 * 1024;
/// What a piece repeats of the one before, so that no error is missed for lying across the cut.
const OVERLAP: usize = 1024;

#[derive(Clone, Copy)]
enum Stream {
    Stdout,
    Stderr,
    /// Text with no header.
    Plain,
}

#[derive(Default)]
pub struct CriDecoder {
    header: Vec<u8>,
    /// Once the header is read: the record's stream, and whether the record ends its line.
    record: Option<(Stream, bool)>,
    /// By stream.
    lines: [Vec<u8>; 3],
}

impl CriDecoder {
    /// The bytes may begin and end anywhere.
    pub fn feed(&mut self, bytes: &[u8], on_line: &mut impl FnMut(&[u8])) {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            let text = self.read_header(piece);
            let Some((stream, ends_line)) = self.record else {
                continue;
            };
            let line = &mut self.lines[stream as usize];
            append(line, text.strip_suffix(b"\n").unwrap_or(text), on_line);
            if piece.ends_with(b"\n") {
                self.record = None;
                if ends_line {
                    end_line(line, on_line);
                }
            }
        }
    }

    /// Gives the lines that were never ended.
    pub fn finish(&mut self, on_line: &mut impl FnMut(&[u8])) {
        for line in self.lines.iter_mut().chain([&mut self.header]) {
            end_line(line, on_line);
        }
    }

    /// Returns what follows the header.
    fn read_header<'a>(&mut self, mut piece: &'a [u8]) -> &'a [u8] {
        while self.record.is_none()
            && let Some((&byte, rest)) = piece.split_first()
        {
            if byte == b'\n' || self.header.len() == LONGEST_HEADER {
                self.lines[Stream::Plain as usize].append(&mut self.header);
                self.record = Some((Stream::Plain, true));
                break;
            }
            piece = rest;
            self.header.push(byte);
            if byte == b' '
                && let Some(record) = parse_header(&self.header)
            {
                self.record = Some(record);
                self.header.clear();
            }
        }
        piece
    }
}

fn parse_header(header: &[u8]) -> Option<(Stream, bool)> {
    let mut fields = header.strip_suffix(b" ")?.split(|byte| *byte == b' ');
    let stream = match fields.nth(1)? {
        b"stdout" => Stream::Stdout,
        b"stderr" => Stream::Stderr,
        _ => return None,
    };
    Some((stream, !fields.next()?.starts_with(b"P")))
}

/// A progress bar ends its lines with a carriage return alone.
fn append(line: &mut Vec<u8>, text: &[u8], on_line: &mut impl FnMut(&[u8])) {
    for (index, part) in text.split(|byte| *byte == b'\r').enumerate() {
        if index > 0 {
            end_line(line, on_line);
        }
        for chunk in part.chunks(LONGEST_LINE) {
            if line.len() >= LONGEST_LINE {
                on_line(line);
                line.drain(..line.len() - OVERLAP);
            }
            line.extend_from_slice(chunk);
        }
    }
}

fn end_line(line: &mut Vec<u8>, on_line: &mut impl FnMut(&[u8])) {
    if !line.is_empty() {
        on_line(line);
        line.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(file: &str, bytes_at_once: usize) -> Vec<String> {
        let mut lines = Vec::new();
        let mut on_line = |line: &[u8]| lines.push(String::from_utf8_lossy(line).into_owned());
        let mut decoder = CriDecoder::default();
        for bytes in file.as_bytes().chunks(bytes_at_once) {
            decoder.feed(bytes, &mut on_line);
        }
        decoder.finish(&mut on_line);
        lines
    }

    #[test]
    fn partial_lines_are_joined_within_their_stream_wherever_a_read_ends() {
        let file = "T stderr P CUDA out \n\
            T stdout F 10%\r20%\r\n\
            T stdout F \n\
            no header\n\
            T stderr F of memory\n\
            T stdout P never ended\n";
        let expected = [
            "10%",
            "20%",
            "no header",
            "CUDA out of memory",
            "never ended",
        ];
        for bytes_at_once in 1..=file.len() {
            assert_eq!(lines(file, bytes_at_once), expected, "{bytes_at_once}");
        }
    }

    #[test]
    fn an_endless_line_comes_in_bounded_pieces_that_cut_no_error() {
        for header in ["T stdout F ", ""] {
            for before in (3 * LONGEST_LINE - 40..3 * LONGEST_LINE).step_by(7) {
                let (before, after) = ("x".repeat(before), "y".repeat(LONGEST_LINE));
                let pieces = lines(&format!("{header}{before}CUDA out of memory{after}"), 4096);
                assert!(pieces.iter().all(|piece| piece.len() <= 2 * LONGEST_LINE));
                assert!(pieces.concat().contains("xCUDA out of memoryy"));
            }
        }
    }
}
