//! One anonymous file, read and written by position from any thread.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

/// The unit in which file systems commonly allocate, and so take space back.
pub(crate) const PAGE: u64 = 4096;

/// A file that the operating system deletes when this is dropped or the process dies.
///
/// It is created by its first write, so the allocator can hand out its space without doing I/O.
#[derive(Debug)]
pub(crate) struct Segment {
    pub(crate) id: u64,
    file: OnceLock<File>,
}

impl Segment {
    pub(crate) fn new(id: u64) -> Self {
        Self { id, file: OnceLock::new() }
    }

    pub(crate) fn open(&self, folder: &Path) -> io::Result<&File> {
        if let Some(file) = self.file.get() {
            return Ok(file);
        }
        let file = tempfile::tempfile_in(folder)?;
        #[cfg(unix)]
        file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
        // Checking the time of last access is 4% of a small read. A refusal costs no more than that.
        #[cfg(target_os = "linux")]
        let _ = rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::NOATIME);
        // Of two racing writers, the loser drops its file.
        Ok(self.file.get_or_init(|| file))
    }

    /// Returns all of the file's space to the file system, even if somebody still has it open.
    pub(crate) fn truncate(&self) {
        // If this fails, the space returns when the file is closed.
        _ = self.file.get().map(|file| file.set_len(0));
    }
}

/// A range of a file.
#[derive(Debug)]
pub(crate) struct Extent {
    pub(crate) segment: Arc<Segment>,
    pub(crate) offset: u64,
    pub(crate) len: u64,
}

/// Where some bytes are, in order. Most writes are in one piece.
pub(crate) type Extents = SmallVec<[Extent; 1]>;

impl Extent {
    /// Returns the whole pages of the range to the file system. They read as zeros afterwards.
    pub(crate) fn punch_hole(&self) -> io::Result<()> {
        let pages = whole_pages(self.offset, self.len);
        match self.segment.file.get() {
            Some(file) if !pages.is_empty() => punch_hole(file, pages),
            _ => Ok(()),
        }
    }
}

/// The part of a range that starts and ends at a multiple of [`PAGE`]. It may be empty.
pub(crate) fn whole_pages(offset: u64, len: u64) -> Range<u64> {
    offset.next_multiple_of(PAGE)..(offset + len) / PAGE * PAGE
}

#[cfg(any(target_os = "linux", target_os = "android"))]
fn punch_hole(file: &File, range: Range<u64>) -> io::Result<()> {
    use rustix::fs::{FallocateFlags, fallocate};

    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(fallocate(file, flags, range.start, range.end - range.start)?)
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
fn punch_hole(_: &File, _: Range<u64>) -> io::Result<()> {
    Err(ErrorKind::Unsupported.into())
}

/// Writes all of `bytes` at `offset`.
pub(crate) fn write_all(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    repeat(bytes.len(), ErrorKind::WriteZero, |done| {
        os::write(file, &bytes[done..], offset + done as u64)
    })
}

/// Appends the `len` bytes at `offset` to `buffer`. After an error its contents are unspecified.
pub(crate) fn read_exact(
    file: &File,
    buffer: &mut Vec<u8>,
    offset: u64,
    len: usize,
) -> io::Result<()> {
    let start = buffer.len();
    // Zeroing a large buffer first would cost nearly as much as its checksum.
    #[cfg(unix)]
    if buffer.capacity() - start == len {
        return repeat(len, ErrorKind::UnexpectedEof, |done| {
            Ok(rustix::io::pread(
                file,
                rustix::buffer::spare_capacity(buffer),
                offset + done as u64,
            )?)
        });
    }
    buffer.resize(start + len, 0);
    repeat(len, ErrorKind::UnexpectedEof, |done| {
        os::read(file, &mut buffer[start + done..], offset + done as u64)
    })
}

/// Calls `transfer` with the bytes moved so far until they reach `len`.
fn repeat(
    len: usize,
    stalled: ErrorKind,
    mut transfer: impl FnMut(usize) -> io::Result<usize>,
) -> io::Result<()> {
    let mut done = 0;
    while done < len {
        match transfer(done) {
            Ok(0) => return Err(stalled.into()),
            Ok(moved) => done += moved,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

#[cfg(unix)]
mod os {
    use std::os::unix::fs::FileExt;

    use super::{File, io};

    pub(super) fn read(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        file.read_at(buffer, offset)
    }

    pub(super) fn write(file: &File, bytes: &[u8], offset: u64) -> io::Result<usize> {
        file.write_at(bytes, offset)
    }
}

#[cfg(windows)]
mod os {
    use std::os::windows::fs::FileExt;

    use super::{File, io};

    pub(super) fn read(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        file.seek_read(buffer, offset)
    }

    pub(super) fn write(file: &File, bytes: &[u8], offset: u64) -> io::Result<usize> {
        file.seek_write(bytes, offset)
    }
}
