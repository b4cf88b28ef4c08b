//! What systems other than Linux tell of the process.

use std::io;

/// Reads what the process uses.
pub(crate) struct Gauge;

impl Gauge {
    pub(crate) fn open() -> io::Result<Self> {
        Ok(Self)
    }

    pub(crate) fn read(&self) -> io::Result<u64> {
        let stats = memory_stats::memory_stats().ok_or(io::ErrorKind::Unsupported)?;
        Ok(stats.physical_mem as u64)
    }
}

/// They do not count page faults by thread.
pub(crate) fn touched_by_thread() -> i64 {
    0
}

pub(crate) fn purge() {}
