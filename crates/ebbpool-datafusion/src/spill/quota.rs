use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use datafusion::common::human_readable_size;
use datafusion::execution::disk_manager::DiskManager;

/// Counts our files against a disk manager's limit, which itself counts only its own.
#[derive(Debug)]
pub(super) struct Quota {
    /// Its folders last as long as it does.
    pub(super) disk: Arc<DiskManager>,
    /// Relaxed: it publishes nothing.
    used: AtomicU64,
}

impl Quota {
    pub(super) fn new(disk: Arc<DiskManager>) -> Self {
        Self { disk, used: AtomicU64::new(0) }
    }

    pub(super) fn charge(&self, bytes: u64) -> io::Result<()> {
        let limit = self.disk.max_temp_directory_size();
        let room = limit.saturating_sub(self.disk.used_disk_space());
        let add = |used: u64| used.checked_add(bytes).filter(|&total| total <= room);
        self.used.fetch_update(Relaxed, Relaxed, add).map(drop).map_err(|_| {
            let message = format!(
                "spill files have reached their limit of {}; raise \
                 datafusion.runtime.max_temp_directory_size",
                human_readable_size(limit as usize)
            );
            io::Error::new(io::ErrorKind::QuotaExceeded, message)
        })
    }

    pub(super) fn release(&self, bytes: u64) {
        self.used.fetch_sub(bytes, Relaxed);
    }
}
