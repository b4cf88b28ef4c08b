//! The file that the demo works on.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};

/// A file that can be read at any offset, and whose last line always ends with a newline.
pub(super) struct Input {
    name: String,
    file: Mutex<File>,
    file_len: u64,
    lacks_newline: bool,
}

impl Input {
    /// Opens `path`, or standard input for `-`.
    pub(super) fn open(path: &Path) -> Result<Self> {
        if path == "-" {
            return Self::copy("standard input", io::stdin());
        }
        let name = path.display().to_string();
        let unreadable = || format!("cannot read {name}");
        let file = File::open(path).with_context(unreadable)?;
        let metadata = file.metadata().with_context(unreadable)?;
        ensure!(!metadata.is_dir(), "{}: it is a folder", unreadable());
        if metadata.is_file() && metadata.len() > 0 {
            return Self::new(&name, file).with_context(unreadable);
        }
        Self::copy(&name, file)
    }

    /// A pipe can be read only once, and the demo reads its input three times.
    fn copy(name: &str, mut stream: impl Read) -> Result<Self> {
        let folder = ebbpool::Disk::temp_dir();
        let copied = tempfile::tempfile_in(&folder).and_then(|mut copy| {
            io::copy(&mut stream, &mut copy)?;
            Self::new(name, copy)
        });
        copied.with_context(|| format!("cannot copy {name} to {}", folder.display()))
    }

    pub(super) fn new(name: &str, mut file: File) -> io::Result<Self> {
        let file_len = file.metadata()?.len();
        let mut last = [b'\n'];
        if file_len > 0 {
            file.seek(SeekFrom::End(-1))?;
            file.read_exact(&mut last)?;
        }
        let lacks_newline = last != [b'\n'];
        Ok(Self { name: name.to_owned(), file: Mutex::new(file), file_len, lacks_newline })
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn len(&self) -> u64 {
        self.file_len + u64::from(self.lacks_newline)
    }

    /// Fills `bytes` from `offset`. They must end within [`len`](Self::len).
    pub(super) fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let in_file = (self.file_len - offset).min(bytes.len() as u64);
        let (real, added) = bytes.split_at_mut(in_file as usize);
        added.fill(b'\n');
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let read = file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(real));
        read.with_context(|| format!("cannot read {}", self.name))
    }

    /// The offset just past the first newline at or after `offset`.
    pub(super) fn end_of_line(&self, mut offset: u64) -> Result<u64> {
        let mut window = [0; 1024];
        while offset < self.len() {
            let len = (self.len() - offset).min(window.len() as u64);
            let window = &mut window[..len as usize];
            self.read_at(offset, window)?;
            if let Some(at) = memchr::memchr(b'\n', window) {
                return Ok(offset + at as u64 + 1);
            }
            offset += len;
        }
        Ok(self.len())
    }
}
