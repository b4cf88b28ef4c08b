//! Sorted runs on disk.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ebbpool::disk::SpillReader;
use ebbpool::{Disk, SpillFile};
use memchr::memchr;

use super::merge::{Cursor, merge};
use crate::demo::pages::Pages;

/// Where a sort's runs go.
pub(super) struct Scratch {
    disk: Disk,
    pub(super) buffer_bytes: usize,
    pub(super) bytes_written: AtomicU64,
}

/// Sorted lines in a spill file.
pub(in crate::demo) struct Run {
    file: SpillFile,
    longest_line: usize,
}

impl Scratch {
    pub(super) fn new(disk: Disk, buffer_bytes: usize) -> Self {
        Self { disk, buffer_bytes, bytes_written: AtomicU64::new(0) }
    }

    /// Merges `cursors` into a run. The caller has reserved one buffer.
    pub(super) fn write(&self, cursors: &mut [impl Cursor]) -> io::Result<Run> {
        let mut file = self.disk.spill_with_buffer(self.buffer_bytes);
        let mut longest_line = 0;
        merge(cursors, |line| {
            longest_line = longest_line.max(line.len());
            file.write_all(line)
        })?;
        let file = file.finish()?;
        self.bytes_written.fetch_add(file.len(), Relaxed);
        Ok(Run { file, longest_line })
    }

    /// The bytes to reserve for reading `run`: the file's own buffer, and a window on whole lines.
    pub(super) fn read_cost(&self, run: &Run) -> u64 {
        self.buffer_bytes as u64 + Pages::<u8>::cost(self.window_len(run))
    }

    /// Reads `run`, which frees its disk space on the way.
    pub(super) fn read(&self, run: Run) -> io::Result<RunCursor> {
        let window = Pages::new(self.window_len(&run))?;
        Ok(RunCursor { file: run.file.into_reader(), window, filled: 0, line: 0..0 })
    }

    fn window_len(&self, run: &Run) -> usize {
        self.buffer_bytes.max(run.longest_line)
    }
}

pub(super) struct RunCursor {
    file: SpillReader<'static>,
    window: Pages<u8>,
    filled: usize,
    line: Range<usize>,
}

impl RunCursor {
    /// Moves the unfinished line to the front of the window and reads until it is whole.
    #[cold]
    fn refill(&mut self) -> io::Result<bool> {
        self.window.copy_within(self.line.end..self.filled, 0);
        self.filled -= self.line.end;
        loop {
            let start = self.filled;
            self.filled += self.file.read(&mut self.window[start..])?;
            if let Some(at) = memchr(b'\n', &self.window[start..self.filled]) {
                self.line = 0..start + at + 1;
                return Ok(true);
            }
            if self.filled == start {
                return Ok(false);
            }
        }
    }
}

impl Cursor for RunCursor {
    #[inline]
    fn advance(&mut self) -> io::Result<bool> {
        let start = self.line.end;
        let Some(at) = memchr(b'\n', &self.window[start..self.filled]) else {
            return self.refill();
        };
        self.line = start..start + at + 1;
        Ok(true)
    }

    #[inline]
    fn line(&self) -> &[u8] {
        &self.window[self.line.clone()]
    }
}
