//! Reads the files of one container's log in order, while the kubelet rotates them.
//!
//! The runtime writes to `0.log`, where 0 counts the restarts. The kubelet renames that to
//! `0.log.20300101-000000`, later compresses it to `0.log.20300101-000000.gz`, and at last deletes it.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use flate2::read::GzDecoder;

pub struct LogFiles {
    live: PathBuf,
    current: Option<OpenFile>,
    /// The runtime may still have been writing to `current` when this was found.
    next: Option<OpenFile>,
    /// The time in the name of the last rotated file that was opened.
    rotated_until: String,
    has_gap: bool,
}

/// It can be read to its end even after it has been deleted.
struct OpenFile {
    file: File,
    decoder: Option<GzDecoder<File>>,
}

impl LogFiles {
    pub fn new(live: PathBuf) -> Self {
        Self {
            live,
            current: None,
            next: None,
            rotated_until: String::new(),
            has_gap: false,
        }
    }

    /// Whether the log was found, and no part of it may have been passed over.
    pub fn is_whole(&self) -> bool {
        self.current.is_some() && !self.has_gap
    }

    /// Zero means that all has been read for now. After an error, a later call goes on with the next file.
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if let Some(current) = &mut self.current {
                match current.read(buffer) {
                    Ok(0) => {}
                    Ok(count) => return Ok(count),
                    Err(error) => {
                        self.has_gap = true;
                        self.current = self.next.take();
                        return Err(error);
                    }
                }
            }
            if let Some(next) = self.next.take() {
                // The kubelet has been two rotations ahead, and may have been more.
                if let Some(done) = self.current.replace(next) {
                    self.has_gap |= done.file.metadata()?.nlink() == 0;
                }
                continue;
            }
            self.next = self.open_next()?;
            if self.next.is_none() {
                return Ok(0);
            }
        }
    }

    /// A file that was compressed while it was open is read again, which does no harm.
    fn open_next(&mut self) -> io::Result<Option<OpenFile>> {
        let current = self.current.as_ref().map(OpenFile::inode).transpose()?;
        for (time, path) in self.rotated()? {
            if time <= self.rotated_until {
                continue;
            }
            self.rotated_until = time;
            let compressed = || OpenFile::open(&path.with_added_extension("gz"));
            match OpenFile::open(&path).or_else(|_| compressed()) {
                Ok(file) if Some(file.inode()?) == current => {}
                Ok(file) => return Ok(Some(file)),
                Err(_) => self.has_gap = true,
            }
        }
        match OpenFile::open(&self.live) {
            Ok(file) if Some(file.inode()?) == current => Ok(None),
            Ok(file) => Ok(Some(file)),
            Err(error) if error.kind() == ErrorKind::NotFound && current.is_some() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Oldest first, each with the time in its name.
    fn rotated(&self) -> io::Result<Vec<(String, PathBuf)>> {
        let entries = match fs::read_dir(self.live.with_file_name("")) {
            Ok(entries) => entries,
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            Err(error) => return Err(error),
        };
        let live_name = self.live.file_name().unwrap_or_default();
        let prefix = format!("{}.", live_name.to_string_lossy());
        let mut rotated = Vec::new();
        for entry in entries {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if let Some(time) = name.trim_end_matches(".gz").strip_prefix(&prefix)
                && time.chars().all(|c| c.is_ascii_digit() || c == '-')
            {
                rotated.push((time.to_owned(), entry.path()));
            }
        }
        rotated.sort();
        Ok(rotated)
    }
}

impl OpenFile {
    fn open(path: &Path) -> io::Result<Self> {
        // To open a pipe would block, and hold up every other log.
        if !fs::metadata(path)?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let file = File::open(path)?;
        let decoder = match path.extension() {
            Some(extension) if extension == "gz" => Some(GzDecoder::new(file.try_clone()?)),
            _ => None,
        };
        Ok(Self { file, decoder })
    }

    fn inode(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.ino())
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(decoder) = &mut self.decoder {
            return decoder.read(buffer);
        }
        // logrotate empties a file in place.
        if self.file.stream_position()? > self.file.metadata()?.len() {
            self.file.rewind()?;
        }
        self.file.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::write::GzEncoder;

    use super::*;

    fn new_text(log: &mut LogFiles) -> String {
        let (mut text, mut buffer) = (Vec::new(), [0; 3]);
        while let count @ 1.. = log.read(&mut buffer).unwrap() {
            text.extend(&buffer[..count]);
        }
        String::from_utf8(text).unwrap()
    }

    fn compressed(text: &str) -> Vec<u8> {
        let mut encoder = GzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(text.as_bytes()).unwrap();
        encoder.finish().unwrap()
    }

    #[test]
    fn a_log_is_read_from_its_oldest_file_and_apart_from_other_restarts() {
        let folder = tempfile::tempdir().unwrap();
        for (name, contents) in [
            ("1.log", b"live".to_vec()),
            ("1.log.20300101-000002", b"second ".to_vec()),
            ("1.log.20300101-000002.tmp", b"half compressed".to_vec()),
            ("1.log.20300101-000001.gz", compressed("first ")),
            ("0.log", b"an earlier run".to_vec()),
            ("11.log.20300101-000003", b"a later run".to_vec()),
        ] {
            fs::write(folder.path().join(name), contents).unwrap();
        }
        let mut log = LogFiles::new(folder.path().join("1.log"));
        assert_eq!(new_text(&mut log), "first second live");
        assert!(log.is_whole());
    }

    #[test]
    fn it_is_followed_through_rotation_truncation_and_deletion() {
        let folder = tempfile::tempdir().unwrap();
        let live = folder.path().join("0.log");
        let rotate = |time| fs::rename(&live, live.with_added_extension(time)).unwrap();
        let mut runtime = File::create(&live).unwrap();
        let mut log = LogFiles::new(live.clone());
        write!(runtime, "a").unwrap();
        assert_eq!(new_text(&mut log), "a");

        rotate("20300101-000001");
        write!(runtime, "b").unwrap();
        assert_eq!(new_text(&mut log), "b");
        write!(runtime, "c").unwrap();
        fs::write(&live, "d").unwrap();
        rotate("20300101-000002");
        fs::write(&live, "eee").unwrap();
        assert_eq!(new_text(&mut log), "cdeee");

        fs::write(&live, "f").unwrap();
        assert_eq!(new_text(&mut log), "f");
        fs::write(&live, "fg").unwrap();
        drop(folder);
        assert_eq!(new_text(&mut log), "g");
        assert!(log.is_whole());
    }

    #[test]
    fn a_missing_or_damaged_file_is_an_error_and_the_rest_is_still_read() {
        let folder = tempfile::tempdir().unwrap();
        let live = folder.path().join("0.log");
        let mut log = LogFiles::new(live.clone());
        assert!(log.read(&mut [0]).is_err() && !log.is_whole());
        fs::write(live.with_added_extension("20300101-000001.gz"), "no gzip").unwrap();
        fs::write(&live, "live").unwrap();
        assert!(log.read(&mut [0]).is_err());
        assert_eq!(new_text(&mut log), "live");
        assert!(!log.is_whole());
    }
}
